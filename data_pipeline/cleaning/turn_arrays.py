"""All turns of a shard as flat arrays, so that n-grams are hashed and counted without a Python loop."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
TABLE_BITS = 24
# Each turn is followed by two of these: one ends it, and both pad the n-grams at the start of the next.
_BOUNDARY = "\t"
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def mix(hashes: Hashes, values: NDArray[Any]) -> Hashes:
    mixed: Hashes = (hashes ^ values.astype(np.uint64)) * _ODD_MULTIPLIER
    return mixed ^ (mixed >> np.uint64(29))


def hash_lines(lines: Sequence[str]) -> Hashes:
    """Encoded in one go, which is several times quicker than line by line."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, "\n".join(lines).encode().split(b"\n")), np.uint64, len(lines))


def is_in(values: Hashes, sorted_table: Hashes) -> NDArray[np.bool_]:
    if not len(sorted_table):
        return np.zeros(len(values), dtype=bool)
    return np.asarray(sorted_table[np.minimum(np.searchsorted(sorted_table, values), len(sorted_table) - 1)] == values)


class TurnArrays:
    """Built from one line of tab-separated skeletons for each piece."""

    def __init__(self, pieces: Sequence[str]) -> None:
        self.texts = "\t".join(pieces).split("\t") if pieces else []
        counts = np.array([piece.count("\t") + 1 for piece in pieces], dtype=np.int64)
        self.piece = np.repeat(np.arange(len(pieces)), counts)
        self.first_turn = np.cumsum(counts) - counts
        self.last_turn = self.first_turn + counts - 1
        self.is_reply = np.arange(len(self.texts)) != self.first_turn[self.piece]
        self.lengths = np.fromiter(map(len, self.texts), dtype=np.int64, count=len(self.texts))

    @cached_property
    def hashes(self) -> Hashes:
        return hash_lines(self.texts)

    @property
    def exchange_hashes(self) -> Hashes:
        """Of each turn together with the one before it. Meaningful where `is_reply`."""
        return mix(np.roll(self.hashes, 1) * _ODD_MULTIPLIER, self.hashes)

    @cached_property
    def codes(self) -> NDArray[np.uint32]:
        return np.frombuffer((2 * _BOUNDARY).join([*self.texts, ""]).encode("utf-32-le"), dtype=np.uint32)

    @cached_property
    def _place_in_turn(self) -> NDArray[np.int64]:
        return np.arange(len(self.codes)) - np.repeat(self.starts, self.lengths + 2)

    @cached_property
    def turn_of_code(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.texts)), self.lengths + 2)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum(self.lengths + 2) - self.lengths - 2

    def within_turn(self, order: int, *, with_end: bool = False) -> NDArray[np.bool_]:
        """Which codes end an n-gram that lies wholly inside its turn. The turn's end may count as one more code."""
        inside = self._place_in_turn >= order - 1
        inside[self.starts + self.lengths + 1] = False
        inside[self.starts + self.lengths] &= with_end
        return inside

    def ngram_hashes(self, order: int) -> Hashes:
        """Of the n-gram that ends at each code."""
        hashes = np.full(len(self.codes), order << 32, dtype=np.uint64)
        for back in reversed(range(order)):
            hashes = mix(hashes, np.roll(self.codes, back))
        return hashes

    def ngram_slots(self, order: int) -> NDArray[np.int64]:
        """Each n-gram's place in a table of counts. Its size is fixed, at the price of rare collisions."""
        return (self.ngram_hashes(order) >> np.uint64(64 - TABLE_BITS)).astype(np.int64)

    def sum_by_turn(self, values: NDArray[Any], where: NDArray[np.bool_]) -> NDArray[np.float64]:
        return np.bincount(self.turn_of_code[where], values[where], minlength=len(self.texts)).astype(np.float64)
