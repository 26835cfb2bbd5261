"""Weights of 2 to 16 bits: the answers are right, and the weights stay as narrow as the file's."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto

import nnkiln
from nnkiln.compiler.frontends.onnx.importer import import_model
from nnkiln.compiler.options import CompileOptions
from nnkiln.compiler.passes.pipeline import simplify

MS = {"domain": "com.microsoft"}
f16, f32, i8, u8 = np.float16, np.float32, np.int8, np.uint8
i4, u4, bf16 = ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.bfloat16


def codes(m, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return m.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(m, *shape, dtype=f32):
    return m.rng.uniform(0.001, 0.01, shape).astype(dtype)


def growth(m):
    """Return the bytes of the simplified graph's constants over those of the file's."""
    model = m.model()
    graph = simplify(import_model(model, CompileOptions()))
    constants = {x for node in graph.nodes for x in node.inputs if x.data is not None}
    return sum(x.bytes for x in constants) / sum(len(x.raw_data) for x in model.graph.initializer)


def nbits(m, x, k, n, bits=4, block=32, zeros=None, groups=None, dtype=f32, bias=None, **more):
    count = -(-k // block)
    if zeros is u8:
        zeros = codes(m, u8, n, -(-count * bits // 8))
    elif zeros:
        zeros = m.rng.uniform(0, 2**bits, (n, count)).astype(dtype)
    weight, factors = codes(m, u8, n, count, block * bits // 8), scales(m, n * count, dtype=dtype)
    attributes = {"K": k, "N": n, "bits": bits, "block_size": block, **more, **MS}
    return m.MatMulNBits(x, weight, factors, zeros, groups, bias, **attributes)


def bnb4(m, x, k, n, kind, block=64):
    weight, absmax = codes(m, u8, -(-n * k // 2)), scales(m, -(-n * k // block)) * 50
    return m.MatMulBnb4(x, weight, absmax, K=k, N=n, block_size=block, quant_type=kind, **MS)


def blocked(m, dtype, shape, axis, block=32, zeros=False, scale=f32):
    counts = [-(-n // block) if i == axis else n for i, n in enumerate(shape)]
    operands = codes(m, dtype, *shape), scales(m, *counts, dtype=scale)
    zero = codes(m, dtype, *counts) if zeros else None
    return m.DequantizeLinear(*operands, zero, axis=axis, block_size=block)


def test_products(sketch):
    m = sketch()
    x, ragged = m.random(2, 128), m.random(1, 3, 100)
    nbits(m, x, 128, 40, bias=m.normal(40))
    nbits(m, ragged, 100, 48, block=16, zeros=u8)
    nbits(m, x, 128, 40, bits=8, block=64, zeros=u8)
    nbits(m, x, 128, 40, bits=2)
    nbits(m, x, 128, 40, zeros=f32, groups=m.rng.permutation(128).astype(np.int32) // 32)
    bnb4(m, x, 128, 40, kind=1)
    bnb4(m, m.random(2, 96), 96, 48, kind=0)  # blocks that run across rows
    m.MatMul(ragged, blocked(m, i4, (100, 48), 0, zeros=True))
    m.Gemm(x, blocked(m, u4, (40, 128), 1), transB=1)
    m.MatMul(x, m.DequantizeLinear(codes(m, i4, 128, 40), scales(m, 40)))
    m.check(atol=2e-5)


@pytest.mark.slow
def test_products_that_are_widened_or_rare(sketch):
    m = sketch()
    x = m.random(2, 128)
    nbits(m, m.random(20), 20, 3, block=256)
    nbits(m, x, 128, 40, bits=2, zeros=u8)
    nbits(m, x, 128, 40, zeros=f32, groups=m.rng.integers(0, 4, 128).astype(np.int32))
    operands = m.input(codes(m, u8, 5, 4, 16)), m.input(scales(m, 5, 4))
    m.MatMulNBits(x, *operands, m.input(codes(m, u8, 5, 2)), K=128, N=5, block_size=32, **MS)
    bnb4(m, m.random(2, 35), 35, 7, kind=1, block=16)
    m.MatMul(x, blocked(m, i4, (128, 64), 1))
    m.MatMul(x, blocked(m, i8, (128, 40), 0, block=12, zeros=True))
    m.MatMul(x, blocked(m, i4, (3, 128, 16), 1, zeros=True))
    m.MatMul(m.random(2, 48), blocked(m, i4, (48, 7), 0, block=16))
    m.Add(m.Cast(codes(m, i4, 3, 3), to=TensorProto.INT8), m.input(np.ones(3, i8)))
    m.check(atol=2e-5)


@pytest.mark.parametrize("dtype", [f16, pytest.param(bf16, marks=pytest.mark.slow)])
def test_halves(sketch, dtype):
    m = sketch()
    x, ids = m.input(m.normal(2, 128).astype(dtype)), m.input(np.int64([3, -1]))
    table = m._operand((m.normal(40, 128) / 10).astype(dtype))
    m.Gemm(m.Cast(x, to=TensorProto.FLOAT), m.Cast(table, to=TensorProto.FLOAT), transB=1)
    m.Gather(m.Cast(m.normal(40, 2, 64).astype(dtype), to=TensorProto.FLOAT), ids)
    m.Cast(m.MatMul(x, blocked(m, i4, (128, 40), 0, scale=dtype)), to=TensorProto.FLOAT)
    by_channel = m.DequantizeLinear(codes(m, i4, 128, 40), scales(m, 40, dtype=dtype))
    m.Cast(m.MatMul(x, by_channel), to=TensorProto.FLOAT)
    if dtype is f16:
        nbits(m, x, 128, 40, zeros=f16, dtype=f16)
    m.check(atol=4e-3 if dtype is f16 else 2e-2, reference=dtype is bf16)
    assert growth(m) < 1.1


def lookup(m, ids, dtype, shape, gather_axis=0, quantize_axis=1, bits=4, zeros=False):
    """`shape` is in elements, and uint8 data is packed along its last axis."""
    counts = [-(-n // 16) if i == quantize_axis else n for i, n in enumerate(shape)]

    def stored(*shape):
        return codes(m, dtype, *shape[:-1], -(-shape[-1] * bits // 8) if dtype is u8 else shape[-1])

    operands = stored(*shape), ids, scales(m, *counts), stored(*counts) if zeros else None
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    return m.GatherBlockQuantized(*operands, bits=bits, block_size=16, **axes, **MS)


def test_lookups(sketch):
    m = sketch()
    ids = m.input(np.int64([[0, -1, 7], [-20, 19, 3]]))
    lookup(m, ids, u8, (64, 80), zeros=True)
    lookup(m, ids, u8, (64, 80), bits=8)
    lookup(m, ids, u8, (64, 80), bits=2)
    lookup(m, ids, u8, (32, 2, 64), quantize_axis=2)
    lookup(m, ids, i4, (64, 75), zeros=True)
    lookup(m, ids, u4, (80, 64), gather_axis=1, quantize_axis=0)
    lookup(m, ids, i4, (20, 5), quantize_axis=0)
    m.Gather(blocked(m, i4, (64, 64), 1), ids)
    m.Gather(m.DequantizeLinear(codes(m, i8, 512, 8), scales(m, 512), axis=0), ids)
    m.Gather(m.DequantizeLinear(codes(m, i4, 64, 64), scales(m, 64), axis=1), ids)
    m.check(atol=1e-7)
    m.check_fails({ids: np.full((2, 3), 64)}, "an index is out of range")


def test_rows_that_are_dequantised_after_the_lookup(sketch):
    m = sketch()
    ids, factors = m.input(np.int64([5, -2])), scales(m, 64, 4)
    rows = m.Gather(codes(m, i4, 64, 128), ids)
    m.DequantizeLinear(rows, m.Gather(factors, ids), axis=1, block_size=32)
    m.DequantizeLinear(m.Gather(codes(m, i8, 64, 64), ids), 0.5)
    m.check(reference=True, atol=0)
    assert growth(m) < 1.1


FORMS = {
    "MatMulNBits": lambda m, x, ids: nbits(m, x, 256, 64, zeros=u8),
    "GPTQ": lambda m, x, ids: nbits(m, x, 256, 512, groups=np.arange(256, dtype=np.int32) % 8),
    "MatMulBnb4": lambda m, x, ids: bnb4(m, x, 256, 64, kind=1),
    "blocks of [K, N]": lambda m, x, ids: m.MatMul(x, blocked(m, i4, (256, 64), 0)),
    "blocks of [N, K]": lambda m, x, ids: m.Gemm(x, blocked(m, i8, (64, 256), 1), transB=1),
    "one scale": lambda m, x, ids: m.MatMul(x, m.DequantizeLinear(codes(m, u4, 256, 64), 0.5)),
    "a table of columns": lambda m, x, ids: lookup(m, ids, i4, (64, 128), 1, 0),
    "a table of matrices": lambda m, x, ids: lookup(m, ids, u8, (64, 2, 64), 0, 2),
    "short rows": lambda m, x, ids: m.Gather(m.DequantizeLinear(codes(m, i8, 999, 9), 0.5), ids),
}


@pytest.mark.parametrize("form", FORMS)
def test_weights_do_not_grow(sketch, form):
    m = sketch()
    FORMS[form](m, m.random(2, 256), m.input(np.int64([1])))
    assert growth(m) < 1.1


def tied_by_a_reshape(m, ids):
    weight, factors = m._operand(codes(m, u8, 4096, 8, 16)), m._operand(scales(m, 4096, 8))
    table = m.Reshape(weight, np.int64([4096, 128]))
    x = m.GatherBlockQuantized(table, ids, factors, block_size=32, **MS)
    m.MatMulNBits(x, weight, factors, K=256, N=4096, block_size=32, **MS)


def tied_halves(m, ids):
    table = m._operand((m.normal(1024, 256) / 100).astype(f16))
    m.MatMul(m.Gather(table, ids), m.Transpose(table))


def tied_integers(m, ids):
    table = m._operand(codes(m, i8, 2048, 256))
    x = m.DequantizeLinear(m.Gather(table, ids), 0.002)
    m.Gemm(m.Relu(x), m.DequantizeLinear(table, 0.002), transB=1)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [tied_by_a_reshape, tied_halves, tied_integers])
def test_a_tied_table_is_stored_once(sketch, tied):
    m = sketch()
    tied(m, m.input(np.int64([1, -1])))
    m.check(atol=1e-4)
    assert (m.folder / "model.so").stat().st_size < 1.3 * m.model().ByteSize()


def test_only_accuracy_level_4_allows_integer_activations(sketch):
    m = sketch()
    for level in range(5):
        nbits(m, m.random(1, 64), 64, 64, accuracy_level=level)
    graph = simplify(import_model(m.model(), CompileOptions()))
    formats = [y.node.attributes["format"] for y in graph.outputs.values()]
    assert [x.allows_integer_activations for x in formats] == [False] * 4 + [True]


def packed_weight(m, name, rows):
    """Return random blocks whose values are all finite and small."""
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS

    elements, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[f"gguf:{name}"]]
    count = rows * 256 // elements
    blocks = codes(m, u8, 8 * count, size)
    blocks[0, :2] = 0  # a scale of zero, in many formats
    attributes = {"format": f"gguf:{name}", "shape": [len(blocks), elements]}
    node = onnx.helper.make_node("DequantizePacked", ["x"], ["y"], **attributes)
    with np.errstate(all="ignore"):
        (values,) = ReferenceEvaluator(node).run(None, {"x": blocks.ravel()})
        chosen = blocks[np.abs(values).max(1) < 1e4][:count]
    return m.DequantizePacked(chosen.ravel(), format=f"gguf:{name}", shape=[rows, 256])


@pytest.mark.parametrize(
    "names",
    [
        "q4_0 q4_1 q8_0 iq4_nl",
        pytest.param(
            "q1_0 q2_0 q5_0 q5_1 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k iq4_xs tq1_0 tq2_0 mxfp4 nvfp4",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_packed_weights(sketch, names):
    m = sketch(29)
    ids = m.input(np.arange(16))
    for name in names.split():
        m.Gather(packed_weight(m, name, 16), ids)
    m.check(reference=True, rtol=1e-6, atol=2e-3)  # a rounding of the largest offset
    assert growth(m) < (1.1 if "q4_0" in names else 1.6)


def test_packed_zeros_follow_g_idx(sketch):
    """ONNX Runtime 1.32 leaves them out, so the oracle is the operator's formula."""
    m = sketch()
    groups = m.rng.permutation(64).astype(np.int32) // 16
    nbits(m, m.input(np.eye(64, dtype=f32)), 64, 64, block=16, zeros=u8, groups=groups)
    weight, factors, zeros, _ = map(onnx.numpy_helper.to_array, m.graph.initializer)
    weight, zeros = (np.stack([x % 16, x // 16], -1).reshape(64, -1) for x in (weight, zeros))
    expected = (weight - zeros[:, groups].astype(f32)) * factors.reshape(64, 4)[:, groups]
    with nnkiln.load(nnkiln.compile(m.model(), m.folder / "model.so")) as net:
        np.testing.assert_allclose(net.run(m.feeds)[0], expected.T, 1e-6)


def test_four_bits_in_another_file_and_as_numbers(sketch, tmp_path):
    m = sketch()
    values = codes(m, i4, 5, 3)
    listed = onnx.helper.make_tensor("", TensorProto.UINT4, [3], [1, 15, 8])
    m.Add(m.DequantizeLinear(values, 2.0), m.DequantizeLinear(m.Constant(value=listed), 1.0))
    onnx.save(m.model(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    with nnkiln.load(nnkiln.compile(tmp_path / "m.onnx", tmp_path / "m.so")) as net:
        np.testing.assert_array_equal(net.run([])[0], 2 * values.astype(f32) + [1, 15, 8])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m, x: m.QuantizeLinear(x, 1.0, codes(m, i4)), "input 2 .* has 4 bits"),
        (lambda m, x: m.Transpose(codes(m, u4, 2, 2)), "output .* has 4 bits"),
        (lambda m, x: nbits(m, x, 32, 4, bits=3), "bits is 3; it must be 2 or 4 or 8"),
        (lambda m, x: nbits(m, x, 64, 4), r"A is \[1, 32\]; it must be \[1, 64\]"),
        (lambda m, x: nbits(m, x, 32, 4, groups=np.full(32, 1, np.int32)), "out of range"),
        (lambda m, x: bnb4(m, x, 32, 4, kind=2), "quant_type is 2"),
    ],
)
def test_refusals(sketch, build, message):
    m = sketch()
    build(m, m.random(1, 32))
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.compile(m.model(), m.folder / "model.so")
