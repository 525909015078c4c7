"""A part of train.py: how much sooner our recipe reaches the loss that the Trainer's reaches in one epoch."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from recipe import DIALOGUES, RECIPE, measure, on_one_core, write_corpus

from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.model.tokenization.training import train_tokenizer
from pangu_dialogue.train.recipes import load_run_config

PEER = Path(__file__).with_name("trainer_peer.py")
# The Trainer's learning rate, tokens a step, batching and warm-up steps. The one that does best against us counts.
PEER_RATES = (1e-3, 2e-3, 4e-3, 8e-3)
PEER_TRIALS = (
    *((rate, 1024, "packed", 220) for rate in PEER_RATES),
    *((4e-3, 1024, "packed", warmup) for warmup in (120, 320)),
    (2e-3, 512, "packed", 440),
    (4e-3, 1024, "grouped", 220),
)
# Each is a whole run with its own schedule. A loss above the shortest one's is given that run's time.
OUR_EPOCHS = (0.2, 0.3, 0.45, 0.65)
OUR_CHANGES = {
    "train.batch_tokens": 1536,
    "train.learning_rate": 6e-3,
    "train.warmup_steps": 0,
    "train.decay_share": 0.3,
}


def time_to_loss(data: Path, folder: Path) -> dict[str, Any]:
    train, valid = write_corpus(data, folder, DIALOGUES)
    train_tokenizer(Input(train).for_training(), folder / "tokenizer", RECIPE["tokenizer.vocab_size"])
    shared = {"tokenizer.path": str(folder / "tokenizer"), "data.loss_turns": "whole"}

    def trainer_run(rate: float, batch: int, batching: str, warmup: int) -> dict[str, float]:
        own = {"data.train": str(train), "train.learning_rate": rate, "train.batch_tokens": batch}
        settings = RECIPE | shared | own | {"train.warmup_steps": warmup}
        run = folder / f"trainer-{rate}-{batch}-{batching}-{warmup}"
        config = load_run_config("tiny", [f"{key}={json.dumps(value)}" for key, value in settings.items()])
        (file := Path(f"{run}.yaml")).write_text(config.to_yaml())
        return on_one_core([sys.executable, PEER, file, run, batching, "1", "eager"], run, valid)

    def our_run(epochs: float) -> dict[str, float]:
        return measure(folder / f"ours-{epochs}", train, valid, shared | OUR_CHANGES | {"train.max_epochs": epochs})

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as cores:
        theirs = list(cores.map(lambda trial: trainer_run(*trial), PEER_TRIALS))
        ours = list(cores.map(our_run, OUR_EPOCHS))
    trials = {"-".join(map(str, trial)): result for trial, result in zip(PEER_TRIALS, theirs, strict=True)}
    their_losses = [each["loss_per_character"] for each in theirs]
    if np.argmin(their_losses[: len(PEER_RATES)]) in (0, len(PEER_RATES) - 1):
        sys.exit(f"The Trainer's best learning rate is at an end of those tried. Widen PEER_RATES: {trials}")
    if ours[-1]["loss_per_character"] > min(their_losses):
        sys.exit(f"Our recipe did not reach the Trainer's loss: {ours} against {trials}.")
    losses, seconds = ([each[key] for each in reversed(ours)] for key in ("loss_per_character", "seconds"))
    # Between two runs, the loss is taken to fall with the logarithm of the time.
    ratios = [
        each["seconds"] / float(np.exp(np.interp(each["loss_per_character"], losses, np.log(seconds))))
        for each in trials.values()
    ]
    return {"trainer": trials, "ours": ours, "ratio": round(min(ratios), 3)}
