"""Decide from recent timings which rank is slow, and why. These are pure functions; arrays are [steps, ranks]."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
WINDOW_STEPS = 40
JITTER = "jitter"
_WINDOW_PARTS = 4
# With many ranks, their spread shows how much variation is normal. With few, a wide fixed margin is used instead.
_MANY_RANKS, _MARGIN_AMONG_FEW, _MIN_MARGIN, _DEVIATIONS = 8, 0.18, 0.05, 5
_SPIKE, _MIN_SPIKES = 2.0, 3
_LINK_SLOWDOWN, _LINK_SHARE = 3.0, 0.2


class Timings(NamedTuple):
    """`work` is the number of FLOPs that the rank's tokens needed."""

    data_s: Array
    compute_s: Array
    communication_s: Array
    work: Array


class Straggler(NamedTuple):
    """`cause` is compute, loading, tokens, link or jitter."""

    rank: int | None
    cause: str
    slowdown: float


def median_of_others(values: Array) -> Array:
    """For each rank, the median of the other ranks at that step."""
    if values.shape[1] >= _MANY_RANKS:
        return np.broadcast_to(np.median(values, axis=1, keepdims=True), values.shape)
    return np.stack([np.median(np.delete(values, rank, 1), axis=1) for rank in range(values.shape[1])], axis=1)


def find_stragglers(timings: Timings) -> list[Straggler]:
    """Compare the time spent outside collectives. Whole steps take equally long on all ranks, which wait together."""
    busy = timings.data_s + timings.compute_s
    if busy.shape[1] < 2 or len(busy) < WINDOW_STEPS:
        return []
    typical = median_of_others(busy)
    relative = busy / typical
    # Each rank's extra time, as a share of a typical step, split by cause.
    data, work = ((values - median_of_others(values)) for values in (timings.data_s, timings.work))
    tokens = work / np.maximum(median_of_others(timings.work), 1) * median_of_others(timings.compute_s) / typical
    # A rank with almost no tokens still has fixed costs, so its time cannot be scaled up to predict a busy rank's.
    tokens = np.where(median_of_others(timings.work) > timings.work / 2, tokens, np.minimum(tokens, relative - 1))
    excesses = {"loading": data / typical, "tokens": tokens, "compute": relative - 1 - data / typical - tokens}
    found, is_late = [], np.median(relative, axis=0) > 1 + _MIN_MARGIN
    for cause, excess in excesses.items():
        found += [
            Straggler(rank, cause, 1 + float(np.median(excess[:, rank])))
            for rank in _steadily_above(excess)
            if is_late[rank]
        ]
    slow = {straggler.rank for straggler in found}
    for rank in np.flatnonzero((relative > _SPIKE).sum(0) >= _MIN_SPIKES).tolist():
        if rank not in slow:
            found.append(Straggler(rank, JITTER, float(relative[:, rank].mean())))
    return found


def _steadily_above(excess: Array) -> list[int]:
    """The ranks whose excess is over the margin in the whole window, and over half of it in every part."""
    medians, margin = np.median(excess, axis=0), _MARGIN_AMONG_FEW
    if len(medians) >= _MANY_RANKS:
        deviation = 1.4826 * np.median(np.abs(medians - np.median(medians)))
        margin = max(_MIN_MARGIN, _DEVIATIONS * deviation)
    lowest = np.min([np.median(part, axis=0) for part in np.array_split(excess, _WINDOW_PARTS)], axis=0)
    return np.flatnonzero((medians > margin) & (lowest > margin / 2)).tolist()


def transfer_s(timings: Timings) -> float:
    """The pure transfer time of a step: that of the last rank to reach the collectives, which waits for no one."""
    return float(np.median(timings.communication_s.min(axis=1)))


def link_slowdown(timings: Timings, best_transfer_s: float) -> float | None:
    """The factor by which slow links lengthen a step, or None unless they are much slower than at their best."""
    step_s = float(np.median(timings.data_s + timings.compute_s + timings.communication_s))
    lost_s = transfer_s(timings) - best_transfer_s
    is_slow = transfer_s(timings) > _LINK_SLOWDOWN * best_transfer_s and lost_s > _LINK_SHARE * step_s
    return step_s / (step_s - lost_s) if is_slow else None


def behind_slow_links(bytes_per_s: Sequence[float], hosts: Sequence[str]) -> list[int]:
    """The ranks behind a slow link. Link i joins rank i to the next; links between hosts are compared separately."""
    count = len(hosts)
    crosses = [hosts[rank] != hosts[(rank + 1) % count] for rank in range(count)]
    best = {
        kind: max(speed for speed, other in zip(bytes_per_s, crosses, strict=True) if other == kind) for kind in crosses
    }
    slow = [speed < best[kind] / 2 for speed, kind in zip(bytes_per_s, crosses, strict=True)]
    # If the links into and out of a host are both slow, that host is at fault, not its neighbours.
    slow_senders = {hosts[rank] for rank in range(count) if slow[rank] and crosses[rank]}
    return [
        rank
        for rank in range(count)
        if slow[rank - 1] and (slow[rank] or (crosses[rank - 1] and hosts[rank] in slow_senders))
    ]
