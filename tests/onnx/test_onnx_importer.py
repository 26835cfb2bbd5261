import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.frontends.onnx.registry import CONVERTERS
from nnkiln.compiler.frontends.onnx.schemas import DECLARED
from nnkiln.compiler.frontends.onnx.support import supported_operators
from nnkiln.compiler.options import CompileOptions
from nnkiln.runtime.errors import Error, ReturnCode


def import_onnx(model, shapes=None, **options):
    return read_graph(model, CompileOptions(shapes=shapes, **options))


def refusal(model, *fragments, code=ReturnCode.INVALID_PARAMETER, **options):
    with pytest.raises(Error) as caught:
        import_onnx(model, **options)
    for fragment in fragments:
        assert fragment in str(caught.value)
    assert caught.value.code == code


@pytest.fixture
def pair(sketch):
    m = sketch()
    a = m.input(m.normal(2, 3, 4), ["batch", None, 4], name="a")
    b = m.input(m.normal(2, 3), ["batch", None], name="b")
    m.Relu(a), m.Neg(m.Abs(b))
    return m.model()


def test_a_shared_name_follows_and_unnamed_extents_are_independent(pair):
    def inputs(**shapes):
        return [str(x) for x in import_onnx(pair, shapes).inputs.values()]

    assert inputs() == ["float32[batch, a_1, 4]", "float32[batch, b_1]"]
    assert inputs(b=(8, "seq")) == ["float32[8, a_1, 4]", "float32[8, seq]"]
    assert inputs(a=("n", "b_1", 4)) == ["float32[n, b_1, 4]", "float32[n, b_1_]"]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"c": (1,)}, '"c", which is no input; the inputs are "a", "b"'),
        ({"a": (1, 2)}, "[1, 2], but is [batch, ?, 4] in the model; give 3 extents"),
        ({"a": (1, 2, 5)}, "axis 2 is fixed, and must be 4"),
        ({"b": (1, -2)}, "a whole number of at least 0"),
        ({"b": "1x2"}, "give a sequence of extents"),
    ],
)
def test_bad_shapes(pair, shapes, message):
    refusal(pair, message, shapes=shapes)


def test_an_input_without_a_rank_needs_a_shape(pair):
    pair.graph.input[1].type.tensor_type.ClearField("shape")
    refusal(pair, 'input "b" has no rank', "--shape b=")
    assert import_onnx(pair, {"b": (5,)}).outputs["Neg2"].shape == (5,)


def test_output_names_cut_off_what_is_unsupported(pair):
    pair.graph.node[2].op_type = "RegexFullMatch"
    assert list(import_onnx(pair, output_names=["Abs1"]).outputs) == ["Abs1"]
    refusal(pair, 'output "Abs" is not a value', 'did you mean "Abs1"', output_names=["Abs"])


def test_all_unsupported_operators_are_reported_at_once(sketch):
    m = sketch(13)
    x = m.random(2, 2)
    m.StringNormalizer(x), m.StringNormalizer(x), m.Decode(x, domain="com.example"), m.Gelu(x)
    refusal(
        m.model(),
        "3 operators",
        'StringNormalizer (it works on strings): nodes "StringNormalizer0", "StringNormalizer1"',
        'com.example.Decode (not a standard operator): node "Decode2"',
        'Gelu (opset 13 has no such operator): node "Gelu3"',
        "try: export the model without StringNormalizer, com.example.Decode, Gelu",
        code=ReturnCode.UNSUPPORTED,
    )


