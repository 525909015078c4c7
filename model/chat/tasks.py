"""Runs work that needs the engine several times in a row, such as generating candidates and then scoring them.

Such work is written as a generator that yields requests and is sent their outputs:

    def likelihood(request: ScoringRequest) -> EngineCoroutine[float]:
        (output,) = yield [request]
        return sum(output.continuation_logprobs)

The caller resumes it, never the engine. So the same code serves a blocking call and the HTTP server, and it does not
hold up the engine's step.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import islice
from typing import Generic, TypeVar

from pangu_dialogue.model.engine.core import MAX_SEQUENCES, Engine
from pangu_dialogue.model.engine.inputs import Request
from pangu_dialogue.model.engine.outputs import RequestOutput
from pangu_dialogue.model.engine.request_state import RequestGroup

T = TypeVar("T")
EngineCoroutine = Generator[Sequence[Request], Sequence[RequestOutput], T]
# Enough to keep every step full.
_MAX_ACTIVE_TASKS = 2 * MAX_SEQUENCES


class EngineTask(Generic[T]):
    """A started coroutine. Call `resume` whenever it `is_ready`, until it `is_done` and has a `result`.

    The callbacks run inside the engine's step. `on_ready` announces that the task can be resumed. `on_progress` gets
    each output of the coroutine's very first request, for streaming.
    """

    result: T

    def __init__(
        self,
        engine: Engine,
        coroutine: EngineCoroutine[T],
        on_progress: Callable[[RequestOutput], object] = lambda _: None,
        on_ready: Callable[[], object] = lambda: None,
    ) -> None:
        self._engine, self._coroutine, self._on_ready = engine, coroutine, on_ready
        self.is_done = self._is_aborted = False
        self._group = RequestGroup(())

        def on_output(index: int, output: RequestOutput) -> None:
            if index == 0:
                on_progress(output)

        if requests := self._next_requests(None):
            self._group = RequestGroup(requests, on_output, on_ready)
            engine.submit(self._group)

    @property
    def is_ready(self) -> bool:
        return self._group.finished and not self.is_done

    def resume(self) -> None:
        """Raises the error of a request that has failed."""
        if requests := self._next_requests(self._group.result()):
            self._group = RequestGroup(requests, on_finished=self._on_ready)
            if not self._is_aborted:  # Another thread may have aborted it meanwhile.
                # Later requests skip the queue, so that they find the first one's prompt still in the cache.
                self._engine.submit(self._group, priority=True)

    def abort(self) -> None:
        self._is_aborted = True
        self._group.abort()

    def _next_requests(self, outputs: Sequence[RequestOutput] | None) -> Sequence[Request]:
        try:
            requests = next(self._coroutine) if outputs is None else self._coroutine.send(outputs)
        except StopIteration as stop:
            self.result, self.is_done = stop.value, True
            return ()
        return requests or self._next_requests(())


def as_completed(engine: Engine, coroutines: Iterable[EngineCoroutine[T]]) -> Iterator[tuple[int, T]]:
    """Run coroutines together, and yield each one's index and result. They are started only as there is room."""
    pending, active = enumerate(coroutines), dict[int, EngineTask[T]]()
    try:
        while True:
            for index, coroutine in islice(pending, _MAX_ACTIVE_TASKS - len(active)):
                active[index] = EngineTask(engine, coroutine)
            if not active:
                return
            engine.step()
            for index, task in list(active.items()):
                if task.is_ready:
                    task.resume()
                if task.is_done:
                    yield index, active.pop(index).result
    finally:
        for task in active.values():
            task.abort()


def gather(engine: Engine, coroutines: Iterable[EngineCoroutine[T]]) -> list[T]:
    """Run coroutines together, and return their results in order."""
    results = dict(as_completed(engine, coroutines))
    return [results[index] for index in range(len(results))]
