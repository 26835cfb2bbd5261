"""Weights that vanish beside the rest of their layer become zeros, and no others."""

import numpy as np
import pytest

from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.graph import Graph, Tensor, constant

pytestmark = pytest.mark.usefixtures("graph_builder")


def constants_after(weight, bias, finish=lambda y: y):
    x = Tensor("float32", (4, len(weight)))
    y = finish(e.add(matmul(x, constant(weight)), constant(bias)))
    nodes = simplify(Graph({"x": x}, {"y": y})).nodes
    return [t.data for node in nodes for t in node.inputs if t.data is not None and t.size > 1]


def dead_channels(scale=1.0, rows=64):
    weight, bias = np.full((rows, 32), scale, "f"), np.full(32, scale, "f")
    weight[:, ::2], bias[::2] = 1e-40, -1e-41
    return weight, bias


def test_dead_channels_become_zeros():
    for found in constants_after(*dead_channels()):
        assert not found[..., ::2].any() and (found[..., 1::2] == 1).all()


@pytest.mark.parametrize(
    "layer", [dead_channels(1e-20), dead_channels(np.inf), dead_channels(rows=4)]
)
def test_a_layer_that_is_small_or_all_tiny_is_kept(layer):
    assert [found.all() for found in constants_after(*layer)] == [True, True]


def test_they_are_kept_before_a_comparison():
    found = constants_after(*dead_channels(), lambda y: e.less(y, constant(np.float32(0))))
    assert [array.all() for array in found] == [True, True]
