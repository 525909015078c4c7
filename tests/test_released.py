"""What a release has offered or written goes on working. Add to tests/released, and never change what is there."""

import inspect
import json
from dataclasses import fields

import pytest
import typer

import pangu_dialogue
from pangu_dialogue import Chatbot, Reply
from pangu_dialogue.cli import app
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.reading.formats import FORMAT_NAMES
from pangu_dialogue.data_pipeline.reading.inputs import Input
from pangu_dialogue.eval.rating.store import Store
from pangu_dialogue.model.options import PRESETS, DecodingOptions
from pangu_dialogue.model.replies.safety import SafetyConfig
from pangu_dialogue.serve.schema import ChatCompletion, ChatRequest
from pangu_dialogue.settings import dotted_keys
from pangu_dialogue.train.recipes import PACKAGED_RECIPES
from pangu_dialogue.train.run_config import RunConfig


def commands(command, name):
    yield name, [flag for each in command.params for flag in each.opts + each.secondary_opts if flag.startswith("-")]
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def interface():
    settings = (RunConfig, Rules, SafetyConfig, DecodingOptions, ChatRequest, ChatCompletion)
    methods = (Chatbot.load, Chatbot.reply, Chatbot.respond)
    return {
        **dict(commands(typer.main.get_command(app), "pangu-dialogue")),
        **{each.__name__: dotted_keys(each) for each in settings},
        **{each.__qualname__: list(inspect.signature(each).parameters) for each in methods},
        "pangu_dialogue": pangu_dialogue.__all__,
        "Reply": [each.name for each in fields(Reply)],
        "presets": list(PRESETS),
        "recipes": list(PACKAGED_RECIPES),
        "formats": list(FORMAT_NAMES),
    }


def test_no_name_is_withdrawn_and_none_is_offered_unlisted(checkout):
    listed = (line.split(":") for line in (checkout / "tests/released/interface.txt").read_text().splitlines())
    assert {name: set(own) for name, own in interface().items()} == {name: set(own.split()) for name, own in listed}


def test_clean_corpus_opens_whole(released):
    report = json.loads((released / "corpus/report.json").read_text())
    corpus = Input(released / "corpus")
    splits = {"train": corpus.for_training(), "valid": corpus.for_validation(), "test": corpus.for_evaluation()}
    for split, records in splits.items():
        written = [json.loads(line) for line in (released / f"corpus/{split}/part-00000.jsonl").open()]
        assert [list(each.turns) for each in records] == [each["turns"] for each in written]
        assert len(written) == report["written"][split]


def test_model_gives_the_replies_and_probabilities_that_it_gave(released):
    chatbot = Chatbot.load(released / "run/model")
    for said, reply, log_probability in json.loads((released / "expected.json").read_text())["replies"]:
        assert chatbot.reply([said], decoding="ranked") == reply
        chatbot.engine.finish(jobs := chatbot.scorings(Conversation.from_turns([said]), reply))
        assert sum(jobs[0].log_probabilities) == pytest.approx(log_probability, abs=0.01)


def test_ratings_open_whole(released, cli):
    expected = json.loads((released / "expected.json").read_text())["ratings"]
    _, ratings = Store(released / "ratings", create=False).contents()
    assert [[each.task, each.rater, each.answers] for each in ratings] == expected
    assert cli("eval", "ratings", released / "ratings").status == 0
