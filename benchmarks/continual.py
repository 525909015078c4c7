"""Prose, then LCCC, then KdConv: what pretraining gains, and how much forgetting replay prevents."""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from runs import PROGRAM, lines, train
from varied_corpus import add_common_arguments

from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.model.tokenization.training import train_tokenizer
from pangu_dialogue.train.run.loss_plot import validation_curves

STEPS = {"prose": 800, "lccc": 200, "kdconv": 500}
REPLAY_SHARE, VOCAB = 0.2, 4000
SHARED = {"data.holdout": 0.08, "train.batch_tokens": 2048, "train.valid_tokens": 16_384}
SHARED |= {"train.valid_every_steps": 100, "train.sample_replies": 0, "train.precision": "fp32"}


def train_all(corpora: Path, out: Path) -> dict[str, list[Path]]:
    """The stages of each experiment. All share one tokenizer, so that their losses compare."""
    if not (out / "tokenizer").exists():
        train_tokenizer(chain(*(Input(corpora / name).for_training() for name in STEPS)), out / "tokenizer", VOCAB)

    def run(folder: str, names: list[str], **settings: Any) -> list[Path]:
        stages = {name: {"data": {"train": corpora / name}, "train": {"max_steps": STEPS[name]}} for name in names}
        train(out / folder, "tiny", SHARED | {"tokenizer.path": out / "tokenizer", "stages": stages} | settings)
        return [out / folder / "stages" / name for name in names]

    prose, later = run("prose", ["prose"]), ["lccc", "kdconv"]
    return {
        "KdConv alone": run("alone", ["kdconv"]),
        "no replay": prose + run("plain", later, init_from=prose[0]),
        f"{REPLAY_SHARE:.0%} replay": prose
        + run("replay", later, init_from=prose[0], **{"data.replay_share": REPLAY_SHARE}),
    }


def test_scores(model: Path, corpus: Path, out: Path) -> dict[str, float]:
    command = [*PROGRAM, "eval", "static", model, corpus, f"--out={out}", "--samples=1000", "--decoding=greedy"]
    subprocess.run(command, check=True, stdout=sys.stderr)
    report = json.loads((out / "report.json").read_text(encoding="utf-8"))
    return {key: round((report | report["scores"])[key], 1) for key in ("perplexity", "f1")}


def plot(experiments: dict[str, list[Path]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    ends = list(accumulate(STEPS.values()))
    for axes, name, title in zip(figure.subplots(1, 3), STEPS, ("Prose", "LCCC", "KdConv"), strict=True):
        for number, (label, stages) in enumerate(experiments.items()):
            start = ends[-1] - sum(len(lines(stage / "metrics.jsonl")) for stage in stages)
            points = validation_curves(stages).get(name, [])
            steps, losses = [start + step for step, _ in points], [loss for _, loss in points]
            axes.plot(steps, losses, label=label, color=f"C{number}", marker="o", markersize=3)
        for end in ends[:-1]:
            axes.axvline(end, color="0.6", linewidth=0.8, linestyle=":")
        axes.set(title=f"Validation loss on {title}", xlabel="Step (prose | LCCC | KdConv)", xlim=(0, ends[-1] + 30))
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--out", type=Path, help="keeps the runs and continual.png, and resumes from them")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        corpora, out = arguments.data.absolute() / "corpora", (arguments.out or Path(scratch)).absolute()
        experiments, result = train_all(corpora, out), {}
        for label, stages in experiments.items():
            curves = validation_curves(stages)
            result[label] = {
                "after_its_stage": {
                    each.name: round(lines(each / "metrics.jsonl")[-1]["valid_loss"], 2) for each in stages
                },
                "at_the_end": {name: round(points[-1][1], 2) for name, points in curves.items()},
                "kdconv_test": test_scores(stages[-1], corpora / "kdconv", out / f"{stages[-1].parts[-3]}-scores"),
            }
        plot(experiments, out / "continual.png")
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
