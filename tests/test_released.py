"""What a release has written goes on opening. The runs are resumed in tests/train/test_released_runs.py."""

import json

import pytest

from pangu_dialogue import Chatbot
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.eval.rating.store import Store
from pangu_dialogue.model.chat.tasks import gather
from pangu_dialogue.model.io.lineage import read_lineage, recorded_selection, without_paths


@pytest.fixture
def first(released):
    return released / "version-1"


def test_clean_corpus_opens_whole(first):
    report = json.loads((first / "corpus/report.json").read_text())
    corpus = Input(first / "corpus")
    splits = {"train": corpus.for_training(), "valid": corpus.for_validation(), "test": corpus.for_evaluation()}
    for split, records in splits.items():
        written = [json.loads(line) for line in (first / f"corpus/{split}/part-00000.jsonl").open()]
        assert [list(each.turns) for each in records] == [each["turns"] for each in written]
        assert len(written) == report["written"][split]


def test_model_gives_the_replies_and_probabilities_that_it_gave(first):
    chatbot = Chatbot.load(first / "run/model")
    for said, reply, log_probability in json.loads((first / "expected.json").read_text())["replies"]:
        assert chatbot.reply([said], decoding="ranked") == reply
        (logprobs,) = gather(chatbot.engine, [chatbot.score_reply(Conversation.from_turns([said]), reply)])
        assert sum(logprobs) == pytest.approx(log_probability, abs=0.01)


def test_model_still_finds_its_data(first, monkeypatch):
    monkeypatch.chdir(first)
    (stage,) = read_lineage("run/model")
    assert [len(list(recorded_selection(entry))) for entry in (*stage["data"], *stage["valid"])] == [30, 6]


def test_model_that_builds_on_an_old_one_does_not_inherit_its_paths(released):
    lineage = read_lineage(str(released / "version-1-runs/tuned"))
    assert "/srv/bot" in json.dumps(lineage) and "/srv" not in json.dumps(without_paths(lineage))


def test_tuned_model_keeps_its_preset_and_retrieves_from_its_copied_corpus(released):
    samples = released / "version-1-runs"
    chatbot = Chatbot.load(samples / "tuned")
    preset = chatbot.presets["ranked"]
    assert json.loads((samples / "expected.json").read_text())["tuned_options"].items() <= preset.model_dump().items()
    question, answer = next(iter(Input(samples / "data/faq.csv").for_training())).turns
    assert chatbot.reply([question], decoding=preset.but(similarity_weight=1000)) == answer


def test_preset_with_an_option_that_is_unknown_here_still_loads(released, capfd):
    path = released / "version-1-runs/tuned/ranked.json"
    manifest = json.loads(path.read_text())
    manifest["options"]["min_p"] = 0.1
    path.write_text(json.dumps(manifest))
    assert Chatbot.load(path.parent).presets["ranked"].retrieved == 4 and "min_p" in capfd.readouterr().err


def test_ratings_open_whole(first, cli):
    expected = json.loads((first / "expected.json").read_text())["ratings"]
    _, ratings = Store(first / "ratings", create=False).contents()
    assert [[each.task, each.rater, each.answers] for each in ratings] == expected
    assert cli("eval", "ratings", first / "ratings").status == 0


def test_fingerprints_that_runs_store_never_change(released):
    """If this fails, no stored run resumes. Give the new kind another prefix, and keep this one for `matches`."""
    selection = Input(released / "version-1-runs/data/roles.jsonl").for_training()
    assert selection.matches("2:496a5703093b5b0fc7fbd69d7ddb3799")
