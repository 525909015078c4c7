"""Ablations of the CPU recipe: each changes one setting, and trains for one epoch of the same text on one core."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from runs import PROGRAM, lines, train_command
from varied_corpus import add_common_arguments

from pangu_dialogue import configs
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import to_line
from pangu_dialogue.model.io.folder import load_network, load_tokenizer
from pangu_dialogue.model.loss import token_nats
from pangu_dialogue.model.tokenization.chat_format import ChatFormat

CONTEXT_TOKENS, DIALOGUES, NEVER = 256, 3500, 10**9
RECIPE = {
    "tokenizer.vocab_size": 4000,
    "model.layers": 4,
    "model.width": 192,
    "model.heads": 6,
    "model.context_tokens": CONTEXT_TOKENS,
    "model.dropout": 0,
    "data.loss_turns": "all",
    "data.holdout": 0,
    "train.optimizer": "muon",
    "train.schedule": "wsd",
    "train.learning_rate": 6e-3,
    "train.warmup_steps": 10,
    "train.batch_tokens": 2048,
    "train.max_steps": NEVER,
    "train.max_epochs": 1,
    "train.sample_replies": 0,
    "train.valid_every_steps": NEVER,
    "checkpoint.every_steps": NEVER,
}
ABLATIONS: dict[str, dict[str, Any]] = {
    "recipe": {},
    "adamw": {"train.optimizer": "adamw", "train.learning_rate": 3e-3},
    "adamw_same_rate": {"train.optimizer": "adamw"},
    "half_rate": {"train.learning_rate": 3e-3},
    "double_rate": {"train.learning_rate": 1.2e-2},
    "cosine": {"train.schedule": "cosine"},
    "batch_1024": {"train.batch_tokens": 1024},
    "batch_4096": {"train.batch_tokens": 4096},
    "dropout": {"model.dropout": 0.1},
    "deep": {"model.layers": 8, "model.width": 128, "model.heads": 4},
    "wide": {"model.layers": 3, "model.width": 256, "model.heads": 4},
    "vocab_8000": {"tokenizer.vocab_size": 8000},
    "loss_on_first_turn": {"data.loss_turns": "whole"},
    "starts_copying": {"model.starts_copying": True},
}


def write_corpus(data: Path, folder: Path, dialogues: int) -> tuple[Path, Path]:
    """A file to train on and one to validate on, from SmileChat as the recipe `base` cleans it."""
    rules, clean = Path(configs.__file__).with_name("base-rules.yml"), folder / "clean"
    source = data / "corpora/smile/part-0.jsonl.gz"
    command = [*PROGRAM, "data", "clean", source, "--rules", rules, "--holdout", "0.015", "--out", clean]
    subprocess.run(command, check=True, capture_output=True)
    corpus, files = Input(clean), (folder / "train.jsonl", folder / "valid.jsonl")
    everything = list(corpus.for_training())
    spread = everything[:: max(1, len(everything) // dialogues)]
    for file, records in zip(files, (islice(spread, dialogues), corpus.for_validation()), strict=True):
        file.write_bytes(b"".join(map(to_line, records)))
    return files


@torch.no_grad()
def loss_per_character(model: Path, valid: Path) -> float:
    """Nats a character of the replies, which compares between vocabularies."""
    network, records = load_network(str(model), torch.float32).eval(), list(Input(valid).for_training())
    chat_format = ChatFormat(load_tokenizer(str(model)), CONTEXT_TOKENS)
    examples = [each for record in records for each in chat_format.examples(record, "all")]
    examples.sort(key=lambda each: len(each.ids))
    nats = sum(token_nats(network, examples[at : at + 16]).sum().item() for at in range(0, len(examples), 16))
    return nats / sum(len(turn) for record in records for turn in record.texts[1:])


def on_one_core(command: Sequence[str | Path], run: Path, valid: Path) -> dict[str, float]:
    """The loss of the model that the command trains in `run`, and the time of its steps without the start-up."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "HF_DATASETS_CACHE": f"{run}-cache"}
    job = subprocess.run(command, env=environment, capture_output=True, text=True)
    if job.returncode:
        sys.exit(job.stderr)
    ends = [step["time"] for step in lines(run / "metrics.jsonl")]
    # The first step may compile, and the last may validate. Both count as average ones.
    seconds, loss = (ends[-2] - ends[0]) * len(ends) / (len(ends) - 2), loss_per_character(run / "model", valid)
    print(f"{run.name}: {loss:.3f} nats a character after {seconds:.0f} s", file=sys.stderr)
    return {"loss_per_character": round(loss, 4), "seconds": round(seconds, 1)}


def measure(run: Path, train: Path, valid: Path, changes: dict[str, Any]) -> dict[str, float]:
    settings = RECIPE | {"data.train": train} | changes
    return on_one_core(train_command(run, "tiny", settings), run, valid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--dialogues", type=int, default=DIALOGUES)
    parser.add_argument("--only", nargs="+", choices=ABLATIONS, default=list(ABLATIONS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as cores:
        files = write_corpus(arguments.data.absolute(), Path(scratch), arguments.dialogues)
        results = cores.map(lambda name: measure(Path(scratch) / name, *files, ABLATIONS[name]), arguments.only)
        print(json.dumps(dict(zip(arguments.only, results, strict=True)), indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
