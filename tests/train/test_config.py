from pathlib import Path

import pytest

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.recipes import load_run_config, stage_configs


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
        ("--config=small-finetune", "Add init_from="),
        ("lora.rank=4", "Set init_from"),
        ("lora.alpha=4", "Set lora.rank"),
        ("stages.new.train.max_step=5", "stage new: unknown key train.max_step"),
        ("stages.new.model.width=64", "which all stages share"),
        ("stages={../up: {}}", "names a folder"),
        ("stages=[a,b]", "stages is ['a', 'b']"),
    ],
)
def test_mistakes_name_the_key_and_the_fix(cli, override, message):
    cli("train", override).fails_with(message)


@pytest.mark.parametrize(
    ("override", "advice"),
    [
        ("data.cache_dir=cache", "HF_DATASETS_CACHE"),
        ("collectives.table_dir=tables", "XDG_CACHE_HOME"),
        ("stages.chat.tokenizer.speaker_tokens=true", "already have speaker tokens keep them"),
    ],
)
def test_removed_key_is_ignored_with_advice(capfd, override, advice):
    stages = stage_configs(load_run_config("tiny", ["stages.chat={}", override]))
    assert stages == stage_configs(load_run_config("tiny", ["stages.chat={}"]))
    assert advice in " ".join(capfd.readouterr().err.split())


def test_config_of_a_released_run_loads_without_a_warning(checkout, capfd):
    assert load_run_config(str(checkout / "tests/released/version-1/run/config.yaml")).model.width == 16
    assert not capfd.readouterr().err


def test_mistakes_in_a_file_name_the_place(write):
    with pytest.raises(ConfigError, match=r"bad\.yaml:2"):
        load_run_config(str(write("bad.yaml", "seed: 1\n  output_dir: a\n")))
    with pytest.raises(ConfigError, match=r"packaged recipes are: .*tiny"):
        load_run_config("huge")


def test_yaml_cannot_run_code(write, tmp_path):
    with pytest.raises(ConfigError):
        load_run_config(str(write("code.yaml", f"seed: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]")))
    assert not (tmp_path / "ran").exists()


def test_stages_inherit_and_follow_each_other_and_the_command_line_wins(write, tmp_path):
    write("shared.yaml", "base: small\nseed: 7\ntrain: {warmup_steps: 3}")
    stages = "stages:\n  z: {train: &own {max_steps: 5, learning_rate: 0.5}}\n  a: {train: *own}\n  m:\n"
    recipe = write("stages.yaml", f"base: shared.yaml\noutput_dir: {tmp_path}\n{stages}")
    config = load_run_config(str(recipe), ["stages.a.train.learning_rate=0.25", "train.max_steps=9"])
    stages = stage_configs(config).values()
    assert [stage.train.learning_rate for stage in stages] == [0.5, 0.25, 1e-3]
    assert {(stage.seed, stage.model.width, stage.train.warmup_steps, stage.train.max_steps) for stage in stages} == {
        (7, 512, 3, 9)
    }
    assert [stage.init_from for stage in stages] == [None, f"{tmp_path}/stages/z", f"{tmp_path}/stages/a"]
    assert list(load_run_config(str(write("resolved.yaml", config.to_yaml()))).stages) == ["z", "a", "m"]


@pytest.mark.parametrize(
    ("text", "cause"), [("base: loop.yaml", "its own base"), ("train: &a {train: *a}", "nests too deeply")]
)
def test_recipe_that_contains_itself_is_refused(write, text, cause):
    with pytest.raises(ConfigError, match=cause):
        load_run_config(str(write("loop.yaml", text)))


def test_stages_may_give_what_their_base_leaves_open(write):
    recipe = str(write("stages.yaml", "base: 350m\nstages: {a: {data: {train: prose}}, b: {}}"))
    with pytest.raises(ConfigError, match=r"Add stages\.b\.data\.train="):
        load_run_config(recipe)
    stages = stage_configs(load_run_config(recipe, ["stages.b.data.train=chat"]))
    assert [stage.data.train[0].path.name for stage in stages.values()] == ["prose", "chat"]
