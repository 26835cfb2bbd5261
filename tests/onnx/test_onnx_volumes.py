"""Convolutions off the beaten track, pools and their inverses."""

import numpy as np


def test_volumes_and_run_time_weights_get_the_quick_schedules(sketch):
    m = sketch()
    few = m.input(m.normal(2, 3, 5, 4, 6), ["batch", 3, "depth", 4, 6], "few")
    x, image = m.random(2, 16, 5, 3, 3), m.random(1, 16, 5, 4)
    window = {"strides": [2, 1, 2], "pads": [1, 0, 1, 2, 1, 0], "dilations": [2, 1, 1]}
    levels = m.rng.integers(0, 256, (2, 3, 3, 3, 2)).astype(np.uint8)
    nodes = [
        m.Conv(few, m.normal(5, 3, 3, 2, 2), m.normal(5), **window),
        m.Conv(x, m.normal(4, 16, 2, 1, 2), **window),
        m.Conv(x, m.normal(4, 16, 2, 1, 1), pads=[1, 0, 0, 0, 0, 0]),
        m.ConvInteger(m.input(levels), levels, np.uint8(7), np.uint8(128), pads=[1] * 6),
        m.Conv(image, m.random(19, 16, 2, 3), pads=[1] * 4),
        m.Conv(image, m.random(6, 8, 2, 2), group=2),
        m.Conv(image, m.random(16, 1, 3, 2), group=16),
    ]
    m.check({"few": m.normal(1, 3, 2, 4, 6)}, atol=1e-4)
    for node in nodes:
        assert any(name.startswith(("conv", "depthwise")) for name in m.kernels(node)), node


def test_weights_with_dynamic_extents(sketch):
    m = sketch()
    weight = m.input(m.normal(4, 4, 2), ["filters", "depth", "taps"], "weight")
    m.Conv(m.random(1, 4, 6), weight, kernel_shape=[2])
    m.check({"weight": m.normal(9, 4, 2)})
    m.check_fails({"weight": m.normal(4, 4, 3)}, "kernel_shape is [2]")


def test_pools_and_their_indices(sketch):
    m = sketch()
    x = m.input(m.normal(2, 4, 6, 7).round(), ["batch", 4, "height", 7], "x")  # with many ties
    window = {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [1, 0, 0, 1], "ceil_mode": 1}
    m.MaxPool(x, storage_order=1, dilations=[2, 1], outputs=2, **window)
    halving = {"kernel_shape": [2, 2], "strides": [2, 2]}
    m.MaxUnpool(*m.MaxPool(x, outputs=2, **halving), m.Shape(x), **halving)
    m.LpPool(x, p=3, **window)
    m.GlobalLpPool(x)
    m.LRN(x, size=3, alpha=0.5)
    m.check({"x": m.normal(1, 4, 3, 7)})


def test_shapes_of_images_that_come_with_the_run(sketch):
    m = sketch()
    columns = m.input(m.normal(2, 12, 12), [2, "rows", "blocks"], "columns")
    image, block = m.input([7, 8], name="image"), m.input([2, 3], name="block")
    m.Col2Im(columns, image, block, strides=[2, 3], pads=[1, 0, 0, 1])
    m.CenterCropPad(m.random(6, 2, 9), image, axes=[0, -1])
    other = {"image": np.int64([3, 12]), "block": np.int64([1, 2])}
    m.check({**other, "columns": m.normal(2, 6, 8)})
    m.check_fails(other, "blocks")


def test_a_causal_convolution_hands_on_its_state(sketch):
    m = sketch(29)
    x, weight = m.input(m.normal(2, 4, 5), [2, 4, "length"], "x"), m.normal(4, 1, 3)
    options = {"dilation": 2, "activation": "silu", "outputs": 2}
    m.CausalConvWithState(x, weight, m.normal(4), m.random(2, 4, 4), **options)
    m.check({"x": m.normal(2, 4, 1)}, {"x": m.normal(2, 4, 0)}, reference=True)
