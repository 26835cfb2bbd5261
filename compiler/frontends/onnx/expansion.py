"""Measures what a model would be with its functions inlined, without inlining them.

Forty functions that each call the next twice are a file of 3 KB, and a trillion nodes.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx
from onnx.checker import MAXIMUM_PROTOBUF

from ....ir.limits import MAX_CALL_DEPTH, MAX_NESTING, check_nodes, past_limit
from ....runtime.errors import Error, ReturnCode
from ..common.cycles import cycle_text, depth_first

_Name: TypeAlias = tuple[str, str, str]  # domain, name and overload


@dataclass
class _Size:
    """Of some nodes. `uses` counts the copies of each attribute of the function around them."""

    nodes: int = 0
    bytes: int = 0
    nesting: int = 0
    calls: int = 0  # how deep they go
    uses: Counter[str] = field(default_factory=Counter)

    def add(self, other: _Size, copies: int = 1, below: int = 0) -> None:
        self.nodes += other.nodes * copies
        self.bytes += other.bytes * copies
        self.nesting = max(self.nesting, other.nesting + below)
        self.calls = max(self.calls, other.calls)
        self.uses.update({name: count * copies for name, count in other.uses.items()})


def check_expansion(model: onnx.ModelProto) -> None:
    """Refuse a model that has too many nodes, nests too deep, or whose functions recur."""
    check_nodes(len(model.graph.node))
    sizes: dict[_Name, tuple[onnx.FunctionProto, _Size]] = {}
    for function in called_functions(model):
        size = _size(function.node, sizes)
        size.bytes += function.ByteSize()
        size.calls += 1
        _check(size, f'function "{function.name}"')
        sizes[function.domain, function.name, function.overload] = function, size
    _check(_size(model.graph.node, sizes), "the model")


def called_functions(model: onnx.ModelProto) -> list[onnx.FunctionProto]:
    """Return the functions that the model uses, each after those that it calls."""
    functions = {(x.domain, x.name, x.overload): x for x in model.functions}

    def called(nodes: Iterable[onnx.NodeProto]) -> list[_Name]:
        return [name for node in all_nodes(nodes) if (name := callee(node)) in functions]

    def called_by(name: _Name) -> list[_Name]:
        return called(_with_defaults(functions[name]))

    order, cycle = depth_first(called(model.graph.node), called_by)
    if cycle:
        text = cycle_text([f'"{name}"' for _, name, _ in cycle], "calls")
        message = f"function {text}; functions must not be recursive, so write a Loop"
        raise Error(message, ReturnCode.INVALID_FILE)
    return [functions[name] for name in order]


def call_levels(model: onnx.ModelProto) -> list[list[onnx.FunctionProto]]:
    """Return the functions that the model uses, each in a later list than all that call it."""
    depths: dict[_Name, int] = {}
    levels: dict[int, list[onnx.FunctionProto]] = {}
    for function in reversed(called_functions(model)):
        depth = depths.get((function.domain, function.name, function.overload), 0)
        levels.setdefault(depth, []).append(function)
        for name in map(callee, all_nodes(_with_defaults(function))):
            depths[name] = max(depths.get(name, 0), depth + 1)
    return [levels[depth] for depth in sorted(levels)]


def _with_defaults(function: onnx.FunctionProto) -> list[onnx.NodeProto]:
    """Return its nodes, and those of the graphs that are its default attributes."""
    return [*function.node, *(node for x in function.attribute_proto for node in x.g.node)]


def _check(size: _Size, whole: str) -> None:
    check_nodes(size.nodes, " or more, with those of its subgraphs and of each call of a function")
    _check_nesting(size.nesting, whole)
    if size.calls > MAX_CALL_DEPTH:
        raise past_limit(f"{whole} nests {size.calls} calls", MAX_CALL_DEPTH, "inline some")
    if size.bytes > MAXIMUM_PROTOBUF:
        found = f"{whole} would have {size.bytes:,} bytes with its calls inlined"
        raise past_limit(found, MAXIMUM_PROTOBUF, "pass large constants to functions as inputs")


def _check_nesting(nesting: int, whole: str) -> None:
    if nesting > MAX_NESTING:
        found = f"{whole} nests graphs {nesting} deep or more"
        raise past_limit(found, MAX_NESTING, "move some branches or loops out of the others")


def callee(node: onnx.NodeProto) -> _Name:
    return node.domain, node.op_type, node.overload


def _graphs(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    return [attribute.g, *attribute.graphs] if attribute.HasField("g") else [*attribute.graphs]


def all_nodes(nodes: Iterable[onnx.NodeProto], nesting: int = 0) -> Iterator[onnx.NodeProto]:
    """Those of subgraphs too. Whatever has been through here is shallow enough to recur on."""
    for node in nodes:
        yield node
        for graph in (graph for attribute in node.attribute for graph in _graphs(attribute)):
            _check_nesting(nesting + 1, "the model")
            yield from all_nodes(graph.node, nesting + 1)


def _size(
    nodes: Iterable[onnx.NodeProto], sizes: Mapping[_Name, tuple[onnx.FunctionProto, _Size]]
) -> _Size:
    total = _Size()
    for node in nodes:
        if callee(node) not in sizes:
            total.nodes += 1
            for attribute in node.attribute:
                if attribute.ref_attr_name or _graphs(attribute):
                    total.add(_attribute_size(attribute, sizes))
            continue
        function, body = sizes[callee(node)]
        # Even a call of nothing takes the inliner time.
        total.add(_Size(max(body.nodes, 1), body.bytes, body.nesting, body.calls))
        for name, attribute in {
            x.name: x for x in (*function.attribute_proto, *node.attribute)
        }.items():
            given = _attribute_size(attribute, sizes)
            given.bytes += attribute.ByteSize()
            total.add(given, body.uses[name], below=body.nesting if given.nesting else 0)
    return total


def _attribute_size(
    attribute: onnx.AttributeProto, sizes: Mapping[_Name, tuple[onnx.FunctionProto, _Size]]
) -> _Size:
    size = _Size(uses=Counter([attribute.ref_attr_name] if attribute.ref_attr_name else []))
    for graph in _graphs(attribute):
        size.add(_size(graph.node, sizes), below=1)
    return size
