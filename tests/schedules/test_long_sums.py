"""Long sums of terms that are all alike, where one chain of float32 additions drifts the most."""

import numpy as np
import pytest

from core_cases import HOST, OTHER_CPUS, Cases, np_convolve, np_softmax, window
from nnkiln.compiler.ops.convolution import average_pool, convolve
from nnkiln.compiler.ops.linear import attention, matmul
from nnkiln.compiler.ops.reduction import mean, reduce, softmax, standardize
from nnkiln.compiler.ops.scans import running_total
from nnkiln.ir.graph import constant
from nnkiln.runtime.drivers import accelerators
from nnkiln.targets.catalog import resolve

LONG = 200_003
# Each addition of a GEMM's block of 256 may round the same way.
GEMM_TOLERANCE = 256 * 2**-25


@pytest.fixture(
    params=["host", *(pytest.param(x, marks=pytest.mark.slow) for x in ("opencl", *OTHER_CPUS))]
)
def c(request, tmp_path):
    if request.param != "opencl":
        return Cases(tmp_path / "m.so", OTHER_CPUS.get(request.param, HOST))
    if "opencl" not in {found.api for found in accelerators()}:
        pytest.skip("there is no opencl device; Debian's pocl-opencl-icd is one for OpenCL")
    return Cases(tmp_path / "m.so", resolve("opencl"))


def flat(shape):
    return np.full(shape, 0.7, np.float32)


def half_flat(shape):
    """Noise in the first half of the longest axis."""
    x = flat(shape)
    half = np.array_split(x, 2, np.argmax(shape))[0]
    half[...] = np.random.default_rng(0).random(half.shape)
    return x


def with_specials(shape):
    x = flat(shape)
    x[:1, 0], x[:1, 1], x[-1:, 2], x[:, 3] = np.inf, np.nan, -np.inf, 3e38
    return x


def np_standardize(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def test_reductions(c):
    for shape, axes in [(("n", 8), (0,)), ((2, "n"), (1,)), ((1, 400, 500, 3), (1, 2))]:
        with c.case(f"mean and norm of {shape}"):
            x = c.input(*shape, make=half_flat)
            c.expect(mean(x, axes), lambda x, axes=axes: x.mean(axes, keepdims=True), x)
            c.expect(standardize(x, axes, 1e-5), lambda x, axes=axes: np_standardize(x, axes), x)
    with c.case("softmax"):
        x = c.input("n", 8, make=half_flat)
        c.expect(softmax(x, axis=0), lambda x: np_softmax(x, 0), x)
    with c.case("pool"):
        x = c.input(1, 300, 300, 8, make=flat)
        pooled = average_pool(x, window=window((300, 300)))
        c.expect(pooled, lambda x: x.mean((1, 2), keepdims=True), x)
    with c.case("running total"):
        x = c.input("n", 3, make=flat)
        c.expect(running_total(x, axis=0, combine="sum"), lambda x: x.cumsum(0), x)
    with c.case("infinities, NaN and overflow"):
        x = c.input("n", 8, make=with_specials)
        total = reduce(x, axes=(0,), reducer="sum")
        c.expect(total, lambda x: x.sum(0, keepdims=True).astype(np.float32), x)
    c.check({"n": LONG}, {"n": 64}, {"n": 65})


def test_matmuls_and_convolutions(c):
    for rows, k_size in (1, LONG), (7, "n"):
        with c.case(f"{rows} by {k_size}"):
            a, b = c.input(rows, k_size, make=flat), c.input(k_size, 5, make=flat)
            c.expect(matmul(a, b), np.matmul, a, b, tolerance=GEMM_TOLERANCE)
    with c.case("in slices"):
        a, b = c.input(2, 1 << 19, make=flat), constant(flat((1 << 19, 3)))
        c.expect(matmul(a, b), np.matmul, a, b, tolerance=GEMM_TOLERANCE)
    for size, channels, groups in ((15, 15), 256, 1), ((90, 90), 3, 1), ((2000, 4), 8, 8):
        with c.case(f"window of {size}"):
            x = c.input(1, *size, channels, make=flat)
            weight = constant(flat((8, *size, channels // groups)))
            result = convolve(x, weight, window(size), groups)
            c.expect(
                result, lambda x, w, s=size, g=groups: np_convolve(x, w, window(s), g), x, weight
            )
    c.check({"n": LONG}, {"n": 255}, {"n": 256}, {"n": 259})


def test_attention(c):
    def expected(q, k, v):
        return np_softmax(q @ k) @ v

    def huge(shape):
        return np.full(shape, 1e38)

    for label, keys, make in ("many keys", "n", flat), ("huge values", 100, huge):
        with c.case(label, "attention"):
            q, k = c.input("m", 4, make=flat), c.input(4, keys, make=half_flat)
            v = c.input(keys, 8, make=make)
            c.expect(attention(q, k, v, scale=1.0), expected, q, k, v)
    c.check({"m": 1, "n": LONG}, {"m": 3, "n": LONG}, {"m": 3, "n": 256}, {"m": 1, "n": 1})
