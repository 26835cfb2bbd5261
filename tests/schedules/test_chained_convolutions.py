"""Depthwise convolutions computed row by row with their pointwise neighbours."""

from dataclasses import replace

import numpy as np
import pytest

from core_cases import HOST, OTHER_CPUS, Cases, np_convolve, window
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.convolution import channels_first, channels_last, convolve
from nnkiln.compiler.ops.movement import transpose
from nnkiln.runtime.description import read_description

CACHE = 64 << 10


def block(c, schedule, image, widths, shape, planar=False, residual=False):
    """`widths` are the channels after the expansion and the projection; None leaves one out."""
    wide, narrow = widths
    with c.case(f"{image} {widths} {shape} {planar}", schedule):
        given = c.input(*((image[0], image[-1], *image[1:-1]) if planar else image))
        y = x = transpose(given, order=channels_last(given)) if planar else given
        channels = wide or image[-1]
        layers = [
            (wide, window((1, 1)), 1),
            (channels, shape, channels),
            (narrow, window((1, 1)), 1),
        ]
        layers, weights = [layer for layer in layers if layer[0]], []
        for filters, taps, groups in layers:
            weights += [c.constant(filters, *taps.size, y.shape[-1] // groups), c.constant(filters)]
            y = e.relu(e.add(convolve(y, weights[-2], taps, groups), weights[-1]))
        y = e.add(y, x) if residual else y

        def oracle(x, *weights):
            y = x = np.moveaxis(x, 1, -1) if planar else x
            for (_, taps, groups), w, b in zip(layers, weights[::2], weights[1::2], strict=True):
                y = np.maximum(np_convolve(y, w, taps, groups) + b, 0)
            y = y + x if residual else y
            return np.moveaxis(y, -1, 1) if planar else y

        c.expect(transpose(y, order=channels_first(y)) if planar else y, oracle, given, *weights)


@pytest.mark.parametrize("cpu", [HOST, OTHER_CPUS["avx512-sizes"]], ids=["host", "avx512-sizes"])
def test_chains(tmp_path, cpu):
    c = Cases(tmp_path / "m.so", replace(cpu, l2_bytes=CACHE))
    same = window((3, 3), before=1)
    block(c, "chain 1x1 3x3 1x1", (1, 41, 19, 10), (43, 10), same, residual=True)
    block(c, "chain 1x1 3x3 1x1", ("n", 9, 13, 8), (24, 17), window((3, 3), 2, before=0, after=1))
    block(c, "chain 1x1 2x3", (2, 50, 11, 3), (17, None), window((2, 3), 1, (3, 1), 5), planar=True)
    block(c, "chain 5x5 1x1", (1, 90, 23, 20), (None, 9), window((5, 5), (3, 1), before=2))
    block(c, "chain 1x1 2x2 1x1", (1, 1500, 25, 1), (2, 1), window((2, 2), (3, 1)))
    c.check({"n": 1}, {"n": 7})


def test_small_or_shared_images_are_not_chained(tmp_path):
    c = Cases(tmp_path / "m.so", replace(HOST, l2_bytes=CACHE))
    same = window((3, 3), before=1)
    block(c, "depthwise", (1, 7, 7, 8), (32, 8), same)
    with c.case("read twice", "depthwise"):
        x, first, second = c.input(1, 41, 19, 8), c.constant(40, 1, 1, 8), c.constant(40, 3, 3, 1)
        wide = convolve(x, first, window((1, 1)))

        def oracle(x, first, second):
            wide = np_convolve(x, first, window((1, 1)))
            return np_convolve(wide, second, same, 40) + wide

        c.expect(e.add(convolve(wide, second, same, 40), wide), oracle, x, first, second)
    c.check()
    assert not any("chain" in step.schedule for step in read_description(c.path).steps)
