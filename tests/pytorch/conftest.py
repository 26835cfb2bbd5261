import importlib.util

import pytest

# `make test-torch` installs PyTorch, and fails here if it has not.
if importlib.util.find_spec("torch") is None:
    collect_ignore_glob = ["*.py"]


@pytest.fixture(autouse=True)
def fresh_torch():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
