"""Quantised operators are within one step of: dequantise, compute in float64, quantise."""

import math

import numpy as np
import pytest

import nnkiln
from nnkiln.nnrt import DataType, QuantParam, ReturnCode
from nnrt import harness, window_oracle
from nnrt.harness import Case, Given

BYTES = ["int8", "uint8"]


def along(values, axis, rank):
    return np.reshape(values, (-1, *(1,) * (rank - 1 - axis % rank)))


def dequantized(array, quant, axis=-1):
    zeros, scales = (along(v, axis, array.ndim) for v in (quant.zero_points, quant.scales))
    return (array.astype(float) - zeros) * scales


def quantized(real, quant, dtype, axis=-1):
    zeros, scales = (along(v, axis, real.ndim) for v in (quant.zero_points, quant.scales))
    steps = np.clip(real / scales + zeros, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.trunc(steps + np.copysign(0.5, steps)).astype(dtype)


class Maker:
    def __init__(self, dtype, per_channel):
        self.rng, self.dtype, self.per_channel = np.random.default_rng(0), dtype, per_channel

    def operand(self, shape, axis=-1, positive=False, **options):
        """Return an input and its real values. Without an `axis` it has one scale."""
        count = shape[axis] if self.per_channel and axis is not None else 1
        low = np.iinfo(self.dtype).min
        zeros = low + (np.zeros(count, int) if positive else self.rng.integers(90, 170, count))
        quant = QuantParam(self.rng.uniform(0.01, 0.03, count), zeros)
        array = np.maximum(harness.random_array(self.rng, self.dtype, shape), low + 8 * positive)
        return Given(array, quant=quant, **options), dequantized(array, quant, axis or 0)

    def case(self, op, inputs, real, params=None):
        """The output's range is most of the real one, so that a few elements saturate."""
        output = Given(real)
        if real.dtype != bool:
            count = real.shape[-1] if self.per_channel else 1
            low, high = np.quantile(real, [0.02, 0.98])
            low, high = min(low, 0), max(high, 0)
            scales = (high - low) / 255 * self.rng.uniform(1, 1.3, count)
            quant = QuantParam(
                scales, np.rint(-low / scales).astype(int) + np.iinfo(self.dtype).min
            )
            output = Given(quantized(real, quant, self.dtype), quant=quant)
        return Case(f"{op} {params}", op, inputs, [output], params or {})

    def product(self, op, image, filters, dynamic=False, **params):
        x, real_x = self.operand(image, None, dynamic=dynamic)
        weight, real_weight = self.operand(filters, 0, const=True)
        bias = self.rng.integers(-5000, 5000, filters[0], "int32")
        real_bias = bias * x.quant.scales[0] * np.array(weight.quant.scales)
        real = window_oracle.compute(op, real_x, real_weight, real_bias, **params)
        return self.case(op, [x, weight, Given(bias, const=True)], real, params)


def check_within_a_step(cases, way, directory):
    for case, (found,) in zip(cases, harness.run_cases(cases, way, directory), strict=True):
        expected = case.outputs[0].array
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), case.name
        distance = np.abs(found.astype(int) - expected)
        assert distance.max() <= (found.dtype != bool), case.name
        # Only a value at the very edge of a step may differ, so rounding must be to the nearest.
        assert distance.mean() < 0.03, case.name


each_kind = pytest.mark.parametrize(
    ("dtype", "per_channel", "way"),
    [
        ("int8", False, "model"),
        ("int8", True, "builder"),
        ("uint8", False, "builder"),
        ("uint8", True, "model"),
    ],
)


