"""What a run writes as it goes: its metrics, events, sample replies and TensorBoard logs."""

import json
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from pangu_dialogue.errors import first_line
from pangu_dialogue.folders import write_text
from pangu_dialogue.train.ranks import Rank


class RunLog:
    """Any rank may log an event. Metrics and samples are the same on all ranks, so only the leader writes them."""

    def __init__(self, folder: Path, rank: Rank, steps_done: int) -> None:
        self._metrics, self._samples = folder / "metrics.jsonl", folder / "samples.jsonl"
        self._events, self._rank = folder / "events.jsonl", rank
        self._board = None
        if rank.is_leader:
            # Steps after the checkpoint are about to be taken again, and each step has one line.
            for path in (self._metrics, self._samples):
                write_text(path, "".join(_line(entry) for entry in read_lines(path) if entry["step"] <= steps_done))
            write_text(self._events, "".join(map(_line, read_lines(self._events))))
            self._board = SummaryWriter(folder / "tensorboard", purge_step=steps_done + 1)

    def samples(self, step: int, samples: list[dict[str, str]]) -> None:
        if self._board is not None:
            for number, sample in enumerate(samples, start=1):
                _append(self._samples, {"step": step, **sample})
                # Indented, so that TensorBoard shows it as text and not as Markdown.
                text = textwrap.indent(f"{sample['context']}\n→ {sample['reply']}", "    ")
                self._board.add_text(f"sample/{number}", text, step)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        if self._board is not None:
            _append(self._metrics, {"step": step, **values, "time": time.time()})
            for name, value in values.items():
                self._board.add_scalar(name, value, step)

    def event(self, kind: str, step: int, **details: Any) -> None:
        _append(self._events, {"time": time.time(), "kind": kind, "rank": self._rank.index, "step": step, **details})

    @contextmanager
    def recording_crashes(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with suppress(OSError):  # The crash may be a full disk.
                self.event("crash", step, error=first_line(error))
            raise

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


def read_lines(path: Path) -> list[dict[str, Any]]:
    """A kill or a full disk can cut a line short. That line is left out."""
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            entries.append(json.loads(line))
    return entries


def _line(entry: dict[str, Any]) -> str:
    return json.dumps(entry, ensure_ascii=False) + "\n"


def _append(path: Path, entry: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8", errors="replace") as file:
        file.write(_line(entry))
