import numpy as np
import pytest


def test_matrix_products(sketch):
    m = sketch()
    a, vector = m.random(2, 3, 5), m.random(5)
    m.MatMul(a, m.normal(5, 7)), m.MatMul(a, m.random(4, 1, 5, 2)), m.MatMul(a, vector)
    m.MatMul(vector, m.random(2, 5, 3)), m.MatMul(vector, vector)
    x = m.random(4, 4)
    m.Gemm(x, m.normal(6, 4), m.normal(6), transB=1), m.Gemm(x, x)
    m.Gemm(x, m.normal(4, 3), m.random(4, 1), transA=1, alpha=0.5, beta=-2.0)
    m.check()


def test_convolutions(sketch):
    m = sketch()
    x = m.random(2, 4, 7, 8)
    m.Conv(x, m.normal(5, 4, 3, 2), m.normal(5), pads=[1, 0, 2, 1], strides=[2, 1])
    m.Conv(x, m.random(6, 2, 3, 3), group=2, dilations=[2, 1])
    m.Conv(x, m.normal(4, 1, 3, 3), m.normal(4), group=4, pads=[1] * 4)
    for auto_pad in "SAME_UPPER", "SAME_LOWER", "VALID":
        m.Conv(x, m.normal(3, 4, 2, 3), auto_pad=auto_pad, strides=[2, 2])
    m.Conv(m.random(1, 3, 11), m.normal(4, 3, 3), m.normal(4), pads=[2, 1], strides=[2])
    m.Conv(m.random(1, 2, 4, 5, 3), m.normal(3, 2, 2, 3, 1), m.normal(3), pads=[1] * 6)
    m.check()


def test_pools(sketch):
    m = sketch(22)
    x = m.input(m.normal(1, 3, 8, 10) + 3)
    window = {"kernel_shape": [3, 4], "strides": [2, 3], "pads": [1, 1, 1, 1]}
    for ceil_mode in 0, 1:
        m.MaxPool(x, ceil_mode=ceil_mode, **window)
        m.AveragePool(x, ceil_mode=ceil_mode, **window)
        m.AveragePool(x, ceil_mode=ceil_mode, count_include_pad=1, **window)
    m.MaxPool(x, kernel_shape=[2, 2], dilations=[2, 3])
    m.AveragePool(x, kernel_shape=[2, 3], strides=[1, 2], auto_pad="SAME_LOWER")
    m.MaxPool(m.random(1, 2, 9), kernel_shape=[2], strides=[2], auto_pad="SAME_UPPER")
    m.AveragePool(m.random(1, 2, 4, 4, 4), kernel_shape=[2, 2, 2])
    m.GlobalAveragePool(x), m.GlobalMaxPool(x)
    # Zeros from a Pad take part in a pool, unlike the pool's own padding.
    m.MaxPool(m.Pad(m.Neg(m.Abs(x)), [0, 0, 1, 1] * 2), kernel_shape=[2, 3], strides=[2, 2])
    m.check()


def test_an_image_of_any_size(sketch):
    m = sketch()
    x = m.input(m.normal(1, 3, 9, 12), ["batch", 3, "height", "width"])
    y = m.Relu(m.Conv(x, m.normal(4, 3, 3, 3), m.normal(4), strides=[2, 2], auto_pad="SAME_UPPER"))
    m.MaxPool(y, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    m.Flatten(m.GlobalAveragePool(y))
    m.check({x: m.normal(2, 3, 4, 7)})


def test_normalisations(sketch):
    m = sketch(23)
    x = m.random(2, 6, 3, 5)
    scale, bias, centre, variance = m.normal(6), m.normal(6), m.normal(6), m.normal(6) ** 2 + 0.1
    m.BatchNormalization(x, scale, bias, centre, variance, epsilon=0.01)
    m.BatchNormalization(m.Conv(x, m.normal(6, 6, 1, 1)), scale, bias, centre, variance)
    m.BatchNormalization(m.random(3, 6), scale, bias, centre, variance)
    m.InstanceNormalization(x, scale, bias), m.GroupNormalization(x, scale, bias, num_groups=2)
    m.LayerNormalization(x, m.normal(5), m.normal(5))
    m.LayerNormalization(x, m.normal(3, 5), axis=2, epsilon=0.1, outputs=3)
    m.RMSNormalization(x, m.normal(5)), m.MeanVarianceNormalization(x)
    m.LpNormalization(x), m.LpNormalization(x, axis=1, p=1)
    # The variance must survive a mean that is a thousand times the spread.
    half = m.rng.integers(-8, 9, (3, 16)) / 4
    m.LayerNormalization(m.input(np.float32(np.hstack([half, -half]) + 1500)), m.normal(32))
    m.check()


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_follows_its_opset(sketch, opset):
    m = sketch(opset)
    x = m.random(2, 5, 3, 2)
    m.Softmax(x), m.Softmax(x, axis=2), m.LogSoftmax(x), m.LogSoftmax(x, axis=-2)
    m.check()


@pytest.mark.parametrize("opset", [11, 18])
def test_reductions(sketch, opset):
    m = sketch(opset)
    x = m.input(np.abs(m.normal(2, 3, 5)) + 0.1, [2, "n", 5])
    for op in "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare":
        reduce = getattr(m, f"Reduce{op}")
        reduce(x, [-1, 1], keepdims=0) if opset == 18 else reduce(x, axes=[1])
    m.ReduceSum(x, keepdims=0), m.ReduceMean(m.input(np.int32([[-7, 2], [1, -3]])))
    if opset == 18:
        m.ReduceSum(x, noop_with_empty_axes=1)
        m.CumSum(x, 1), m.CumSum(x, -1, exclusive=1), m.CumSum(x, 0, exclusive=1, reverse=1)
    m.check({x: np.abs(m.normal(2, 1, 5))})
