"""ConvTranspose, Resize and Upsample."""

import itertools

import numpy as np
import pytest

import nnkiln
from nnkiln.runtime.description import read_description
from nnkiln.runtime.errors import ReturnCode

TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"]
TRANSFORMS += ["align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def floats(*values):
    return np.array(values, np.float32)


def test_transposed_convolutions(sketch):
    m = sketch()
    x = m.random(1, 4, 4, 5)
    together = {"dilations": [2, 3], "pads": [1, 0, 2, 1], "output_padding": [1, 1]}
    m.ConvTranspose(x, m.normal(4, 3, 3, 2), m.normal(6), group=2, strides=[3, 2], **together)
    m.ConvTranspose(x, m.normal(4, 8, 2, 2), m.normal(8), strides=[2, 2])
    m.ConvTranspose(x, m.random(4, 3, 4, 4), strides=[2, 2], pads=[1] * 4)
    for auto_pad in "SAME_UPPER", "SAME_LOWER":
        m.ConvTranspose(x, m.normal(4, 2, 3, 2), strides=[2, 3], auto_pad=auto_pad)
    m.ConvTranspose(x, m.normal(4, 2, 3, 3), strides=[3, 2], output_shape=[13, 8])
    m.ConvTranspose(m.random(2, 3, 7), m.normal(3, 2, 8), m.normal(2), strides=[4], pads=[2, 2])
    m.ConvTranspose(m.random(1, 2, 3, 2, 3), m.normal(2, 3, 2, 3, 1), strides=[2, 2, 1])
    m.check()


def test_resize_follows_the_given_scale_and_not_the_ratio_of_the_sizes(sketch):
    m = sketch()
    x, scales = m.random(1, 2, 5, 7), floats(1, 1, 1.75, 1.25)
    for transform in TRANSFORMS:
        m.Resize(x, None, scales, mode="linear", coordinate_transformation_mode=transform)
    m.check()


def test_nearest_resize(sketch):
    m = sketch()
    x = m.input(np.arange(200, dtype=np.int32).reshape(1, 2, 10, 10))
    for transform, rounding in itertools.product(TRANSFORMS, ROUNDINGS):
        modes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
        m.Resize(x, None, floats(1, 1, 2, 0.7), **modes)
    m.Resize(x, None, None, [1, 2, 20, 7])
    m.check()


def test_resize_options(sketch):
    m = sketch()
    x, linear = m.random(1, 2, 4, 6), {"mode": "linear"}
    m.Resize(x, None, None, [1, 7], axes=[3, 2], **linear)
    m.Resize(x, None, None, [1, 2, 1, 3], coordinate_transformation_mode=TRANSFORMS[1], **linear)
    for policy in "not_larger", "not_smaller":
        m.Resize(x, None, None, [7, 8], axes=[2, 3], keep_aspect_ratio_policy=policy)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 10.0}
    m.Resize(x, floats(0, 0, 0.4, -0.2, 1, 1, 1.2, 0.8), None, [1, 2, 3, 5], **crop, **linear)
    m.Resize(m.random(1, 1, 2, 3, 4), None, floats(1, 1, 2, 1.5, 0.5), **linear)
    m.check()


