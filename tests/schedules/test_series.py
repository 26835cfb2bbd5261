"""The vector series, over the whole range of float32 and float64, against long double."""

import numpy as np
import pytest

import nnkiln
from core_cases import HOST, OTHER_CPUS, Cases
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.arithmetic import integer_power

# In units of the last place.
LARGEST_ERRORS = {
    **dict.fromkeys(("sin", "cos", "asin", "acos", "atan"), 3),
    **dict.fromkeys(("tan", "sinh", "cosh", "asinh", "acosh", "atanh"), 5),
}
ONLY_FLOAT64 = {"exp": 1.5, "log": 1.5, "tanh": 3.5}
ORACLES = {name: getattr(np, name.replace("a", "arc", name[0] == "a")) for name in LARGEST_ERRORS}
ORACLES |= {name: getattr(np, name) for name in ONLY_FLOAT64}
# With fused multiply-adds, and without.
CPUS = pytest.mark.parametrize("cpu", [HOST, *filter(None, [OTHER_CPUS.get("x86-64-v2")])])


def samples(dtype):
    """Every exponent, the usual range densely, the edges, and the floats around zeros of sin."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    anywhere = np.frombuffer(rng.bytes(20_000 * info.bits // 8), dtype)
    usual = 2 ** rng.uniform(-6, 10, 60_000)
    edges = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 89.4, 710.4, 1e6, info.max, np.inf]
    near = np.concatenate([np.arange(1, 600_000, 97) * np.pi / 2, edges]).astype(dtype)
    x = np.concatenate([anywhere, usual, near, np.nextafter(near, 0), np.nextafter(near, np.inf)])
    return np.concatenate([x, -x]).astype(dtype)


def largest_error(found, exact):
    rounded = exact.astype(found.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[exact == 0]), np.signbit(exact[exact == 0]))
    units = np.abs(rounded) - np.nextafter(np.abs(rounded), -1)
    return (np.abs(found - exact) / units)[finite].max()


@CPUS
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
@pytest.mark.slow
def test_errors(tmp_path, cpu, dtype):
    c, limits = (
        Cases(tmp_path / "m.so", cpu),
        LARGEST_ERRORS | (ONLY_FLOAT64 if dtype == "float64" else {}),
    )
    with c.case("functions"):
        x = c.input("n", dtype=dtype)
        for name in limits:
            c.expect(getattr(e, name)(x), None)
    x = samples(dtype)
    with nnkiln.load(c.build()) as network:
        results = zip(limits, network.run([x]), strict=True)
    errors = {name: largest_error(y, ORACLES[name](x.astype(np.longdouble))) for name, y in results}
    assert {name: error for name, error in errors.items() if error > limits[name]} == {}


@CPUS
@np.errstate(all="ignore")
def test_powers_and_remainders(tmp_path, cpu):
    c = Cases(tmp_path / "m.so", cpu)
    with c.case("functions"):
        x, y = c.input("n"), c.input("n")
        for function in e.float_power, e.fmod:
            c.expect(function(x, y), None)
    special = np.float32([0, 1e-45, 0.5, 1, 2, 3, 2.5, 2**24 - 1, 2**24, 3e38, np.inf, np.nan])
    pairs = np.meshgrid(*[np.concatenate([special, -special])] * 2)
    x, rng = samples("float32"), np.random.default_rng(1)
    exponents = np.where(rng.random(len(x)) < 0.5, rng.integers(-9, 9, len(x)), rng.permutation(x))
    x = np.concatenate([pairs[0].ravel(), x, rng.uniform(0.9, 1.1, 9000)]).astype("float32")
    y = np.concatenate([pairs[1].ravel(), exponents, rng.uniform(-900, 900, 9000)]).astype(
        "float32"
    )
    with nnkiln.load(c.build()) as network:
        power, remainder = network.run([x, y])
    assert largest_error(power, np.power(x.astype(np.longdouble), y)) <= 1
    assert largest_error(remainder, np.fmod(x.astype(np.longdouble), y)) == 0


def test_integer_powers_and_quotients(tmp_path):
    c = Cases(tmp_path / "m.so")
    for dtype in "int8", "uint16", "int32", "uint32", "int64":
        with c.case(dtype):
            x, info = c.input(301, dtype=dtype), np.iinfo(dtype)
            shifts = c.rng.integers(0, info.bits - 1, 301).astype(dtype)
            y = c.given(c.random(301, dtype) >> shifts | 1)
            size = c.given((c.random(301, dtype) & info.max) >> shifts)
            c.expect(integer_power(x, size), np.power, x, size)
            c.expect(e.quotient(x, y), lambda x, y: (x - np.fmod(x, y)) // y, x, y)
    c.check()
