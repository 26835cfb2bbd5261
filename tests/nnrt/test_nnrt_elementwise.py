"""The element-wise operators against NumPy, at the limits of each dtype."""

import math

import numpy as np
import pytest

import nnkiln
from nnkiln import nnrt
from nnrt.harness import DTYPES, check_cases, random_array
from nnrt.oracle_cases import FLOATS, INTEGERS, NUMBERS, case, const, extremes, in_float64, some

erf = np.vectorize(math.erf)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


UNARY = [
    ("ABS", NUMBERS, np.abs, {}),
    ("NEG", NUMBERS, np.negative, {}),
    ("SQUARE", NUMBERS, np.square, {}),
    ("RELU", NUMBERS, lambda x: np.maximum(x, 0), {}),
    ("RELU6", NUMBERS, lambda x: np.clip(x, 0, 6), {}),
    ("CLIP", NUMBERS, lambda x: np.minimum(x, 2), {"min": -math.inf, "max": 2.0}),
    ("CLIP", NUMBERS, lambda x: np.minimum(np.maximum(x, 5), 1), {"min": 5.0, "max": 1.0}),
    ("SQRT", FLOATS, np.sqrt, {}),
    ("RSQRT", FLOATS, lambda x: 1 / np.sqrt(x), {}),
    ("RECIPROCAL", FLOATS, np.reciprocal, {}),
    ("LOG", FLOATS, np.log, {}),
    ("EXP", FLOATS, np.exp, {}),
    ("EXP", FLOATS, lambda x: 0.5 ** (x / 4 - 1), {"base": 0.5, "scale": 0.25, "shift": -1.0}),
    ("EXP", FLOATS, lambda x: 1.0**x, {"base": 1.0}),
    ("SIN", FLOATS, np.sin, {}),
    ("COS", FLOATS, np.cos, {}),
    ("ERF", FLOATS, erf, {}),
    ("CEIL", FLOATS, np.ceil, {}),
    ("FLOOR", FLOATS, np.floor, {}),
    ("ROUND", FLOATS, np.rint, {}),
    ("LEAKY_RELU", FLOATS, lambda x: np.where(x >= 0, x, 0 * x), {}),
    ("LEAKY_RELU", FLOATS, lambda x: np.where(x >= 0, x, 1.5 * x), {"negative_slope": 1.5}),
    ("SIGMOID", FLOATS, sigmoid, {}),
    ("TANH", FLOATS, np.tanh, {}),
    ("SWISH", FLOATS, lambda x: x * sigmoid(x), {}),
    ("HARD_SIGMOID", FLOATS, lambda x: np.clip(x + 3, 0, 6) / 6, {}),
    ("HSWISH", FLOATS, lambda x: x * (np.clip(x + 3, 0, 6) / 6), {}),
    ("GELU", FLOATS, lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))), {}),
    ("GELU", FLOATS, tanh_gelu, {"approximate": True}),
]
BINARY = [
    ("ADD", NUMBERS, np.add, {}),
    ("SUB", NUMBERS, np.subtract, {}),
    ("MUL", NUMBERS, np.multiply, {}),
    ("DIV", NUMBERS, divide, {}),
    ("MOD", NUMBERS, np.fmod, {}),
    ("MAXIMUM", NUMBERS, np.maximum, {}),
    ("MINIMUM", NUMBERS, np.minimum, {}),
    ("SQUARED_DIFFERENCE", NUMBERS, lambda a, b: (a - b) ** 2, {}),
    ("SUB", NUMBERS, lambda a, b: np.clip(a - b, 0, 6), {"activation_type": 2}),
    ("MUL", NUMBERS, lambda a, b: np.maximum(a * b, 0), {"activation_type": 1}),
    ("EQUAL", DTYPES, np.equal, {}),
    ("NOT_EQUAL", DTYPES, np.not_equal, {}),
    ("LESS", NUMBERS, np.less, {}),
    ("LESS_EQUAL", NUMBERS, np.less_equal, {}),
    ("GREATER", NUMBERS, np.greater, {}),
    ("GREATER_EQUAL", NUMBERS, np.greater_equal, {}),
    ("PRELU", NUMBERS, lambda x, w: np.where(x >= 0, x, w * x), {}),
]


def unary_cases(count):
    for turn, (op, dtypes, function, params) in enumerate(UNARY):
        for dtype in some(dtypes, turn, count):
            x = extremes(dtype)
            yield case(op, [x], in_float64(function, x), dynamic=turn % 2 == 0, **params)