@pytest.mark.parametrize("opset", [7, 9, 10, 11])
def test_older_opsets(sketch, opset):
    m = sketch(opset)
    x, scales = m.random(1, 2, 5, 4), floats(1, 1, 0.6 if opset > 9 else 2, 1.5)
    for mode in "nearest", "linear":
        if opset == 7:
            m.Upsample(x, scales=scales.tolist(), mode=mode)
        elif opset < 11:
            (m.Upsample if opset == 9 else m.Resize)(x, scales, mode=mode)
        else:
            shifted = {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
            m.Resize(x, floats(), floats(), [1, 2, 3, 7], mode=mode, **shifted)
    m.check()


def test_images_of_any_size(sketch):
    m = sketch()
    x = m.input(m.normal(1, 4, 5, 6), ["batch", 4, "height", "width"])
    m.ConvTranspose(x, m.normal(4, 8, 4, 4), m.normal(8), strides=[2, 2], pads=[1] * 4)
    m.ConvTranspose(x, m.normal(4, 3, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER")
    m.Resize(x, None, floats(1, 1, 2, 1.5), mode="linear")
    m.Resize(x, None, None, m.Add(m.Shape(x), [0, 0, 3, 1]))
    m.check({x: m.normal(2, 4, 1, 9)}, {x: m.normal(1, 4, 13, 2)})


def test_a_decoder_stays_channels_last(sketch, tmp_path):
    m = sketch()
    x = m.Transpose(m.random(1, 4, 5, 3), perm=[0, 3, 1, 2])
    y = m.Relu(m.Conv(x, m.normal(16, 3, 1, 1)))
    y = m.Resize(y, None, floats(1, 1, 2, 2), mode="linear")
    y = m.Relu(m.ConvTranspose(y, m.normal(16, 8, 2, 2), m.normal(8), strides=[2, 2]))
    m.Transpose(y, perm=[0, 2, 3, 1])
    m.check(atol=1e-4)
    shapes = [step.shape for step in read_description(tmp_path / "model.so").steps]
    assert shapes == [(1, 4, 5, 16), (1, 8, 10, 16), (1, 16, 20, 8)]


def test_a_last_resize_is_transposed_while_it_is_small(sketch, tmp_path):
    m = sketch()
    y = m.Conv(m.random(1, 3, 4, 5), m.normal(6, 3, 1, 1))
    m.Resize(y, None, floats(1, 1, 4, 3), mode="linear")
    m.check()
    shapes = [step.shape for step in read_description(tmp_path / "model.so").steps]
    assert shapes[-3:] == [(1, 4, 15, 6), (1, 6, 4, 15), (1, 6, 16, 15)]


TWICE, ONES = floats(1, 1, 2, 2), np.ones((2, 2, 2, 2), np.float32)
INVALID, UNSUPPORTED = ReturnCode.INVALID_PARAMETER, ReturnCode.UNSUPPORTED


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message", "code"),
    [
        ("Resize", [None, TWICE], {"mode": "area"}, "mode is 'area'", UNSUPPORTED),
        ("Resize", [None, TWICE], {"antialias": 1}, "antialias is set", INVALID),
        ("Resize", [None, TWICE, [1, 2, 3, 4]], {}, "both scales and sizes", INVALID),
        ("Resize", [], {}, "neither of scales and sizes", INVALID),
        ("Resize", [None, floats(1, 1, 0, 2)], {}, "4 positive numbers", INVALID),
        ("Resize", [None, None, [3, 3]], {}, "must be 4 numbers", INVALID),
        ("ConvTranspose", [ONES], {"group": 3}, "divide 2 input channels", INVALID),
        ("ConvTranspose", [ONES], {"output_padding": [1, 0]}, "output_padding", INVALID),
        ("ConvTranspose", [ONES], {"output_shape": [5]}, "output_shape", INVALID),
    ],
)
def test_refusals(sketch, tmp_path, op, operands, attributes, message, code):
    m = sketch()
    getattr(m, op)(m.input(m.normal(1, 2, 3, 4), [1, 2, 3, "width"]), *operands, **attributes)
    with pytest.raises(nnkiln.Error, match=message) as caught:
        nnkiln.compile(m.model(), tmp_path / "model.so")
    assert caught.value.code == code


def test_cubic_and_antialiased_resizes(sketch):
    m = sketch()
    x, cubic = m.random(1, 2, 7, 9), {"mode": "cubic"}
    m.Resize(x, None, floats(1, 1, 1.5, 0.6), exclude_outside=1, cubic_coeff_a=-0.5, **cubic)
    m.Resize(x, None, None, [1, 2, 2, 11], antialias=1, **cubic)
    any_size = m.input(m.normal(1, 2, 9, 4), [1, 2, "height", 4], "any")
    m.Resize(any_size, None, None, [1, 2, 3, 4], antialias=1, mode="linear")
    m.check({"any": m.normal(1, 2, 31, 4)}, {"any": m.normal(1, 2, 2, 4)})


def test_scales_sizes_and_regions_that_come_with_the_run(sketch):
    m = sketch()
    x = m.input(m.normal(1, 1, 5, 6), [1, 1, 5, "width"], "x")
    m.Resize(m.random(1, 2, 5, 6), None, m.input(floats(1, 1, 2, 1), name="scales"))
    m.Resize(x, None, floats(1, 1, 1, 0.53), mode="linear")
    sizes = m.input([4, 7], name="sizes")
    m.Resize(x, None, None, sizes, axes=[2, 3], keep_aspect_ratio_policy="not_smaller")
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    m.Resize(x, m.input(floats(0.1, -0.2, 0.9, 0.7)), None, sizes, axes=[2, 3], **crop)
    m.check(
        {"x": m.normal(1, 1, 5, 100), "scales": floats(1, 1, 0.7, 2.5), "sizes": np.int64([9, 2])}
    )
    for bad in 0, np.nan, 1e30:
        m.check_fails({"scales": floats(1, 1, bad, 1)}, "bad scale")


def test_interpolated_integers_round_and_saturate(sketch):
    m = sketch()
    x = m.input(np.uint8([[0, 255, 255, 0, 100, 7]]))
    m.Resize(x, None, floats(1, 2), mode="cubic")
    m.check(reference=True)  # ONNX Runtime has no such kernel
