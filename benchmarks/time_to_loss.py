"""A part of train.py: how much sooner our recipe reaches the loss that the Trainer's reaches in one epoch."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from recipe import DIALOGUES, RECIPE, measure, on_one_core, write_corpus

from pangu_dialogue.data_pipeline.reading.inputs import Input
from pangu_dialogue.model.tokenizer_training import train_tokenizer
from pangu_dialogue.train.recipes import load_run_config

PEER = Path(__file__).with_name("trainer_peer.py")
# The Trainer's learning rate, tokens a step and batching. The one that comes out best against us counts.
PEER_TRIALS = ((1e-3, 1024, "grouped"), (2e-3, 1024, "packed"), (4e-3, 1024, "grouped"))
# Each is a whole run with its own schedule, and their losses must lie on both sides of the Trainer's.
OUR_EPOCHS = (0.3, 0.5, 0.75, 1.0)
OUR_CHANGES = {"train.batch_tokens": 1024, "train.learning_rate": 4e-3}


def time_to_loss(data: Path, folder: Path) -> dict[str, Any]:
    train, valid = write_corpus(data, folder, DIALOGUES)
    train_tokenizer(Input(train).for_training(), folder / "tokenizer", RECIPE["tokenizer.vocab_size"])
    shared, trials = {"tokenizer.path": str(folder / "tokenizer"), "data.loss_turns": "whole"}, {}
    for rate, batch, batching in PEER_TRIALS:
        own = {"data.train": str(train), "train.learning_rate": rate, "train.batch_tokens": batch}
        settings = RECIPE | shared | own | {"train.warmup_steps": 40_000 // batch}
        config, run = folder / "peer.yaml", folder / f"trainer-{rate}-{batch}-{batching}"
        config.write_text(load_run_config("tiny", [f"{k}={json.dumps(v)}" for k, v in settings.items()]).to_yaml())
        trials[run.name] = on_one_core([sys.executable, PEER, config, run, batching, "1", "eager"], run, valid)
    target, ours = min(trials.values(), key=lambda each: each["loss_per_character"]), []
    for epochs in OUR_EPOCHS:
        ours.append(
            measure(folder / f"ours-{epochs}", train, valid, shared | OUR_CHANGES | {"train.max_epochs": epochs})
        )
        if ours[-1]["loss_per_character"] <= target["loss_per_character"]:
            break
    else:
        sys.exit(f"Our recipe did not reach the Trainer's loss: {ours[-1]} against {target}.")
    losses, seconds = ([each[key] for each in reversed(ours)] for key in ("loss_per_character", "seconds"))
    # Between two runs, the loss is taken to fall with the logarithm of the time.
    ratios = [
        each["seconds"] / float(np.exp(np.interp(each["loss_per_character"], losses, np.log(seconds))))
        for each in trials.values()
    ]
    return {"trainer": trials, "ours": ours, "ratio": round(min(ratios), 3)}
