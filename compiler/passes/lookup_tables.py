"""Quicker forms of the element-wise work between the layers of a quantised model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.graph import INTEGERS, Graph, Node, Tensor, constant
from ...ir.operator import Kind
from ...ir.symbolic import at_most
from ..ops.arithmetic import exact_gelu, gated
from ..ops.bitwise import reinterpret
from ..ops.elementwise import add, cast, erf, exp, float_power, log, sigmoid, subtract, tanh
from ..ops.guards import guard
from ..ops.movement import concat, take
from ..ops.quantized import BYTES, quantize
from .folding import fold_constants
from .rewriting import Rule, repeat, rewrite

# A lookup takes at most about as long as two of these.
_COSTLY = (quantize, erf, exact_gelu, exp, float_power, gated, log, sigmoid, tanh)
_MIN_COSTLY = 2
# A smaller tensor is not worth one more kernel.
_MIN_ELEMENTS = 4096


def tabulate_activations(graph: Graph) -> Graph:
    """Replace a function from bytes to bytes, such as a QDQ model's GELU, by its 256 values."""
    roots: dict[Tensor, Tensor] = {}  # the bytes that each tensor is a function of
    costs: dict[Tensor, int] = {}  # costly steps on the longest path from there
    for node in graph.nodes:
        sources = {roots.get(x, x) for x in _variables(node)}
        if len(sources) == 1 and (root := sources.pop()).dtype in BYTES:
            before = max(costs.get(x, 0) for x in node.inputs)
            roots[node.output] = root
            costs[node.output] = before + (node.operator in _COSTLY)
    chosen = {
        y
        for y, count in costs.items()
        if count >= _MIN_COSTLY and y.dtype in BYTES and not at_most(y.size, _MIN_ELEMENTS - 1)
    }
    if not chosen:
        return graph
    indices: dict[Tensor, Tensor] = {}  # by tensor of the old graph: its root's, in the new one
    tables: dict[Tensor, Tensor] = {}
    codes = np.arange(256, dtype=np.uint8)

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node.outputs[0] not in roots:
            return None
        operands = []
        for old, new in zip(node.inputs, inputs, strict=True):
            if old.data is not None:
                operands.append(constant(old.data.reshape(())))
                continue
            indices[node.output] = indices.get(old, new)
            operands.append(tables[old] if old in tables else constant(codes.view(old.dtype)))
        tables[node.output] = repeat(node, operands)
        if node.output not in chosen:
            return None
        at = indices[node.output]
        at = at if at.dtype == "uint8" else reinterpret(at, dtype="uint8")
        return take(tables[node.output], at, axis=0)

    return fold_constants(rewrite(graph, rule))


def round_before_concat(graph: Graph) -> Rule:
    """Let each part be rounded by its own kernel, straight into its place in the whole."""
    joined: set[Tensor] = set()  # of the old graph, those that became concatenations

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        old = _variables(node)
        if len(old) != 1 or not graph.used_once(old[0]):
            return None
        place = node.inputs.index(old[0])
        whole = inputs[place].made_by(concat)
        if not whole or not (node.operator is quantize or old[0] in joined):
            return None
        if node.operator is not quantize and node.output.dtype not in BYTES:
            return None
        parts = [repeat(node, (*inputs[:place], x, *inputs[place + 1 :])) for x in whole.inputs]
        joined.add(node.output)
        return concat(*parts, **whole.attributes)

    return rule


def _variables(node: Node) -> list[Tensor]:
    """Return the operands that vary, if the node treats all elements alike."""
    if node.operator.kind is not Kind.ELEMENTWISE or node.operator.is_random:
        return []
    # Other integer work may have checks, which codes that never occur must not fail.
    is_integer = node.outputs[0].dtype in INTEGERS
    if node.operator is guard or (
        is_integer and node.operator not in (quantize, cast, add, subtract)
    ):
        return []
    found = [x for x in node.inputs if x.data is None]
    is_uniform = all(x.size == 1 for x in node.inputs if x.data is not None)
    is_whole = len(node.outputs) == 1 and all(x.shape == node.output.shape for x in found)
    return found if is_uniform and is_whole else []
