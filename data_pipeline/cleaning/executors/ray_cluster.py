"""Join the Ray cluster that RAY_ADDRESS names, or start one that stays on this machine."""

import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from pangu_dialogue.errors import ConfigError, PanguDialogueError, first_line

# Ray reads these as it is imported. They keep a local cluster on loopback, and its usage statistics unsent.
_LOCAL_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@contextmanager
def ray_cluster(workers: int) -> Iterator[tuple[Callable[..., Future[Any]], int]]:
    """Yields a function that submits a task, and the number of cores that the cluster has."""
    address = os.environ.get("RAY_ADDRESS")
    with patch.dict(os.environ, {} if address else _LOCAL_ONLY):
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


def _start(ray: Any, address: str | None, workers: int) -> None:
    if address:
        ray.init(address, logging_level=logging.ERROR)
        return
    # Even with its dashboard and statistics off, Ray starts an API server that queries cloud metadata addresses.
    # No public option stops it. If this private method moves, the patch fails, and so does a test.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init("local", num_cpus=workers, num_gpus=0, object_store_memory=2**28, logging_level=logging.ERROR)
