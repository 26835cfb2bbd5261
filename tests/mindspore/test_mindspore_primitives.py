"""Each primitive gives NumPy's or ONNX Runtime's answer, and takes the path that it should."""

import re
from pathlib import Path

import numpy as np
import pytest

import mindspore_families as families
import nnkiln
from mindspore_files import DTYPES, File, onnx_answer
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.frontends.mindspore import importer, schema
from nnkiln.compiler.passes.pipeline import simplify

QUICK = (families.products, families.narrow_weights, families.full_int8)


def built(*chosen):
    f = File()
    for family in chosen:
        family(f)
    return f


def operators(f, folder):
    return [node.operator.name for node in simplify(read_graph(f.save(folder / "m.ms"))).nodes]


@pytest.mark.parametrize(
    "family",
    [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in families.FAMILIES],
)
def test_answers(family, tmp_path):
    f = built(family)
    assert f.differences(f.compile(tmp_path)) == []


def test_every_converter_has_a_case_and_a_line_in_the_manual():
    nodes = built(*families.FAMILIES).graph["nodes"]
    assert {schema.PRIMITIVES[node["primitive"]["type"]] for node in nodes} == {
        *importer.CONVERTERS
    }
    page = (Path(__file__).parents[2] / "docs" / "mindspore.md").read_text()
    listed = page.partition("## Primitives\n\n")[2].partition("\n\n")[0]
    assert re.findall(r"\w+", listed) == sorted(importer.CONVERTERS, key=str.lower)


def test_int8_products_stay_integer_and_large_weights_narrow(tmp_path):
    found = operators(built(families.full_int8), tmp_path)
    assert (found.count("byte_correlate"), found.count("byte_dot")) == (2, 2)
    found = operators(built(families.narrow_weights), tmp_path)
    assert (found.count("narrow_dot"), found.count("narrow_rows")) == (4, 1)


def test_attention_with_dynamic_extents(tmp_path):
    """The nodes are as the converter has them: int32 shapes, and a mask with extents of its own."""
    f = File()
    x, mask = f.input((1, 1, 8), dynamic=[0, 1]), f.input((1, 1), "int32", dynamic=[0, 1])
    outer = f.op("StridedSlice", [f.op("Shape", [x], "int32"), [0], [2], [0], [1]], "int32")
    heads = f.op("Reshape", [x, f.op("Concat", [outer, [2, 4]], "int32")])
    heads = f.op("Transpose", [heads, [0, 2, 1, 3]])
    scores = f.op("MatMulFusion", [heads, heads], transpose_b=True)
    bias = f.op("Unsqueeze", [f.op("Cast", [mask, DTYPES["float32"]])], axis=[1, 2])
    weights = f.op("Softmax", [f.op("AddFusion", [scores, bias])], axis=[-1])
    f.output(f.op("MatMulFusion", [weights, heads]))
    assert "attention" in operators(f, tmp_path)
    with nnkiln.load(f.compile(tmp_path)) as net:
        for batch, length, masks in (1, 3, 1), (2, 9, 2), (2, 9, 1):
            data, terms = (
                f.draw((batch, length, 8), "float32"),
                f.draw((masks, length), "int32") % 3,
            )
            parts = data.reshape(batch, length, 2, 4).swapaxes(1, 2)
            logits = parts @ parts.swapaxes(2, 3) + terms[:, None, None].astype("f")
            expected = onnx_answer("Softmax", logits) @ parts
            np.testing.assert_allclose(net.run([data, terms])[0], expected, atol=1e-5)


def test_an_assertion_that_nothing_reads_fails_the_run(tmp_path):
    f = File()
    x = f.input((2,))
    f.op("Assert", [f.input(True, "bool"), x])
    f.output(f.op("Neg", [x]))
    with nnkiln.load(f.compile(tmp_path)) as net:
        np.testing.assert_array_equal(net.run([x.value, np.array(True)])[0], -x.value)
        with pytest.raises(nnkiln.Error, match="Assert"):
            net.run([x.value, np.array(False)])
