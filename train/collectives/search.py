"""The leader's search for one collective at one size. Timings go in, and the choice for the next step comes out."""

import math
from collections import deque
from collections.abc import Collection, Generator
from statistics import fmean, median

from pangu_dialogue.train.collectives.choices import DEFAULT, Choice, Space

# Yields a choice, is sent its time, and returns a result.
Steps = Generator[Choice, float, Choice]
_SAMPLES, _FINAL_SAMPLES, _MOST_TRIAL_STEPS = 3, 5, 75
# A choice this much slower than the best gets no second step, and an implementation that starts so no descent.
_HOPELESS = 1.5
_LEAST_GAIN, _DRIFT, _DRIFT_STEPS = 0.03, 1.3, 10


def trimmed_mean(times: Collection[float]) -> float:
    ordered, cut = sorted(times), (len(times) + 1) // 4
    return fmean(ordered[cut : len(ordered) - cut]) if math.isfinite(ordered[-1]) else math.inf


class Search:
    """`saved` is an earlier run's result, which only has to beat the default again."""

    def __init__(self, space: Space, saved: Choice | None = None, failed: Collection[Choice] = ()) -> None:
        self._space, self.failed = space, set(failed)
        self.history: dict[Choice, list[float]] = {}
        self.settled: Choice | None = None
        self._steps = self._run(saved)
        self.choice = next(self._steps)

    def record(self, seconds: float) -> None:
        """Of one step under `choice`. Infinity says that it has failed."""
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
        bar = _HOPELESS * min(map(self._time, self.history), default=math.inf)
        times = self.history[choice] = []
        while len(times) < _SAMPLES and not (times and min(times) > bar) and choice not in self.failed:
            times.append((yield choice))

    def _explore(self) -> Steps:
        yield from self._try(DEFAULT)
        starts = [Choice(name, tuple(own[len(own) // 2] for own in values)) for name, values in self._space.items()]
        for start in starts:
            yield from self._try(start)
        for start in sorted(starts, key=self._time):
            if self._time(start) < _HOPELESS * self._time(self._best()):
                yield from self._descend(start)
        return self._best()

    def _descend(self, point: Choice) -> Generator[Choice, float, None]:
        """Along one resource at a time, for as long as that helps."""
        before = None
        while point != before:
            before = point
            for axis, values in enumerate(self._space[point.implementation]):
                for direction in (-1, 1):
                    while 0 <= (at := values.index(point.resources[axis]) + direction) < len(values):
                        if sum(map(len, self.history.values())) >= _MOST_TRIAL_STEPS:
                            return
                        resources = (*point.resources[:axis], values[at], *point.resources[axis + 1 :])
                        yield from self._try(neighbour := point._replace(resources=resources))
                        if self._time(neighbour) >= self._time(point):
                            break
                        point = neighbour

    def _against_default(self, best: Choice) -> Steps:
        """On fresh timings, taken in turn, since the best of many noisy ones owes something to luck."""
        rivals = [DEFAULT] if best in self.failed else list(dict.fromkeys([DEFAULT, best]))
        self.history |= {rival: [] for rival in rivals}
        for rival in rivals * _FINAL_SAMPLES:
            if rival not in self.failed:
                self.history[rival].append((yield rival))
        return best if self._time(rivals[-1]) < (1 - _LEAST_GAIN) * self._time(DEFAULT) else DEFAULT
