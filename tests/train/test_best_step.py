"""Runs that overfit, on real ranks: which step they keep, export and stop at."""

import json
import shutil

import pytest

from pangu_dialogue import DecodingOptions, PanguDialogueError
from pangu_dialogue.model.io.lineage import read_lineage
from pangu_dialogue.model.io.presets import presets_of
from pangu_dialogue.train.backend.best_step import BestStep

OVERFITTING = ("train.valid_every_steps=4", "train.warmup_steps=2", "train.sample_replies=0", "checkpoint.keep=1")


@pytest.fixture
def settings(write, starter_dialogues):
    train, valid = (
        write(f"{name}.jsonl", [each.turns for each in starter_dialogues[own]])
        for name, own in (("few", slice(12)), ("others", slice(12, 24)))
    )
    return (f"data.train={train}", f"data.valid={valid}", *OVERFITTING, "train.patience=2", "train.export=best")


def validations(run):
    return {line["step"]: line["valid_loss"] for line in run.lines("metrics") if "valid_loss" in line}


def steps_kept(run):
    return sorted(int(path.name[5:]) for path in run.path.glob("checkpoints/step-*"))


def loss_of_export(one_rank, new_run, run, settings):
    return one_rank.train(new_run(), *settings, f"init_from={run.path}", "train.max_steps=1").lines("events")[0][
        "valid_loss"
    ]


def test_run_stops_early_and_exports_its_best_step(one_rank, two_ranks, new_run, settings):
    run = two_ranks.train(new_run(), *settings, "train.zero_stage=3")
    losses = validations(run)
    best, last = min(losses, key=losses.get), max(losses)
    assert last == best + 8 < 60 and steps_kept(run) == [best, last]
    assert "Stopping early" in run.said and f"Exported step {best}, which has the lowest" in run.said
    assert {"steps": last, "exported_step": best}.items() <= read_lineage(str(run.path / "model"))[-1].items()
    assert loss_of_export(one_rank, new_run, run, settings) == pytest.approx(losses[best], abs=1e-4)

    assert "train.patience to go on" in one_rank.train(run, *settings, "train.max_steps=99").said
    assert f"Exported step {last}, the last. Step {best}" in one_rank.train(run, *settings, "train.export=last").said
    assert loss_of_export(one_rank, new_run, run, settings) == pytest.approx(losses[last], abs=1e-4)
    shutil.rmtree(run.path / f"checkpoints/step-{best:07d}")
    assert "missing or damaged" in one_rank.train(run, *settings).said


def test_interrupted_run_makes_the_same_choices(one_rank, new_run, settings):
    unbroken, run = one_rank.train(new_run(), *settings, "checkpoint.every_steps=1", "checkpoint.keep=3"), new_run()
    last = max(validations(unbroken))
    shutil.copytree(unbroken.path, run.path, ignore=shutil.ignore_patterns("model", f"step-{last:07d}"))
    one_rank.train(run, *settings)
    assert run.losses() == unbroken.losses()
    assert all(weights.equal(unbroken.weights()[name]) for name, weights in run.weights().items())


def test_finetuning_that_only_harms_exports_the_starting_model(one_rank, model_folder, run, settings):
    from safetensors.torch import load_file

    one_rank.train(run, *settings, f"init_from={model_folder}", "train.learning_rate=0.5")
    assert "Exported step 0, the starting model as it was" in run.said
    start = load_file(model_folder / "model.safetensors")
    assert all(weights.equal(start[name]) for name, weights in run.weights().items())


def test_losses_on_other_validation_data_are_not_compared(one_rank, run, settings):
    last = max(validations(one_rank.train(run, *settings)))
    one_rank.train(run, *settings, "train.valid_tokens=128", f"train.max_steps={last + 1}")
    assert f"Exported step {last + 1}, the last, which has the lowest" in run.said


def test_a_last_step_that_max_epochs_cuts_short_still_updates(one_rank, new_run, settings):
    short = (*settings, "train.max_epochs=1", "train.batch_tokens=4096", "train.warmup_steps=1")
    whole, accumulated = (
        one_rank.train(new_run(), *short, f"train.micro_batch_tokens={size}") for size in (4096, 1024)
    )
    assert len(whole.losses()) == 1
    assert accumulated.losses("valid_loss") == pytest.approx(whole.losses("valid_loss"), abs=1e-4)


def test_a_loss_that_is_not_finite_is_never_the_best():
    assert BestStep(0).after(1, float("nan")).after(2, 3.0).after(3, None).after(4, 3.0) == BestStep(0, 2, 3.0, 1)


def test_a_recipes_decoding_is_the_default_of_its_model_and_of_those_finetuned_from_it(one_rank, new_run, settings):
    short = (*settings, "train.max_steps=1")
    run = one_rank.train(new_run(), *short)
    with pytest.raises(PanguDialogueError, match="num_beam"):
        one_rank.train(run, *short, "decoding={num_beam: 3}")
    one_rank.train(run, *short, "decoding={num_beams: 3}")
    for each in (run, one_rank.train(new_run(), *short, f"init_from={run.path}")):
        assert presets_of(str(each.path / "model"))["chat"] == DecodingOptions(num_beams=3)
        assert json.loads((each.path / "model/generation_config.json").read_text())["num_beams"] == 3
