"""Slices, broadcasting and reductions that Hypothesis draws, against NumPy.

The cases of a test are drawn first, so that they can share a library.
"""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from nnrt.harness import DTYPES, Given, check_cases, random_array
from nnrt.oracle_cases import FLOATS, NUMBERS, case, const, in_float64
from nnrt.test_nnrt_indexing import MASKS, encode

# Extents below, at and above a vector's lanes.
EXTENTS = st.sampled_from([3, 1, 2, 5, 8, 17])
SHAPES = st.lists(EXTENTS, min_size=1, max_size=4).map(tuple)
GENERATORS = st.integers(0, 2**32).map(np.random.default_rng)


def draw_cases(strategy, count, start=0):
    """Return `count` distinct cases, which are the same in every run."""
    found = {}

    @seed(start)
    @settings(
        max_examples=4 * count,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def collect(drawn):
        found[drawn.name] = drawn

    collect()
    # Hypothesis starts with the simplest examples, and follows each with close variations.
    return list(found.values())[::-3][:count]


@st.composite
def slices(draw, dynamic):
    rng, shape = draw(GENERATORS), draw(SHAPES)
    x = random_array(rng, draw(st.sampled_from(DTYPES)), shape)
    bound = st.none() | st.integers(-20, 20)
    steps = st.sampled_from([1, -1, 2, -2, 3, -9])
    index = [
        draw(st.builds(slice, bound, bound, steps) | st.integers(-extent, extent - 1))
        for extent in shape
    ]
    if draw(st.booleans()):
        first = draw(st.integers(0, len(shape)))
        index[first : draw(st.integers(first, len(shape)))] = [...]
    else:
        del index[draw(st.integers(1, len(shape))) :]
    for _ in range(draw(st.integers(0, 2))):
        index.insert(draw(st.integers(0, len(index))), None)
    lists, masks = encode(index, rng)
    return case("STRIDED_SLICE", [x, *map(const, lists)], x[tuple(index)], dynamic, True, **masks)


BROADCASTING = {
    "SUB": np.subtract,
    "MUL": np.multiply,
    "MAXIMUM": np.maximum,
    "LESS": np.less,
    "WHERE": np.where,
    "LOGICAL_OR": np.logical_or,
}


@st.composite
def broadcasts(draw, dynamic):
    rng, op = draw(GENERATORS), draw(st.sampled_from(list(BROADCASTING)))
    dtype = "bool" if op == "LOGICAL_OR" else draw(st.sampled_from(NUMBERS))
    dtypes = ["bool"] * (op == "WHERE") + [dtype, dtype]
    whole = draw(SHAPES)
    operands = []
    for each in dtypes:
        last = whole[draw(st.integers(0, len(whole))) :]
        x = random_array(rng, each, [draw(st.sampled_from([n, n, 1])) for n in last])
        # Only a fixed 1 broadcasts.
        hidden = tuple(axis for axis, n in enumerate(x.shape) if dynamic and n != 1)
        operands.append(Given(x, dynamic=hidden))
    with np.errstate(over="ignore"):
        y = BROADCASTING[op](*(x.array for x in operands))
    return case(op, operands, y, dynamic, exact=True)


def exact_mean(x, axis, keepdims):
    if x.dtype.kind == "f":
        return x.mean(axis, keepdims=keepdims)
    total = np.asarray(x.astype(object).sum(axis, keepdims=keepdims), object)
    truncated = [abs(n) * total.size // x.size * (1 if n > 0 else -1) for n in total.flat]
    return np.array(truncated, x.dtype).reshape(total.shape)


REDUCTIONS = {
    "REDUCE_SUM": (NUMBERS, np.sum),
    "REDUCE_MEAN": (NUMBERS, exact_mean),
    "REDUCE_PROD": (NUMBERS, np.prod),
    "REDUCE_MAX": (NUMBERS, np.max),
    "REDUCE_MIN": (NUMBERS, np.min),
    "REDUCE_L2": (FLOATS, lambda x, **options: np.sqrt(np.sum(x * x, **options))),
    "REDUCE_ALL": (["bool"], np.all),
    "ALL": (DTYPES, np.all),
}


@st.composite
def reductions(draw, dynamic):
    rng, op = draw(GENERATORS), draw(st.sampled_from(list(REDUCTIONS)))
    (dtypes, function), shape = REDUCTIONS[op], draw(SHAPES)
    dtype = draw(st.sampled_from(dtypes))
    x = random_array(rng, dtype, shape)
    listed = axes = draw(arrays.valid_tuple_axes(len(shape), min_size=1))
    params, factor = {"keep_dims": draw(st.booleans())}, 1
    keepdims = params["keep_dims"]
    if op != "ALL":
        params |= {"reduce_to_end": draw(st.booleans()), "coeff": draw(st.sampled_from([0, 1e-6]))}
        if dtype in FLOATS or not params["reduce_to_end"]:
            params["coeff"] = draw(st.sampled_from([-0.5, params["coeff"]]))
        if params["reduce_to_end"]:
            listed, axes, keepdims = axes[:1], range(axes[0] % len(shape), len(shape)), False
            factor = -0.5 if params["coeff"] == -0.5 else 1
    count = np.prod([shape[axis] for axis in axes])
    if op.endswith("ALL"):
        x = (rng.random(shape) > 0.7 / count).astype(dtype)
    elif dtype in FLOATS:
        # These multiply and add exactly, in any order, and stay within range.
        x = rng.choice([-1, 1] if op == "REDUCE_PROD" else np.arange(-9, 9) / 4, shape).astype(
            dtype
        )
    elif op == "REDUCE_PROD":
        x |= 1  # or a long product is always 0

    def reduced(x):
        y = function(x, axis=tuple(axes), keepdims=keepdims)
        return y if factor == 1 else y * factor

    return case(op, [x, const(listed)], in_float64(reduced, x), dynamic, **params)


static_and_dynamic = pytest.mark.parametrize(
    ("way", "dynamic"), [("model", True), ("builder", False)]
)


@static_and_dynamic
def test_strided_slice(way, dynamic, tmp_path):
    cases = draw_cases(slices(dynamic), 16, dynamic)
    assert all(any(each.params[mask] for each in cases) for mask in MASKS)
    check_cases(cases, way, tmp_path)


@static_and_dynamic
def test_broadcasting(way, dynamic, tmp_path):
    check_cases(draw_cases(broadcasts(dynamic), 16, dynamic), way, tmp_path)


@pytest.mark.slow
@static_and_dynamic
def test_reductions(way, dynamic, tmp_path):
    check_cases(draw_cases(reductions(dynamic), 20, dynamic), way, tmp_path)
