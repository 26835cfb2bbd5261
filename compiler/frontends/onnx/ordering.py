"""Finding the nodes that a model's outputs need, in an order that can run."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches

import onnx

from ....runtime.errors import Error
from ..common.cycles import cycle_text, depth_first
from .reading import damaged, initializers


def node_name(node: onnx.NodeProto) -> str:
    """A node without a name goes by its first output."""
    return node.name or next(filter(None, node.output), "")


def describe(node: onnx.NodeProto) -> str:
    return f'node "{node_name(node)}" ({node.op_type})'


def reads(node: onnx.NodeProto) -> list[str]:
    """Return the names of a node's inputs, and of the outer values that its graphs use."""
    graphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    return [*node.input, *(name for graph in graphs for name in outer_names(graph))]


def outer_names(graph: onnx.GraphProto) -> list[str]:
    own = {name for node in graph.node for name in node.output}
    own |= {*(value.name for value in graph.input), *initializers(graph)}
    used = [*(name for node in graph.node for name in reads(node)), *(x.name for x in graph.output)]
    return [name for name in dict.fromkeys(used) if name and name not in own]


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], given: Collection[str], outputs: Sequence[str]
) -> list[onnx.NodeProto]:
    """Return the nodes that make `outputs` from the `given` values, each after those it reads."""
    makers = _makers(nodes, given)
    for name in outputs:
        if name not in makers and name not in given:
            close = " or ".join(f'"{n}"' for n in get_close_matches(name, [*makers, *given]))
            remedy = f"did you mean {close}?" if close else "name an output of one of its nodes"
            raise Error(f'output "{name}" is not a value in the model; {remedy}')

    def making(names: Iterable[str]) -> list[int]:
        return [makers[name] for name in names if name in makers]

    def needs(position: int) -> list[int]:
        names = reads(nodes[position])
        for name in names:
            if name and name not in makers and name not in given:
                raise damaged(
                    f'{_reader(nodes[position], name)} "{name}", which nothing defines',
                    "it must be an input, an initializer or the output of a node",
                )
        return making(names)

    order, cycle = depth_first(making(outputs), needs)
    if cycle:
        last = nodes[cycle[-1]]
        name = next(name for name in reads(last) if makers.get(name) == cycle[0])
        text = cycle_text([f'"{node_name(nodes[position])}"' for position in cycle])
        problem = f'{_reader(last, name)} "{name}", which depends on its own result ({text})'
        raise damaged(problem, "a graph must have no cycle")
    return [nodes[position] for position in order]


def _reader(node: onnx.NodeProto, name: str) -> str:
    """Say where a node uses a value, which may be in one of its graphs."""
    for attribute in () if name in node.input else node.attribute:
        if attribute.HasField("g") and name in outer_names(attribute.g):
            inner = next((x for x in attribute.g.node if name in reads(x)), None)
            use = f"{attribute.name} gives" if inner is None else _reader(inner, name)
            return f"{describe(node)}: {use}"
    return f"{describe(node)} reads"


def _makers(nodes: Sequence[onnx.NodeProto], given: Collection[str]) -> dict[str, int]:
    """Return the position of the node that makes each value."""
    makers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers or name in given:
                problem = f'{describe(node)} writes "{name}", which is already defined'
                raise damaged(problem, "each value must have a name of its own")
            makers[name] = position
    return makers
