"""The shard files of a cleaning run. Each is renamed into place when whole, so a killed run can resume."""

import os
from collections.abc import Iterable, Iterator, Sequence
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

    # Never written. It only keeps its like out of training, as a piece of a test split does too.
    GUARD = 0
    TEST = 1
    TRAIN_ONLY = 2
    VALID = 3
    TRAIN = 4
    # These are taken from TRAIN once everything else is decided.
    HELD_OUT_VALID = 5
    HELD_OUT_TEST = 6


# A piece's fate is an index into this: "" while it lives, and otherwise the rule that dropped it.
FATES = ("", *Rules.model_fields)
ALIVE = 0
Fates = NDArray[np.uint8]
Roles = NDArray[np.uint8]


@dataclass(frozen=True)
class Workspace:
    """All that a worker needs to know. It may be on another host, so it shares only this folder.

    `rules` are those of the shard at hand. A shard never holds files with different rules.
    """

    folder: Path
    rules: Rules
    version: str
    file_names: tuple[str, ...]

    @property
    def cleaner(self) -> RecordCleaner:
        return cleaner_for(self.rules, self.version)

    def path(self, name: str, shard: int | None = None) -> Path:
        return self.folder / (name if shard is None else f"{shard:06d}.{name}")

    @contextmanager
    def writing(self, name: str, shard: int | None = None) -> Iterator[IO[bytes]]:
        path = self.path(name, shard)
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def write_lines(self, name: str, shard: int, lines: Iterable[bytes]) -> None:
        with self.writing(name, shard) as file:
            file.write(b"".join(lines))

    def read_lines(self, name: str, shard: int) -> list[bytes]:
        with self.path(name, shard).open("rb") as file:
            return file.readlines()

    def write_table(self, name: str, table: NDArray[Any]) -> None:
        # np.save would report a full disk without its cause.
        with self.writing(f"{name}.npy") as file:
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(table))
            file.write(table.data)

    def read_table(self, name: str) -> NDArray[Any]:
        """Mapped, so that the workers of a host share one copy."""
        return np.asarray(np.load(self.path(f"{name}.npy"), mmap_mode="r"))

    def write_arrays(self, name: str, shard: int | None, **arrays: Any) -> None:
        with self.writing(f"{name}.npz", shard) as file:
            np.savez(file, **arrays)

    def read_array(self, name: str, shard: int | None, key: str) -> NDArray[Any]:
        with np.load(self.path(f"{name}.npz", shard)) as arrays:
            array: NDArray[Any] = arrays[key]
        return array

    def read_arrays(self, name: str, shard: int, only: Sequence[str] = ()) -> dict[str, NDArray[Any]]:
        with np.load(self.path(f"{name}.npz", shard)) as arrays:
            return {key: arrays[key] for key in only or arrays}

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
