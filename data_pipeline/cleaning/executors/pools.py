"""Open a pool of workers, and map a function over tasks with it."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from itertools import chain, islice
from typing import Any, TypeVar

from pangu_dialogue.console import notice, second_interrupt_kills
from pangu_dialogue.errors import PanguDialogueError

T = TypeVar("T")


class ExecutorKind(StrEnum):
    LOCAL = "local"
    RAY = "ray"


def _call(function: Callable[..., T], *arguments: Any) -> T:
    """Run a task with garbage collection off. A shard creates many small objects but no reference cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return function(*arguments)
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class Executor:
    """If `submit` is None, tasks run in this process."""

    submit: Callable[..., Future[Any]] | None
    workers: int

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """Yields results in task order. Only a few tasks are queued at a time, since each may hold a shard of text."""
        tasks = iter(tasks)
        first = list(islice(tasks, 2))
        # A single task runs here, because starting a worker would take longer than the task.
        if self.submit is None or len(first) < 2:
            yield from (_call(function, *task) for task in chain(first, tasks))
            return
        running: deque[Future[T]] = deque()
        for task in chain(first, tasks):
            running.append(self.submit(_call, function, *task))
            if len(running) > 2 * self.workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _init_worker() -> None:
    """Leave Ctrl-C to the parent, and exit with it even if it is killed outright."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


@contextmanager
def open_executor(kind: ExecutorKind, workers: int | None) -> Iterator[Executor]:
    with second_interrupt_kills(), _start(kind, workers or available_cores()) as executor:
        try:
            yield executor
        except KeyboardInterrupt:
            notice("Stopping after the shards in progress, or at once on another Ctrl-C. The same command resumes.")
            raise


@contextmanager
def _start(kind: ExecutorKind, workers: int) -> Iterator[Executor]:
    if kind is ExecutorKind.RAY:
        from pangu_dialogue.data_pipeline.cleaning.executors.ray_cluster import ray_cluster

        with ray_cluster(workers) as (submit, cores):
            yield Executor(submit, cores)
        return
    if workers == 1:
        yield Executor(None, 1)
        return
    # A forked worker starts with its imports and rules ready, but forking is unsafe beside threads, torch's included.
    can_fork = sys.platform == "linux" and threading.active_count() == 1 and "torch" not in sys.modules
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork" if can_fork else "spawn"), _init_worker)
    try:
        if can_fork:
            pool.submit(int).result()  # Forks all workers now, before a progress bar starts its thread.
        yield Executor(pool.submit, workers)
    except BrokenProcessPool:
        raise PanguDialogueError(
            "A worker was killed, perhaps for lack of memory. Run the command again, with fewer --workers, to resume."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