@pytest.mark.slow
@each_kind
def test_convolutions_products_and_pools(dtype, per_channel, way, tmp_path):
    m, image = Maker(dtype, per_channel), (2, 6, 7, 4)
    cases = [
        m.product("CONV2D", image, (6, 3, 2, 2), group=2, pad=(1, 2, 0, 1), activation_type=1),
        m.product("DEPTHWISE_CONV2D_NATIVE", image, (8, 3, 3, 1), pad_mode=0, activation_type=2),
        m.product("CONV2D_TRANSPOSE", image, (6, 4, 2, 2), strides=(2, 2), group=2, pad_mode=0),
        m.product("CONV2D_TRANSPOSE", image, (3, 3, 3, 4), strides=(2, 2), output_paddings=(1, 0)),
        m.product("FULL_CONNECTION", image, (9, 28), dynamic=True),
    ]
    (a, real_a), (b, real_b) = m.operand((2, 9, 20), 1), m.operand((11, 20), 0)
    cases.append(m.case("MATMUL", [a, b], real_a @ real_b.T, {"transpose_b": True}))
    x, real = m.operand(image)
    window = {"kernel_size": (3, 2), "strides": (2, 1), "pad": (1, 1, 1, 0), "round_mode": 1}
    for op in "AVG_POOL", "MAX_POOL":
        cases.append(m.case(op, [x], window_oracle.compute(op, real, **window), window))
    check_within_a_step(cases, way, tmp_path)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


erf = np.vectorize(math.erf)
UNARY = {
    "ABS": np.abs,
    "NEG": np.negative,
    "SQUARE": np.square,
    "EXP": np.exp,
    "SIN": np.sin,
    "COS": np.cos,
    "ERF": erf,
    "CEIL": np.ceil,
    "FLOOR": np.floor,
    "ROUND": np.rint,
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "CLIP": lambda x, min, max: np.clip(x, min, max),
    "LEAKY_RELU": lambda x, negative_slope: np.where(x < 0, negative_slope * x, x),
    "SIGMOID": sigmoid,
    "TANH": np.tanh,
    "SWISH": lambda x: x * sigmoid(x),
    "HARD_SIGMOID": lambda x: np.clip(x + 3, 0, 6) / 6,
    "HSWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "GELU": lambda x: 0.5 * x * (1 + erf(x / np.sqrt(2))),
    "SOFTMAX": lambda x, axis: np.exp(x) / np.exp(x).sum(axis, keepdims=True),
    "SQRT": np.sqrt,
    "RSQRT": lambda x: x**-0.5,
    "RECIPROCAL": np.reciprocal,
    "LOG": np.log,
}
BINARY = {
    "ADD": lambda a, b, activation_type: np.maximum(a + b, 0),
    "SUB": np.subtract,
    "MUL": np.multiply,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) ** 2,
    "ELTWISE": np.multiply,
    "BIAS_ADD": np.add,
    "PRELU": lambda x, weight: np.where(x < 0, weight * x, x),
    "EQUAL": np.equal,
    "NOT_EQUAL": np.not_equal,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "DIV": np.divide,
    "MOD": np.fmod,
    "POW": np.power,
}
POSITIVE = {"SQRT", "RSQRT", "RECIPROCAL", "LOG", "DIV", "MOD", "POW"}
PARAMS = {
    "CLIP": {"min": -1.0, "max": 0.5},
    "LEAKY_RELU": {"negative_slope": 0.25},
    "SOFTMAX": {"axis": 1},
    "ADD": {"activation_type": 1},
}


@each_kind
def test_elementwise_operators(dtype, per_channel, way, tmp_path):
    """They share one rule, so each runs on one kind of tensor, and the commonest on all."""
    m, cases, shape = Maker(dtype, per_channel), [], (5, 9, 8)
    share = list(UNARY | BINARY)[2 * BYTES.index(dtype) + per_channel :: 4]
    for op in dict.fromkeys([*share, "ADD", "SOFTMAX"]):
        shapes, params = [shape] if op in UNARY else [shape, shape[-1:]], PARAMS.get(op, {})
        inputs, reals = zip(*(m.operand(s, positive=op in POSITIVE) for s in shapes), strict=True)
        cases.append(m.case(op, inputs, (UNARY | BINARY)[op](*reals, **params), params))
    (a, real_a), (b, real_b), (c, real_c) = m.operand(shape), m.operand((8,)), m.operand((8,))
    cases.append(m.case("SCALE", [a, b, c], real_a * real_b + real_c, {"axis": 2}))
    d, real_d = m.operand(shape)
    cases.append(m.case("CONCAT", [a, d], np.concatenate([real_a, real_d], 2), {"axis": 2}))
    flags = harness.random_array(m.rng, "bool", shape)
    op = ["WHERE", "SELECT"][per_channel]
    cases.append(m.case(op, [Given(flags), a, d], np.where(flags, real_a, real_d)))
    check_within_a_step(cases, way, tmp_path)


