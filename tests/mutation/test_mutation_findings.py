"""One model for each kind of fault that a damaged file has caused."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import nnkiln
from nnkiln.compiler.driver import read_graph
from nnkiln.runtime.errors import InternalError
from small_models import model
from tflite_families import sparse
from tflite_files import RELU_N1_TO_1, File, options

LARGEST = 2**63 - 1
GRAMS = (
    'TfIdfVectorizer<mode = "TF", min_gram_length = 2, max_gram_length = 2, ngram_counts = [0, 0], '
    "pool_int64s = [1, 2], max_skip_count = {}, ngram_indexes = [{}]>(x)"
)


def refusal(source):
    with pytest.raises(nnkiln.Error) as caught:
        read_graph(source)
    assert not isinstance(caught.value, InternalError), caught.value
    return str(caught.value)


@pytest.mark.parametrize(
    ("inputs", "node", "message"),
    [
        (f"float[3, {2**40}, {2**40}] x", "Size(x)", "the limit is"),
        ("float[0, 0, 24] x", "Reshape(x, copying)", "-1"),
        (f"float[2] x, int64[{2**31}] s", "Reshape(x, s)", "the length of the shape is 2,147"),
        ("float[1, 9, 4] x, int64[70] s", "Col2Im(x, s, s)", "a rank of 72"),
        (
            "float[1, 1, n] x",
            f"MaxPool<kernel_shape = [1], strides = [{LARGEST}]>(x)",
            f"strides is [{LARGEST}]; the limit",
        ),
        ("int64[n] x", GRAMS.format(LARGEST, 0), "skip fewer"),
        ("int64[4] x", GRAMS.format(0, 2**40), "ngram_indexes asks for"),
    ],
    ids=range(7),
)
def test_an_onnx_node_is_refused_before_it_does_harm(inputs, node, message):
    source = model(f"g ({inputs}) => (float y) {{ y = {node} }}", copying=np.int64([0, 0, -1]))
    assert message in refusal(source)


def test_a_window_beyond_the_data_is_cut_down(tmp_path):
    text = f"""g (float[1, 3, 1] image, int64[4] x) => (float y, float z) {{
        y = LRN<size = {2**40}, alpha = {2.0**40}, beta = 1.0>(image)
        z = {GRAMS.format(LARGEST, 0)}
    }}"""
    with nnkiln.load(nnkiln.compile(model(text), tmp_path / "m.so")) as net:
        y, z = net.run([np.float32([[[1], [2], [3]]]), np.int64([1, 2, 1, 2])])
    np.testing.assert_allclose(y.ravel(), np.array([1, 2, 3]) / (1 + 1 + 4 + 9), rtol=1e-5)
    assert z.tolist() == [3]


def test_a_window_of_any_size_over_dynamic_channels(tmp_path):
    sizes = [33, 300, LARGEST]
    nodes = [f"y{n} = LRN<size = {n}, alpha = {float(n):f}, beta = 1.0>(x)" for n in sizes]
    results = ", ".join(f"float y{n}" for n in sizes)
    source = model(f"g (float[2, c, 3] x) => ({results}) {{ {' '.join(nodes)} }}")
    with nnkiln.load(nnkiln.compile(source, tmp_path / "m.so")) as net:
        for channels in 0, 5, 400:
            x = np.random.default_rng(0).standard_normal((2, channels, 3), np.float32)
            offsets = np.arange(channels) - np.arange(channels)[:, None]
            for size, y in zip(sizes, net.run([x]), strict=True):
                near = (offsets >= -((size - 1) // 2)) & (offsets <= size // 2)
                np.testing.assert_allclose(y, x / (1 + near @ x.astype(float) ** 2), rtol=1e-5)


def test_a_sparse_scalar_is_refused():
    values = numpy_helper.from_array(np.float32([1]), "w")
    indices = numpy_helper.from_array(np.zeros((1, 0), np.int64))
    source = model("g () => (float y) { y = Neg(w) }")
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, []))
    assert "its indices do not fit" in refusal(source)


@pytest.mark.parametrize(("rows", "message"), [(2, "store it densely"), (2**31 - 1, "do not fit")])
def test_a_vast_sparse_tflite_weight_is_refused(rows, message, tmp_path):
    f = File()
    f.case("DENSIFY", [index := sparse(f, np.eye(2, dtype="f"), 1)])
    tensor = f.graph.tensors[index]
    tensor.shape, tensor.sparsity.dimMetadata[0].denseSize = [rows, 2**31 - 1], rows
    assert message in refusal(f.save(tmp_path / "m.tflite"))


def test_a_vast_tflite_list_is_refused(tmp_path):
    f = File()
    f.case("RESHAPE", [f.input((2,)), shape := f.input([2], "int32")])
    f.graph.tensors[shape].shape = [2**31 - 1]
    assert "the length of the shape" in refusal(f.save(tmp_path / "m.tflite"))


def test_an_activation_may_reach_below_an_unsigned_type(tmp_path):
    f = File()
    x = f.input([0, 1, 9], "uint8")
    f.case("ADD", [x, x], options("Add", fused_activation_function=RELU_N1_TO_1))
    with nnkiln.load(f.compile(tmp_path)) as net:
        assert net.run([f.feed[x]])[0].tolist() == [0, 1, 1]


def test_an_index_into_an_empty_constant_fails_in_our_words(tmp_path):
    text = 'g (float[0, 2] x) => (float y) { y = ScatterND<reduction = "mean">(x, at, updates) }'
    source = model(text, at=np.int64([[0]]), updates=(1, 2))
    with pytest.raises(nnkiln.Error, match="out of range") as caught:
        nnkiln.compile(source, tmp_path / "m.so")
    assert not isinstance(caught.value, InternalError)
