"""The tuner's search space: the ways in which a collective can be run."""

from collections.abc import Mapping
from typing import NamedTuple

from pangu_dialogue.train.collectives.algorithms import ALGORITHMS

ALL_REDUCE, ALL_GATHER = "all_reduce", "all_gather"
_CHUNK_BYTES = tuple(2**power for power in range(16, 30, 2))
_MAX_CHUNKS, _CONCURRENCY, _CHANNELS = 256, (1, 2, 4), (2, 4, 8, 16, 32)
# LL128 is left out. NCCL offers it only on hardware that keeps 128-byte stores whole, and elsewhere it corrupts data.
_PROTOCOLS = ("Simple", "LL")


class Key(NamedTuple):
    """What is tuned separately: a collective, and its size in bytes rounded up to a power of two."""

    collective: str
    size: int

    @classmethod
    def of(cls, collective: str, size_bytes: int) -> "Key":
        return cls(collective, 1 << (size_bytes - 1).bit_length())


class Choice(NamedTuple):
    """An implementation and its resources: chunk size and concurrency for a schedule, or channels for NCCL."""

    implementation: str
    resources: tuple[int, ...] = ()

    def __str__(self) -> str:
        if self.implementation in ALGORITHMS:
            return f"{self.implementation} in chunks of {self.resources[0] // 1024} KiB, {self.resources[1]} at once"
        return f"{self.implementation} on {self.resources[0]} channels" if self.resources else "the back end's own"


DEFAULT = Choice("default")
# For each implementation, the values that each of its resources can take, in order.
Space = Mapping[str, tuple[tuple[int, ...], ...]]


def space_of(key: Key, backend: str) -> Space:
    if backend == "nccl":
        algorithms = ("Ring", "Tree") if key.collective == ALL_REDUCE else ("Ring",)
        return {f"{algorithm}/{protocol}": (_CHANNELS,) for algorithm in algorithms for protocol in _PROTOCOLS}
    chunks = tuple(size for size in _CHUNK_BYTES if key.size // _MAX_CHUNKS <= size < 4 * key.size)
    return dict.fromkeys(ALGORITHMS, (chunks, _CONCURRENCY)) if key.collective == ALL_REDUCE and chunks else {}


def is_in_space(space: Space, choice: Choice) -> bool:
    values = space.get(choice.implementation, ())
    fits = len(values) == len(choice.resources) > 0 and all(map(tuple.__contains__, values, choice.resources))
    return choice == DEFAULT or fits
