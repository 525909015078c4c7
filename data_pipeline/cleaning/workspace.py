"""The shard files of a cleaning run. Each is renamed into place when whole, so a killed run can resume."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.record_cleaner import RecordCleaner, cleaner_for
from pangu_dialogue.data_pipeline.cleaning.rules import Rules


class Role(IntEnum):
    """What a piece is for. Of two copies, the one with the lower role survives."""

    # The tidied copy of a test or excluded record. It is never written, and only keeps its like out of training.
    GUARD = 0
    HELD_OUT_TEST = 1
    VALID = 2
    TRAIN = 3


# A piece's fate is an index into this: "" while it lives, and otherwise the rule that dropped it.
FATES = ("", *Rules.model_fields)
ALIVE = 0
Fates = NDArray[np.uint8]
Roles = NDArray[np.uint8]


@dataclass(frozen=True)
class Workspace:
    """All that a worker needs to know. It may be on another host, so it shares only this folder."""

    folder: Path
    rules: Rules
    version: str

    @property
    def cleaner(self) -> RecordCleaner:
        return cleaner_for(self.rules, self.version)

    def path(self, name: str, shard: int | None = None) -> Path:
        return self.folder / (name if shard is None else f"{shard:06d}.{name}")

    @contextmanager
    def writing(self, name: str, shard: int | None = None) -> Iterator[IO[bytes]]:
        path = self.path(name, shard)
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        with partial.open("wb") as file:
            yield file
        partial.replace(path)

    def write_lines(self, name: str, shard: int, lines: Iterable[bytes]) -> None:
        with self.writing(name, shard) as file:
            file.write(b"".join(lines))

    def read_lines(self, name: str, shard: int) -> list[bytes]:
        with self.path(name, shard).open("rb") as file:
            return file.readlines()

    def read_skeletons(self, name: str, shard: int) -> list[str]:
        """A line for each piece, with tabs between its turns."""
        return self.path(name, shard).read_bytes().decode().split("\n")[:-1]

    def write_arrays(self, name: str, shard: int | None, **arrays: Any) -> None:
        with self.writing(f"{name}.npz", shard) as file:
            np.savez(file, **arrays)

    def read_array(self, name: str, shard: int | None, key: str) -> NDArray[Any]:
        with np.load(self.path(f"{name}.npz", shard)) as arrays:
            array: NDArray[Any] = arrays[key]
        return array

    def gather(self, name: str, shards: int, key: str) -> NDArray[Any]:
        return np.concatenate([self.read_array(name, shard, key) for shard in range(shards)])

    def write_summary(self, step: str, shard: int, summary: dict[str, Any]) -> dict[str, Any]:
        """A step's last act: the summary's presence marks the shard as finished."""
        with self.writing(f"{step}.json", shard) as file:
            file.write(content := orjson.dumps(summary))
        return dict(orjson.loads(content))

    def read_summary(self, step: str, shard: int) -> dict[str, Any] | None:
        try:
            return dict(orjson.loads(self.path(f"{step}.json", shard).read_bytes()))
        except (FileNotFoundError, orjson.JSONDecodeError):
            return None
