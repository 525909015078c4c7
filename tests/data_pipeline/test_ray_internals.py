"""Ray's private parts are still where cleaning expects them. No cluster is started."""

import inspect

from ray._private import ray_constants
from ray._private.node import Node

from pangu_dialogue.data_pipeline.cleaning.executors.ray_internals import LOOPBACK_ONLY, without_api_server


def test_api_server_is_disabled_and_then_restored():
    assert "self.start_api_server(" in inspect.getsource(Node.start_head_processes)
    original = Node.start_api_server
    with without_api_server():
        assert Node.start_api_server is not original
        assert Node.start_api_server(None, include_dashboard=None, raise_on_failure=False) is None
    assert Node.start_api_server is original


def test_variable_that_keeps_ray_on_loopback_has_its_name():
    assert list(LOOPBACK_ONLY) == [ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR]
