"""TOP_K and ARG_MAX against a stable sort in NumPy."""

import numpy as np
import pytest

import nnkiln
from nnkiln import nnrt
from nnrt.harness import DTYPES, Case, Given, check_cases, random_array, run


def with_ties(rng, dtype, shape):
    pool = random_array(rng, dtype, 12)
    if dtype.startswith("float"):
        pool[:5] = np.nan, np.inf, -np.inf, 0.0, -0.0
    elif dtype != "bool":
        pool[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    return rng.choice(pool, shape)


def largest(x, k, axis, by_rank=True):
    backwards = np.argsort(np.flip(x, axis), axis, kind="stable")
    order = (x.shape[axis] - 1 - np.flip(backwards, axis)).take(range(k), axis)
    order = order if by_rank else np.sort(order, axis)
    return np.take_along_axis(x, order, axis), order.astype("int32")


def top_k_case(x, k, axis, by_rank=True, dynamic=False):
    inputs = [Given(x, dynamic=dynamic), Given(np.array([k], "int32"), const=True)]
    outputs = [Given(y, dynamic=dynamic) for y in largest(x, k, axis, by_rank)]
    name = f"{x.dtype}{x.shape} {k=} {axis=}"
    return Case(name, "TOP_K", inputs, outputs, {"axis": axis, "sorted": by_rank})


def test_every_dtype_with_ties_and_nan(tmp_path):
    rng, cases = np.random.default_rng(0), []
    for i, dtype in enumerate(DTYPES):
        x = with_ties(rng, dtype, [(3, 45), (9, 2, 19), (37,)][i % 3])
        axis, dynamic = int(rng.integers(-x.ndim, x.ndim)), i % 2 == 0
        k = int(rng.integers(2, x.shape[axis] + 1))
        cases.append(top_k_case(x, k, axis, i % 4 < 2, dynamic))
        cases.append(top_k_case(x, 1, axis, dynamic=not dynamic))
    check_cases(cases, "builder", tmp_path)


def test_edges(tmp_path):
    rising = np.arange(200_000, dtype="float32")
    cases = [
        top_k_case(rising, 100_000, 0),
        top_k_case(rising[:6].reshape(2, 3), 0, 1),
        top_k_case(rising[:0].reshape(0, 3), 2, 1),
        top_k_case(np.full((2, 35), -np.inf, "float32"), 1, 1),
    ]
    x = with_ties(np.random.default_rng(1), "float32", (4, 5))
    for k, values, keep in (1, False, False), (1, True, True), (5, True, False):
        y = largest(x, k, 1)[not values]
        params = {"top_k": k, "out_max_value": values, "keep_dims": keep}
        y = y if keep or k > 1 else y[:, 0]
        cases.append(Case(str(params), "ARG_MAX", [Given(x)], [Given(y)], params))
    check_cases(cases, "model", tmp_path)


def test_quantised_values_keep_their_scale(tmp_path):
    b, quant = nnkiln.Builder(), nnrt.QuantParam(0.5, 3)
    x = b.input("x", "int8", [4], quant=quant)
    results = [*b.top_k(x, 2), b.arg_max(x)]
    assert [y.quant for y in results] == [quant, None, None]
    for y in results:
        b.output(y)
    found = run(b, [np.array([1, 9, -5, 4], "int8")], tmp_path)
    assert [y.tolist() for y in found] == [[9, 4], [1, 3], 1]


def test_k_beyond_the_axis_is_refused(tmp_path):
    b = nnkiln.Builder()
    with pytest.raises(nnkiln.Error, match="parameter top_k is 4; it must be from"):
        b.arg_max(b.constant(np.zeros(3)), top_k=4)
    b.output(b.top_k(b.input("x", "float32", [-1]), 4)[0])
    with pytest.raises(nnkiln.Error, match=r"\(TOP_K\): input k is 4; .* axis 0, 3"):
        run(b, [np.zeros(3, "float32")], tmp_path)
