"""Let several training jobs take short turns on the CPU, so that a machine whose speed drifts treats them alike."""

import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from runs import lines

_UNTIMED_STEPS = 3


class Contender:
    """A job that logs its steps in `run`/metrics.jsonl. It runs only during its turns."""

    def __init__(self, command: Sequence[str | Path], run: Path) -> None:
        self.run, self._log, self._turns = run, run.with_suffix(".log"), []
        with self._log.open("w") as log:
            self._job = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        self._processes = [self._job]

    @property
    def steps(self) -> list[dict[str, float]]:
        if self._job.poll() is not None:
            sys.exit(f"{self.run.name} has ended early:\n{self._log.read_text()}")
        return lines(self.run / "metrics.jsonl")

    def warm_up(self) -> None:
        while len(self.steps) < _UNTIMED_STEPS:
            time.sleep(0.05)
        self._processes = [self._job, *self._job.children(recursive=True)]
        for process in self._processes:
            process.suspend()

    def take_turn(self, seconds: float) -> None:
        started = time.time()
        for process in self._processes:
            process.resume()
        time.sleep(seconds)
        for process in self._processes:
            process.suspend()
        self._turns.append((started, time.time()))

    def rates(self, amounts: Sequence[float], parts: int) -> list[float]:
        """`amounts` has a number for each step. Their rate per second of running, in each part of the turns."""
        ends = [step["time"] for step in self.steps[: len(amounts)]]
        clock = np.array([sum(np.clip(end, *turn) - turn[0] for turn in self._turns) for end in ends])
        totals = np.cumsum(amounts)[clock > 0]
        edges = np.linspace(clock[clock > 0][0], clock[-1], parts + 1)
        return (np.diff(np.interp(edges, clock[clock > 0], totals)) / np.diff(edges)).tolist()

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in [*self._job.children(recursive=True), self._job]:
                process.kill()
        self._job.wait()
