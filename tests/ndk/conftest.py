import pytest

import nnkiln

from .calls import Library


@pytest.fixture(scope="session")
def ndk(tmp_path_factory):
    return nnkiln.ndk(tmp_path_factory.mktemp("ndk"))


@pytest.fixture(scope="session")
def library(ndk):
    return Library(ndk)


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in "NNKILN_TARGET", "NNKILN_COMPILER", "NNKILN_DEVICE_NAME":
        monkeypatch.delenv(name, raising=False)
