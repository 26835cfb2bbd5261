"""The loop that every pass shares: copy a graph, letting rules replace nodes on the way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ...ir.builder import current_builder, translating
from ...ir.graph import Graph, Node, Tensor
from ...ir.operator import known_value
from ..ops.control_flow import is_sync_point

# Given a node of the old graph and its inputs in the new one: its replacement, or None to keep it.
Rule: TypeAlias = Callable[[Node, Sequence[Tensor]], Tensor | tuple[Tensor, ...] | None]

# Adding a larger number rounds digits away, and a model may do so on purpose. So its sums stay.
MAX_REASSOCIATED = 2.0**10
# Exporters repeat small constants, and equal ones must be one tensor for patterns to be seen.
_SMALL_CONSTANT = 16


def rewrite(graph: Graph, *rules: Rule, replacing: Mapping[Tensor, Tensor] | None = None) -> Graph:
    """Apply the first rule that accepts each node. Nodes that do the same thing become one."""
    new, builder = dict(replacing or {}), current_builder()
    seen: dict[Hashable, tuple[Tensor, ...]] = {}

    def translated(tensor: Tensor) -> Tensor:
        tensor = new.get(tensor, tensor)
        if tensor.data is not None and tensor.data.size <= _SMALL_CONSTANT:
            key = (tensor.dtype, tensor.shape, tensor.data.tobytes())
            (tensor,) = seen.setdefault(key, (tensor,))
        return tensor

    def rewritten(node: Node, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        builder.source = node.source
        for rule in rules:
            if result := rule(node, inputs):
                break
        else:
            result = _with_inputs(node, inputs)
        return (result,) if isinstance(result, Tensor) else result

    with translating(""):  # entering it for each node would take a fifth of the passes' time
        for node in graph.nodes:
            if replacing and all(output in new for output in node.outputs):
                continue
            inputs = tuple(map(translated, node.inputs))
            key = (node.operator, inputs, node if is_sync_point(node) else node.settings)
            results = None if node.operator.is_random else seen.get(key)
            if results is None:
                results = seen[key] = rewritten(node, inputs)
            new.update(zip(node.outputs, results, strict=True))
    outputs = {name: translated(t) for name, t in graph.outputs.items()}
    assertions, sync_points = (
        tuple(map(translated, x)) for x in (graph.assertions, graph.sync_points)
    )
    if (outputs, assertions, sync_points) == (graph.outputs, graph.assertions, graph.sync_points):
        return graph  # which has its order and readers worked out already
    return replace(graph, outputs=outputs, assertions=assertions, sync_points=sync_points)


def _with_inputs(node: Node, inputs: tuple[Tensor, ...]) -> Any:
    if inputs == node.inputs:
        return node.outputs
    # Most nodes are only copied, and need not be checked again, unless that may now fold them.
    is_alike = all(
        new is old
        or (known_value(new) is None and (new.dtype, new.shape) == (old.dtype, old.shape))
        for new, old in zip(inputs, node.inputs, strict=True)
    )
    return node.applied_to(inputs).outputs if is_alike else repeat(node, inputs)


def repeat(node: Node, inputs: Sequence[Tensor], **changed: Any) -> Any:
    """Apply a node's operator to other inputs, with some attributes changed."""
    return node.operator(*inputs, **{**node.attributes, **changed})


def scalar_value(tensor: Tensor) -> Any:
    """Return the number in a constant of one element, or None."""
    return tensor.data.item() if tensor.data is not None and tensor.data.size == 1 else None
