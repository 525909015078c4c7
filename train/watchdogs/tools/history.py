"""Summarize what happened to a run from the files in its folder, as text and as an HTML report."""

import base64
import io
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path

import numpy as np

from pangu_dialogue.pages import write_page
from pangu_dialogue.train.run.journal import EVENTS, FAULT_KINDS, METRICS, RANKS, Entry, read_lines
from pangu_dialogue.train.watchdogs.straggler.verdict import JITTER, WINDOW_STEPS, Timings, find_stragglers

_TEMPLATE = Path(__file__).with_name("report.html")
_MAX_POINTS, _MAX_NAMED_RANKS = 1000, 8


@dataclass(frozen=True)
class RunHistory:
    """The logs of one stage of a run."""

    folder: Path

    @cached_property
    def events(self) -> list[Entry]:
        return read_lines(self.folder / EVENTS)

    @cached_property
    def steps(self) -> list[Entry]:
        return read_lines(self.folder / METRICS)

    @cached_property
    def ranks(self) -> list[Entry]:
        return read_lines(self.folder / RANKS)

    @property
    def effective_time(self) -> float | None:
        """The share of the time since the first start spent on steps that were not lost in a restart."""
        if not (self.events and self.steps):
            return None
        useful_s = sum(step["tokens"] / step["tokens_per_s"] for step in self.steps)
        return float(useful_s / (max(self.events[-1]["time"], self.steps[-1]["time"]) - self.events[0]["time"]))

    @property
    def state(self) -> str:
        ends = [
            event
            for event in self.events
            if event["kind"] in (*FAULT_KINDS, "start", "resume", "stop", "error", "finish")
        ]
        kind, step = ends[-1]["kind"] if ends else "start", self.steps[-1]["step"] if self.steps else 0
        words = {"finish": "has finished", "stop": "was stopped and saved", "error": "was ended by an error"}
        how = (
            f"was ended by a {kind}" if kind in FAULT_KINDS else words.get(kind, "is still going, or was killed whole")
        )
        return f"The run {how}, at step {step:,}."

    def timeline(self) -> list[Entry]:
        return [
            {"message": ""} | event | {"after": str(timedelta(seconds=round(event["time"] - self.events[0]["time"])))}
            for event in self.events
        ]

    def findings(self) -> list[str]:
        lines = [self.state]
        if self.effective_time is not None:
            lines.append(f"Effective training time: {self.effective_time:.0%}.")
        reported = [event for event in self.timeline() if event["message"]]
        lines += [f"[{event['after']}] {event['kind']}: {event['message']}" for event in reported]
        recent = [entry for entry in self.ranks[-WINDOW_STEPS:] if len(entry["work"]) == len(self.ranks[-1]["work"])]
        if recent:
            timings = Timings(*(np.array([entry[name] for entry in recent]) for name in Timings._fields))
            jittery = [straggler.rank for straggler in find_stragglers(timings) if straggler.cause == JITTER]
            lines += [f"Rank {rank} has had isolated slow steps lately, which is mere jitter." for rank in jittery]
        return lines if reported else [*lines, "The watchdogs have reported nothing."]

    def by_rank(self, *names: str) -> dict[int, tuple[list[int], list[float]]]:
        """For each rank, a series to plot: the steps, and the sum of the named readings at each."""
        series: dict[int, tuple[list[int], list[float]]] = {}
        for entry in self.ranks[:: 1 + len(self.ranks) // _MAX_POINTS]:
            for rank, value in enumerate(np.sum([entry[name] for name in names], axis=0)):
                steps, values = series.setdefault(rank, ([], []))
                steps.append(entry["step"])
                values.append(value)
        return series

    def write_report(self) -> Path:
        write_page(
            path := self.folder / "report.html", _TEMPLATE, history=self, plot=base64.b64encode(self._plot()).decode()
        )
        return path

    def _plot(self) -> bytes:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(10, 6.5), layout="constrained")
        loss, norms, busy, waiting = figure.subplots(2, 2, sharex=True).flat
        for key, lines in (("loss", self.steps[:: 1 + len(self.steps) // _MAX_POINTS]), ("valid_loss", self.steps)):
            points = {line["step"]: line[key] for line in lines if key in line}
            loss.plot(list(points), list(points.values()), "-" if key == "loss" else "o", linewidth=1, label=key)
        loss.set_title("Loss")
        loss.legend()
        for axes, title, names in (
            (norms, "Gradient norm before the reduction", ("gradient_norm",)),
            (busy, "Seconds loading and computing", ("data_s", "compute_s")),
            (waiting, "Seconds communicating and waiting", ("communication_s",)),
        ):
            for rank, series in (by_rank := self.by_rank(*names)).items():
                axes.plot(*series, linewidth=0.8, label=f"rank {rank}")
            axes.set(title=title, ylim=(0, None))
        if 0 < len(by_rank) <= _MAX_NAMED_RANKS:
            busy.legend()
        for axes in figure.axes:
            for event in self.events:
                if event["kind"] in (*FAULT_KINDS, "straggler", "spike"):
                    axes.axvline(event["step"], color="crimson", linewidth=0.8, linestyle=":")
        figure.supxlabel("Step (a dotted line marks an alarm)", fontsize="medium")
        figure.savefig(picture := io.BytesIO(), format="png", dpi=130)
        return picture.getvalue()


def histories_in(run: Path) -> list[RunHistory]:
    """One for each stage that has begun, oldest first."""
    found = [RunHistory(path.parent) for path in (*run.glob(EVENTS), *run.glob(f"stages/*/{EVENTS}"))]
    return sorted((history for history in found if history.events), key=lambda history: history.events[0]["time"])
