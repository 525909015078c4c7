"""Every use of a private part of Ray. Each has a test that fails when Ray moves it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Despite its name, this undocumented variable works on Linux too. Set to 0, it makes Ray listen on loopback only.
# Ray reads it on import.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def without_api_server() -> Iterator[None]:
    """Keep `ray.init` from starting the API server of a local cluster.

    Ray starts that server even with the dashboard and usage statistics off, and the server then queries cloud metadata
    addresses. No public option disables it. If Ray renames the method, this raises before any cluster is started.
    """
    from ray._private.node import Node

    node_class: Any = Node
    start_api_server = node_class.start_api_server
    node_class.start_api_server = lambda *_, **__: None
    try:
        yield
    finally:
        node_class.start_api_server = start_api_server
