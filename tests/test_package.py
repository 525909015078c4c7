"""The product as it is installed, outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import packages_distributions

import pytest

from pangu_dialogue.data_pipeline.records import STARTER_CORPUS

FOLDERS = ("configs", "data_pipeline", "eval", "model", "serve", "train")


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    work = tmp_path_factory.mktemp("wheel")
    litter = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    source = shutil.copytree(checkout, work / "source", symlinks=True, ignore=litter)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", work, source], check=True)
    return next(work.glob("*.whl"))


def test_wheel_holds_every_file_of_the_product(wheel, checkout):
    package = checkout / "src/pangu_dialogue"
    roots = [*((checkout / name, checkout) for name in FOLDERS), (package, package)]
    expected = {
        f"pangu_dialogue/{path.relative_to(base)}"
        for root, base in roots
        for path in root.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name} == expected


def test_demo_runs_from_the_wheel_on_one_unsplit_file_without_a_compiler(wheel, tmp_path, starter_dialogues):
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", wheel], check=True)
    # The dependencies are borrowed. A folder added this way does not bring the editable install with it.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    data = tmp_path / "我的 对话: test.txt"
    data.write_text("".join("\t".join(dialogue.turns) + "\n" for dialogue in starter_dialogues[::6]))

    demo = subprocess.run(
        [environment / "bin/pangu-dialogue", "demo", "--data", data.name, "--steps", "2"],
        cwd=tmp_path,
        env=os.environ | {"PATH": str(environment / "bin"), "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert demo.returncode == 0, demo.stderr
    assert "BLEU-4" in demo.stdout and demo.stdout.count("before: ") == demo.stdout.count("after: ") > 0
    assert "Starting from builtin" in demo.stderr and "Exported step" in demo.stderr
    program, command, model = shlex.split(re.search("Serve it: (.*)", demo.stdout)[1])
    assert (program, command) == ("pangu-dialogue", "serve") and (tmp_path / model / "model.safetensors").is_file()
    report = json.loads((tmp_path / model / "../../corpus/report.json").read_text())
    assert report["written"].keys() == {"train", "valid", "test"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        ("", "empty"),
        ("[]", "empty"),
        ("你好\t你好呀\n", "too few"),
        ('["你好"]\n', "too_few_turns"),
    ],
)
def test_demo_explains_unusable_data(cli, write, tmp_path, content, cause):
    data = tmp_path / "data.txt" if content is None else write("data.txt", content)
    cli("demo", "--data", data, "--out", tmp_path / "out").fails_with(data, cause)


def test_help_and_cleaning_never_import_torch(tmp_path):
    for arguments in (["--help"], ["eval", "static", "--help"], ["data", "clean", STARTER_CORPUS, "--out", "out"]):
        command = [sys.executable, "-X", "importtime", "-m", "pangu_dialogue", *arguments]
        imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        assert "typer" in imports and not re.search(r"\| +(torch|transformers)$", imports, re.MULTILINE)


def test_decoding_options_never_import_torch():
    program = "import sys; from pangu_dialogue import DecodingOptions; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_no_file_beside_the_training_script_shadows_a_library(checkout):
    names = {path.stem for path in (checkout / "train").iterdir()} - {"__init__", "__pycache__"}
    assert not names & (sys.stdlib_module_names | packages_distributions().keys())


def test_resumed_demo_keeps_its_choice_of_from_scratch(cli, tmp_path, monkeypatch):
    def note_start(supervisor, _):
        supervisor._config.output_dir.mkdir(exist_ok=True)
        starts.append(supervisor._config.init_from)
        return 7

    starts, demo = [], ("demo", "--data", STARTER_CORPUS / "food", "--out")
    monkeypatch.setattr("pangu_dialogue.demo.Supervisor.run", note_start)
    cli(*demo, tmp_path / "tuned")
    cli(*demo, tmp_path / "tuned", "--from-scratch").fails_with("another --out")
    cli(*demo, tmp_path / "new", "--from-scratch")
    version_1 = {
        "format": "demo",
        "format_version": 1,
        "data": json.loads((tmp_path / "new/demo.json").read_text())["data"],
    }
    (tmp_path / "new/demo.json").write_text(json.dumps(version_1))
    assert "holds a demo from scratch" in cli(*demo, tmp_path / "new").err
    assert starts == ["builtin", None, None]
