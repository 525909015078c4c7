"""Split a rank's step into loading, computing and communicating."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class StepTimes(NamedTuple):
    data_s: float
    compute_s: float
    communication_s: float


class Stopwatch:
    """On a GPU, kernels run asynchronously, so time is measured with CUDA events instead of the clock."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu, self._running = device.type == "cuda", False
        self._started: Any = None
        self._data_s, self._spans = 0.0, list[tuple[Any, Any]]()

    def mark(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    def between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self._on_gpu else end - start)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Time the loading of a batch. This also starts the timing of a new step."""
        started = time.perf_counter()
        yield
        self._data_s, self._spans = time.perf_counter() - started, []
        self._started, self._running = self.mark(), True

    @contextmanager
    def communicating(self) -> Iterator[None]:
        # What runs on a side stream does not hold the computation up.
        counts = self._running and not (self._on_gpu and torch.cuda.current_stream() != torch.cuda.default_stream())
        if not counts:
            yield
            return
        self._running, start = False, self.mark()  # One collective may call another.
        try:
            yield
        finally:
            self._running = True
            self._spans.append((start, self.mark()))

    def stop(self) -> StepTimes:
        self._running, end = False, self.mark()
        if self._on_gpu:
            end.synchronize()
        communication_s = sum(self.between(*span) for span in self._spans)
        return StepTimes(self._data_s, self.between(self._started, end) - communication_s, communication_s)
