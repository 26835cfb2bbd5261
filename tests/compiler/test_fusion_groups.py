"""What fuses, and what must not because its kernel would grow without bound."""

import numpy as np
import pytest

from core_cases import Cases
from nnkiln.compiler.fusion.groups import fuse
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.arithmetic import gelu
from nnkiln.compiler.ops.movement import concat, narrow, pad, reshape, transpose
from nnkiln.compiler.ops.reduction import standardize
from nnkiln.ir.graph import Graph, Tensor

pytestmark = pytest.mark.usefixtures("graph_builder")


def group_count(x, y):
    return len(fuse(Graph({"x": x}, {"y": y}), {y}))


def test_a_value_that_is_read_twice_at_one_place_fuses():
    x = Tensor("float32", (4, 8))
    assert group_count(x, concat(gelu(e.relu(x)), x, axis=1)) == 1


def test_a_value_that_is_read_at_two_places_is_stored():
    for layer in (
        lambda y: concat(y, y, axis=0),
        lambda y: e.add(y, narrow(y, 1, 7, 8, -1)),
        lambda y: e.add(y, transpose(y, order=(1, 0))),
    ):
        x = y = Tensor("float32", (8, 8))
        for _ in range(10):
            y = layer(y)
        assert group_count(x, y) == 10


def test_a_norm_down_columns_stores_only_its_statistics(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("instance norm"):
        x = c.input(2, "n", 40, make=lambda shape: c.random(shape) + 10)
        y = standardize(x, [1], 0)
        stored = [group.root.output.shape for group in fuse(Graph({"x": x}, {"y": y}), {y})]
        assert stored == [(2, 1, 40), (2, 1, 40), x.shape]
        c.expect(y, lambda x: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), x)
    c.check({"n": 9}, {"n": 300})


def test_a_long_chain_of_shuffles(tmp_path):
    def oracle(x):
        for _ in range(16):
            x = x.T.reshape(8, 6)
        return x

    c = Cases(tmp_path / "m.so")
    with c.case("shuffles"):
        x = y = c.given(np.arange(48.0).reshape(8, 6))
        for _ in range(16):
            y = reshape(transpose(y, order=(1, 0)), shape=(8, 6))
        assert group_count(x, y) > 1
        c.expect(y, oracle, x)
    c.check()


def test_an_extent_named_like_an_expression_gets_kernels_of_its_own(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("named, and computed"):
        x, named = c.input("n"), c.input("n + 1")
        longer = pad(x, before=(0,), after=(1,), mode="constant", value=0)
        # As an output, the padded tensor is in memory, so both relus read an extent "n + 1".
        c.expect(longer, lambda x: np.pad(x, (0, 1)), x)
        c.expect(e.relu(longer), lambda x: np.maximum(np.pad(x, (0, 1)), 0), x)
        c.expect(e.relu(named), lambda x: np.maximum(x, 0), named)
    c.check({"n": 3, "n + 1": 40})
