import pytest
from typer.testing import CliRunner

import nnkiln
from nnkiln.cli.app import app

from .networks import perceptron, save


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `nnkiln` in this process, in an empty folder. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save(perceptron(), tmp_path_factory.mktemp("cli") / "perceptron.onnx")


@pytest.fixture(scope="session")
def library(model):
    return nnkiln.compile(model, model.with_suffix(".so"))
