from contextlib import ExitStack

import pytest

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.launcher.network_namespaces import virtual_hosts


@pytest.fixture(scope="session")
def finished_run(new_run):
    """Started as a user starts it."""
    return new_run().launch()


@pytest.fixture
def hosts(request, tmp_path):
    """Two network namespaces, unless the test asks for more."""
    with ExitStack() as stack:
        try:
            made = stack.enter_context(virtual_hosts(tmp_path / "hosts", getattr(request, "param", 2)))
        except ConfigError as refusal:
            pytest.skip(str(refusal))
        yield made
