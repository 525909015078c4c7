"""Which pieces of the whole corpus are dropped, and why. The main process holds this, at one byte per piece."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Flags
from pangu_dialogue.data_pipeline.cleaning.arrays.hashing import Indices
from pangu_dialogue.data_pipeline.cleaning.rules import Rules

# A drop code is an index into DROP_REASONS. It is KEPT, or else it names the rule that dropped the piece or turn.
DROP_REASONS = ("", *Rules.model_fields)
KEPT = 0
DropCodes = NDArray[np.uint8]


class ShardDrops(NamedTuple):
    """One shard's part of `Drops`. `originals` maps a duplicate's row to the corpus-wide number of its original."""

    codes: DropCodes
    originals: dict[int, int]


class Drops:
    def __init__(self, piece_count: int) -> None:
        self.codes: DropCodes = np.zeros(piece_count, dtype=np.uint8)
        # Pairs of arrays: duplicates in ascending order, and their originals.
        self._matches: list[tuple[Indices, Indices]] = []

    @property
    def is_kept(self) -> Flags:
        return np.asarray(self.codes == KEPT)

    def drop(self, pieces: Indices, reason: str) -> None:
        self.codes[pieces] = DROP_REASONS.index(reason)

    def drop_matches(self, duplicates: Indices, originals: Indices, reason: str) -> None:
        """Drop pieces because they match others, and remember those for the report."""
        self.drop(duplicates, reason)
        order = np.argsort(duplicates)
        self._matches.append((duplicates[order], originals[order]))

    def has_duplicate(self) -> Flags:
        flags = np.zeros(len(self.codes), dtype=bool)
        for _, originals in self._matches:
            flags[originals] = True
        return flags

    def for_shard(self, start: int, end: int) -> ShardDrops:
        by_row: dict[int, int] = {}
        for duplicates, originals in self._matches:
            within = slice(*np.searchsorted(duplicates, [start, end]))
            by_row.update(zip((duplicates[within] - start).tolist(), originals[within].tolist(), strict=True))
        return ShardDrops(self.codes[start:end], by_row)
