from pathlib import Path

import pytest

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.run_config import load_run_config


def test_overrides_are_yaml_and_inputs_take_every_form():
    config = load_run_config("tiny", ["data.train=[a.json,{path: b.json, weight: 2}]", "train.learning_rate=1e-4"])
    assert [(entry.path, entry.weight) for entry in config.data.train] == [
        (Path("a.json").absolute(), None),
        (Path("b.json").absolute(), 2),
    ]
    assert config.train.learning_rate == 1e-4


def test_resolved_config_loads_back_unchanged(write):
    config = load_run_config("tiny", ["data.valid=语料.json"])
    assert load_run_config(str(write("config.yaml", config.to_yaml()))) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.max_step=5", "unknown key train.max_step. Did you mean train.max_steps?"),
        ("max_steps=5", "Did you mean train.max_steps?"),
        ("checkpoint.colour=5", "Use one of checkpoint.every_steps"),
        ("train.max_steps=soon", "train.max_steps is 'soon'"),
        ("train.max_steps=0", "greater than or equal to 1"),
        ("model.heads=5", "does not divide into 5 heads"),
        ("seed.value=1", "seed has no keys inside it"),
        ("data.train=[a", "not valid YAML"),
        ("train.max_steps", "expected KEY=VALUE"),
    ],
)
def test_mistakes_name_the_key_and_the_fix(cli, override, message):
    cli("train", override).fails_with(message)


def test_mistakes_in_a_file_name_the_place(write):
    with pytest.raises(ConfigError, match=r"bad\.yaml:2"):
        load_run_config(str(write("bad.yaml", "seed: 1\n  output_dir: a\n")))
    with pytest.raises(ConfigError, match=r"packaged recipes are: .*tiny"):
        load_run_config("huge")


def test_yaml_cannot_run_code(write, tmp_path):
    with pytest.raises(ConfigError):
        load_run_config(str(write("code.yaml", f"seed: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]")))
    assert not (tmp_path / "ran").exists()
