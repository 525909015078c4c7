import json
import random
import shutil

import pytest

from pangu_dialogue import Chatbot, PanguDialogueError
from pangu_dialogue.model.io.lineage import read_lineage
from pangu_dialogue.train.run.loss_plot import validation_curves


@pytest.fixture
def recipe(write):
    """Prose that counts up, then dialogue that counts down."""
    rng = random.Random(0)

    def counting(digits):
        return (digits * 6)[rng.randrange(10) :][: rng.randrange(10, 40)]

    prose = write("prose.jsonl", [{"text": counting("0123456789")} for _ in range(300)])
    chat = write("chat.jsonl", [["吗", counting("9876543210")] for _ in range(300)])

    def recipe(replay_share, **later):
        stages = {"prose": {"data": {"train": str(prose)}}}
        stages["chat"] = {"data": {"train": str(chat), "replay_share": replay_share}}
        return write("stages.yaml", json.dumps({"base": "tiny", "stages": stages | later}))

    return recipe


SHORT = ("train.max_steps=30", "train.sample_replies=0", "data.holdout=0.1", "tokenizer.vocab_size=512")


def test_replay_prevents_the_forgetting_that_validation_shows(one_rank, new_run, recipe):
    plain, replaying = (one_rank.train(new_run(), *SHORT, recipe=recipe(share)) for share in (0, 0.3))
    learnt = plain.stage("prose").losses("valid_loss")[-1]
    assert plain.stage("chat").lines("events")[0]["earlier_valid_loss/prose"] == pytest.approx(learnt, abs=1e-5)
    forgotten, kept = (run.stage("chat").losses("earlier_valid_loss/prose")[-1] for run in (plain, replaying))
    assert forgotten > learnt + 1 and kept < forgotten - 1
    assert plain.stage("chat").losses("learning_rate") == plain.stage("prose").losses("learning_rate")
    curves = validation_curves([plain.stage(name).path for name in ("prose", "chat")])
    assert {name: [step for step, _ in points] for name, points in curves.items()} == {
        "prose": [30, 30, 60],
        "chat": [30, 60],
    }


def test_stage_added_later_is_the_only_one_trained(two_ranks, run, recipe):
    two_ranks.train(run, *SHORT, "train.max_steps=3", recipe=recipe(0))
    shutil.rmtree(run.stage("prose").path / "checkpoints")
    more = {"lora": {"rank": 2}, "data": {"replay_share": 0.2}}
    two_ranks.train(run, *SHORT, "train.max_steps=3", recipe=recipe(0, more=more))
    assert run.said.count("already finished") == 2 and "replay earlier data: prose, chat" in run.said
    assert [stage["name"] for stage in read_lineage(str(run.path / "model"))] == ["prose", "chat", "more"]
    chat_format = Chatbot.load(run.path).chat_format
    # The tokenizer was trained on the second stage's characters too.
    assert len(chat_format.tokenizer.encode("吗")) == 1


def test_config_of_a_run_in_stages_holds_only_settings_that_were_accepted(one_rank, run, recipe):
    settings, config = (*SHORT, "train.max_steps=2"), run.path / "config.yaml"
    one_rank.train(run, *settings, recipe=recipe(0))
    before = config.read_text()
    with pytest.raises(PanguDialogueError, match=r"finished with .* stages\.NAME\.train\.learning_rate"):
        one_rank.train(run, *settings, "train.learning_rate=0.5", recipe=recipe(0))
    assert config.read_text() == before

    wild = ("stages.wild.train.learning_rate=1e30", "stages.wild.train.max_steps=9")
    with pytest.raises(PanguDialogueError, match="diverged"):
        one_rank.train(run, *settings, *wild, recipe=recipe(0, wild={}))
    assert "wild" in config.read_text()

    run.path.chmod(0o555)
    with pytest.raises(PanguDialogueError, match="read-only"):
        one_rank.train(run, *settings, recipe=recipe(0))


def test_wrong_path_in_the_last_stage_is_found_before_the_first(one_rank, run, recipe):
    with pytest.raises(PanguDialogueError, match=r"absent\.jsonl"):
        one_rank.train(run, recipe=recipe(0, more={"data": {"train": "absent.jsonl"}}))
    assert not run.path.exists()


def test_runs_with_and_without_stages_do_not_share_a_folder(one_rank, finished_run, recipe):
    with pytest.raises(PanguDialogueError, match="holds a run without stages"):
        one_rank.train(type(finished_run)(finished_run.path), recipe=recipe(0))
