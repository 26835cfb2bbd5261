import tempfile

import pytest

from nnkiln.ir.builder import GraphBuilder


def pytest_configure(config):
    """Give the run an empty kernel cache of its own. Workers and subprocesses inherit it."""
    if hasattr(config, "workerinput"):
        return
    cache, environment = tempfile.TemporaryDirectory(prefix="nnkiln-tests-"), pytest.MonkeyPatch()
    environment.setenv("NNKILN_CACHE_DIR", cache.name)
    environment.setenv("ORT_DISABLE_TELEMETRY", "1")
    # Or else each of a hundred subprocesses would compile nnkiln's source again.
    environment.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    config.add_cleanup(cache.cleanup)
    config.add_cleanup(environment.undo)


@pytest.fixture
def graph_builder():
    """For a test that calls core operators itself."""
    with GraphBuilder().active() as builder:
        yield builder
