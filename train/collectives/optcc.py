"""OptCC: an all-reduce in which a slow rank sends and receives the vector once, where a ring makes it do so twice.

One block starts in each round, and takes a hop in every second round, so that all four stages run at all times:

    plain:     reduce among the healthy → upload to the slow rank → download of the total → gather among the healthy
    mirrored:  the slow rank sends its part → reduce among the healthy → gather among the healthy → the total goes to it

Plain and mirrored blocks alternate, and each starts one rank further on. In a round, the slow rank then has one peer
in each direction, and a healthy rank sends two blocks and receives two. One healthy rank sends only one, and one
receives only one. Those bubbles carry extra blocks, reduced on the slow rank, if its link has time to spare.
"""

from collections.abc import Sequence

import numpy as np

from pangu_dialogue.train.collectives.algorithms import ring
from pangu_dialogue.train.collectives.schedule import ADD, COPY, Round, Schedule, across_servers, cuts, transfers

_OVERLAP, _MAX_SLICES = 2, 8
# A segment has a block for each healthy rank. Filling and draining the pipeline costs about three segments.
MAX_SEGMENTS, MIN_SEGMENTS = 96, 8


def lower_bound(ranks: int, slowdown: float) -> float:
    """For any all-reduce with one slow link, as a multiple of the best time on healthy links."""
    return max(slowdown * ranks / (slowdown * (ranks - 1) + 1), slowdown * ranks / (2 * (ranks - 1)))


def optcc(ranks: int, slow: Sequence[int], slowdown: float, start: int, end: int, segments: int) -> Schedule:
    if not 0 < len(slow) < ranks:
        return ring(ranks, start, end)
    pipeline = _Pipeline(ranks, slow, slowdown, start, end, segments)
    return Schedule(pipeline.rounds, pipeline.round_at, _OVERLAP)


def optcc_on_servers(
    servers: Sequence[Sequence[int]], slow: Sequence[int], slowdown: float, length: int, segments: int
) -> Schedule:
    """`servers` lists each server's ranks in order, and `slow` holds indices into it."""
    if len({len(ranks) for ranks in servers}) > 1:
        slow_ranks = [rank for server in slow for rank in servers[server]]
        return optcc(sum(map(len, servers)), slow_ranks, slowdown, 0, length, segments)
    return across_servers(
        lambda *span: optcc(len(servers), slow, slowdown, span[0], span[1], segments), servers, length
    )


class _Pipeline:
    def __init__(self, ranks: int, slow: Sequence[int], slowdown: float, start: int, end: int, segments: int) -> None:
        self._healthy = np.setdiff1d(np.arange(ranks), slow)
        self._slow, self._other_slow = slow[0], np.array(slow[1:], np.int64)
        count = len(self._healthy)
        self._blocks, self._ages = segments * count, np.arange(2 * count)
        self.rounds = self._blocks + 4 * count + 2 * _OVERLAP * (len(slow) > 1)
        # A round lasts as long as two blocks on a healthy link. An extra block fills the slow link's spare time.
        extra_size = min(1.0, max(0.0, 2 / slowdown - 1)) * (len(slow) == 1)
        self._extras = 2 * (segments // 2)
        extra_share = self._extras * extra_size / (self._blocks + self._extras * extra_size)
        middle = end - int((end - start) * extra_share)
        self._edges, self._extra_edges = cuts(start, middle, self._blocks), cuts(middle, end, max(1, self._extras))

        age, none = self._ages, np.zeros(2 * count, bool)
        # Indexed by a block's age, the number of hops it has made: the sender and the receiver, as offsets from the
        # block's first rank; whether the slow rank sends instead; whether it receives instead; whether to add.
        plain = (age - 2 * (age > count), age + 1 - 2 * (age >= count), age == count, age == count - 1, age < count)
        mirrored = (age - 2, age - 1, none | (age == 0), age == 2 * count - 1, age < count)
        self._paths = (plain, mirrored)

    def _rank(self, place: np.ndarray | int) -> np.ndarray:
        return np.asarray(self._healthy[np.asarray(place) % len(self._healthy)])

    def round_at(self, number: int) -> Round:
        if len(self._other_slow):
            return np.concatenate([self._hops(number - _OVERLAP), *self._other_slow_transfers(number)])
        return np.concatenate([self._hops(number), *self._bubbles(number)])

    def _hops(self, number: int) -> Round:
        sender, receiver, from_slow, to_slow, adds = self._paths[number % 2]
        block = number - 2 * self._ages
        source = np.where(from_slow, self._slow, self._rank(block + sender))
        target = np.where(to_slow, self._slow, self._rank(block + receiver))
        # A block that does not exist has an empty span.
        start, end = (self._edges[edge.clip(0, self._blocks)] for edge in (block, block + 1))
        return transfers(source, target, start, end, adds)

    def _bubbles(self, number: int) -> list[Round]:
        """Over two segments, each healthy rank has two bubbles each way. Totals come back two segments later."""
        count, edges, rows = len(self._healthy), self._extra_edges, []
        if edges[0] == edges[-1]:
            return []
        window, offset = divmod(number, 2 * count)
        extra = 2 * window + (offset % 2 if count % 2 else offset // count)
        if extra < self._extras:
            rows.append(transfers(self._rank(number - 2), self._slow, edges[extra], edges[extra + 1], ADD))
        if 0 <= (back := extra - 2) < self._extras:
            idle = self._rank(number + 2 * (1 - number % 2))
            rows.append(transfers(self._slow, idle, edges[back], edges[back + 1], COPY))
        return rows

    def _other_slow_transfers(self, number: int) -> list[Round]:
        """Any other slow ranks send before a block starts and receive after it ends, in slices that spread the load."""
        slices, rows = min(_MAX_SLICES, len(self._healthy)), []
        slow = self._other_slow[:, None]
        peers = self._rank(number + np.arange(len(slow) * slices).reshape(-1, slices))
        for block, adds in ((number, ADD), (number - 4 * len(self._healthy) - _OVERLAP, COPY)):
            if 0 <= block < self._blocks:
                edges = cuts(self._edges[block], self._edges[block + 1], slices)
                source, target = (slow, peers) if adds else (peers, slow)
                rows.append(transfers(source, target, edges[:-1], edges[1:], adds))
        return rows
