"""The straggler watchdog. Every rank sees the same timings and reaches the same verdict; the leader reports it."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain

import numpy as np

from pangu_dialogue.train.backend.probes import link_speeds, sensors
from pangu_dialogue.train.backend.process_group import DistributedJob
from pangu_dialogue.train.backend.stopwatch import StepTimes
from pangu_dialogue.train.run.log import RunLog
from pangu_dialogue.train.watchdogs.straggler.verdict import (
    JITTER,
    WINDOW_STEPS,
    Array,
    Straggler,
    Timings,
    behind_slow_links,
    find_stragglers,
    link_slowdown,
    transfer_s,
)

# Takes a phase's name and the step. Inside it, the short timeout of a step's collectives does not apply.
SlowPhase = Callable[[str, int], AbstractContextManager[None]]
_CHECK_EVERY_STEPS, _REPEAT_AFTER_STEPS = 5, 1000
_DESCRIPTIONS = {
    "compute": "computes slowly",
    "loading": "loads its data slowly",
    "tokens": "gets more tokens than the others",
    "link": "is behind a slow link",
}


class StragglerWatchdog:
    def __init__(self, job: DistributedJob, log: RunLog, hosts: Sequence[str], slow_phase: SlowPhase) -> None:
        self._job, self._log, self._hosts, self._slow_phase = job, log, hosts, slow_phase
        self._recent: deque[Array] = deque(maxlen=WINDOW_STEPS)
        self._unshared: dict[int, tuple[float, ...]] = {}
        self._reported: dict[tuple[int | None, str], int] = {}
        self._best_transfer_s = math.inf

    def check_links(self, step: int) -> None:
        """Compare the links with each other. Step timings would not reveal a link that is slow from the start."""
        if len(set(self._hosts)) > 2:
            speeds = link_speeds(self._job)
            for rank in behind_slow_links(speeds, self._hosts)[:1]:
                message = (
                    f"Rank {rank} is behind a slow link, of {min(speeds[rank - 1], speeds[rank]) / 1e6:,.1f} MB/s."
                )
                self._log.event("straggler", step, rank=rank, cause="link", message=message)
                self._job.say(f"Warning: {message}")

    def after_step(self, step: int, times: StepTimes, work: float, gradient_norm: float) -> None:
        self._unshared[step] = (*times, work, gradient_norm)
        if step % _CHECK_EVERY_STEPS == 0:
            self.share_timings()
            self._check(step)

    def share_timings(self) -> None:
        """Gather all ranks' timings. Several steps are sent at once, because every collective costs time."""
        if not self._unshared:
            return
        table = self._job.gather(*chain(*self._unshared.values()))
        for step, by_rank in zip(self._unshared, np.hsplit(table, len(self._unshared)), strict=True):
            self._log.ranks(step, dict(zip((*Timings._fields, "gradient_norm"), by_rank.T, strict=True)))
            self._recent.append(by_rank[:, :-1])
        self._unshared = {}

    def _check(self, step: int) -> None:
        if len(self._recent) < WINDOW_STEPS or self._job.rank.count < 2:
            return
        timings = Timings(*np.moveaxis(np.array(self._recent), -1, 0))
        for straggler in find_stragglers(timings):
            if straggler.cause != JITTER and self._should_report(step, straggler.rank, straggler.cause):
                self._report(step, straggler)
        self._best_transfer_s = min(self._best_transfer_s, transfer_s(timings))
        if (slowdown := link_slowdown(timings, self._best_transfer_s)) and self._should_report(step, None, "link"):
            with self._slow_phase("link test", step):
                suspects = behind_slow_links(link_speeds(self._job), self._hosts)
            self._report(step, Straggler(suspects[0] if suspects else None, "link", slowdown))

    def _should_report(self, step: int, rank: int | None, cause: str) -> bool:
        if step - self._reported.get((rank, cause), -_REPEAT_AFTER_STEPS) < _REPEAT_AFTER_STEPS:
            return False
        self._reported[rank, cause] = step
        return True

    def _report(self, step: int, straggler: Straggler) -> None:
        rank, cause, slowdown = straggler
        who = (
            "The links have become slow, and none stands out" if rank is None else f"Rank {rank} {_DESCRIPTIONS[cause]}"
        )
        message, readings = f"{who}: steps take {slowdown - 1:.0%} longer.", self._job.share(sensors(self._job.device))
        if rank is not None and all(readings):
            suspect, typical = (
                readings[rank],
                {key: np.median([reading[key] for reading in readings]) for key in readings[0]},
            )
            message += (
                f" It runs at {suspect['clock_mhz']} MHz and {suspect['temperature_c']} °C, "
                f"against a median of {typical['clock_mhz']:.0f} MHz and {typical['temperature_c']:.0f} °C."
            )
        self._log.event("straggler", step, rank=rank, cause=cause, slowdown=round(slowdown, 3), message=message)
        self._job.say(f"Warning: {message}")
