"""Weights of 4, 8 and 16 bits beside float data stay as narrow as the file has them."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import nnkiln
from nnkiln.compiler.frontends.tflite.importer import import_model
from nnkiln.compiler.options import CompileOptions
from nnkiln.compiler.passes.pipeline import simplify
from tflite_files import File, options, window

N, K = 48, 128


def nibbles(f, levels, quant=None):
    index = f.constant(levels[:, ::2] & 15 | (levels[:, 1::2] & 15) << 4, "uint8", quant)
    tensor = f.graph.tensors[index]
    tensor.type, tensor.shape = schema.TensorType.INT4, list(levels.shape)
    return index


def by_block(f, levels, scales, block):
    index = nibbles(f, levels)
    f.graph.tensors[index].quantization = stored = schema.QuantizationParametersT()
    stored.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    stored.details = details = schema.BlockwiseQuantizationT()
    details.scales, details.zeroPoints, details.blockSize = f.constant(scales, "float16"), -1, block
    return index


def weights(f):
    """Yield a tensor `[N, K]` of each form, and the numbers that it stands for."""
    halves = f.draw((N, K), "float16")
    yield f.op("DEQUANTIZE", [f.constant(halves, "float16")], dtype="float32"), halves
    scales = f.random.uniform(0.01, 0.1, (N, K // 32)).astype(np.float16).astype(np.float32)
    wide, levels = f.draw((N, K), "int8"), f.random.integers(-8, 8, (N, K))
    yield f.constant(wide, "int8", (scales[:, 0] / 16, 0)), wide * scales[:, :1] / 16
    yield nibbles(f, levels, (0.25, 0)), levels * 0.25
    yield by_block(f, levels, scales, 32), levels * scales.repeat(32, 1)


@pytest.mark.parametrize(
    "kind",
    ["FULLY_CONNECTED", pytest.param("BATCH_MATMUL", marks=pytest.mark.slow), "EMBEDDING_LOOKUP"],
)
def test_weights_stay_narrow(tmp_path, kind):
    f = File()
    is_lookup = kind == "EMBEDDING_LOOKUP"
    x, expected = f.input([5, 0, 47], "int32") if is_lookup else f.input((3, K)), []
    tables = {
        "FULLY_CONNECTED": options("FullyConnected"),
        "BATCH_MATMUL": options("BatchMatMul", adj_y=True),
    }
    for weight, values in weights(f):
        f.case(kind, [x, weight], tables.get(kind), dtype="float32")
        expected.append(values[f.feed[x]] if is_lookup else f.feed[x] @ values.T.astype(float))
    with nnkiln.load(f.compile(tmp_path)) as net:
        np.testing.assert_allclose(net.run([f.feed[x]]), expected, atol=2e-5)
    graph = simplify(import_model(tmp_path / "model.tflite", CompileOptions()))
    constants = {x for node in graph.nodes for x in node.inputs if x.data is not None}
    assert sum(x.bytes for x in constants) < 1.1 * sum(len(x.data) for x in f.model.buffers[1:])


def filters(f, dtype, shape):
    if dtype == "float16":
        halves = f.draw(shape, dtype)
        index = f.op("DEQUANTIZE", [f.constant(halves, dtype)], dtype="float32")
        return index, f.constant(halves.astype(np.float32))
    levels, scales = f.draw(shape, dtype), f.random.uniform(0.001, 0.01, shape[0])
    levels[:, 0, 0, 0] = 127  # as the converter scales them
    return f.constant(levels, dtype, (scales, 0)), f.constant(levels * scales[:, None, None, None])


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(
    ("side", "size", "step", "channels"),
    [
        (7, 1, 1, 700),
        pytest.param(1, 1, 1, 700, marks=pytest.mark.slow),
        pytest.param(9, 3, 2, 200, marks=pytest.mark.slow),
        pytest.param(3, 1, 1, 8192, marks=pytest.mark.slow),
    ],
)
def test_large_filters_stay_narrow(tmp_path, dtype, side, size, step, channels):
    """LiteRT computes with the same numbers as float32, so that it does not round the data."""
    found, oracle = File(), File()
    for position, f in enumerate([found, oracle]):
        x, bias = f.input((1, side, side, channels)), f.constant((500,))
        weight = filters(f, dtype, (500, size, size, channels))[position]
        f.case("CONV_2D", [x, weight, bias], window("Conv2D", strides=(step, step)))
    library = found.compile(tmp_path, winograd=False)
    assert oracle.differences(library) == []
    stored = 500 * size * size * channels * np.dtype(dtype).itemsize
    assert library.stat().st_size < 1.1 * stored + 100_000


def test_blocks_need_a_scale_each(tmp_path):
    f = File()
    weight = by_block(f, np.zeros((4, 64), int), np.ones((4, 3)), 32)
    f.case("FULLY_CONNECTED", [f.input((1, 64)), weight], options("FullyConnected"))
    with pytest.raises(nnkiln.Error, match=r"lacks a scale for each of its \[4, 2\] blocks"):
        f.compile(tmp_path)


def test_verify_decodes_blocks_for_its_reference(tmp_path):
    f = File()
    weight, _ = list(weights(f))[-1]
    f.case("FULLY_CONNECTED", [f.input((3, K)), weight], options("FullyConnected"), dtype="float32")
    library = f.declare_shapes().compile(tmp_path)
    assert nnkiln.verify(tmp_path / "model.tflite", library, tolerance=1e-5).passed
