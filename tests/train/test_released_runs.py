"""Runs that a release began resume as they began. tests/released/README.md says how each sample was made."""

import json
import shutil

import pytest

from pangu_dialogue import Chatbot, PanguDialogueError
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.model.io.lineage import read_lineage
from pangu_dialogue.train.data.plan import DataPlan
from pangu_dialogue.train.recipes import load_run_config
from pangu_dialogue.train.run.folder import RUN
from pangu_dialogue.train.run.identity import identity_of

# What was typed after --config small.yaml. None of these names a default that has changed since.
COMMANDS = {
    "array": "data.train={0}/data/array.json",
    "roles": "data.train={0}/data/roles.jsonl tokenizer.speaker_tokens=true data.knowledge_share=0.3 "
    "data.knowledge_swaps=1 rating.self_labelled_share=0.2",
    "finetune": "init_from={0}/tuned data.train=[{0}/data/faq.csv,{0}/data/labelled.txt] data.loss_turns=assistant "
    "data.earlier={0}/data/array.json data.replay_share=0.2 rating.ratings={0}/ratings rating.labelled_by=model",
}
FIRST_RUN = (
    *("model.width=16", "model.heads=2", "tokenizer.vocab_size=900", "rating.self_labelled_share=0.1"),
    *("train.max_steps=150", "train.learning_rate=0.02", "train.precision=auto"),
)


@pytest.fixture
def samples(released):
    return released / "version-1-runs"


@pytest.fixture
def resume(one_rank, samples, run):
    def resume(name, *changes):
        if not run.path.exists():
            shutil.copytree(samples / name, run.path)
        run.settings = COMMANDS[name].format(samples).split()
        return one_rank.train(run, *changes, recipe=samples / "small.yaml")

    return resume


def losses(path):
    lines = map(json.loads, (path / "metrics.jsonl").open())
    return [value for line in lines for key, value in line.items() if "loss" in key]


@pytest.mark.parametrize("name", COMMANDS)
def test_interrupted_run_resumes_to_the_losses_that_it_would_have_had(resume, samples, name):
    run = resume(name)
    assert "Resuming after step 12" in run.said and " was " not in run.said
    assert losses(run.path) == pytest.approx(losses(samples / name), abs=1e-3)

    # By now run.json is of the present version, and still knows how the run began.
    shutil.rmtree(run.path / "model")
    shutil.rmtree(run.path / "checkpoints/step-0000024")
    assert losses(resume(name).path) == pytest.approx(losses(samples / name), abs=1e-3)


def prompt_of(run):
    chat_format = Chatbot.load(run.path).chat_format
    return chat_format.tokenizer.decode(chat_format.prompt(Conversation.from_turns(["你好"])).ids)


def test_speaker_tokens_stay_with_the_run_and_the_model_that_have_them(one_rank, samples, run, new_run):
    shutil.copytree(samples / "roles", run.path)
    run.settings = COMMANDS["roles"].format(samples).replace("tokenizer.speaker_tokens=true", "").split()
    one_rank.train(run, recipe=samples / "small.yaml")
    assert losses(run.path) == pytest.approx(losses(samples / "roles"), abs=1e-3)
    finetuned = one_rank.train(new_run(), f"init_from={run.path}", "train.max_steps=1")
    assert prompt_of(run) == prompt_of(finetuned) == "<speaker1>你好<sep><speaker2>"

    fresh = one_rank.train(new_run(), "tokenizer.speaker_tokens=true", "train.max_steps=1")
    assert prompt_of(fresh) == "你好<sep>" and "is ignored" in fresh.said


def test_old_run_still_refuses_other_data(resume, samples):
    with (samples / "data/faq.csv").open("a") as faq:
        faq.write("几点上班,九点\n")
    with pytest.raises(PanguDialogueError, match="other data"):
        resume("finetune")


def test_run_on_a_clean_corpus_resumes_to_the_losses_that_it_had(one_rank, released, run):
    shutil.copytree(released / "version-1/run", run.path, ignore=shutil.ignore_patterns("model"))
    before = run.losses()
    assert (
        "Resuming after step 140" in one_rank.train(run, *FIRST_RUN, f"data.train={released / 'version-1/corpus'}").said
    )
    assert run.losses() == pytest.approx(before, abs=1e-3)


def test_finished_run_resumes_and_keeps_its_tuned_model(one_rank, released, run):
    shutil.copytree(released / "version-1/run", run.path)
    settings, before = (*FIRST_RUN, f"data.train={released / 'version-1/corpus'}"), run.losses()
    with pytest.raises(PanguDialogueError, match=r"finished with train\.learning_rate=0\.02"):
        one_rank.train(run, *settings, "train.learning_rate=0.5")
    said = one_rank.train(run, *settings, "data.loss_turns=auto").said
    assert "already finished" in said and "data.loss_turns is all" in said

    assert "Resuming after step 140" in one_rank.train(run, *settings, "train.max_steps=151").said
    assert run.losses()[:141] == pytest.approx(before[:141], abs=1e-3)
    assert (run.path / "model-step-150/ranked.json").exists() and read_lineage(str(run.path / "model"))[-1][
        "steps"
    ] == 151


def test_every_key_of_the_identity_is_known_to_migrated_runs(samples):
    config = load_run_config()
    for name in COMMANDS:
        stored = RUN.read_manifest(samples / name)["identity"]
        assert stored.keys() == identity_of(config, DataPlan.of(config.data), None).keys()


def test_new_run_replays_an_old_models_data_without_the_users_turns(released, monkeypatch):
    monkeypatch.chdir(released / "version-1")
    plan = DataPlan.of(load_run_config("tiny", ["data.replay_share=0.2"]).data, read_lineage("run/model"))
    assert [(stage.name, stage.replies) for stage in plan.replayed] == [("corpus", "auto")]
