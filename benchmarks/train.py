"""Tokens a second and time to a given loss on a CPU, against the `transformers` Trainer with a GPT-2."""

import argparse
import json
import os
import sys
import tempfile
import timeit
from contextlib import ExitStack, closing
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import geometric_mean, mean, median
from typing import Any

import numpy as np
import torch
import yaml
from runs import train_command
from time_to_loss import PEER, time_to_loss
from turns import Contender
from varied_corpus import add_common_arguments

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.model.tokenization.training import train_tokenizer
from pangu_dialogue.train.backend.precision import DTYPES, fastest_precision

# Packed or grouped by length, the micro-batches in a step, the attention, and torch.compile. The fastest counts.
PEER_SETTINGS = ("packed-2-eager", "packed-2-sdpa", "grouped-4-eager")
TURN_S, TURNS_A_ROUND, NEVER = 0.5, 12, 10**9
ONEDNN_LINEAR = torch.ops.mkldnn._linear_pointwise
CORPORA = ("lccc", "kdconv")
PRECISION = fastest_precision(torch.device("cpu"))


def write_config(corpus: Path, folder: Path, dropout: float) -> Path:
    train_tokenizer(Input(corpus).for_training(), folder / "tokenizer", 8000)
    config = {
        "output_dir": str(folder / "product"),
        "tokenizer": {"path": str(folder / "tokenizer")},
        "model": {"layers": 4, "width": 256, "heads": 4, "context_tokens": 256, "dropout": dropout},
        "data": {"train": str(corpus), "holdout": 0},
        "train": {"batch_tokens": 4096, "warmup_steps": 0, "max_steps": NEVER, "valid_every_steps": NEVER},
        "checkpoint": {"every_steps": NEVER},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def check_same_work(ours: list[dict[str, float]], theirs: list[dict[str, float]], name: str) -> None:
    """Only the first losses compare, since a GPT-2's falls faster than a PanGu-α's in the first few steps."""
    batch_ratio = mean(step["tokens"] for step in theirs) / mean(step["tokens"] for step in ours)
    loss_gap = theirs[0]["loss"] - ours[0]["loss"]
    if not 0.8 < batch_ratio < 1.25 or abs(loss_gap) > 0.3:
        sys.exit(f"{name} did other work: {batch_ratio:.2f} times the tokens a step, and a loss {loss_gap:+.2f} away.")
    if not all(steps[-1]["loss"] < steps[0]["loss"] - 0.5 for steps in (ours, theirs)):
        sys.exit(f"{name} or the product has not learned.")


def peak_flops_per_s(dtype: torch.dtype) -> float:
    """The fastest large product by torch's default, by oneDNN and, in fp32, by NumPy's BLAS."""
    speeds = []
    for side in (1024, 2048):
        matrix, other = torch.randn(2, side, side).to(dtype)
        products = [partial(torch.mm, matrix, other.T), partial(ONEDNN_LINEAR, matrix, other, None, "none", [], "")]
        products += [partial(np.matmul, matrix.numpy(), other.numpy())] if dtype == torch.float32 else []
        speeds += [2 * side**3 / min(timeit.repeat(product, number=1, repeat=2)) for product in products]
    return max(speeds)


def compare(corpus: Path, folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    config, rounds = write_config(corpus, folder, arguments.dropout), arguments.rounds
    os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
    commands = {"product": train_command(folder / "product", config, {})}
    commands |= {name: [sys.executable, PEER, config, folder / name, *name.split("-")] for name in arguments.peers}
    with ExitStack() as stack, ProgressBar(corpus.name, rounds * TURNS_A_ROUND, "turns") as progress:
        contenders, matmuls = {}, []
        for name, command in commands.items():
            contenders[name] = stack.enter_context(closing(Contender(command, folder / name)))
            contenders[name].warm_up()
        for _ in progress.counting(range(rounds * TURNS_A_ROUND)):
            matmuls.append(peak_flops_per_s(DTYPES[PRECISION]))
            for contender in contenders.values():
                contender.take_turn(TURN_S)
        ours = contenders["product"].steps
        for name in arguments.peers:
            check_same_work(ours, contenders[name].steps, name)
        speeds = {
            name: each.rates([step["tokens"] for step in each.steps], rounds) for name, each in contenders.items()
        }
        flops = [step["flops_per_s"] * step["tokens"] / step["tokens_per_s"] for step in ours]
        flops_per_s = median(contenders["product"].rates(flops, rounds))
    best = max(arguments.peers, key=lambda name: median(speeds[name]))
    return {
        "tokens_per_s": {name: round(median(values)) for name, values in speeds.items()},
        "gflops_per_s": round(flops_per_s / 1e9, 1),
        "matmul_gflops_per_s": round(median(matmuls) / 1e9, 1),
        "vs_trainer": round(median(map(truediv, speeds["product"], speeds[best])), 3),
        "of_matmul_peak": round(flops_per_s / median(matmuls), 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dropout", type=float, default=0.1, help="on both sides")
    parser.add_argument(
        "--peers", nargs="+", default=PEER_SETTINGS, help="such as grouped-8-sdpa packed-2-eager-compiled"
    )
    parser.add_argument("--only", choices=["speed", "time_to_loss"], help="measure one of the two")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        sys.exit("This compares CPU speeds. Hide the GPUs with CUDA_VISIBLE_DEVICES= and run it again.")

    result, ratios = {"precision": PRECISION}, {}
    if arguments.only != "time_to_loss":
        for name in CORPORA:
            with tempfile.TemporaryDirectory() as folder:
                result[name] = compare(arguments.data.absolute() / "corpora" / name, Path(folder), arguments)
            print(name, result[name], file=sys.stderr)
        ratios["vs_trainer"] = round(geometric_mean(result[name]["vs_trainer"] for name in CORPORA), 3)
        ratios["of_matmul_peak"] = min(result[name]["of_matmul_peak"] for name in CORPORA)
    if arguments.only != "speed":
        with tempfile.TemporaryDirectory() as folder:
            result["time_to_loss"] = time_to_loss(arguments.data.absolute(), Path(folder))
        ratios["time_to_loss"] = result["time_to_loss"]["ratio"]
    print(json.dumps(result | {"ratios": ratios}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
