"""What a run writes as it goes: its metrics, events, timings, sample replies and TensorBoard logs."""

import textwrap
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from pangu_dialogue.train.backend.ranks import Rank
from pangu_dialogue.train.run.journal import (
    EVENTS,
    METRICS,
    RANKS,
    SAMPLES,
    append_line,
    read_lines,
    record_event,
    write_lines,
)

_RANK_READINGS_A_STEP = 8


class RunLog:
    """Every rank may call these methods with the same values. Only rank 0 writes."""

    def __init__(self, folder: Path, rank: Rank, steps_done: int) -> None:
        self._folder, self._ranks_every_steps = folder, max(1, rank.count // _RANK_READINGS_A_STEP)
        self._tensorboard = None
        if rank.is_leader:
            # Drop the lines of steps after the checkpoint, which are about to be taken again.
            for path in (folder / name for name in (METRICS, SAMPLES, RANKS)):
                write_lines(path, [entry for entry in read_lines(path) if entry["step"] <= steps_done])
            write_lines(folder / EVENTS, read_lines(folder / EVENTS))
            self._tensorboard = SummaryWriter(folder / "tensorboard", purge_step=steps_done + 1)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        if self._tensorboard is not None:
            append_line(self._folder / METRICS, {"step": step, **values, "time": time.time()})
            for name, value in values.items():
                self._tensorboard.add_scalar(name, value, step)

    def samples(self, step: int, samples: list[dict[str, str]]) -> None:
        if self._tensorboard is not None:
            for number, sample in enumerate(samples, start=1):
                append_line(self._folder / SAMPLES, {"step": step, **sample})
                # Indented, so that TensorBoard shows it as text and not as Markdown.
                text = textwrap.indent(f"{sample['context']}\n→ {sample['reply']}", "    ")
                self._tensorboard.add_text(f"sample/{number}", text, step)

    def ranks(self, step: int, by_rank: Mapping[str, Iterable[float]]) -> None:
        if self._tensorboard is not None and step % self._ranks_every_steps == 0:
            rounded = {name: [float(f"{value:.4g}") for value in values] for name, values in by_rank.items()}
            append_line(self._folder / RANKS, {"step": step, **rounded})

    def event(self, kind: str, step: int, rank: int | None = 0, **details: Any) -> None:
        if self._tensorboard is not None:
            record_event(self._folder, kind, rank, step, **details)

    def close(self) -> None:
        if self._tensorboard is not None:
            self._tensorboard.close()
