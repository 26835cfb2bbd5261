"""Each convolution schedule, at sizes around its tiles and with every kind of padding."""

from dataclasses import replace

import numpy as np
import pytest

from core_cases import HOST, OTHER_CPUS, Cases, np_convolve, window
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.convolution import channels_first, channels_last, convolve, same_padding
from nnkiln.compiler.ops.movement import broadcast_to, transpose
from nnkiln.ir.operator import number
from nnkiln.runtime.description import read_description
from nnkiln.schedules.cpu import planar as planar_schedule
from nnkiln.targets.portable import X86_64_V4

# Winograd's transforms cancel digits that a direct sum keeps.
WINOGRAD_TOLERANCE = 2e-5
# Which variant is chosen depends on these sizes, so they are fixed.
SMALL_CACHE = replace(HOST, vector_bytes=32, vector_registers=16, l2_bytes=128 << 10)


@pytest.fixture(autouse=True)
def _channels_in_the_lanes(monkeypatch):
    """With so few channels the planar schedule would often win. It has tests of its own."""
    monkeypatch.setattr(planar_schedule, "candidates", lambda *_: ())


def convolution(c, schedule, image, filters, window, groups=1, planar=False, **options):
    """With a bias, a residual and a relu if `fused`. A planar input is channels first."""
    dtype, fused = options.get("dtype", "float32"), options.get("fused", False)
    with c.case(f"{image} {filters} {window} {groups} {planar} {options}", schedule):
        x = c.input(*((image[0], image[-1], *image[1:-1]) if planar else image), dtype=dtype)
        make_weight = c.input if options.get("given") else c.constant
        w = make_weight(filters, *window.size, image[-1] // groups, dtype=dtype)
        y = convolve(transpose(x, order=channels_last(x)) if planar else x, w, window, groups)
        extra = [c.constant(filters), c.input(image[0], 1, 1, filters)] if fused else []
        if fused:
            y = e.relu(e.add(e.add(y, extra[0]), extra[1]))

        def oracle(x, w, *extra):
            y = np_convolve(np.moveaxis(x, 1, -1) if planar else x, w, window, groups)
            y = np.maximum(y + sum(extra), 0) if fused else y
            return np.moveaxis(y, -1, 1) if planar else y

        result = transpose(y, order=channels_first(y)) if planar else y
        tolerance = WINOGRAD_TOLERANCE if "winograd" in schedule else None
        c.expect(result, oracle, x, w, *extra, tolerance=tolerance)


def images(least=1):
    sides = [(1, 1), (2, 3), (4, 4), (5, 7), (3, 8), (6, 9), (7, 13), (2, 17), (9, 26), (33, 30)]
    return [
        {"n": 1 + i % 2, "h": h + least - 1, "w": w + least - 1} for i, (h, w) in enumerate(sides)
    ]


def test_direct(tmp_path):
    c = Cases(tmp_path / "m.so", winograd=False)
    convolution(c, "conv3x3", (1, 12, 12, 32), 32, window((3, 3), before=1), fused=True)
    convolution(c, "conv1x1", (2, 5, 7, 3), 17, window((1, 1)))
    convolution(c, "conv1x1", (1, 6, 5, 20), 8, window((1, 1), 2, before=(0, 2), after=(1, 0)))
    convolution(c, "conv3x2", (2, 9, 8, 17), 25, window((3, 2), (2, 1), (1, 3), (0, 5), (4, 1)))
    convolution(c, "conv3x3", (1, 4, 5, 36), 10, window((3, 3), before=1), groups=2, planar=True)
    convolution(c, "conv1x5", (2, 13, 16), 9, window((5,), 2, 2, 3, 6), dtype="float64")
    convolution(c, "conv2x2", ("n", "h", "w", 16), 7, window((2, 2), 2, before=1, after=0))
    convolution(c, "conv3x3", (1, 5, 6, 4), 6, window((3, 3), before=1), groups=2, given=True)
    convolution(c, "conv3x2", (1, 3, 4, 5, 2), 9, window((2, 3, 2), (1, 1, 2), before=1))
    with c.case("an image that is in no memory", "conv1x1"):
        x, w = c.input("n", "h", 5, 1), c.constant(4, 1, 1, 1)
        result = convolve(broadcast_to(number(2, "float32"), shape=x.shape), w, window((1, 1)))
        c.expect(result, lambda x, w: np.full(x.shape, 2) * w.ravel(), x, w)
    c.check(*images())
    assert not any("winograd" in step.schedule for step in read_description(c.path).steps)


def test_banded(tmp_path):
    c = Cases(tmp_path / "m.so", winograd=False)
    convolution(c, "banded", (1, 15, 29, 3), 17, window((7, 7), 2, before=3), planar=True)
    convolution(c, "banded", (2, 6, 13, 3), 8, window((3, 3), 1, 2, (0, 9), (7, 2)), fused=True)
    convolution(c, "banded", (1, 4, 7, 6), 12, window((2, 3), (1, 3), before=1), groups=3)
    convolution(c, "banded", (1, 3, 5, 4), 8, window((3, 3), before=1), groups=4)
    convolution(c, "banded", (1, 1100, 1), 3, window((4,), before=600, after=700))
    convolution(c, "banded", ("n", "h", "w", 2), 5, window((3, 3), 2, before=1))
    with c.case("padding that depends on the extents", "banded"):
        x, w, bare = c.input("n", "h", "w", 2), c.constant(3, 3, 4, 2), window((3, 4), 2)
        c.expect(
            convolve(x, w, same_padding(x.shape[1:3], bare, "after")),
            lambda x, w: np_convolve(x, w, same_padding(x.shape[1:3], bare, "after")),
            *(x, w),
        )
    c.check(*images(), {"n": 1, "h": 2, "w": 1100})


def test_depthwise(tmp_path):
    c = Cases(tmp_path / "m.so")
    for image, shape, options in [
        ((1, 5, 23, 19), window((3, 3), before=1), {"fused": True}),
        ((2, 8, 15, 8), window((3, 3), 2, before=0, after=1), {"planar": True}),
        ((1, 1, 1, 7), window((5, 5), before=2), {}),
        ((1, 4, 6, 1), window((2, 3), (3, 1), (2, 3), (6, 11), (5, 0)), {}),
        ((2, 20, 5), window((4,), before=3, after=0), {"dtype": "float64"}),
        (("n", "h", "w", 9), window((3, 3), (2, 1), (2, 1), (4, 1), (0, 2)), {}),
    ]:
        convolution(c, "depthwise", image, image[-1], shape, image[-1], **options)
    c.check(*images())


@pytest.mark.parametrize(
    ("side", "is_shared", "image", "filters", "shape"),
    [
        (4, True, (1, 13, 15, 33), 41, window((3, 3), before=1)),
        (4, False, (2, 30, 33, 32), 32, window((3, 3), before=(0, 5), after=(2, 0))),
        (2, True, (1, 6, 5, 70), 50, window((3, 3), before=1)),
        (2, False, (200, 4, 4, 64), 48, window((3, 3))),
        (4, False, ("n", "h", "w", 24), 24, window((3, 3), before=1)),
    ],
)
def test_winograd(tmp_path, side, is_shared, image, filters, shape):
    c = Cases(tmp_path / "m.so", SMALL_CACHE)
    convolution(c, f"winograd{side}", image, filters, shape, fused=True)
    c.check(*images() if "n" in image else [])
    assert len(read_description(c.path).steps) == 1 + is_shared


def test_winograd_on_one_axis_and_dilated(tmp_path):
    c = Cases(tmp_path / "m.so", SMALL_CACHE)
    convolution(c, "winograd", (2, 203, 70), 65, window((3,), before=1), fused=True)
    convolution(c, "winograd", (1, 301, 64), 72, window((3,), 1, 7, 14, 0), planar=True)
    convolution(c, "winograd", (1, 29, 9, 64), 64, window((3, 1), 1, (1, 2), (1, 0)))
    convolution(c, "winograd", (1, 23, 31, 33), 40, window((3, 3), 1, (2, 3), (2, 3)), fused=True)
    convolution(c, "winograd", ("n", "h", "w", 24), 24, window((3, 3), 1, (3, 2), (3, 2)))
    c.check(*images())


@pytest.mark.parametrize("name", OTHER_CPUS)
def test_convolutions_sized_for_other_cpus(tmp_path, name):
    c = Cases(tmp_path / "m.so", OTHER_CPUS[name])
    convolution(c, "conv3x3", (1, 7, 5, 17), 35, window((3, 3), 2, before=1), fused=True)
    convolution(c, "banded", (1, 5, 21, 3), 18, window((3, 3), 2, before=1), planar=True)
    convolution(c, "depthwise", (1, 4, 9, 21), 21, window((3, 3), before=1), groups=21)
    convolution(c, "winograd", (1, 19, 18, 49), 67, window((3, 3), before=1))
    c.check()


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_small_groups(tmp_path, vector_bytes):
    c = Cases(tmp_path / "m.so", replace(HOST, vector_bytes=vector_bytes))
    lanes, shape = vector_bytes // 4, window((2, 2), (1, 2), before=1, after=0)
    for group, groups in (2, lanes + 1), (lanes // 2, 3), (lanes, 2):
        channels, planar = group * groups, group == lanes
        convolution(c, "depthwise", (1, 2, 3, channels), channels, shape, groups, planar)
    c.check()


@pytest.mark.parametrize(
    ("mcpu", "wanted"), [("znver4", "winograd4"), ("icelake-server", "winograd2")]
)
def test_larger_winograd_tiles_pay_sooner_where_wide_arithmetic_is_slow(tmp_path, mcpu, wanted):
    c = Cases(tmp_path / "m.so", replace(X86_64_V4, mcpu=mcpu))
    convolution(c, wanted, (1, 7, 7, 192), 192, window((3, 3), before=1))
    c.build()
    assert read_description(c.path).steps[-1].schedule.startswith(wanted)
