"""From the ranks' recent timings to who is slow, and why. Arrays are [steps, ranks]."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
WINDOW_STEPS = 40
JITTER = "jitter"
_STRETCHES = 4
# Among many ranks, their own spread shows what is normal. A few have no such yardstick, and need a wide margin.
_MANY_RANKS, _MARGIN_AMONG_FEW, _LEAST_MARGIN, _DEVIATIONS = 8, 0.18, 0.05, 5
_SPIKE, _LEAST_SPIKES = 2.0, 3
_LINK_SLOWDOWN, _LINK_SHARE = 3.0, 0.2


class Timings(NamedTuple):
    """`work` is the arithmetic that the rank's tokens took."""

    data_s: Array
    compute_s: Array
    communication_s: Array
    work: Array


class Straggler(NamedTuple):
    """`cause` is compute, loading, tokens, link or jitter."""

    rank: int | None
    cause: str
    slowdown: float


def typical_of_others(values: Array) -> Array:
    """For each rank, the median of the other ranks at that step."""
    if values.shape[1] >= _MANY_RANKS:
        return np.broadcast_to(np.median(values, axis=1, keepdims=True), values.shape)
    return np.stack([np.median(np.delete(values, rank, 1), axis=1) for rank in range(values.shape[1])], axis=1)


def find_stragglers(timings: Timings) -> list[Straggler]:
    """Every rank's whole step takes equally long, so this compares the time before they meet."""
    busy = timings.data_s + timings.compute_s
    if busy.shape[1] < 2 or len(busy) < WINDOW_STEPS:
        return []
    typical = typical_of_others(busy)
    relative = busy / typical
    # Each rank's excess as a share of a typical step, split by where it arose.
    data, work = ((each - typical_of_others(each)) for each in (timings.data_s, timings.work))
    tokens = work / np.maximum(typical_of_others(timings.work), 1) * typical_of_others(timings.compute_s) / typical
    # A rank with next to no tokens still takes some time, so its time is no measure for a busy one.
    tokens = np.where(typical_of_others(timings.work) > timings.work / 2, tokens, np.minimum(tokens, relative - 1))
    excesses = {"loading": data / typical, "tokens": tokens, "compute": relative - 1 - data / typical - tokens}
    found, is_late = [], np.median(relative, axis=0) > 1 + _LEAST_MARGIN
    for cause, excess in excesses.items():
        found += [
            Straggler(rank, cause, 1 + float(np.median(excess[:, rank])))
            for rank in _steadily_above(excess)
            if is_late[rank]
        ]
    slow = {straggler.rank for straggler in found}
    for rank in np.flatnonzero((relative > _SPIKE).sum(0) >= _LEAST_SPIKES).tolist():
        if rank not in slow:
            found.append(Straggler(rank, JITTER, float(relative[:, rank].mean())))
    return found


def _steadily_above(excess: Array) -> list[int]:
    medians, margin = np.median(excess, axis=0), _MARGIN_AMONG_FEW
    if len(medians) >= _MANY_RANKS:
        deviation = 1.4826 * np.median(np.abs(medians - np.median(medians)))
        margin = max(_LEAST_MARGIN, _DEVIATIONS * deviation)
    least = np.min([np.median(stretch, axis=0) for stretch in np.array_split(excess, _STRETCHES)], axis=0)
    return np.flatnonzero((medians > margin) & (least > margin / 2)).tolist()


def transfer_s(timings: Timings) -> float:
    """The last rank to arrive waits for no one, so its time in the collectives is the links' own."""
    return float(np.median(timings.communication_s.min(axis=1)))


def link_slowdown(timings: Timings, best_transfer_s: float) -> float | None:
    """How much longer a step takes for it, if the links have become much slower than they were."""
    step_s = float(np.median(timings.data_s + timings.compute_s + timings.communication_s))
    lost_s = transfer_s(timings) - best_transfer_s
    is_slow = transfer_s(timings) > _LINK_SLOWDOWN * best_transfer_s and lost_s > _LINK_SHARE * step_s
    return step_s / (step_s - lost_s) if is_slow else None


def behind_slow_links(bytes_per_s: Sequence[float], hosts: Sequence[str]) -> list[int]:
    """Link i joins rank i to the next. Links between hosts are compared only with each other."""
    count = len(hosts)
    crosses = [hosts[rank] != hosts[(rank + 1) % count] for rank in range(count)]
    best = {
        kind: max(speed for speed, own in zip(bytes_per_s, crosses, strict=True) if own == kind) for kind in crosses
    }
    slow = [speed < best[kind] / 2 for speed, kind in zip(bytes_per_s, crosses, strict=True)]
    # A slow link into a host and a slow one out of it point at that host, not at its neighbours.
    leaves = {hosts[rank] for rank in range(count) if slow[rank] and crosses[rank]}
    return [
        rank
        for rank in range(count)
        if slow[rank - 1] and (slow[rank] or (crosses[rank - 1] and hosts[rank] in leaves))
    ]
