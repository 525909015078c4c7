"""Run a schedule over point-to-point calls."""

from collections import Counter, deque
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from pangu_dialogue.train.collectives.schedule import Schedule

# gloo sends nothing until the receiver has asked for it, and that request queues behind data on a busy link.
_ROUNDS_ASKED_AHEAD = 8


class _Transfer(NamedTuple):
    """`tag` numbers the transfers between two ranks."""

    peer: int
    span: slice
    adds: bool
    tag: int


class _OwnRound(NamedTuple):
    sends: list[_Transfer]
    receives: list[_Transfer]


class Program:
    """One rank's part of a schedule. Calling it sums a flat tensor over all ranks, in place."""

    def __init__(self, schedule: Schedule, rank: int) -> None:
        self._overlap, self._rounds, tags = schedule.overlap, list[_OwnRound](), Counter[tuple[int, int]]()
        for rows in schedule:
            self._rounds.append(own := _OwnRound([], []))
            for source, target, start, end, adds in rows[(rows[:, :2] == rank).any(1)].tolist():
                tags[source, target] += 1
                listed, peer = (own.sends, target) if source == rank else (own.receives, source)
                listed.append(_Transfer(peer, slice(start, end), bool(adds), tags[source, target]))

    def __call__(self, flat: Tensor) -> None:
        (self.run_in_groups if flat.is_cuda else self._run_ahead)(flat)

    def run_in_groups(self, flat: Tensor) -> None:
        """NCCL matches calls by their order, and needs those that wait for each other in one group."""
        for first in range(0, len(self._rounds), self._overlap):
            rounds = self._rounds[first : first + self._overlap]
            arrivals = [(each, torch.empty_like(flat[each.span])) for own in rounds for each in own.receives]
            calls = [
                distributed.P2POp(distributed.isend, flat[each.span], each.peer, tag=each.tag)
                for own in rounds
                for each in own.sends
            ]
            calls += [
                distributed.P2POp(distributed.irecv, buffer, each.peer, tag=each.tag) for each, buffer in arrivals
            ]
            for work in distributed.batch_isend_irecv(calls) if calls else ():
                work.wait()
            for each, buffer in arrivals:
                _take(flat, each, buffer)

    def _run_ahead(self, flat: Tensor) -> None:
        asked, sending = deque[list[tuple[_Transfer, Tensor, Any]]](), deque[list[Any]]()
        unasked = iter(self._rounds)

        def finish_oldest() -> None:
            for work in sending.popleft():
                work.wait()
            for each, buffer, work in asked.popleft():
                work.wait()
                _take(flat, each, buffer)

        for own in self._rounds:
            while len(asked) < self._overlap + _ROUNDS_ASKED_AHEAD and (later := next(unasked, None)):
                buffers = [(each, torch.empty_like(flat[each.span])) for each in later.receives]
                asked.append([(each, to, distributed.irecv(to, each.peer, tag=each.tag)) for each, to in buffers])
            if len(sending) == self._overlap:
                finish_oldest()
            sending.append([distributed.isend(flat[each.span], each.peer, tag=each.tag) for each in own.sends])
        while sending:
            finish_oldest()


def _take(flat: Tensor, transfer: _Transfer, buffer: Tensor) -> None:
    if transfer.adds:
        flat[transfer.span].add_(buffer)
    else:
        flat[transfer.span].copy_(buffer)
