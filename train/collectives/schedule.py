"""An all-reduce as plain data. The executor runs this description, and timing.py estimates its time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

# [transfers, 5]: the source rank, the target rank, a span's start and end, and 1 if the target adds it to its own.
Round = NDArray[np.int64]
COPY, ADD = 0, 1
NO_TRANSFERS: Round = np.empty((0, 5), np.int64)


def transfers(source: ArrayLike, target: ArrayLike, start: ArrayLike, end: ArrayLike, adds: ArrayLike) -> Round:
    """The arguments are broadcast together. Empty spans are left out."""
    rows = np.stack(np.broadcast_arrays(source, target, start, end, adds), -1).reshape(-1, 5).astype(np.int64)
    return rows[rows[:, 3] > rows[:, 2]]


def cuts(start: int, end: int, parts: int) -> NDArray[np.int64]:
    """The edges of nearly equal parts: [parts + 1]."""
    return start + (end - start) * np.arange(parts + 1) // parts


@dataclass(frozen=True)
class Schedule:
    """Each round is computed from its number on demand, so a schedule takes almost no memory.

    Within any `overlap` rounds in a row, no transfer reads what another writes, so they may be under way together.
    """

    rounds: int
    round_at: Callable[[int], Round]
    overlap: int = 1

    def __iter__(self) -> Iterator[Round]:
        return map(self.round_at, range(self.rounds))

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> "Schedule":
        return cls(len(rounds), rounds.__getitem__)


NOTHING = Schedule.of([])


def in_chunks(build: Callable[[int, int], Schedule], length: int, chunk_length: int, concurrency: int) -> Schedule:
    """Split the vector into chunks, and interleave `concurrency` of them at a time. `build` schedules one chunk."""
    count = max(1, -(-length // chunk_length))
    edges, lanes = cuts(0, length, count).tolist(), min(concurrency, count)
    chunks = [build(edges[at], edges[at + 1]) for at in range(count)]
    rounds = chunks[0].rounds

    def round_at(number: int) -> Round:
        (group, chunk_round), lane = divmod(number // lanes, rounds), number % lanes
        return chunks[chunk].round_at(chunk_round) if (chunk := group * lanes + lane) < count else NO_TRANSFERS

    return Schedule(-(-count // lanes) * lanes * rounds, round_at, lanes)


def across_servers(build: Callable[[int, int], Schedule], servers: Sequence[Sequence[int]], length: int) -> Schedule:
    """A hierarchical all-reduce: reduce-scatter inside each server, all-reduce among servers, then all-gather.

    `build` gives the schedule of a span among the servers, which have equally many devices.
    """
    rank_at = np.array(servers)
    devices = rank_at.shape[1]
    if devices == 1:
        return build(0, length)
    edges = cuts(0, length, devices)
    shards = [build(int(edges[at]), int(edges[at + 1])) for at in range(devices)]
    other, owner = np.nonzero(~np.eye(devices, dtype=bool))
    overlap = shards[0].overlap
    last = 2 * overlap - 1 + max(shard.rounds for shard in shards)

    def round_at(number: int) -> Round:
        if number == 0:
            return transfers(rank_at[:, other], rank_at[:, owner], edges[owner], edges[owner + 1], ADD)
        if number == last:
            return transfers(rank_at[:, owner], rank_at[:, other], edges[owner], edges[owner + 1], COPY)
        rows = [NO_TRANSFERS]
        for device, shard in enumerate(shards):
            if 0 <= number - overlap < shard.rounds:
                shard_rows = shard.round_at(number - overlap)
                rows.append(np.concatenate([rank_at[shard_rows[:, :2], device], shard_rows[:, 2:]], 1))
        return np.concatenate(rows)

    return Schedule(last + 1, round_at, overlap)
