"""The packaged model, and the corpus that it was trained on."""

import io
import re
import shutil
import sys

import pytest

from pangu_dialogue import Chatbot
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import CONTRASTS_CORPUS, EVERYDAY_CORPUS, STARTER_CORPUS
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.eval.data.openers import read_openers
from pangu_dialogue.model.io.folder import locate_model
from pangu_dialogue.model.io.packaged import BUILTIN_FOLDER
from pangu_dialogue.serve.terminal import MODEL_LABEL, USER_LABEL
from pangu_dialogue.train.data.plan import DataPlan
from pangu_dialogue.train.recipes import load_run_config

pytestmark = pytest.mark.xdist_group("builtin")


@pytest.fixture(scope="module")
def builtin():
    return Chatbot.load()


def test_folder_is_small_and_holds_no_replies_or_paths():
    files = list(BUILTIN_FOLDER.iterdir())
    assert sum(file.stat().st_size for file in files) <= 20_000_000
    assert not [file for file in files if file.suffix == ".jsonl" or b'"path"' in file.read_bytes()]


@pytest.mark.parametrize("greeting", ["你好", "您好！", "在吗", "早上好", "嗨", "晚安"])
def test_a_greeting_gets_a_short_generated_reply_and_no_therapy(builtin, greeting):
    for seed in range(3):
        reply = builtin.respond([greeting], decoding=builtin.presets["chat"].but(seed=seed))
        assert (reply.source, reply.finish_reason) == ("generated", "stop") and 2 <= len(reply.text) <= 25
        assert not any(word in reply.text for word in ("求助者", "咨询", "心理", "情绪", "困扰", "感受"))


def test_chat_needs_no_model_and_a_folder_of_that_name_comes_first(cli, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("eval", "tune", "builtin").fails_with("tune the copy")
    shutil.copytree(model_folder, "builtin")
    assert locate_model("builtin") == "builtin"
    (tmp_path / "builtin/config.json").write_text("")
    monkeypatch.setattr(sys, "stdin", io.StringIO("你好\n"))
    assert (chat := cli("chat")).status == 0 and chat.out.strip()


def test_finetuning_finds_the_everyday_corpus_and_misses_nothing():
    from pangu_dialogue.model.io.lineage import read_lineage

    plan = DataPlan.of(
        load_run_config("base-finetune", ["data.replay_share=0.2"]).data, read_lineage(str(BUILTIN_FOLDER))
    )
    assert [part.selection.input.path for stage in plan.replayed for part in stage.train] == [EVERYDAY_CORPUS]
    assert plan.warnings == []


@pytest.mark.parametrize("corpus", [EVERYDAY_CORPUS, CONTRASTS_CORPUS], ids=lambda corpus: corpus.name)
def test_training_corpus_holds_no_opener_of_a_benchmark(corpus):
    openers = [
        *(each.text for each in read_openers(None)),
        *(each.turns[0] for each in Input(STARTER_CORPUS).for_evaluation()),
    ]
    turns = {match_key(turn) for dialogue in Input(corpus).for_training() for turn in dialogue.turns}
    assert len(turns) > 100_000 and not turns.intersection(map(match_key, openers))


def test_finetuning_learns_characters_that_the_model_never_saw(one_rank, run, write, builtin):
    answer = "他叫𠮷田彧🦜"
    assert len(builtin.chat_format.encode("𠮷")) == 4
    run.settings = [f"data.train={write('faq.jsonl', [['店长叫什么', answer]])}"]
    few = ("train.max_epochs=null", "train.max_steps=40", "train.batch_tokens=256", "train.learning_rate=3e-3")
    one_rank.train(
        run, *few, "train.valid_tokens=256", "train.sample_replies=0", "data.replay_share=0", recipe="base-finetune"
    )
    assert Chatbot.load(run.path).reply(["店长叫什么"], decoding="greedy") == answer


def test_readme_conversation_is_what_chat_says(cli, checkout, monkeypatch):
    shown = (checkout / "README.md").read_text()
    asked, answered = (re.findall(f"^{label}(.*)", shown, re.M) for label in (USER_LABEL, MODEL_LABEL))
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(asked)))
    assert len(answered) >= 3 and cli("chat").out.splitlines() == answered
