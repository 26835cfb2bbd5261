"""A model as the list of its operations, which can be replayed with other input shapes."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....ir.builder import GraphBuilder, translating
from ....ir.checks import require_equal, shape_text
from ....ir.graph import Graph, Tensor, Variables
from ....ir.operator import from_known
from ....ir.symbolic import Extent, Shape, Symbol, format_shape, substitute, symbols
from ....runtime.errors import Error
from ...ops.guards import assertions_among
from ...ops.movement import reshape, strided_view
from ..common.dynamic_shapes import shortened
from ..common.input_shapes import Declared, Shapes, resolve_shapes
from .declaration import Declaration
from .parameters import FromOutputs
from .values import QuantParam, Value, check_quant


@dataclass(frozen=True)
class Constant:
    dtype: str
    data: NDArray[Any]  # of objects if it holds dynamic extents
    quant: QuantParam | None = None

    def value(self, replacements: Mapping[Symbol, Extent]) -> Value:
        data = self.data
        if data.dtype == object:
            replaced = [substitute(item, replacements) for item in data.flat]
            data = np.array(replaced, object).reshape(data.shape)
        return Value(from_known(data, self.dtype), self.quant)


@dataclass(frozen=True)
class Expected:
    """What a `Model` declares about an operation's output. An extent of -1 matches any."""

    dtype: str
    shape: tuple[int, ...]
    quant: QuantParam | None

    def can_be(self, x: Tensor) -> bool:
        # NNRt's description of a tensor cannot be given an empty shape, so a scalar is [1].
        has_rank = x.rank == len(self.shape) or (x.rank, self.shape) == (0, (1,))
        return has_rank and x.dtype == self.dtype

    def conform(self, result: Tensor, role: str) -> Value:
        message = (
            f"{role} is declared as {self.dtype}{format_shape(self.shape)}, but the result is ",
            *(result.dtype, *shape_text(result.shape), "; declare that, with -1 for any extent"),
        )
        if not self.can_be(result):
            raise Error("".join(map(str, message)))
        if result.rank < len(self.shape):
            result = reshape(result, shape=(1,))
        shape = tuple(
            found if wanted == -1 else require_equal(found, wanted, *message)
            for found, wanted in zip(result.shape, self.shape, strict=True)
        )
        # Later operations see the fixed extents: a declared 1 broadcasts, and a dynamic one not.
        rank = result.rank
        fixed = strided_view(result, starts=(0,) * rank, steps=(1,) * rank, shape=shape)
        return Value(fixed, self.quant)


@dataclass(frozen=True)
class Operation:
    """One call of a builder. Tensors are known by number."""

    source: str  # such as "operation 3 (STACK)"
    declaration: Declaration
    inputs: tuple[int, ...]
    keywords: Mapping[str, Any]
    outputs: tuple[int, ...] = ()
    expected: tuple[Expected, ...] = ()

    def apply(self, operands: Sequence[Value]) -> list[Value]:
        declaration, keywords = self.declaration, dict(self.keywords)
        marked = [k for k, mark in declaration.from_outputs.items() if mark is FromOutputs.QUANT]
        if self.expected:
            wanted = [output.quant for output in self.expected]
            keywords |= dict.fromkeys(marked, wanted[0])
        else:
            wanted = [keywords[keyword] for keyword in marked]
        with translating(self.source):
            results = declaration.quantized(
                lambda values: declaration.run(values, keywords), operands, wanted
            )
            if self.outputs and len(results) != len(self.outputs):
                raise Error(f"got {len(self.outputs)} outputs; the result has {len(results)}")
            for i, expected in enumerate(self.expected):
                form = self._form(results[i].tensor, expected)
                results[i] = expected.conform(form, f"output {i} (tensor {self.outputs[i]})")
            for result in results:
                check_quant(result.quant, result.dtype, result.shape)
            return [replace(result, tensor=shortened(result.tensor)) for result in results]

    def _form(self, result: Tensor, expected: Expected) -> Tensor:
        """Return the result, or its variant if only that has the declared dtype and rank."""
        if self.declaration.variant is None or expected.can_be(result):
            return result
        variant = self.declaration.variant(result, self.keywords)
        return variant if expected.can_be(variant) else result


@dataclass(frozen=True)
class ModelInput:
    number: int
    dtype: str
    shape: Shape
    quant: QuantParam | None


@dataclass
class Recipe:
    inputs: dict[str, ModelInput] = field(default_factory=dict)
    constants: dict[int, Constant] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)  # each after those that it reads
    outputs: dict[str, int] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # by symbol, inclusive
    variables: Variables = field(default_factory=Variables)  # which custom operators' traces use

    def graph(self, shapes: Shapes | None = None) -> Graph:
        replacements = self._replacements(shapes or {})
        ranges = self._ranges_after(replacements)
        with GraphBuilder(variables=self.variables).active() as builder:
            values = {number: x.value(replacements) for number, x in self.constants.items()}
            for given in self.inputs.values():
                shape = tuple(substitute(extent, replacements) for extent in given.shape)
                values[given.number] = Value(Tensor(given.dtype, shape), given.quant)
            inputs = {name: values[given.number].tensor for name, given in self.inputs.items()}
            builder.declare(inputs.values())
            for operation in self.operations:
                results = operation.apply([values[number] for number in operation.inputs])
                values.update(zip(operation.outputs, results, strict=True))
        outputs = {name: values[number].tensor for name, number in self.outputs.items()}
        assertions = assertions_among(value.tensor for value in values.values())
        return builder.finish(inputs, outputs, ranges=ranges, assertions=assertions)

    def _replacements(self, shapes: Shapes) -> dict[Symbol, Extent]:
        """Return what each dynamic extent becomes."""
        declared: dict[str, list[Declared] | None] = {
            name: [n if isinstance(n, int) else str(n) for n in given.shape]
            for name, given in self.inputs.items()
        }
        replacements: dict[Symbol, Extent] = {}
        for name, shape in resolve_shapes(declared, shapes).items():
            for old, new in zip(self.inputs[name].shape, shape, strict=True):
                for found in symbols(old):
                    if (earlier := replacements.setdefault(found, new)) != new:
                        raise Error(f"{old} is given as both {earlier} and {new}; make them agree")
        return replacements

    def _ranges_after(self, replacements: Mapping[Symbol, Extent]) -> dict[str, tuple[int, int]]:
        ranges: dict[str, tuple[int, int]] = {}
        for old, new in replacements.items():
            if old.name not in self.ranges:
                continue
            low, high = self.ranges[old.name]
            # Extents that are given one name must meet all of their ranges.
            others = (new, new) if isinstance(new, int) else ranges.get(str(new), (low, high))
            common = max(low, others[0]), min(high, others[1])
            if common[0] > common[1]:
                found = new if isinstance(new, int) else f"{new}, from {others[0]} to {others[1]}"
                raise Error(f"{old} is given as {found}; it must be from {low} to {high}")
            if not isinstance(new, int):
                ranges[str(new)] = common
        return ranges


def unique_name(wanted: str, taken: set[str], others: Container[str] = ()) -> str:
    """Return a name that is neither taken nor among `others`, and take it."""
    while wanted in taken or wanted in others:
        wanted += "_"
    taken.add(wanted)
    return wanted
