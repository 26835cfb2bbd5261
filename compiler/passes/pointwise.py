"""Cheaper forms of a convolution whose window is one pixel."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.graph import Graph, Node, Tensor
from ...ir.problems import POINTWISE
from ...ir.symbolic import estimate
from ..ops import elementwise as e
from ..ops.convolution import correlate
from ..ops.movement import reshape
from ..ops.resizing import resample
from .rewriting import Rule, repeat

# Blending an element takes about as long as this many multiply-adds of a register tile.
_BLENDING_COST = 32


def _is_pointwise(node: Node) -> bool:
    return node.operator is correlate and node.attributes["window"] == POINTWISE


def scale_channels(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """With a group for each channel it is a multiplication, which fuses with its neighbours."""
    if not _is_pointwise(node):
        return None
    (x, weight), groups = inputs, node.attributes["groups"]
    if weight.shape != (groups, 1, 1, 1) or x.shape != node.output.shape:
        return None
    return e.multiply(x, reshape(weight, shape=(groups,)))


def convolve_before_enlarging(graph: Graph) -> Rule:
    """A resize mixes pixels and this mixes channels, so it may go first, on the smaller image."""

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        resize = inputs[0].made_by(resample) if _is_pointwise(node) else None
        if resize is None or not graph.used_once(node.inputs[0]):
            return None
        (small, *tables), large, weight = resize.inputs, inputs[0], inputs[1]
        if resize.attributes["slots"][-1] is not None:
            return None
        few, many = (estimate(x.size) // max(estimate(x.shape[-1]), 1) for x in (small, large))
        more_channels = estimate(weight.shape[0]) - estimate(large.shape[-1])
        saved = (many - few) * estimate(weight.size) - many * more_channels * _BLENDING_COST
        if many <= few or saved <= 0:
            return None
        enlarged: Tensor = repeat(resize, [repeat(node, [small, weight]), *tables])
        return enlarged

    return rule
