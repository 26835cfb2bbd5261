"""Normalisations, and the edges of the reductions, against NumPy."""

import numpy as np
import pytest

import nnkiln
from nnrt.harness import check_cases, random_array
from nnrt.oracle_cases import FLOATS, case, const, in_float64, some


def standard(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def log_softmax(x, axis):
    z = x - x.max(axis, keepdims=True)
    return z - np.log(np.exp(z).sum(axis, keepdims=True))


def local_response(x, radius):
    near = [x[..., max(c - radius, 0) : c + radius + 1] for c in range(x.shape[-1])]
    return x * (2 + 0.5 * np.stack([(w * w).sum(-1) for w in near], -1)) ** -0.75


def unit(x, axes, epsilon):
    return x / np.sqrt(np.maximum((x * x).sum(axes, keepdims=True), epsilon))


SHAPE = (2, 3, 5, 19)
LRN = {"bias": 2.0, "alpha": 0.5, "beta": 0.75}
NORMS = [
    (
        "BATCH_NORM",
        [(19,)] * 4,
        lambda x, scale, offset, mean, var: (x - mean) / np.sqrt(var + 0.5) * scale + offset,
        {"epsilon": 0.5},
    ),
    (
        "INSTANCE_NORM",
        [(3,)] * 2,
        lambda x, scale, bias: standard(x, (2, 3), 0) * scale[:, None, None] + bias[:, None, None],
        {},
    ),
    (
        "LAYER_NORM",
        [(5, 19)] * 2,
        lambda x, gamma, beta: standard(x, (2, 3), 0.25) * gamma + beta,
        {"begin_norm_axis": 2, "begin_param_axis": -4, "epsilon": 0.25},
    ),
    ("L2_NORMALIZE", [], lambda x: unit(x, None, 0), {}),
    (
        "L2_NORMALIZE",
        [],
        lambda x: np.maximum(unit(x, (0, 2), 8), 0),
        {"axis": [-2, 0], "epsilon": 8.0, "activation_type": 1},
    ),
    ("LRN", [], lambda x: local_response(x, 2), {"depth_radius": 2, **LRN}),
    ("LRN", [], lambda x: local_response(x, 99), {"depth_radius": 2**63 - 1, **LRN}),
    ("SOFTMAX", [], lambda x: np.exp(log_softmax(x, 1)), {"axis": 1}),
    ("LOG_SOFTMAX", [], lambda x: log_softmax(x, -1), {"axis": -1}),
]


def norm_cases(count, dynamic):
    rng = np.random.default_rng(0)
    for turn, (op, shapes, function, params) in enumerate(NORMS):
        for dtype in some(FLOATS, turn + dynamic, count):
            inputs = [random_array(rng, dtype, SHAPE)]
            inputs += [rng.uniform(0.5, 2, shape).astype(dtype) for shape in shapes]
            yield case(op, inputs, in_float64(function, *inputs), dynamic, **params)


@pytest.mark.parametrize(("way", "dynamic"), [("model", True), ("builder", False)])
def test_norms(way, dynamic, tmp_path):
    check_cases(list(norm_cases(1, dynamic)), way, tmp_path)


def test_sums_at_the_limits_of_their_dtypes(tmp_path):
    low, high, last = -(2**63), 2**63 - 1, const([-1])
    longs = np.int64(
        [[high, high, high - 3], [low, low, low], [low, high, 5], [9, -1, 0], [-9, 1, 0]]
    )
    half = np.full((1, 4096), 300, "float16")
    special = np.float32([[1] * 18 + [np.nan], [np.inf] + [-np.inf] * 18, [-np.inf] * 19])
    masked = np.float32([[0, -np.inf, 0], [1e30, 0, -1e30]])
    cases = [
        case("REDUCE_MEAN", [longs, last], np.int64([high - 1, low, 1, 2, -2]), True),
        case("REDUCE_MEAN", [np.uint64([2**64 - 1, 2**64 - 4]), last], np.uint64(2**64 - 3)),
        case("REDUCE_MEAN", [half, last], np.float16([300])),
        case("REDUCE_L2", [half, last], np.float16([19200])),
        case("REDUCE_SUM", [half, last], np.float16([1200]), reduce_to_end=True, coeff=2**-10),
        case("L2_NORMALIZE", [half], np.full_like(half, 1 / 64)),
        case("REDUCE_MAX", [special, last], np.float32([np.nan, np.inf, -np.inf])),
        case("REDUCE_MIN", [special, last], np.float32([np.nan, -np.inf, -np.inf]), True),
        case("REDUCE_SUM", [np.zeros((2, 0), "int8"), last], np.int8([0, 0]), True),
        case("SOFTMAX", [masked], np.float32([[0.5, 0, 0.5], [1, 0, 0]])),
    ]
    check_cases(cases, "model", tmp_path)


@pytest.mark.parametrize(
    ("dtype", "build", "message"),
    [
        ("int32", lambda b, x: b.reduce_sum(x, [0], reduce_to_end=True, coeff=2), "coeff is 2.0"),
        ("int32", lambda b, x: b.reduce_max(x, [0, 1], reduce_to_end=True), "must hold one axis"),
        ("int32", lambda b, x: b.reduce_min(x, [1, -1]), "each axis at most once"),
        ("int32", lambda b, x: b.softmax(x), "input x is int32"),
        ("float32", lambda b, x: b.instance_norm(x, [1] * 3, [1] * 3), "rank must be at least 3"),
        ("float32", lambda b, x: b.layer_norm(x, 1, 1, begin_norm_axis=2), "begin_norm_axis is 2"),
        ("float32", lambda b, x: b.layer_norm(x, 1, 1, begin_param_axis=2), "begin_param_axis"),
        ("float32", lambda b, x: b.batch_norm(x, *[[1] * 3] * 3, [1]), r"variance is \[1\]"),
        ("float32", lambda b, x: b.l2_normalize(x, epsilon=-1), "epsilon is -1.0"),
    ],
)
def test_refusals(dtype, build, message):
    b = nnkiln.Builder()
    with pytest.raises(nnkiln.Error, match=message):
        build(b, b.input("x", dtype, (2, 3)))
