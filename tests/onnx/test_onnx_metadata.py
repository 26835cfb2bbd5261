"""What a model says of itself reaches its library, and its extents read plainly."""

import itertools
import subprocess

import onnx
import pytest
from typer.testing import CliRunner

import nnkiln
from nnkiln.cli.app import app
from nnkiln.ir.symbolic import maximum, readable, symbol
from small_models import model

PAIRS = {"alphabet": "a\n汉\x1b[2J" * 40, 'k"\\ */': "??/"}
PRINTER = """
#include <stdio.h>
#include "model.h"
int main(void) {
  const nnkiln_model *model = nnkiln_model_model();
  for (int i = 0; i < model->metadata_count; i++)
    printf("%s=%s;", model->metadata[i].key, model->metadata[i].value);
}
"""


def test_metadata_reaches_python_c_and_inspect(tmp_path):
    source = model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    onnx.helper.set_model_props(source, PAIRS)
    onnx.save(source, tmp_path / "model.onnx")
    library = nnkiln.compile(source, tmp_path / "model.so")
    assert nnkiln.load(library).metadata == PAIRS
    for file in library, tmp_path / "model.onnx":
        assert nnkiln.inspect(file).metadata == PAIRS
        shown = CliRunner().invoke(app, ["inspect", str(file)]).output
        assert "(280 characters)" in shown and "\x1b" not in shown
    (tmp_path / "main.c").write_text(PRINTER)
    subprocess.run(["cc", "main.c", library, "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "main"]).decode()
    assert printed == "".join(f"{key}={value};" for key, value in PAIRS.items())


def test_a_chain_of_strides_prints_as_one_division(tmp_path):
    pool = "MaxPool<kernel_shape = [3], strides = [2], pads = [1, 1]>"
    text = f"""g (float[1, 2, n] x) => (float[1, 2, m] y) {{
        a = {pool}(x)  b = {pool}(a)  y = {pool}(b)
    }}"""
    net = nnkiln.load(nnkiln.compile(model(text), tmp_path / "model.so"))
    assert net.outputs[0].shape == (1, 2, "(n + 7) // 8")


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b, top: ((a + 1) // 2 - 5) // 3 * 4 + b,
        lambda a, b, top: ((a // 2 + b) // 3 + a // 5) // 2,
        lambda a, b, top: (3 - a // 2) // 4 + (2 * (a // 3) + 1) // 4,
        lambda a, b, top: top(((a + 3) // 2 + 1) // 2, b) // 2 % 3,
        lambda a, b, top: (a // 2 + 1) // (b + 1),
    ],
)
def test_a_printed_extent_has_the_same_values(formula):
    text = readable(formula(symbol("a"), symbol("b"), maximum))
    for a, b in itertools.product(range(70), range(4)):
        assert eval(text, {"a": a, "b": b}) == formula(a, b, max)
