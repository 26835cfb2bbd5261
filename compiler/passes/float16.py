"""Carries a float16 graph's intermediates in float32, as ONNX Runtime does on a CPU.

A value is rounded at a cast that the model asks for, and where it leaves a graph or a body. What
is only moved stays float16, so a weight is still a float16 constant, behind a cast.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from ...ir.builder import translating
from ...ir.graph import Graph, Node, Tensor
from ..ops import elementwise as e
from ..ops.bitwise import reinterpret
from ..ops.broadcasting import stretch
from ..ops.control_flow import Body
from ..ops.guards import guard
from ..ops.linear import dot
from ..ops.movement import concat, copy
from ..ops.narrow import decode
from ..ops.quantized import quantize
from ..ops.reduction import softmax
from ..ops.scatter import place_slices
from .rewriting import Rule, repeat, rewrite


def widen_float16(graph: Graph) -> Graph:
    if graph.rounds_each_node or not _has_float16(graph):
        return graph
    return _widen(graph, {})


def _has_float16(graph: Graph) -> bool:
    tensors = (x for node in graph.nodes for x in (*node.inputs, *node.outputs))
    bodies = (body for node in graph.nodes for body in node.attributes.get("bodies", ()))
    return any(x.dtype == "float16" for x in tensors) or any(_has_float16(x.graph) for x in bodies)


def _widen(graph: Graph, wide_inputs: Mapping[Tensor, Tensor]) -> Graph:
    wide = rewrite(graph, _widening(graph), replacing=wide_inputs)
    outputs = {}
    for name, x in wide.outputs.items():
        with translating(x.node.source if x.node else ""):
            outputs[name] = e.cast(x, dtype=graph.outputs[name].dtype)
    inputs = {name: wide_inputs.get(x, x) for name, x in graph.inputs.items()}
    return replace(wide, inputs=inputs, outputs=outputs, rounds_each_node=True)


def _widening(graph: Graph) -> Rule:
    """In the new graph a float16 tensor is float16 or float32, and each reader casts it to suit."""

    @cache
    def cast(x: Tensor, dtype: str) -> Tensor:
        return e.cast(x, dtype=dtype)

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...] | None:
        if "bodies" in node.attributes:
            return _with_wide_bodies(node, inputs)
        if node.operator is e.explicit_cast:
            return cast(inputs[0], node.output.dtype)
        if node.operator is e.cast:
            return cast(inputs[0], "float32" if _is_half(node.output) else node.output.dtype)
        pairs = list(zip(node.inputs, inputs, strict=True))
        halves = [new for old, new in pairs if _is_half(old)]
        dtype = "float16" if _stays_narrow(graph, node, halves) else "float32"
        operands = [cast(new, dtype) if _is_half(old) else new for old, new in pairs]
        if node.operator is dot:
            operands[0] = _unrounded_softmax(operands[0])
        result: Tensor | tuple[Tensor, ...] = repeat(node, operands)
        return result

    return rule


def _is_half(x: Tensor) -> bool:
    return x.dtype == "float16"


def _stays_narrow(graph: Graph, node: Node, halves: Sequence[Tensor]) -> bool:
    is_custom = "trace" in node.attributes
    if is_custom or node.operator in (reinterpret, quantize, decode):  # defined by the dtype
        return True
    overwrites = node.operator is place_slices and node.attributes["combiner"] == "last"
    if (overwrites or node.operator is concat) and node.output in graph.results:
        # A cache is rounded anyway, as an output, so it is the new part that is cast.
        return any(_is_half(x) and x.data is None for x in halves)
    moves = overwrites or node.operator.move or node.operator in (stretch, copy, guard, e.where)
    return bool(moves) and all(map(_is_half, halves))


def _unrounded_softmax(x: Tensor) -> Tensor:
    """Exporters cast a float32 softmax back for the product, which would split attention in two."""
    back = x.made_by(e.cast)
    there = back.inputs[0].made_by(e.cast) if back and _is_half(back.inputs[0]) else None
    if there and there.inputs[0].made_by(softmax) and there.inputs[0].dtype == x.dtype:
        return there.inputs[0]
    return x


def _with_wide_bodies(node: Node, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """A body takes outer values as they are. Carried ones have the dtype of its outputs."""
    operands = list(inputs)
    for position in range(node.attributes.get("carried", 0)):
        operands[position] = e.cast(inputs[position], dtype=node.inputs[position].dtype)
    given, bodies = iter(operands), []
    for body in node.attributes["bodies"]:
        pairs = [(x, next(given)) for x in body.graph.inputs.values()]
        wide = {x: Tensor(outer.dtype, x.shape) for x, outer in pairs if outer.dtype != x.dtype}
        bodies.append(Body(_widen(body.graph, wide), body.assignments))
    return tuple(repeat(node, operands, bodies=tuple(bodies)))
