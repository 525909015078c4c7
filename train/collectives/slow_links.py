"""Detect that a server's link has become slow, or has recovered."""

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
    """A server counts as slow only if the links into and out of it are both slow, since one may be a neighbour's."""
    speeds = [max(bytes_per_s[ranks[0] - 1], bytes_per_s[ranks[-1]]) for ranks in servers]
    slow = tuple(server for server, speed in enumerate(speeds) if speed * _SLOW < max(speeds))
    return SlowLinks(slow, round(max(speeds) / min(speeds), 1)) if slow else None


class SlowLinkDetector:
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
        """Every rank must call this. A change must show in two measurements, because a single one may be noise."""
        if not _are_alike(found := slow_links(link_speeds(self._job), self._servers), self._slow):
            again = slow_links(link_speeds(self._job), self._servers)
            self._slow = again if _are_alike(found, again) else self._slow
        # Stop probing only after a scheduled probe finds nothing. One triggered by a slowdown is repeated later.
        is_quiet = not (found or self._slow) and step >= self._next_step
        self._next_step, self._usual_s = math.inf if is_quiet else step + self._every_steps, math.inf
        self._recent.clear()
        return self._slow


def _are_alike(first: SlowLinks | None, second: SlowLinks | None) -> bool:
    if not (first and second):
        return first == second
    return first.servers == second.servers and 1 / _SLOW < first.slowdown / second.slowdown < _SLOW
