"""A discrete-event simulation of chunks passing through the network. All ranks act alike, so only one is simulated."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from pangu_dialogue.train.simulator.costs import Phase


@dataclass(eq=False)
class Transfer:
    """One collective."""

    unfinished_chunks: int
    finished_ns: float


@dataclass(eq=False)
class _Chunk:
    transfer: Transfer
    phases: Sequence[Phase]
    priority: int


@dataclass
class _Lane:
    """One dimension. Chunks on the wire share it evenly, so a single clock, `served_ns`, tracks each one's share."""

    waiting: list[tuple[int, int, _Chunk]] = field(default_factory=list)
    on_wire: list[tuple[float, int, _Chunk]] = field(default_factory=list)
    active: int = 0
    served_ns: float = 0.0

    def next_end_in_ns(self) -> float:
        return max(0.0, self.on_wire[0][0] - self.served_ns) * len(self.on_wire) if self.on_wire else math.inf


class Fabric:
    def __init__(self, dimensions: int, active_chunks: int, *, is_lifo: bool) -> None:
        self.now_ns, self._lanes = 0.0, [_Lane() for _ in range(dimensions)]
        self._active_chunks, self._is_lifo, self._order = active_chunks, is_lifo, count()
        self._delayed: list[tuple[float, int, _Chunk]] = []

    def start(self, phases: Sequence[Phase], chunks: int) -> Transfer:
        transfer, number = Transfer(chunks, self.now_ns), next(self._order)
        for _ in range(chunks):
            self._enqueue(_Chunk(transfer, phases, -number if self._is_lifo else number))
            self._admit(self._lanes[phases[0].dimension])
        return transfer

    def run_until(self, time_ns: float) -> None:
        while self._next_event(time_ns):
            pass

    def finish(self, transfer: Transfer) -> None:
        while transfer.unfinished_chunks:
            self._next_event(math.inf)

    def _next_event(self, limit_ns: float) -> bool:
        """False if the limit came first."""
        lane = min(self._lanes, key=_Lane.next_end_in_ns)
        wire_ns, delay_ns = self.now_ns + lane.next_end_in_ns(), self._delayed[0][0] if self._delayed else math.inf
        self._pass_time(max(self.now_ns, min(wire_ns, delay_ns, limit_ns)))
        if limit_ns < min(wire_ns, delay_ns):
            return False
        if delay_ns < wire_ns:
            chunk = heapq.heappop(self._delayed)[2]
            lane = self._lanes[chunk.phases[0].dimension]
            heapq.heappush(lane.on_wire, (lane.served_ns + chunk.phases[0].wire_ns, next(self._order), chunk))
        else:
            self._end_phase(heapq.heappop(lane.on_wire)[2], lane)
        return True

    def _pass_time(self, time_ns: float) -> None:
        for lane in self._lanes:
            lane.served_ns += (time_ns - self.now_ns) / len(lane.on_wire) if lane.on_wire else 0
        self.now_ns = time_ns

    def _end_phase(self, chunk: _Chunk, lane: _Lane) -> None:
        lane.active, chunk.phases = lane.active - 1, chunk.phases[1:]
        if chunk.phases:
            self._enqueue(chunk)
            self._admit(self._lanes[chunk.phases[0].dimension])
        else:
            chunk.transfer.unfinished_chunks -= 1
            chunk.transfer.finished_ns = self.now_ns
        self._admit(lane)

    def _enqueue(self, chunk: _Chunk) -> None:
        heapq.heappush(self._lanes[chunk.phases[0].dimension].waiting, (chunk.priority, next(self._order), chunk))

    def _admit(self, lane: _Lane) -> None:
        while lane.waiting and lane.active < self._active_chunks:
            chunk, lane.active = heapq.heappop(lane.waiting)[2], lane.active + 1
            heapq.heappush(self._delayed, (self.now_ns + chunk.phases[0].delay_ns, next(self._order), chunk))
