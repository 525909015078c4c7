"""A run's JSON Lines files. Nothing here needs torch, so the processes that watch a run can use it."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from pangu_dialogue.folders import write_text

EVENTS, METRICS, SAMPLES, RANKS = "events.jsonl", "metrics.jsonl", "samples.jsonl", "ranks.jsonl"
# The events that stop a job, after which the supervisor may restart it.
FAULT_KINDS = ("hang", "crash", "corruption")
# Keys of the validation losses in metrics.jsonl. The last two are followed by the name of a stage or auxiliary task.
VALID_LOSS, EARLIER_LOSS, AUXILIARY_LOSS = "valid_loss", "earlier_valid_loss/", "lesson_valid_loss/"
Entry = dict[str, Any]


def read_lines(path: Path) -> list[Entry]:
    """A kill or a full disk can cut a line short. That line is left out."""
    entries = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, RecursionError):
            entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict) and "step" in entry]


def _line(entry: Entry) -> str:
    return json.dumps(entry, ensure_ascii=False) + "\n"


def write_lines(path: Path, entries: list[Entry]) -> None:
    write_text(path, "".join(map(_line, entries)))


def append_line(path: Path, entry: Entry) -> None:
    with path.open("a", encoding="utf-8", errors="replace") as file:
        file.write(_line(entry))


def record_event(run: Path, kind: str, rank: int | None, step: int, **details: Any) -> None:
    append_line(run / EVENTS, {"time": time.time(), "kind": kind, "rank": rank, "step": step, **details})