@pytest.mark.slow
def test_casts(tmp_path):
    def cast(x, old, y, new, axis=0):
        codes = {"src_t": DataType[x.dtype.name.upper()], "dst_t": DataType[y.dtype.name.upper()]}
        inputs, outputs = [Given(x, quant=old)], [Given(y, quant=new)]
        return Case(str(codes), "QUANT_DTYPE_CAST", inputs, outputs, codes | {"axis": axis})

    unit, rows = QuantParam(1.0), QuantParam([0.5, 0.03, 2], [1, 100, 7])
    edges = np.array([0.5, -0.5, 2.5, -2.5, 0.49999997, 127.5, -1e30, np.inf, np.nan], "float32")
    steps = np.array([1, -1, 3, -3, 0, 127, -128, 127, -128], "int8")
    x = np.arange(-120, 120, dtype="int8").reshape(3, 80)
    real = dequantized(x, rows, 0)
    half = real.astype("float16")
    cases = [
        cast(edges, None, steps, unit, axis=5),
        cast(x, rows, half, None, axis=-2),
        cast(x.astype("int32"), rows, real, None),
        cast(half, None, quantized(half.astype(float), rows, "uint8", 0), rows),
        cast(x, rows, quantized(real, QuantParam(0.2, 9), "uint8"), QuantParam(0.2, 9)),
    ]
    harness.check_cases(cases, "model", tmp_path)


def test_a_bias_at_the_end_of_int32_does_not_wrap(tmp_path):
    b, unit = nnkiln.Builder(), QuantParam(1.0)
    x, weight = np.full((1, 4), 100, "int8"), b.constant(np.ones((1, 4), "int8"), quant=unit)
    given = b.input("x", "int8", x.shape, quant=unit)
    b.output(b.full_connection(given, weight, [2**31 - 1], quant=QuantParam(2.0**25)))
    assert harness.run(b, [x], tmp_path)[0].tolist() == [[64]]


ONE, EACH = QuantParam(0.5), QuantParam([0.5] * 4)
INVALID, UNSUPPORTED = ReturnCode.INVALID_PARAMETER, ReturnCode.UNSUPPORTED


@pytest.mark.parametrize(
    ("changed", "message", "code"),
    [
        ({"y": None}, "the output is not", INVALID),
        ({"weight": None}, "only some of the tensors", INVALID),
        ({"x": None, "weight": None, "y": None}, "int8 and not quantised", INVALID),
        ({"x": EACH}, "channels that are summed", UNSUPPORTED),
        ({"weight": EACH}, "4 scales for the 2 channels", INVALID),
        ({"bias": ONE}, r"give it none, or the products \[0.25\]", INVALID),
        ({"depth": 140_000}, "could overflow", INVALID),
    ],
)
def test_refusals_of_a_convolution(changed, message, code):
    given = {"x": ONE, "weight": ONE, "bias": QuantParam(0.25), "y": ONE, "depth": 4} | changed
    b, depth = nnkiln.Builder(), given["depth"]
    x = b.input("x", "int8", (1, 1, 1, depth), quant=given["x"])
    weight = b.constant(np.full((2, 1, 1, depth), 127, "int8"), quant=given["weight"])
    with pytest.raises(nnkiln.Error, match=message) as caught:
        b.conv2d(x, weight, b.constant([1, 2], quant=given["bias"]), quant=given["y"])
    assert caught.value.code == code


def test_refusals_of_an_addition():
    b = nnkiln.Builder()
    x = b.input("x", "int8", [4], quant=ONE)
    with pytest.raises(nnkiln.Error, match="int8 and uint8"):
        b.add(x, b.input("unsigned", "uint8", [4], quant=ONE), quant=ONE)
    with pytest.raises(nnkiln.Error, match="only some of the tensors"):
        b.add(x, b.input("plain", "int8", [4]), quant=ONE)
    with pytest.raises(nnkiln.Error, match="between 1e-16 and 1e16"):
        b.add(x, x, quant=QuantParam(1e-50))
