"""The corruption watchdog on two real ranks, with a fault planted in rank 1."""

import pytest

PLANT_FAULT = """
import torch
from pangu_dialogue.train.backend import probes
from pangu_dialogue.train.watchdogs.corruption.watch import CorruptionWatchdog

def flip_a_bit(embeddings):
    embeddings.weight.data.view(-1).view(torch.uint8)[0] ^= 1

def change_the_canary(embeddings):
    patch.setattr(probes, "canary_result", lambda *arguments, real=probes.canary_result: real(*arguments) * 1.01)

def spoil_the_next_gradient(embeddings):
    def once(module, inputs, output):
        hook.remove()
        output.register_hook(lambda gradient: gradient * 2)  # Too little for a spike.
    hook = embeddings.register_forward_hook(once)

def after_update(watchdog, step, real=CorruptionWatchdog.after_update):
    is_due, embeddings = (job.rank.index, step) == (1, 3), watchdog._engine.objective.network.get_input_embeddings()
    if is_due and WHEN == "in the update":
        globals()[FAULT](embeddings)
    metrics = real(watchdog, step)
    if is_due and WHEN == "after the update":
        globals()[FAULT](embeddings)
    return metrics

patch.setattr(CorruptionWatchdog, "after_update", after_update)
"""
SHORT = ("train.max_steps=6", "train.sample_replies=0", "checkpoint.every_steps=2")


@pytest.mark.parametrize(
    ("fault", "when", "cause", "rank", "words"),
    [
        ("flip_a_bit", "after the update", "weights", 1, "changed between two updates"),
        # Of two replicas that differ, neither can be blamed.
        ("flip_a_bit", "in the update", "replicas", None, "weights differ"),
        ("change_the_canary", "after the update", "canary", 1, "no longer gets its own result"),
        ("spoil_the_next_gradient", "after the update", "passing", 1, "twice, with two results"),
    ],
)
def test_fault_raises_its_alarm_and_reaches_no_checkpoint(two_ranks, run, fault, when, cause, rank, words):
    setup = f"FAULT, WHEN = {fault!r}, {when!r}\n{PLANT_FAULT}"
    two_ranks.train(run, *SHORT, "watchdog.recompute_every_steps=2", setup=setup)
    alarm = run.lines("events")[-1]
    assert (alarm["kind"], alarm.get("cause"), alarm["rank"], alarm["step"]) == ("corruption", cause, rank, 4)
    assert words in alarm["message"] and run.status == 3
    assert [int(path.name.removeprefix("step-")) for path in run.path.glob("checkpoints/step-*")] == [2]
