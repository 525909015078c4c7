"""The manual names only what exists, and all that a user can set."""

import re
import shlex

import pytest
import typer

from pangu_dialogue.cli import app
from pangu_dialogue.data_pipeline.cleaning.rule_sets import load_rules
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.readers.layouts.registry import FORMAT_NAMES
from pangu_dialogue.decoding import PRESETS, DecodingOptions
from pangu_dialogue.model.chat.safety import SafetyConfig, load_safety_check
from pangu_dialogue.train.config import RunConfig
from pangu_dialogue.train.recipes import PACKAGED_RECIPES, load_run_config


@pytest.fixture(scope="module")
def pages(checkout):
    """With continued shell lines joined."""
    paths = [*checkout.glob("README*.md"), checkout / "CONTRIBUTING.md", *checkout.glob("docs/**/*.md")]
    return {path: path.read_text().replace("\\\n", "") for path in paths}


def test_every_command_shown_parses(pages):
    lines = [line for text in pages.values() for line in re.findall(r"^(?:pangu-dialogue|deepspeed) .*", text, re.M)]
    assert len(lines) > 15
    for line in lines:
        program, *words = shlex.split(line, comments=True)
        if program == "deepspeed" or words[0] == "train":
            recipe = words[words.index("--config") + 1] if "--config" in words else "tiny"
            overrides = [word for word in words if "=" in word and not word.startswith("--")]
            load_run_config("tiny" if recipe.endswith(".yaml") else recipe, overrides)
        if program == "pangu-dialogue":
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context(line, words)


def anchors(path):
    """The ids that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading(pages):
    broken = []
    for path, text in pages.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {file}#{anchor}")
    assert broken == []


def test_every_setting_is_documented(checkout):
    config = RunConfig(output_dir="run").model_dump()
    keys = [f"{name}.{key}" for name, section in config.items() if isinstance(section, dict) for key in section]
    rule_settings = {key for rule in Rules().model_dump().values() for key in rule} - {"enabled", "builtin"}
    after_seed = (options := list(DecodingOptions.model_fields)).index("seed") + 1
    for page, names in {
        "training": [
            *(key for key in keys if not key.startswith(("watchdog.", "rating.", "collectives."))),
            *PACKAGED_RECIPES,
        ],
        "collectives": [key for key in keys if key.startswith("collectives.")],
        "replies": [
            *(key for key in keys if key.startswith("rating.")),
            *SafetyConfig.model_fields,
            *options[after_seed:],
        ],
        "watchdogs": [key for key in keys if key.startswith("watchdog.")],
        "cleaning": [*Rules.model_fields, *rule_settings],
        "corpora": FORMAT_NAMES,
        "serving": [*PRESETS, *options[:after_seed]],
    }.items():
        text = (checkout / "docs" / f"{page}.md").read_text()
        assert [name for name in names if f"`{name}`" not in text] == []


def test_rules_file_shown_loads(checkout, write):
    example = re.search(r"```yaml\n(.*?)```", (checkout / "docs/cleaning.md").read_text(), re.S)[1]
    assert not load_rules(str(write("rules.yaml", example))).phone.enabled


def test_safety_file_shown_loads(checkout, write):
    example = re.search(r"```yaml\n(.*?)```", (checkout / "docs/replies.md").read_text(), re.S)[1]
    assert load_safety_check(write("safety.yaml", example)).fallback_for("友商的是不是更好") == "这个我不便评价。"


def test_stages_shown_load(checkout, write):
    example = re.search(r"```yaml\n(.*?)```", (checkout / "docs/stages.md").read_text(), re.S)[1]
    assert list(load_run_config(str(write("stages.yaml", example))).stages) == ["prose", "lccc", "kdconv"]
