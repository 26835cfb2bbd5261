"""Element-wise arithmetic against NumPy."""

import numpy as np
import pytest

import nnkiln
from nnrt.harness import DTYPES, WAYS, Case, Given, check_cases, random_array

INTEGERS = [dtype for dtype in DTYPES if "int" in dtype]
# A few units in the last place of each.
RTOL = {"float16": 2e-3, "float32": 2e-6, "float64": 1e-14}


def pow_case(x, exponent, expected, dynamic=False, const=False, **params):
    return Case(
        f"{x.dtype} ** {exponent.tolist()} with {params}",
        "POW",
        [Given(x, dynamic=dynamic), Given(exponent, const, dynamic and not const)],
        [Given(expected.astype(x.dtype), dynamic=dynamic)],
        params,
        rtol=RTOL.get(x.dtype.name, 0),
    )


@pytest.mark.slow
@pytest.mark.parametrize(("way", "dynamic"), [("model", True), ("builder", False)])
def test_pow_of_every_dtype(way, dynamic, tmp_path):
    rng, cases = np.random.default_rng(0), []
    for dtype in RTOL:
        x, exponent = (
            rng.uniform(0.5, 3, (3, 19)).astype(dtype),
            rng.uniform(-2, 2, 19).astype(dtype),
        )
        expected = (1.5 * x.astype("float64") + 0.25) ** exponent
        cases.append(pow_case(x, exponent, expected, dynamic, scale=1.5, shift=0.25))
    for dtype in INTEGERS:
        x, exponent = random_array(rng, dtype, (3, 19)), rng.integers(0, 100, 19).astype(dtype)
        cases.append(pow_case(x, exponent, (3 * x + 1) ** exponent, dynamic, scale=3.0, shift=1.0))
    check_cases(cases, way, tmp_path)


@pytest.mark.parametrize("way", WAYS)
def test_pow_at_the_edges_of_its_domain(way, tmp_path):
    x = np.array([-np.inf, -2, -1, 0, 0.5, 1, 3, np.inf, np.nan], "float32")
    exponents = np.array([-np.inf, -3, -0.5, 0, 0.5, 1, 2, 3, 11, np.inf, np.nan], "float32")
    with np.errstate(all="ignore"):
        table = x[:, None].astype("float64") ** exponents
    cases = [pow_case(x[:, None], exponents, table)]
    cases += [
        pow_case(x, exponents[i : i + 1], table[:, i], const=True) for i in range(len(exponents))
    ]
    signed = np.array([-2, -1, 1, 2], "int32")
    cases.append(pow_case(signed, np.array([-3], "int32"), np.array([0, -1, 1, 0])))
    # The base is beyond float16, and the result is not.
    half, root = np.array([4, 900], "float16"), np.array([0.5], "float16")
    cases.append(pow_case(half, root, np.array([200, 3000]), scale=10000.0))
    check_cases(cases, way, tmp_path)


@pytest.mark.parametrize(
    ("dtype", "exponent", "params", "message"),
    [
        ("bool", 1, {}, "input x is bool; it must be one of int8"),
        ("int32", 2, {"scale": 0.5}, "parameter scale is 0.5, which int32 cannot hold"),
        ("uint8", 2, {"shift": -1.0}, "parameter shift is -1.0, which uint8 cannot hold"),
        ("int32", 2.5, {}, "input exponent is 2.5, which int32 cannot hold"),
        ("float32", [1, 2], {}, r"the shapes \[3\] and \[2\] do not broadcast"),
    ],
)
def test_pow_refusals(dtype, exponent, params, message):
    b = nnkiln.Builder()
    with pytest.raises(nnkiln.Error, match=rf"operation 0 \(POW\): {message}"):
        b.pow(b.input("x", dtype, [3]), exponent, **params)
