"""Time the link from each rank to the next, and watch for one that has become slow."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from pangu_dialogue.train.backend.probes import link_speeds
from pangu_dialogue.train.backend.process_group import DistributedJob

_SLOW, _SUSPECT_STEPS = 1.3, 3


class SlowLinks(NamedTuple):
    servers: tuple[int, ...]
    slowdown: float


def slow_links(bytes_per_s: Sequence[float], servers: Sequence[Sequence[int]]) -> SlowLinks | None:
    """A link is as slow as its slower end, so a server is judged by the better of those that lead in and out."""
    speeds = [max(bytes_per_s[own[0] - 1], bytes_per_s[own[-1]]) for own in servers]
    slow = tuple(server for server, speed in enumerate(speeds) if speed * _SLOW < max(speeds))
    return SlowLinks(slow, round(max(speeds) / min(speeds), 1)) if slow else None


class LinkWatch:
    """Links are timed at the start, when the all-reduce slows down, and now and then while one is slow."""

    def __init__(self, job: DistributedJob, servers: Sequence[Sequence[int]], probe_every_steps: int) -> None:
        self._job, self._servers, self._every_steps = job, servers, probe_every_steps
        self._recent, self._usual_s = deque[float](maxlen=_SUSPECT_STEPS), math.inf
        self._slow: SlowLinks | None = None
        self._next_step: float = 0

    def is_due(self, step: int, all_reduce_s: float) -> bool:
        self._recent.append(all_reduce_s)
        if len(self._recent) == _SUSPECT_STEPS:
            self._usual_s = min(self._usual_s, max(self._recent))
        return step >= self._next_step or min(self._recent) > _SLOW * self._usual_s

    def probe(self, step: int) -> SlowLinks | None:
        """Every rank must call this. A change has to show twice, since one disturbed timing can feign it."""
        if not _are_alike(found := slow_links(link_speeds(self._job), self._servers), self._slow):
            again = slow_links(link_speeds(self._job), self._servers)
            self._slow = again if _are_alike(found, again) else self._slow
        is_quiet = not (found or self._slow) and step >= self._next_step  # One that a slowdown set off is repeated.
        self._next_step, self._usual_s = math.inf if is_quiet else step + self._every_steps, math.inf
        self._recent.clear()
        return self._slow


def _are_alike(first: SlowLinks | None, second: SlowLinks | None) -> bool:
    if not (first and second):
        return first == second
    return first.servers == second.servers and 1 / _SLOW < first.slowdown / second.slowdown < _SLOW
