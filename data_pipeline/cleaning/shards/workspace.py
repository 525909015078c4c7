"""The folder of temporary files of a cleaning run. Files are written atomically, so a killed run can resume."""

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

from pangu_dialogue.data_pipeline.cleaning.rules import Rules


class Usage(IntEnum):
    """What a piece will be used for. The order matters: of two duplicates, the one with the lower value is kept."""

    # Named by --exclude. It is never written. Like test data, it keeps matching pieces out of training.
    EXCLUDED = 0
    TEST = 1
    TRAIN_ONLY = 2
    VALID = 3
    TRAIN = 4
    # --holdout moves pieces from TRAIN to these two, after all rules have run.
    HELD_OUT_VALID = 5
    HELD_OUT_TEST = 6


Usages = NDArray[np.uint8]


@dataclass(frozen=True)
class Workspace:
    """Everything that a worker needs. A worker may run on another host, and shares only this folder with the others.

    `rules` are those of the shard being processed. All files in one shard have the same rules.
    """

    folder: Path
    rules: Rules
    fingerprint: str
    file_names: tuple[str, ...]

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
        """The table is memory-mapped, so that the workers of a host share one copy."""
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
        """One column of every shard, joined into an array for the whole corpus."""
        return np.concatenate([self.read_array(name, shard, key) for shard in range(shards)])

    def write_summary(self, stage: str, shard: int, summary: dict[str, Any]) -> dict[str, Any]:
        """Call this last in a pass. A resumed run skips the shards that have a summary."""
        with self.writing(f"{stage}.json", shard) as file:
            file.write(content := orjson.dumps(summary))
        return dict(orjson.loads(content))

    def read_summary(self, stage: str, shard: int) -> dict[str, Any] | None:
        try:
            return dict(orjson.loads(self.path(f"{stage}.json", shard).read_bytes()))
        except (FileNotFoundError, orjson.JSONDecodeError):
            return None
