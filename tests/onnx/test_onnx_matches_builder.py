"""A network gets the same kernels whether it is built by NNRt operators or read from ONNX."""

import numpy as np

import nnkiln
from nnkiln.nnrt import FuseType
from nnkiln.runtime.description import read_description


def test_a_residual_network(sketch, tmp_path):
    m, b = sketch(), nnkiln.Builder()
    image = m.normal(1, 32, 32, 3)

    # Each tensor is a pair: the Builder's value, and the ONNX name of the same, channels first.
    def conv(x, outputs, size, stride=1, relu=True):
        depth, pad, strides = x[0].shape[-1], [size // 2] * 4, [stride] * 2
        weight, bias = m.normal(outputs, size, size, depth) / (size * depth**0.5), m.normal(outputs)
        fused = FuseType.RELU if relu else FuseType.NONE
        name = m.Conv(x[1], weight.transpose(0, 3, 1, 2), bias, pads=pad, strides=strides)
        value = b.conv2d(x[0], weight, bias, pad=pad, strides=strides, activation_type=fused)
        return value, m.Relu(name) if relu else name

    def block(x, outputs, stride):
        y = conv(conv(x, outputs, 3, stride), outputs, 3, relu=False)
        skip = x if stride == 1 else conv(x, outputs, 1, stride, relu=False)
        return b.add(y[0], skip[0], activation_type=FuseType.RELU), m.Relu(m.Add(y[1], skip[1]))

    x = b.input("image", "float32", image.shape), m.Transpose(m.input(image), perm=[0, 3, 1, 2])
    x = conv(x, 32, 7, 2)
    x = (
        b.max_pool(x[0], kernel_size=[3, 3], strides=[2, 2], pad=[1] * 4),
        m.MaxPool(x[1], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    )
    x = block(block(x, 32, 1), 64, 2)
    weight, bias = m.normal(10, 64), m.normal(10)
    b.output(b.full_connection(b.avg_pool(x[0], global_pool=True), weight, bias))
    m.Gemm(m.Flatten(m.GlobalAveragePool(x[1])), weight, bias, transB=1)

    m.check(rtol=1e-4, atol=1e-4)
    paths = tmp_path / "model.so", nnkiln.compile(b, tmp_path / "built.so")
    imported, built = (
        [(s.kernel, s.schedule, s.shape) for s in read_description(path).steps if s.flops]
        for path in paths
    )
    assert len(built) >= 7
    assert built == imported
    with nnkiln.load(paths[0]) as first, nnkiln.load(paths[1]) as second:
        np.testing.assert_array_equal(first.run([image])[0], second.run([image])[0])
