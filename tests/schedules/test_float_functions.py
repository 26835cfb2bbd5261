"""The vector polynomials, over the whole float32 range."""

import math

import numpy as np
import pytest

import nnkiln
from core_cases import HOST, OTHER_CPUS, Cases, np_erf
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.arithmetic import exact_gelu, gated
from nnkiln.compiler.ops.linear import attention
from nnkiln.ir.graph import constant

ORACLES = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np_erf,
}
# In units of the last place.
LARGEST_ERRORS = {"exp": 1.3, "log": 1, "tanh": 7, "sigmoid": 2.5, "erf": 6.6}
# Smaller results of sigmoid are only this close.
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
SPECIAL = [0, 1e-45, 1e-40, SMALLEST_NORMAL, 1, 88.72283, 88.72284, 103.97, 3.4028235e38, np.inf]


@pytest.fixture(scope="module", params=["host", *{"x86-64-v2"} & set(OTHER_CPUS)])
def functions(request, tmp_path_factory):
    """With fused multiply-adds, and without."""
    path = tmp_path_factory.mktemp("functions") / "m.so"
    c = Cases(path, OTHER_CPUS.get(request.param, HOST))
    with c.case("functions"):
        x = c.input("n")
        for name in ORACLES:
            c.expect(getattr(e, name)(x), None)
    with nnkiln.load(c.build()) as network:
        yield lambda x: dict(zip(ORACLES, network.run([np.asarray(x, "f")]), strict=True))


def every(step, low=0, high=np.inf):
    """Each `step`th float32 from `low` to `high`, and their negatives."""
    x = np.arange(*np.float32([low, high]).view(np.uint32), step, np.uint32).view(np.float32)
    return np.concatenate([x, -x])


@np.errstate(all="ignore")
def test_errors(functions):
    special = np.float32([*SPECIAL, np.nan])
    x = np.concatenate([every(20011), every(1009, 2**-4, 128), special, -special])
    for name, found in functions(x).items():
        exact = ORACLES[name](x.astype(np.float64))
        rounded = exact.astype(np.float32)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~finite], rounded[~finite], name)
        errors = np.abs(found - exact) / np.spacing(np.abs(rounded))
        if name == "sigmoid":
            errors[(exact < SMALLEST_NORMAL) & (np.abs(found - exact) < SMALLEST_NORMAL)] = 0
        assert errors[finite].max() <= LARGEST_ERRORS[name], name


def test_exact_values(functions):
    found = functions([0.0, -0.0, 1, np.inf, -np.inf])
    assert found["exp"][[0, 1, 3, 4]].tolist() == [1, 1, np.inf, 0]
    assert found["log"][:4].tolist() == [-np.inf, -np.inf, 0, np.inf]
    assert found["sigmoid"][[0, 1, 3, 4]].tolist() == [0.5, 0.5, 1, 0]
    for name in "tanh", "erf":
        assert found[name][[0, 1, 3, 4]].tobytes() == np.float32([0, -0.0, 1, -1]).tobytes()


def test_saturation(functions):
    for name, limit in ("erf", 5), ("tanh", 12):
        x = every(1009, limit)
        np.testing.assert_array_equal(functions(x)[name], np.sign(x))
        assert np.abs(functions(every(7, 2, limit))[name]).max() == 1
    x = every(1009, 105)
    np.testing.assert_array_equal(functions(x)["sigmoid"], x > 0)


@pytest.mark.parametrize("name", ["host", *{"x86-64-v2"} & set(OTHER_CPUS)])
@np.errstate(all="ignore")
def test_shortcuts(tmp_path, name):
    c = Cases(tmp_path / "m.so", OTHER_CPUS.get(name, HOST))
    with c.case("shortcuts"):
        x, ones, scores = c.input("n"), c.input("n"), c.input("n", 1)
        # The scores are 0 and x, so the second weight is a sigmoid made of attention's exponential.
        key, value = (constant(np.float32(rows)) for rows in ([[0, 1]], [[0], [1]]))
        for result in exact_gelu(x), gated(ones, x), attention(scores, key, value, scale=1.0):
            c.expect(result, None)
    special = np.float32([*SPECIAL, np.nan])
    x = np.concatenate([every(20011), every(1009, 2**-4, 128), special, -special])
    with nnkiln.load(c.build()) as network:
        gelu, gate, weight = network.run([x, np.ones_like(x), x[:, None]])
    x, finite = x.astype(np.float64), np.isfinite(x)
    exact, sigmoid = x * (1 + np_erf(x / math.sqrt(2))) / 2, ORACLES["sigmoid"](x)
    np.testing.assert_array_equal(gelu[~finite], exact[~finite])
    np.testing.assert_array_equal(gate[~finite], sigmoid[~finite])
    assert (np.abs(gelu - exact) <= 1.7e-6 * np.abs(x) + 1e-45)[finite].all()
    assert np.abs(gelu - exact)[finite & (x < 1)].max() <= 7e-7
    assert (np.abs(gelu - exact) <= 1e-3 * np.abs(exact) + 1e-7)[finite].all()
    for found in gate, weight[:, 0]:
        errors = np.abs(found - sigmoid)
        assert (errors <= 4.1e-6 * sigmoid + 2e-38)[finite].all()
        assert (errors <= 8e-7 * sigmoid)[finite & (x > -10)].all()
