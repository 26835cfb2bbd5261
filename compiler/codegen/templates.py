"""Makes one kernel serve many groups, by passing as arguments the numbers in which they differ.

A template is a copy of a group with a symbol of its own, a parameter, for each dynamic extent,
each table's height, each bound of a check and each place in a concatenation. A scalar operand
becomes one too, if groups of the model differ in nothing else.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from ...ir.builder import GraphBuilder, current_builder
from ...ir.graph import Node, Tensor, Variables
from ...ir.operator import Kind
from ...ir.problems import Region
from ...ir.symbolic import (
    TYPICAL_EXTENT,
    Expr,
    Extent,
    Symbol,
    as_atom,
    at_most,
    estimate,
    expecting,
    length,
    lift,
    long_division,
    symbol,
)
from ...runtime.errors import Error
from ..fusion.concat import Placement
from ..fusion.groups import Group
from ..ops import elementwise as e
from ..ops.custom import Trace
from ..ops.guards import guard, range_check
from ..ops.movement import take
from ..ops.quantized import dequantize, quantize
from .lowering import Lowering, Operand

# These are as quick with a scalar in a register as with a constant, which a division is not.
_TAKE_ANY_SCALAR = (e.add, e.subtract, e.less, e.less_equal, e.equal, e.where, quantize, dequantize)
# Schedules choose alike for sizes within a factor of two, once those are past a few tiles.
_MIN_ROUNDED_ESTIMATE = 32


@dataclass(frozen=True)
class Template:
    lowering: Lowering
    arguments: Mapping[Symbol, Extent]  # for each of its symbols, in the model's


def templates_of(lowerings: Sequence[Lowering]) -> list[Template]:
    families: dict[str, list[int]] = defaultdict(list)
    found = [_template(lowering, {}) for lowering in lowerings]
    scalars = list(map(_scalars, lowerings))
    for i, template in enumerate(found):
        families[template.lowering.outline(scalars[i].keys())].append(i)
    for members in families.values():
        varying = [x for x in scalars[members[0]] if len({scalars[i][x] for i in members}) > 1]
        for i in members if varying else ():
            found[i] = _template(lowerings[i], {x: scalars[i][x] for x in varying})
    return found


def _scalars(lowering: Lowering) -> dict[Operand, int]:
    """Return the bits of each constant that could be a parameter."""
    found = {}
    for line, node in enumerate(lowering.group.nodes):
        for index, x in enumerate(node.inputs):
            if x.data is None or x.data.size != 1 or node.operator.kind is not Kind.ELEMENTWISE:
                continue
            if x.dtype == "float32":
                found[line, index] = x.data.view(np.int32).item()
            elif (
                x.dtype in ("int8", "uint8", "int32", "int64") and node.operator in _TAKE_ANY_SCALAR
            ):
                found[line, index] = x.data.item()
    return {operand: bits for operand, bits in found.items() if bits > -(2**63)}


def _template(lowering: Lowering, scalars: Mapping[Operand, int]) -> Template:
    builder = GraphBuilder(is_defining=True)
    with builder.active(), expecting(lowering.typical), suppress(_RelationLostError, Error):
        return _Copier(lowering).template(scalars)
    used = lowering.used_symbols
    return Template(replace(lowering, symbols=used), {x: lift(x) for x in used})


class _RelationLostError(Exception):
    """The parameters would hide that two extents are equal, which a kernel relies on."""


class _Copier:
    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering
        self._arguments: dict[Symbol, Extent] = {}
        self._typical: dict[str, int] = {}
        self._extents: dict[Expr, Extent] = {}
        self._tensors: dict[Tensor, Tensor] = {}

    def template(self, scalars: Mapping[Operand, int]) -> Template:
        old = self._lowering.group
        nodes = {node: self._node(node) for node in old.nodes}
        views = [nodes[node] for node in old.epilogue_views]
        placements = {
            self._tensors[x]: self._placement(x, self._lowering.placements[x])
            for x in (*self._lowering.inputs, *old.root.outputs)
            if x in self._lowering.placements
        }
        if old.anchor is None:  # an anchor's empty operand has mostly been strided, and is short
            self._expect_no_empty_tensor()
        passed = {operand: self._parameter(bits, signed=True) for operand, bits in scalars.items()}
        copy = replace(
            self._lowering,
            group=Group(list(nodes.values()), old.anchor and nodes[old.anchor], views),
            symbols=tuple(self._arguments),
            placements=placements,
            variables=Variables(),
            typical=self._typical,
            scalars=passed,
        )
        return Template(copy, self._arguments)

    def _expect_no_empty_tensor(self) -> None:
        """A slice from far along an axis is empty at the guess, where any schedule looks free."""
        for extent in (n for x in self._tensors.values() for n in x.shape):
            if isinstance(atom := as_atom(extent), Symbol) and self._typical[atom.name] <= 0:
                self._typical[atom.name] = TYPICAL_EXTENT

    def _node(self, node: Node) -> Node:
        if node.symbols and any(isinstance(x, Trace) for x in node.attributes.values()):
            raise _RelationLostError  # a user's rules are written in the model's symbols
        # The short ones first, since the long ones are often their products.
        extents = (n for x in node.inputs if x not in self._tensors for n in x.shape)
        for extent in sorted(extents, key=length):
            self._extent(extent)
        inputs = tuple(map(self._tensor, node.inputs))
        if node.operator is guard:
            attributes = {"message": (), "harmless": node.attributes.get("harmless")}
        elif node.operator is range_check:
            attributes = {k: self._parameter(n, signed=True) for k, n in node.attributes.items()}
        else:
            attributes = {name: self._attribute(x) for name, x in node.attributes.items()}
        copy = Node(node.operator, inputs, attributes, node.source)
        results, ties = _defined(copy) if self._arguments else (node.outputs, 0)
        if ties and ties > _defined(node)[1]:
            raise _RelationLostError
        copy.outputs = tuple(Tensor(x.dtype, x.shape, copy) for x in results)
        for old, new in zip(node.outputs, copy.outputs, strict=True):
            self._tensors[old] = new
            for was, now in zip(old.shape, new.shape, strict=True):
                if now != (was if isinstance(was, int) else self._extents.setdefault(was, now)):
                    raise _RelationLostError
        return copy

    def _tensor(self, x: Tensor) -> Tensor:
        if x not in self._tensors:
            shape = tuple(map(self._extent, x.shape))
            if self._is_table(x):
                shape = (self._parameter(x.shape[0]), *shape[1:])
            self._tensors[x] = Tensor(x.dtype, shape, data=x.data)
        return self._tensors[x]

    def _is_table(self, x: Tensor) -> bool:
        """One of a single axis keeps its length, for a schedule may hold it in registers."""
        readers = (node for node in self._lowering.group.nodes if x in node.inputs)
        return (
            x.data is not None
            and x.rank > 1
            and x.data.size > 1
            and all(
                node.operator is take and node.attributes["axis"] == 0 and node.inputs[1] is not x
                for node in readers
            )
        )

    def _placement(self, x: Tensor, placement: Placement) -> Placement:
        whole, start = placement.region.whole, placement.region.start
        places = (
            0 if outer == own else self._parameter(at)
            for at, outer, own in zip(start, whole, x.shape, strict=True)
        )
        return replace(placement, region=Region(tuple(map(self._extent, whole)), tuple(places)))

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Expr):
            return self._extent(value, may_be_negative=True)
        if type(value) is tuple:
            return tuple(map(self._attribute, value))
        if is_dataclass(value) and not isinstance(value, type):
            parts = {x.name: getattr(value, x.name) for x in fields(value) if x.init}
            changed = {k: new for k, old in parts.items() if (new := self._attribute(old)) != old}
            return replace(value, **changed) if changed else value
        return value

    def _extent(self, extent: Extent, may_be_negative: bool = False) -> Extent:
        if not isinstance(extent, Expr):
            return extent
        if extent not in self._extents:
            self._extents[extent] = self._from_known(extent) or self._parameter(
                extent, may_be_negative and not at_most(0, extent), _rounded(estimate(extent))
            )
        return self._extents[extent]

    def _from_known(self, extent: Expr) -> Extent | None:
        """Write an extent as a multiple of one that has been met, plus the rest."""
        for known in sorted(self._extents, key=length, reverse=True):
            times, rest = long_division(extent, known)
            if times != 0 and length(times) + length(rest) < length(extent):
                new = self._extents[known]
                return self._extent(times, True) * new + self._extent(rest, True)
        return None

    def _parameter(
        self, argument: Extent, signed: bool = False, typical: int = TYPICAL_EXTENT
    ) -> Expr:
        parameter = symbol(f"p{len(self._arguments)}", signed=signed)
        (key,) = parameter.symbols
        self._arguments[key], self._typical[key.name] = argument, typical
        return parameter


def _defined(node: Node) -> tuple[Sequence[Tensor], int]:
    """Return a node's results, and how many pairs of extents it has to tie together."""
    checks = current_builder().scope.checks
    checks.clear()
    results = node.operator.define(*node.inputs, **node.attributes)
    ties = sum(check.relation == "==" for check in checks)
    return results if isinstance(results, tuple) else (results,), ties


def _rounded(size: int) -> int:
    return size if size < _MIN_ROUNDED_ESTIMATE else 1 << round(math.log2(size))
