"""All turns of a shard as flat arrays, so that n-grams are hashed and counted without a Python loop."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Indices = NDArray[np.int64]
TABLE_BITS = 24
# Each turn is followed by two of these: one ends it, and both pad the n-grams at the start of the next.
_BOUNDARY = ord("\t")
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def mix(hashes: Hashes, values: NDArray[Any]) -> Hashes:
    mixed: Hashes = np.bitwise_xor(hashes, values, dtype=np.uint64, casting="unsafe")
    mixed *= _ODD_MULTIPLIER
    mixed ^= mixed >> np.uint64(29)
    return mixed


def hash_pairs(first: Hashes, second: Hashes) -> Hashes:
    return mix(first * _ODD_MULTIPLIER, second)


def hash_lines(lines: Sequence[str]) -> Hashes:
    """Encoded in one go, which is several times quicker than line by line."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, "\n".join(lines).encode().split(b"\n")), np.uint64, len(lines))


def places_in(values: Hashes, sorted_table: Hashes) -> tuple[Indices, NDArray[np.bool_]]:
    """Where each value is in the table, and whether it is there at all."""
    if not len(sorted_table):
        return np.zeros(len(values), dtype=np.int64), np.zeros(len(values), dtype=bool)
    places = np.minimum(np.searchsorted(sorted_table, values), len(sorted_table) - 1)
    return places, sorted_table[places] == values


def is_in(values: Hashes, sorted_table: Hashes) -> NDArray[np.bool_]:
    return places_in(values, sorted_table)[1]


class TurnArrays:
    """Built from a line of tab-separated match_keys for each piece, and which of all their turns are replies."""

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
        places = zip(self._offsets[turns].tolist(), self.lengths[turns].tolist(), strict=True)
        return [self._lines[start : start + length] for start, length in places]

    @cached_property
    def turn_of_code(self) -> NDArray[np.int64]:
        return np.repeat(np.arange(len(self.lengths)), self.lengths + 2)

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return np.asarray(np.cumsum(self.lengths + 2) - self.lengths - 2)

    def within_turn(self, order: int, *, with_end: bool = False) -> NDArray[np.bool_]:
        """Which codes end an n-gram that lies wholly inside its turn. The turn's end may count as one more code."""
        inside = np.ones(len(self.codes), dtype=bool)
        for place in range(order - 1):
            inside[self.starts + np.minimum(place, self.lengths)] = False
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
        return np.bincount(self.turn_of_code[where], values[where], minlength=len(self.lengths)).astype(np.float64)