def binary_cases(count):
    """Each extreme meets every other."""
    for turn, (op, dtypes, function, params) in enumerate(BINARY):
        for dtype in some(dtypes, turn, count):
            b = extremes(dtype)
            if op in ("DIV", "MOD") and dtype in INTEGERS:
                b = b[b != 0]
            a = np.repeat(extremes(dtype)[:, None], len(b), 1)
            yield case(op, [a, b], in_float64(function, a, b), dynamic=turn % 2 == 0, **params)


def cast_case(source, target):
    x = extremes(source)
    if source in FLOATS and target in INTEGERS:
        x = x[(x > (-1 if target.startswith("u") else -128)) & (x < 128)]
    with np.errstate(over="ignore"):
        y = x.astype(target)
    return case("CAST", [x, const([nnrt.DataType[target.upper()]])], y, exact=True)


def test_one_input_at_the_extremes(tmp_path):
    check_cases(list(unary_cases(1)), "model", tmp_path)


def test_two_inputs_at_the_extremes(tmp_path):
    check_cases(list(binary_cases(3)), "builder", tmp_path)


def test_cast_from_and_to_every_dtype(tmp_path):
    pairs = zip(DTYPES, DTYPES[5:] + DTYPES[:5], strict=True)
    check_cases([cast_case(*pair) for pair in pairs], "builder", tmp_path)


def test_operands_that_line_up_with_given_axes(tmp_path):
    rng = np.random.default_rng(0)
    x, other = random_array(rng, "int16", (2, 3, 3, 3))
    plane, line, flags = x[0], x[1, 1], np.array([True, False, True])
    # The product is beyond float16, and the result is not.
    half, half_scaled = np.float16([[60000, 3]]), np.float16([[60000, -59994]])
    scaled = x * plane[..., None] + plane.T[..., None]
    cases = [
        case("SCALE", [x, plane, plane.T.copy()], scaled, True, axis=-3),
        case("SCALE", [half, np.float16([2]), np.float16([-60000])], half_scaled, axis=0),
        case("BIAS_ADD", [x, plane], x + plane, True),
        case("ELTWISE", [x, line], np.maximum(x, line), True, mode=2),
        case("SELECT", [flags, x, other], np.where(flags[:, None, None], x, other), True),
        case("SELECT", [np.True_, x, other], x, True),
        case("PRELU", [np.int16(-3), np.int16([2])], np.int16(-6)),
        case("CLIP", [np.int8([-128, 0, 127])], np.int8([-128, 0, 100]), min=-1e30, max=100.9),
    ]
    check_cases(cases, "model", tmp_path)


@pytest.mark.parametrize("op", ["div", "mod"])
def test_an_integer_divisor_of_zero_fails_the_run(op, tmp_path):
    b = nnkiln.Builder()
    b.output(getattr(b, op)(7, b.input("x", "uint64", ["n"])))
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        with pytest.raises(nnkiln.Error, match="division by zero") as caught:
            network.run([np.uint64([3, 0])])
        assert caught.value.code == nnrt.ReturnCode.FAILED
        assert network.run([np.uint64([3])])[0].tolist() == [{"div": 2, "mod": 1}[op]]


@pytest.mark.parametrize(
    ("dtype", "build", "message"),
    [
        ("int32", lambda b, x: b.sigmoid(x), "input x is int32; it must be one of float16"),
        ("bool", lambda b, x: b.add(x, x), "input a is bool"),
        ("int8", lambda b, x: b.logical_not(x), "input x is int8; it must be one of bool"),
        ("int8", lambda b, x: b.clip(x, max=math.nan), "parameter max is NaN"),
        ("float32", lambda b, x: b.exp(x, base=0), "parameter base is 0.0; it must be positive"),
        ("float32", lambda b, x: b.cast(x, 0), "input type is 0"),
        ("float32", lambda b, x: b.eltwise([1, 2, 3], x), r"input b .* broadcast to \[3\]"),
        ("float32", lambda b, x: b.bias_add(x, [1]), r"input bias is \[1\]; it must be \[3\]"),
        ("float32", lambda b, x: b.bias_add(x, np.ones((1, 2, 3))), "input bias is"),
        ("float32", lambda b, x: b.prelu(x, [1, 2]), r"input weight is \[2\]; it must be \[3\]"),
        ("float32", lambda b, x: b.scale(x, x, x, axis=1), r"input scale .* must be \[3\]"),
        ("float32", lambda b, x: b.select([True] * 3, x, x), r"condition .* must be \[2\]"),
        ("float32", lambda b, x: b.select(True, x, [1, 2, 3]), r"input b .* must be \[2, 3\]"),
    ],
)
def test_refusals(dtype, build, message):
    b = nnkiln.Builder()
    with pytest.raises(nnkiln.Error, match=message):
        build(b, b.input("x", dtype, (2, 3)))
