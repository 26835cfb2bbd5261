"""`weights=` narrows a float model, and weights that are narrow in the file stay so."""

import numpy as np
import pytest

import nnkiln
from nnkiln.runtime.description import read_description
from small_models import model

RNG = np.random.default_rng(0)
# Heavy tails, as trained weights have.
TABLE = (RNG.standard_t(5, (1000, 96)) / 20).astype("f")
TIED = """g (int64[n] ids, float[m, 96] x) => (float[n, 96] rows, float[m, 1000] logits) {
    rows = Gather(table, ids)  head = Transpose(table)  logits = MatMul(x, head)
}"""


def run(source, folder, *inputs, **options):
    library = nnkiln.compile(source, folder / "m.so", **options)
    with nnkiln.load(library) as net:
        return net.run(list(inputs)), read_description(library)


def min_max_error(bits):
    """Of the usual symmetric quantiser: blocks of 32, whose largest weight is the last code."""
    blocks, last = TABLE.reshape(-1, 32), 2 ** (bits - 1)
    scales = np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1) / -last
    return np.linalg.norm(np.rint(blocks / scales).clip(-last, last - 1) * scales - blocks)


@pytest.mark.parametrize(
    ("weights", "bits", "error"),
    [
        (None, 32, 0),
        ("float16", 16, np.linalg.norm(TABLE.astype("float16") - TABLE)),
        ("bfloat16", 16, np.linalg.norm(TABLE) * 2**-9),
        ("int8", 8.5, 0.99 * min_max_error(8)),
        ("int4", 4.5, 0.98 * min_max_error(4)),
    ],
)
def test_a_tied_table_is_stored_once_with_little_error(weights, bits, error, tmp_path):
    ids, x = np.arange(1000), RNG.standard_normal((5, 96), np.float32)
    (rows, logits), description = run(model(TIED, table=TABLE), tmp_path, ids, x, weights=weights)
    assert description.weight_bytes < 1.02 * TABLE.size * bits / 8
    assert np.linalg.norm(rows - TABLE) <= error
    expected = x.astype(np.float64) @ rows.T
    assert abs(logits - expected).max() < (1e-2 if bits < 16 else 1e-6) * abs(expected).max()


@pytest.mark.parametrize("extreme", [1e30, 1e-30, np.inf])
@pytest.mark.parametrize("weights", ["float16", "int4"])
def test_weights_beyond_the_range_of_float16_are_not_lost(weights, extreme, tmp_path):
    table = TABLE * np.float32(extreme) if np.isfinite(extreme) else TABLE.copy()
    table[3, 4] = extreme
    text = "g (int64[n] ids) => (float[n, 96] rows) { rows = Gather(table, ids) }"
    (rows,), _ = run(model(text, table=table), tmp_path, np.arange(1000), weights=weights)
    np.testing.assert_allclose(rows, table, atol=0.1 * abs(table[np.isfinite(table)]).max())


def test_narrow_weights_of_a_file_stay_narrow_and_exact(tmp_path):
    text = """g (float[m, 96] x) => (float[m, 80] a, float[m, 80] b, float[m, 80] c) {
        h = Cast<to = 1>(halves)  a = MatMul(x, h)
        s = DequantizeLinear<axis = 1>(signed, scales)  b = MatMul(x, s)
        u = DequantizeLinear<axis = 0>(unsigned, scales, zeros)  c = Gemm<transB = 1>(x, u)
    }"""
    weights = {
        "halves": RNG.standard_normal((96, 80)).astype("float16"),
        "signed": RNG.integers(-128, 128, (96, 80), "int8"),
        "unsigned": RNG.integers(0, 256, (80, 96), "uint8"),
        "zeros": RNG.integers(0, 256, 80, "uint8"),
        "scales": RNG.uniform(0.1, 1, 80).astype("f"),
    }
    x = RNG.standard_normal((4, 96), np.float32)
    results, description = run(model(text, **weights), tmp_path, x)
    halves, signed, unsigned, zeros, scales = (w.astype(np.float64) for w in weights.values())
    matrices = halves, signed * scales, (unsigned.T - zeros) * scales
    for found, matrix in zip(results, matrices, strict=True):
        assert abs(found - x @ matrix).max() < 2e-6 * abs(x @ matrix).max()
    assert description.weight_bytes < 1.1 * sum(w.nbytes for w in weights.values())


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_gate_and_up_are_one_matmul(dtype, tmp_path):
    text = """g (float[m, 96] x) => (float[m, 64] y) {
        g = Cast<to = 1>(gate)  u = Cast<to = 1>(up)
        a = MatMul(x, g)  s = Sigmoid(a)  silu = Mul(a, s)  b = MatMul(x, u)  y = Mul(silu, b)
    }"""
    gate, up = RNG.standard_normal((2, 96, 64)).astype(dtype)
    x = RNG.standard_normal((1, 96), np.float32) / 10
    (y,), description = run(model(text, gate=gate, up=up), tmp_path, x, shapes={"x": x.shape})
    a, b = x.astype(np.float64) @ gate, x.astype(np.float64) @ up
    np.testing.assert_allclose(y, a / (1 + np.exp(-a)) * b, atol=1e-5)
    assert sum(step.flops >= 2 * 96 * 64 for step in description.steps) == 1


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(nnkiln.Error, match="weights is 'int3'; give 'int4'"):
        nnkiln.compile(model(TIED, table=TABLE), tmp_path / "m.so", weights="int3")


def test_a_table_with_short_rows_is_not_padded_to_blocks(tmp_path):
    table = TABLE.reshape(-1, 2)
    text = "g (int64[n] ids) => (float[n, 2] rows) { rows = Gather(table, ids) }"
    (rows,), description = run(model(text, table=table), tmp_path, np.arange(9), weights="int8")
    np.testing.assert_array_equal(rows, table[:9])
    assert description.weight_bytes < 1.02 * table.nbytes