def batch_norm(m, x, **options):
    return m.BatchNormalization(x, *[m.normal(2)] * 4, **options)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m, x: m.Squeeze(x, m.input([0])), "axes depends on the data of an input"),
        (lambda m, x: m.Pad(x, [0] * 6, mode="mirror"), "mode is 'mirror'; it must be 'constant'"),
        (lambda m, x: m.Cast(x, to=TensorProto.STRING), "is string; the supported dtypes are"),
        (lambda m, x: m.Constant(value_string="a"), "the attribute value_string is not supported"),
        (lambda m, x: m.Dropout(x, 0.5, True), "export the model for inference"),
        (lambda m, x: batch_norm(m, x, training_mode=1), "export the model for inference"),
    ],
)
def test_unsupported_uses(sketch, build, message):
    m = sketch()
    build(m, m.random(1, 2, 4))
    refusal(m.model(), f'node "{m.graph.node[0].name}"', message, code=ReturnCode.UNSUPPORTED)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m, x: m.Add(x, 1), '("input0") is float32 and input B ("constant0") is int64'),
        (lambda m, x: m.Elu(m.input([1])), "is int64; in opset 21 it must be one of float16"),
        (lambda m, x: m.Add(x, m.normal(3)), "[1, 2, 4] and [3] do not broadcast"),
        (lambda m, x: m.MatMul(x, m.normal(3, 3)), "cannot multiply [1, 2, 4] by [3, 3]"),
        (lambda m, x: m.Conv(x, m.normal(3, 5, 1)), "the input has 2 channels; weight needs 5"),
        (lambda m, x: m.Conv(x, m.normal(3, 2, 1), m.normal(1)), "bias is [1]; it must be [3]"),
        (lambda m, x: m.MaxPool(x, kernel_shape=[2], strides=[0]), "strides is [0]"),
        (lambda m, x: m.Reshape(x, [3, -1]), "cannot reshape [1, 2, 4]"),
        (lambda m, x: m.Split(x, [1, 2], axis=2, outputs=2), "they must add up to it"),
        (lambda m, x: m.Softmax(x, axis=3), "it must be from -3 to 2"),
        (lambda m, x: m.Softmax(x, axis=1.0), "axis is of type FLOAT; it must hold INT"),
        (lambda m, x: m.Softmax(x, dim=1), "the attribute dim; in opset 21 it takes axis"),
        (lambda m, x: m.Concat(x, x), "the attribute axis is missing"),
        (lambda m, x: m.Add(x), "input 1 (B) is missing"),
        (lambda m, x: m.Relu(x, x), "it has 2 inputs; it takes at most 1"),
    ],
)
def test_invalid_nodes(sketch, build, message):
    m = sketch()
    build(m, m.random(1, 2, 4))
    refusal(m.model(), f'node "{m.graph.node[0].name}"', message)


@pytest.mark.parametrize("opset", [0, 1000])
def test_opsets_out_of_range(pair, opset):
    pair.opset_import[0].version = opset
    refusal(pair, f"opset {opset}", "from 1 to", code=ReturnCode.UNSUPPORTED)


def test_an_input_of_strings(pair):
    pair.graph.input[0].type.tensor_type.elem_type = TensorProto.STRING
    refusal(pair, 'input "a" is string', "float32", code=ReturnCode.UNSUPPORTED)


def test_broken_wiring(pair):
    pair.graph.node[1].input[0] = "ghost"
    refusal(pair, 'node "Abs1" (Abs) reads "ghost"', code=ReturnCode.INVALID_FILE)
    pair.graph.node[1].input[0] = "Neg2"
    refusal(pair, 'node "Abs1" (Abs) reads "Neg2"', "cycle", code=ReturnCode.INVALID_FILE)
    pair.graph.node.append(helper.make_node("Relu", ["a"], ["Abs1"]))
    refusal(pair, 'writes "Abs1", which is already defined', code=ReturnCode.INVALID_FILE)


def test_damaged_files(pair, tmp_path):
    path = tmp_path / "model.onnx"
    refusal(path, "cannot read", str(path), code=ReturnCode.INVALID_PATH)
    for content in b"", b"Entry not found", pair.SerializeToString()[:60]:
        path.write_bytes(content)
        refusal(path, str(path), "again", code=ReturnCode.INVALID_FILE)


def test_a_weight_that_is_cut_short(sketch):
    m = sketch()
    m.Add(m.random(4), m.normal(4))
    m.graph.initializer[0].raw_data = bytes(8)
    refusal(m.model(), 'initializer "constant0" (float32[4])', code=ReturnCode.INVALID_FILE)


def test_an_input_with_an_initializer_is_a_weight(sketch):
    m = sketch()
    m.Add(m.random(4), m.random(4))
    m.graph.initializer.append(numpy_helper.from_array(m.normal(4), "input1"))
    assert list(import_onnx(m.model()).inputs) == ["input0"]


def test_external_data_is_read_only_from_the_models_folder(sketch, tmp_path):
    m = sketch()
    weight = m.normal(300)
    m.Identity(weight)
    path = tmp_path / "inner" / "model.onnx"
    path.parent.mkdir()
    onnx.save(m.model(), path, save_as_external_data=True, location="weights.bin")
    np.testing.assert_array_equal(import_onnx(path).outputs["Identity0"].data, weight)

    model = onnx.load(path, load_external_data=False)
    refusal(model, "give the model's path")
    (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    refusal(path, "constant0", "weights.bin", code=ReturnCode.INVALID_FILE)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    path.write_bytes(model.SerializeToString())
    refusal(path, "constant0", "in the model's folder", code=ReturnCode.INVALID_FILE)


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    listed = re.findall(r"(\w+) \(\d+\)", manual.split("## Conformance")[1].split("|")[0])
    assert listed == [name for _, name in supported_operators()]
    assert {name.rpartition(".")[2] for name in CONVERTERS.keys() - DECLARED} <= set(listed)


def test_options_of_the_wrong_form_are_shown_the_right_one():
    with pytest.raises(Error, match="give them by input"):
        import_onnx("model.onnx", shapes=(1, 4))
    with pytest.raises(Error, match=r"give a list, such as \['logits'\]"):
        import_onnx("model.onnx", output_names="logits")
