"""Corners that inference engines often get wrong, each with the others of its kind.

A test takes the first of its variants and a seeded few more. NNKILN_TEST_ALL_CASES=1 takes all.
"""

import os
import random
from itertools import product

import numpy as np
import pytest
from onnx import TensorProto

import nnkiln

INT64 = np.iinfo(np.int64)
INTEGERS = "int32", "int64", "int8", "int16", "uint8", "uint16", "uint32", "uint64"


def some(count, *options):
    first, *rest = product(*options)
    if os.environ.get("NNKILN_TEST_ALL_CASES"):
        return [first, *rest]
    return [first, *random.Random(0).sample(rest, count - 1)]


def dynamic(m, array):
    return m.input(array, [f"n{len(m.feeds)}_{axis}" for axis in range(array.ndim)])


def test_average_pools_divide_edge_windows_by_the_cells_that_count(sketch):
    m = sketch(22)
    x = m.input(m.normal(1, 3, 8, 10) + 3)
    windows = [
        {"kernel_shape": [3, 4], "strides": [2, 3], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [2, 2], "strides": [3, 3], "pads": [0, 1, 1, 0]},
        {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [2, 0, 0, 1], "dilations": [2, 3]},
        {"kernel_shape": [3, 4], "strides": [2, 3], "auto_pad": "SAME_LOWER"},
    ]
    m.AveragePool(x, count_include_pad=1, **windows[0])
    for image, window, ceil, counted in some(
        3, [x, dynamic(m, m.feeds[x])], windows, [1, 0], [0, 1]
    ):
        m.AveragePool(image, ceil_mode=ceil, count_include_pad=counted, **window)
    for shape in (1, 2, 8), (1, 2, 4, 5, 6):
        n = len(shape) - 2
        window = {"kernel_shape": [3] * n, "strides": [2] * n, "pads": [1] * 2 * n}
        m.AveragePool(m.random(*shape), ceil_mode=1, count_include_pad=n // 2, **window)
    m.check()


def test_resize_follows_the_given_scale_and_not_the_ratio_of_sizes(sketch):
    m = sketch(19)
    x = m.random(1, 2, 5, 7)
    positions = "half_pixel", "asymmetric", "pytorch_half_pixel", "half_pixel_symmetric"
    variants = some(
        3,
        [x, m.input(m.feeds[x], [1, 2, "height", "width"])],
        ["linear", "nearest", "cubic"],
        [*positions, "align_corners"],
        [(1.75, 1.25), (0.75, 2.5)],
    )
    for image, mode, position, scales in variants:
        scales = np.float32([1, 1, *scales])
        m.Resize(image, None, scales, mode=mode, coordinate_transformation_mode=position)
    m.check()


def test_backward_slices_stop_before_their_end_or_reach_the_start(sketch):
    m = sketch()
    x = m.random(2, 7, 11)
    m.Slice(x, [5, -1], [1, INT64.min], [1, -1], [-1, -2])
    open_ended = m.input(m.normal(7), ["n"])
    starts, ends = [-1, 0, 5, 7, INT64.max, -7], [INT64.min, -INT64.max, -(2**31), -8, -1, 0, 1]
    for source, start, end, step in some(12, [open_ended, m.random(7)], starts, ends, [-1, -3]):
        m.Slice(source, [start], [end], [0], [step])
    bounds = [m.input([value]) for value in (5, INT64.min, -2)]
    m.Slice(open_ended, *bounds[:2], [0], bounds[2])
    m.check(*({open_ended: m.normal(n)} for n in (1, 20)), {bounds[0]: np.array([99])})


def test_negative_indices_count_from_the_end(sketch):
    m = sketch()
    fixed = m.random(2, 7, 3)
    m.Gather(fixed, np.array(-1), axis=-2)
    operators = [
        lambda x, given: m.Gather(x, given([[-7, 6], [-2, 3]]), axis=1),
        lambda x, given: m.GatherElements(x, given([[[-7, 6, -1]], [[0, -2, 3]]]), axis=-2),
        lambda x, given: m.GatherND(x, given([[-1, -7], [0, -1]])),
        lambda x, given: m.ScatterElements(x, given([[[-7, 6, -1]]]), m.normal(1, 1, 3), axis=1),
        lambda x, given: m.ScatterND(x, given([[-1, -7], [0, -1]]), m.normal(2, 3)),
    ]
    sources = [fixed, m.input(m.normal(2, 7, 3), [2, "n", 3]), m.normal(2, 7, 3)]
    for operator, x, given in some(4, operators, sources, [m.input, np.array]):
        operator(x, given)
    m.Gather(fixed, m.input(np.int32([-3, 2])), axis=-1)
    m.check({sources[1]: m.normal(2, 12, 3)})


def test_integer_division_rounds_towards_zero(sketch):
    m = sketch()
    operators = [m.Div, m.Mod, lambda a, b: m.Mod(a, b, fmod=1)]
    top, bottom = m.rng.permutation(np.arange(-23, 25, 3)), np.tile([5, -5, 6, -6], 4)
    for dtype, operator in some(4, INTEGERS, operators):
        a, b = top.astype(dtype), bottom.astype(dtype)
        if dtype == "uint64":  # ONNX Runtime takes `fmod` in float64
            a, b = a >> 20, b >> 20 | 1
        fed = m.input(a)
        operator(fed, m.input(b)), operator(fed, np.array(4, dtype))
        m.Add(operator(a, b), fed)
    m.Div(m.input(top), [[-4], [1], [-1], [7]])
    # Arithmetic on extents is done on formulas, with no kernel.
    rows = m.input(m.normal(3), ["n"])
    for operator, divisor in product(operators, [4, -4]):
        operator(m.Sub(m.Shape(rows), [10]), [divisor])
    m.check({rows: m.normal(17)})


def test_a_negative_base_has_whole_powers(sketch):
    m = sketch()
    base = -np.abs(m.normal(3, 6)) - 0.5
    x, exponents = m.input(base), np.array([-3, -2, 0, 1, 3, 4])
    for dtype in "float32", "int64":
        m.Pow(x, m.input(exponents.astype(dtype)))
    m.Mul(m.Pow(base, exponents.astype("float32")), x)
    for exponent, dtype in some(6, [5, 2, 3, -1, -2, 0, 1, 17], ["float32", "int32", "float64"]):
        m.Pow(x, np.array(exponent, dtype))
    m.Pow(x, 0.5), m.Pow(x, -1.5)  # these are NaN
    m.Pow(-2.0, m.input(exponents.astype("float32")))
    m.Pow(m.input(base.astype("float64")), 3.0), m.Pow(m.input(np.int32([-3, -1, 2])), 3.0)
    m.check()


def test_a_variance_survives_a_mean_a_thousand_times_its_spread(sketch, tmp_path):
    """ONNX Runtime loses some of these, so the oracle is NumPy in float64."""
    m = sketch()
    half = m.rng.integers(-8, 9, (1, 4, 16)) / 4
    values = m.rng.permuted(np.dstack([half, -half]), axis=2) + 1500
    x, ones = m.input(values.astype(np.float32)), np.ones(32, np.float32)
    centred = m.Sub(x, m.ReduceMean(x, [2]))
    run_lengths = {
        m.LayerNormalization(x, ones): 32,
        m.LayerNormalization(dynamic(m, m.feeds[x]), ones): 32,
        m.LayerNormalization(x, np.tile(ones, (4, 1)), axis=1): 128,
        m.InstanceNormalization(x, ones[:4], ones[:4] * 0): 32,
        m.GroupNormalization(x, ones[:4], ones[:4] * 0, num_groups=2): 64,
        m.MeanVarianceNormalization(x, axes=[2]): 32,
        m.Div(centred, m.Sqrt(m.Add(m.ReduceMean(m.Pow(centred, 2.0), [2]), 1e-5))): 32,
    }
    with nnkiln.load(nnkiln.compile(m.model(run_lengths), tmp_path / "model.so")) as net:
        for (name, length), found in zip(run_lengths.items(), net.run(m.feeds), strict=True):
            rows = values.reshape(-1, length) - 1500
            expected = rows / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
            np.testing.assert_allclose(found.reshape(-1, length), expected, 1e-5, err_msg=name)


def test_transposed_convolution_with_every_option_at_once(sketch):
    m = sketch()
    fixed = m.random(1, 4, 4, 5)
    windows = [
        {"strides": [3, 2], "pads": [1, 0, 2, 1], "output_padding": [1, 1]},
        {"strides": [1, 4], "pads": [0, 3, 4, 0], "output_padding": [0, 3]},
        {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
    ]
    images = [fixed, m.input(m.normal(1, 4, 4, 5), ["n", 4, "height", "width"])]
    for x, window, group, dilations in some(2, images, windows, [2, 1, 4], [[2, 3], [1, 2]]):
        weight, bias = m.normal(4, 3, 3, 2), m.normal(3 * group)
        m.ConvTranspose(x, weight, bias, group=group, dilations=dilations, **window)
    line = {"strides": [3], "dilations": [2], "pads": [1, 2], "output_padding": [2], "group": 2}
    m.ConvTranspose(m.random(2, 4, 5), m.random(4, 1, 3), **line)
    m.check({images[1]: m.normal(2, 4, 3, 2)})


@pytest.mark.parametrize("length", [0, "past"])
def test_an_empty_tensor_passes_through_and_adds_nothing(sketch, length):
    m = sketch()
    past, fresh = m.input(m.normal(2, 0, 4), [2, length, 4]), m.random(2, 3, 4)
    weight = m.normal(4, 5)
    m.MatMul(m.Concat(m.Neg(past), fresh, axis=1), weight)
    m.Concat(fresh, past, m.normal(2, 0, 4), fresh, axis=-2), m.Concat(past, past, axis=1)
    turned = m.Transpose(past, perm=[0, 2, 1])
    uses = [
        lambda: m.MatMul(turned, past),  # a sum of nothing
        lambda: m.MatMul(m.Softmax(m.MatMul(fresh, turned)), past),
        lambda: m.MatMul(past, weight),
        lambda: m.ReduceSum(past, [1]),
        lambda: m.ReduceMax(past, [1]),
        lambda: m.ReduceProd(past, [1], keepdims=0),
        lambda: m.Softmax(past, axis=1),
        lambda: m.Pad(past, [0, 1, 0, 0, 1, 0], 2.0),
        lambda: m.Reshape(past, [-1, 8]),
        lambda: m.Slice(past, [-2], [INT64.max], [1]),
        lambda: m.Tile(past, [1, 2, 2]),
        lambda: m.Gather(past, [1, 0], axis=2),
        lambda: m.Add(past, m.normal(2, 1, 4)),
        lambda: m.CumSum(past, np.array(1)),
        lambda: m.Cast(m.Size(past), to=TensorProto.FLOAT),
    ]
    for (use,) in some(len(uses) if length == 0 else 7, uses):
        use()
    m.check(*({past: m.normal(2, n, 4)} for n in (3, 0) if length))


def test_inputs_and_constants_can_be_outputs(sketch):
    m = sketch()
    x, gain = m.random(2, 5), m.input(np.float32(-1.75))
    total = m.ReduceSum(m.Mul(x, gain), keepdims=0)
    others = [m.input(np.array(True)), m.input(np.array(INT64.min)), dynamic(m, m.normal(3))]
    copies = [m.Identity(total), m.Identity(gain), m.Identity(gain), m.Reshape(gain, [1, 1])]
    known = [m.Identity(2.5), "constant1", m.Shape(gain), m.Size(x), m.Neg(np.array(3))]
    m.check({others[2]: m.normal(0)}, outputs=[total, gain, x, *others, *copies, *known])


def test_names_that_collide_once_cleaned_up_stay_distinct(sketch):
    m = sketch()
    names = "in.a", "in_a", "in:a", "7", "IN_A", "\u00e9", "e\u0301"
    value, *rest = (m.input(m.normal(2, 3), [name, 3], name) for name in names)
    results = "/block/Sub:0", "int", "out put/é", "_block_Sub_0", "extent0", "buffers"
    for x, result in zip(rest, results, strict=True):
        m.Sub(value, x)
        m.graph.node[-1].output[0] = value = result
    m.check(outputs=results[::-1])


@pytest.mark.parametrize("opset", [7, 11, 13])
def test_before_opset_13_softmax_takes_all_the_axes_from_its_own_on(sketch, opset):
    m = sketch(opset)
    x = m.random(2, 5, 3, 2)
    operators = [m.Softmax, m.LogSoftmax, m.Hardmax]
    axes = [{}, {"axis": 0}, {"axis": 2}, {"axis": -2 if opset > 7 else 3}]
    for operator, axis in some(3, operators, axes):
        operator(x, **axis)
    m.check()


def test_quantisation_rounds_halves_to_even_before_adding_the_zero_point(sketch):
    m = sketch()
    steps = np.concatenate([np.arange(-7, 7) + 0.5, [-400, 400, -1e6, 1e6, 124.5, 127.5]])
    values = (m.rng.permutation(steps) * 0.125).astype(np.float32)
    x = m.input(values)
    zeros = np.int8(-3), np.uint8(131), np.int8(127), np.int16(-5), np.uint16(7), None
    for zero, scale in some(4, zeros, [0.125, m.input(np.float32(0.125))]):
        m.QuantizeLinear(x, scale, zero)
    rows = m.input(np.stack([values, values * 2]))
    m.QuantizeLinear(rows, np.float32([0.125, 0.25]), np.int8([1, -2]), axis=0)
    m.DequantizeLinear(m.QuantizeLinear(x, 0.125, zeros[0]), 0.125, zeros[0])
    m.Concat(m.QuantizeLinear(values, 0.125, zeros[0]), m.input(np.int8([1])), axis=0)
    # Halving an odd sum is a tie too.
    odd, one = m.input(np.arange(1, 17, 2, np.uint8)[:, None]), np.ones((1, 3), np.uint8)
    m.QLinearMatMul(odd, 1.0, np.uint8(0), one, 1.0, np.uint8(0), 2.0, np.uint8(5))
    m.check(rtol=0, atol=0)


def test_a_pad_takes_part_in_the_window_after_it(sketch):
    m = sketch(22)
    x = m.input(-np.abs(m.normal(1, 2, 6, 7)) - 0.5)
    window = {"kernel_shape": [2, 3], "strides": [2, 2]}
    readers = [
        lambda x: m.MaxPool(x, **window),
        lambda x: m.MaxPool(x, pads=[1, 1, 0, 1], ceil_mode=1, **window),
        lambda x: m.AveragePool(x, pads=[1, 1, 0, 1], **window),
        lambda x: m.Conv(x, m.normal(3, 2, 2, 3), pads=[1, 1, 0, 1], **window),
    ]
    fills = [(None, "constant"), (-1.0, "constant"), (None, "edge"), (None, "reflect")]
    amounts = [0, 0, 1, 1, 0, 0, 1, 1], [0, 0, -1, 2, 0, 0, 3, 0]
    for reader in readers[2:]:
        reader(m.Pad(x, amounts[0]))
    for reader, (value, mode), pads in some(5, readers, fills, amounts):
        reader(m.Pad(x, pads, value, mode=mode))
    m.check()
