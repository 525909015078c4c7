"""All turns of a shard as flat arrays, so that n-grams are hashed and counted without a Python loop."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.arrays.hashing import Hashes, Indices, mix

# A table of n-gram counts has 2**TABLE_BITS slots.
TABLE_BITS = 24
# Two of these follow each turn. The first marks its end, and both pad the n-grams at the start of the next turn.
_BOUNDARY = ord("\t")


class TurnArrays:
    """`lines` has one line per piece, holding the match keys of its turns with tabs between them.

    `codes` has one value per character. `lengths`, `piece` and `is_reply` have one per turn, and `first_turn` and
    `last_turn` one per piece.
    """

    def __init__(self, lines: str, is_reply: NDArray[np.bool_]) -> None:
        self.is_reply, self._lines = is_reply, lines
        codes = np.frombuffer(lines.encode("utf-32-le"), dtype=np.uint32)
        ends = np.flatnonzero((codes == ord("\t")) | (codes == ord("\n")))
        self.lengths = np.diff(ends, prepend=-1) - 1
        self._offsets = ends - self.lengths
        self.last_turn = np.flatnonzero(codes[ends] == ord("\n"))
        counts = np.diff(self.last_turn, prepend=-1)
        self.first_turn = self.last_turn - counts + 1
        self.piece = np.repeat(np.arange(len(counts)), counts)
        self.codes = np.insert(codes, ends, _BOUNDARY)
        self.codes[self.starts + self.lengths + 1] = _BOUNDARY

    def texts_at(self, turns: Indices) -> list[str]:
        spans = zip(self._offsets[turns].tolist(), self.lengths[turns].tolist(), strict=True)
        return [self._lines[start : start + length] for start, length in spans]

    @cached_property
    def turn_of_code(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.lengths)), self.lengths + 2)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return np.asarray(np.cumsum(self.lengths + 2) - self.lengths - 2)

    def within_turn(self, order: int, *, with_end: bool = False) -> NDArray[np.bool_]:
        """Mark the last character of each n-gram that lies inside one turn. `with_end` includes the end marker."""
        inside = np.ones(len(self.codes), dtype=bool)
        for offset in range(order - 1):
            inside[self.starts + np.minimum(offset, self.lengths)] = False
        inside[self.starts + self.lengths + 1] = False
        inside[self.starts + self.lengths] &= with_end
        return inside

    def ngram_hashes(self, order: int) -> Hashes:
        """The hash of the n-gram that ends at each character."""
        hashes = np.full(len(self.codes), order << 32, dtype=np.uint64)
        for back in reversed(range(order)):
            hashes = mix(hashes, np.roll(self.codes, back))
        return hashes

    def ngram_slots(self, order: int) -> NDArray[np.int64]:
        """Each n-gram's slot in a table of counts. The table has a fixed size, so a few n-grams share a slot."""
        return (self.ngram_hashes(order) >> np.uint64(64 - TABLE_BITS)).astype(np.int64)

    def sum_by_turn(self, values: NDArray[Any], where: NDArray[np.bool_]) -> NDArray[np.float64]:
        return np.bincount(self.turn_of_code[where], values[where], minlength=len(self.lengths)).astype(np.float64)
