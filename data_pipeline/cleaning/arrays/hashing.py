"""Compute, group and look up 64-bit hashes, a whole array at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Indices = NDArray[np.int64]
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def mix(hashes: Hashes, values: NDArray[Any]) -> Hashes:
    """Fold one more value into each hash."""
    mixed: Hashes = np.bitwise_xor(hashes, values, dtype=np.uint64, casting="unsafe")
    mixed *= _ODD_MULTIPLIER
    mixed ^= mixed >> np.uint64(29)
    return mixed


def hash_pairs(first: Hashes, second: Hashes) -> Hashes:
    return mix(first * _ODD_MULTIPLIER, second)


def hash_lines(lines: Sequence[str]) -> Hashes:
    # Encoding all lines at once is several times faster than encoding each.
    return np.fromiter(map(xxhash.xxh3_64_intdigest, "\n".join(lines).encode().split(b"\n")), np.uint64, len(lines))


def look_up(values: Hashes, sorted_table: Hashes) -> tuple[Indices, NDArray[np.bool_]]:
    """Returns each value's position in the table, and whether it was found there."""
    if not len(sorted_table):
        return np.zeros(len(values), dtype=np.int64), np.zeros(len(values), dtype=bool)
    positions = np.minimum(np.searchsorted(sorted_table, values), len(sorted_table) - 1)
    return positions, sorted_table[positions] == values


def is_in(values: Hashes, sorted_table: Hashes) -> NDArray[np.bool_]:
    return look_up(values, sorted_table)[1]


def repeated_values(sorted_values: Hashes, *, more_than: int) -> Hashes:
    """The distinct values that occur more than the given number of times."""
    later = sorted_values[more_than:]
    return np.unique(later[later == sorted_values[: len(later)]])


def starts_of_runs(sorted_keys: NDArray[np.unsignedinteger]) -> Indices:
    """For each key, the index at which its run of equal keys starts."""
    starts = np.arange(len(sorted_keys))
    starts[1:][sorted_keys[1:] == sorted_keys[:-1]] = 0
    return np.maximum.accumulate(starts, out=starts)
