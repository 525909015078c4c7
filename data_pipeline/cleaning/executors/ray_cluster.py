"""Join the Ray cluster that RAY_ADDRESS names, or start one that stays on this machine."""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from typing import Any

from pangu_dialogue.data_pipeline.cleaning.executors.ray_internals import LOOPBACK_ONLY, without_api_server
from pangu_dialogue.errors import ConfigError, PanguDialogueError, first_line

_LOCAL_ENVIRONMENT = LOOPBACK_ONLY | {"RAY_USAGE_STATS_ENABLED": "0"}


@contextmanager
def ray_cluster(workers: int) -> Iterator[tuple[Callable[..., Future[Any]], int]]:
    """Yields a function that submits a task, and the number of cores that the cluster has."""
    address = os.environ.get("RAY_ADDRESS")
    with _environment({} if address else _LOCAL_ENVIRONMENT):
        try:
            import ray
        except ImportError:
            raise ConfigError("--executor ray needs Ray. In the checkout, run: pip install '.[ray]'") from None
        try:
            _start(ray, address, workers)
        except ConnectionError as error:
            raise ConfigError(f"RAY_ADDRESS={address}: {first_line(error)}. Start the cluster, or unset it.") from None
    try:
        remote = cache(ray.remote)
        yield (
            (lambda function, *task: remote(function).remote(*task).future()),
            int(ray.cluster_resources().get("CPU", 1)),
        )
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, PanguDialogueError | OSError):
            raise error.cause from None
        raise
    finally:
        ray.shutdown()


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables, and afterwards undo that and whatever Ray has set meanwhile."""
    saved = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(saved)


def _start(ray: Any, address: str | None, workers: int) -> None:
    if address:
        ray.init(address, logging_level=logging.ERROR)
        return
    with without_api_server():
        ray.init("local", num_cpus=workers, num_gpus=0, object_store_memory=2**28, logging_level=logging.ERROR)
