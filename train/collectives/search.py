"""The search for the fastest way to run one collective at one size. It takes timings, and returns what to try next."""

import math
from collections import deque
from collections.abc import Collection, Generator
from statistics import fmean, median

from pangu_dialogue.train.collectives.choices import DEFAULT, Choice, Space

# Yields a choice, is sent its time, and returns a result.
Steps = Generator[Choice, float, Choice]
_SAMPLES, _FINAL_SAMPLES, _MAX_TRIAL_STEPS = 3, 5, 75
# A choice this much slower than the best is not timed again. If it is a starting point, it is not refined either.
_PRUNE_RATIO = 1.5
_MIN_GAIN, _DRIFT, _DRIFT_STEPS = 0.03, 1.3, 10


def trimmed_mean(times: Collection[float]) -> float:
    ordered, cut = sorted(times), (len(times) + 1) // 4
    return fmean(ordered[cut : len(ordered) - cut]) if math.isfinite(ordered[-1]) else math.inf


class TuningSearch:
    """`choice` is what the next step should use. `saved`, an earlier run's result, only has to beat the default."""

    def __init__(self, space: Space, saved: Choice | None = None, failed: Collection[Choice] = ()) -> None:
        self._space, self.failed = space, set(failed)
        self.history: dict[Choice, list[float]] = {}
        self.settled: Choice | None = None
        self._steps = self._run(saved)
        self.choice = next(self._steps)

    def record(self, seconds: float) -> None:
        """Record one step's time under `choice`. Infinity means that the choice has failed."""
        if not math.isfinite(seconds):
            self.failed.add(self.choice)
        self.choice = self._steps.send(seconds)

    def _run(self, saved: Choice | None) -> Steps:
        while True:
            self.history, self.settled, saved = {}, None, None if saved in self.failed else saved
            best = yield from self._against_default(saved or (yield from self._explore()))
            if saved in self.failed:
                continue
            usual, recent = self._time(best), deque[float](maxlen=_DRIFT_STEPS)
            self.settled, saved = best, None
            while len(recent) < _DRIFT_STEPS or usual / _DRIFT <= median(recent) <= usual * _DRIFT:
                recent.append((yield best))
                if best in self.failed:
                    break

    def _time(self, choice: Choice) -> float:
        return trimmed_mean(self.history.get(choice) or [math.inf])

    def _best(self) -> Choice:
        return min(self.history, key=self._time)

    def _try(self, choice: Choice) -> Generator[Choice, float, None]:
        if choice in self.history or choice in self.failed:
            return
        cutoff = _PRUNE_RATIO * min(map(self._time, self.history), default=math.inf)
        times = self.history[choice] = []
        while len(times) < _SAMPLES and not (times and min(times) > cutoff) and choice not in self.failed:
            times.append((yield choice))

    def _explore(self) -> Steps:
        yield from self._try(DEFAULT)
        starts = [Choice(name, tuple(axis[len(axis) // 2] for axis in values)) for name, values in self._space.items()]
        for start in starts:
            yield from self._try(start)
        for start in sorted(starts, key=self._time):
            if self._time(start) < _PRUNE_RATIO * self._time(self._best()):
                yield from self._descend(start)
        return self._best()

    def _descend(self, point: Choice) -> Generator[Choice, float, None]:
        """Coordinate descent: change one resource at a time, for as long as that helps."""
        before = None
        while point != before:
            before = point
            for axis, values in enumerate(self._space[point.implementation]):
                for direction in (-1, 1):
                    while 0 <= (at := values.index(point.resources[axis]) + direction) < len(values):
                        if sum(map(len, self.history.values())) >= _MAX_TRIAL_STEPS:
                            return
                        resources = (*point.resources[:axis], values[at], *point.resources[axis + 1 :])
                        yield from self._try(neighbour := point._replace(resources=resources))
                        if self._time(neighbour) >= self._time(point):
                            break
                        point = neighbour

    def _against_default(self, best: Choice) -> Steps:
        """Time the winner and the default again, alternately, because the best of many noisy timings may be luck."""
        finalists = [DEFAULT] if best in self.failed else list(dict.fromkeys([DEFAULT, best]))
        self.history |= {finalist: [] for finalist in finalists}
        for finalist in finalists * _FINAL_SAMPLES:
            if finalist not in self.failed:
                self.history[finalist].append((yield finalist))
        return best if self._time(finalists[-1]) < (1 - _MIN_GAIN) * self._time(DEFAULT) else DEFAULT
