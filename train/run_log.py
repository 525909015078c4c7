"""What a run writes as it goes: metrics.jsonl, events.jsonl and TensorBoard logs."""

import json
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
    """Any rank may log an event. Metrics are the same on all ranks, so only the leader writes them."""

    def __init__(self, folder: Path, rank: Rank, steps_done: int) -> None:
        self._metrics, self._events, self._rank = folder / "metrics.jsonl", folder / "events.jsonl", rank
        self._board = None
        if rank.is_leader:
            # Steps after the checkpoint are about to be taken again, and each step has one line.
            kept = (
                self._metrics.read_text(encoding="utf-8").splitlines(True)[:steps_done]
                if self._metrics.exists()
                else []
            )
            write_text(self._metrics, "".join(kept))
            self._board = SummaryWriter(folder / "tensorboard", purge_step=steps_done + 1)

    def metrics(self, step: int, values: dict[str, float]) -> None:
        if self._board is not None:
            _append(self._metrics, {"step": step, **values})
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


def _append(path: Path, entry: dict[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")
