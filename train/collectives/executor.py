"""Run a schedule over point-to-point calls."""

from collections import Counter, deque
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from pangu_dialogue.train.collectives.schedule import Schedule

# gloo sends nothing until the receiver has posted its receive, and on a busy link that request queues behind data.
# So receives are posted several rounds early.
_RECEIVE_AHEAD_ROUNDS = 8


class _Transfer(NamedTuple):
    """`tag` numbers the transfers between two ranks."""

    peer: int
    span: slice
    adds: bool
    tag: int


class _LocalRound(NamedTuple):
    sends: list[_Transfer]
    receives: list[_Transfer]


class Program:
    """One rank's part of a schedule. Calling it sums a flat tensor over all ranks, in place."""

    def __init__(self, schedule: Schedule, rank: int) -> None:
        self._overlap, self._rounds, tags = schedule.overlap, list[_LocalRound](), Counter[tuple[int, int]]()
        for rows in schedule:
            self._rounds.append(local_round := _LocalRound([], []))
            for source, target, start, end, adds in rows[(rows[:, :2] == rank).any(1)].tolist():
                tags[source, target] += 1
                listed, peer = (local_round.sends, target) if source == rank else (local_round.receives, source)
                listed.append(_Transfer(peer, slice(start, end), bool(adds), tags[source, target]))

    def __call__(self, flat: Tensor) -> None:
        (self.run_in_groups if flat.is_cuda else self._run_pipelined)(flat)

    def run_in_groups(self, flat: Tensor) -> None:
        """For NCCL, which matches calls by their order, and needs calls that depend on each other in one group."""
        for first in range(0, len(self._rounds), self._overlap):
            rounds = self._rounds[first : first + self._overlap]
            arrivals = [
                (transfer, torch.empty_like(flat[transfer.span]))
                for local_round in rounds
                for transfer in local_round.receives
            ]
            calls = [
                distributed.P2POp(distributed.isend, flat[transfer.span], transfer.peer, tag=transfer.tag)
                for local_round in rounds
                for transfer in local_round.sends
            ]
            calls += [
                distributed.P2POp(distributed.irecv, buffer, transfer.peer, tag=transfer.tag)
                for transfer, buffer in arrivals
            ]
            for work in distributed.batch_isend_irecv(calls) if calls else ():
                work.wait()
            for transfer, buffer in arrivals:
                _apply(flat, transfer, buffer)

    def _run_pipelined(self, flat: Tensor) -> None:
        receiving, sending = deque[list[tuple[_Transfer, Tensor, Any]]](), deque[list[Any]]()
        upcoming = iter(self._rounds)

        def finish_oldest() -> None:
            for work in sending.popleft():
                work.wait()
            for transfer, buffer, work in receiving.popleft():
                work.wait()
                _apply(flat, transfer, buffer)

        for local_round in self._rounds:
            while len(receiving) < self._overlap + _RECEIVE_AHEAD_ROUNDS and (later := next(upcoming, None)):
                buffers = [(transfer, torch.empty_like(flat[transfer.span])) for transfer in later.receives]
                receiving.append(
                    [
                        (transfer, buffer, distributed.irecv(buffer, transfer.peer, tag=transfer.tag))
                        for transfer, buffer in buffers
                    ]
                )
            if len(sending) == self._overlap:
                finish_oldest()
            sending.append(
                [
                    distributed.isend(flat[transfer.span], transfer.peer, tag=transfer.tag)
                    for transfer in local_round.sends
                ]
            )
        while sending:
            finish_oldest()


def _apply(flat: Tensor, transfer: _Transfer, buffer: Tensor) -> None:
    if transfer.adds:
        flat[transfer.span].add_(buffer)
    else:
        flat[transfer.span].copy_(buffer)
