"""A picture of a run's losses, over all its stages."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pangu_dialogue.model.io.lineage import read_lineage
from pangu_dialogue.train.run.journal import EARLIER_LOSS, EVENTS, METRICS, VALID_LOSS, read_lines

_MOST_POINTS = 2000


def validation_curves(stages: Sequence[Path]) -> dict[str, list[tuple[int, float]]]:
    """(step, loss) by the name of the data. Steps count on from one stage to the next."""
    curves, offset = defaultdict(list), 0
    for stage in stages:
        stage_name = read_lineage(str(stage / "model"))[-1]["name"]
        starts = [event for event in read_lines(stage / EVENTS) if event["kind"] == "start"]
        lines = read_lines(stage / METRICS)
        for line in starts[-1:] + lines:
            for key, loss in line.items():
                if key == VALID_LOSS or key.startswith(EARLIER_LOSS):
                    name = stage_name if key == VALID_LOSS else key.removeprefix(EARLIER_LOSS)
                    curves[name].append((offset + line["step"], loss))
        offset += lines[-1]["step"] if lines else 0
    return curves


def plot_losses(stages: Sequence[Path], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, training = figure.subplots(), list[float]()
    for stage in stages:
        if training:
            axes.axvline(len(training), color="0.6", linewidth=0.8, linestyle=":")
        training += [line["loss"] for line in read_lines(stage / METRICS)]
    stride = 1 + len(training) // _MOST_POINTS
    lines = axes.plot(range(1, len(training) + 1, stride), training[::stride], color="0.8", linewidth=0.8)
    curves = validation_curves(stages)
    for points in curves.values():
        lines += axes.plot(*zip(*points, strict=True), marker="o", markersize=3)
    axes.set(xlabel="Step", ylabel="Loss (nats a token)")
    for text in axes.legend(lines, ["training", *(f"validation: {name}" for name in curves)]).get_texts():
        text.set_parse_math(False)  # A corpus's name is text, also with a dollar sign in it.
        text.set_fontfamily(["DejaVu Sans", *_chinese_fonts()])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path, dpi=120)


def _chinese_fonts() -> list[str]:
    from matplotlib.font_manager import get_font_names

    return sorted(name for name in get_font_names() if any(mark in name for mark in ("CJK", "Hei", "PingFang")))[:1]
