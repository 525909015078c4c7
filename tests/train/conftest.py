import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.launcher.launch import free_port
from pangu_dialogue.train.launcher.network_namespaces import virtual_hosts


@pytest.fixture(scope="session")
def finished_run(new_run):
    """Started as a user starts it."""
    return new_run().launch()


@pytest.fixture
def run_as_rank():
    """Run Python with the given arguments as the only rank of a job, on the CPU."""

    def run_as_rank(*arguments):
        rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
        environment = os.environ | rank | {"MASTER_PORT": str(free_port()), "CUDA_VISIBLE_DEVICES": ""}
        job = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=200)
        assert job.returncode == 0, job.stderr

    return run_as_rank


@pytest.fixture
def measure_steps(run_as_rank, write):
    """What measure_step.py finds for each list of config overrides."""

    def measure_steps(*cases):
        request = write("steps.json", json.dumps(cases))
        run_as_rank(Path(__file__).with_name("measure_step.py"), request)
        return json.loads(request.read_text())

    return measure_steps


@pytest.fixture
def hosts(request, tmp_path):
    """Two network namespaces, unless the test asks for more."""
    with ExitStack() as stack:
        try:
            made = stack.enter_context(virtual_hosts(tmp_path / "hosts", getattr(request, "param", 2)))
        except ConfigError as refusal:
            pytest.skip(str(refusal))
        yield made
