import os
import tempfile

import pytest

from nnkiln.ir.builder import GraphBuilder
from nnkiln.runtime.errors import InternalError

# With NNKILN_CI set, a test that skips for any other reason fails: CI must have every tool.
ALLOWED_SKIPS = [
    # Hardware and privileges, which CI cannot install
    "there is no cuda device",
    "these are x86 instructions",
    "the new target is an x86-64",
    "it runs a library for x86-64",
    "this CPU lacks",
    "needs root",
    # Combinations that do not exist
    "only a CPU's kernels can be fenced",
    "this release had no tuner",
    # Too slow for CI
    "make test-opencl",
]


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    patch.setattr(pytest, "raises", _without_internal_errors(pytest.raises))
    config.add_cleanup(patch.undo)
    if not hasattr(config, "workerinput"):
        _isolate(config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped_in_ci((yield))


def _fail_if_skipped_in_ci(report):
    if os.environ.get("NNKILN_CI") and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not any(allowed in reason for allowed in ALLOWED_SKIPS):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nCI allows only the ALLOWED_SKIPS of tests/conftest.py"
    return report


def _without_internal_errors(raises):
    """An `InternalError` is an `Error`, but satisfies only a test that names its class."""

    def strict_raises(expected, *, check=lambda error: True, **options):
        named = expected if isinstance(expected, tuple) else (expected,)

        def is_wanted(error):
            if isinstance(error, InternalError) and InternalError not in named:
                return False
            return check(error)

        return raises(expected, check=is_wanted, **options)

    return strict_raises


def _isolate(config):
    """Give the run an empty kernel cache of its own. Workers and subprocesses inherit it."""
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
