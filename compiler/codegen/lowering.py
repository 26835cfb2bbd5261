"""From a fused group to the tensor expressions that a schedule is given."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from tvm import tirx

from ...ir import scalar
from ...ir.graph import Node, Tensor, Variables, digest_of
from ...ir.operator import Computed, compute, express, expression, immediate, placeholder
from ...ir.problems import Computation, Convolution, Region, ScheduleOptions
from ...ir.symbolic import Extent, Shape, Symbol, reshaped, symbols
from ...ir.te import Scalar, TensorRef, to_tir
from ..fusion.concat import Placement
from ..fusion.groups import Group
from ..ops.movement import transpose

Operand: TypeAlias = tuple[int, int]  # a node's position in its group, and which input of it


@dataclass(frozen=True)
class Lowering:
    group: Group
    symbols: tuple[Symbol, ...]
    options: ScheduleOptions
    placements: Mapping[Tensor, Placement]
    choices: Mapping[str, str] = field(default_factory=dict)  # values for the schedule's knobs
    variables: Variables = field(default_factory=Variables)  # of the model
    on_host: bool = False  # even if the target is a GPU
    typical: Mapping[str, int] = field(default_factory=dict)  # of the symbols, by name
    scalars: Mapping[Operand, Extent] = field(default_factory=dict)  # bits, in place of constants

    @cached_property
    def _operands(self) -> tuple[list[Tensor], dict[tuple[Node, int], int]]:
        """The tensors that are read from memory, and which of them each such node input is."""
        inside = {output for node in self.group.nodes for output in node.outputs}
        positions: dict[object, int] = {}
        tensors: list[Tensor] = []
        slots = {}
        for node in self.group.nodes:
            for index, tensor in enumerate(node.inputs):
                has_problem = node is self.group.anchor or node.operator.problem is not None
                is_main_operand = has_problem and tensor.rank > 0
                if tensor in inside or (_is_immediate(tensor) and not is_main_operand):
                    continue
                # The anchor's constants may be packed, so nothing else can share them.
                key = (node, index) if is_main_operand and tensor.data is not None else tensor
                if key not in positions:
                    positions[key] = len(tensors)
                    tensors.append(tensor)
                slots[node, index] = positions[key]
        return tensors, slots

    @property
    def inputs(self) -> list[Tensor]:
        return self._operands[0]

    @property
    def _regions(self) -> dict[int, Region]:
        """By position among the inputs and then the outputs."""
        tensors = enumerate([*self.inputs, *self.group.root.outputs])
        return {i: self.placements[x].region for i, x in tensors if x in self.placements}

    @property
    def used_symbols(self) -> tuple[Symbol, ...]:
        nodes, regions = self.group.nodes, self._regions.values()
        shapes = [x.shape for node in nodes for x in (*node.inputs, *node.outputs)]
        shapes += [(*region.whole, *region.start) for region in regions]
        used = symbols(*(n for shape in shapes for n in shape)).union(*(x.symbols for x in nodes))
        return tuple(symbol for symbol in self.symbols if symbol in used)

    @cached_property
    def signature(self) -> str:
        """Text that is equal for two groups only if the same kernels compute both."""
        return self.outline(self.scalars)

    def outline(self, hidden: Collection[Operand]) -> str:
        """As `signature`, but without the values of some scalars."""
        slots = self._operands[1]
        names: dict[Tensor, str] = {}
        lines = [digest_of(self.symbols), repr(self.options), repr(self.typical)]
        lines.append(repr((sorted(self.choices.items()), self.on_host)))
        lines += [f"{x.dtype} {x.shape!r} constant={x.data is not None}" for x in self.inputs]
        lines.append(repr(self._regions))
        for line, node in enumerate(self.group.nodes):
            operands = []
            for index, tensor in enumerate(node.inputs):
                if (node, index) in slots:
                    operands.append(f"input {slots[node, index]}")
                elif (line, index) in hidden:
                    operands.append(f"{tensor} {self.scalars.get((line, index))}")
                elif tensor.data is not None:
                    operands.append(f"{tensor} {tensor.data.tobytes().hex()}")
                else:
                    operands.append(names[tensor])
            names.update({t: f"line {line}.{i}" for i, t in enumerate(node.outputs)})
            lines.append(f"{node.operator.name}{operands} {sorted(node.attributes.items())}")
        return "\n".join(lines)

    def computation(self) -> Computation:
        inputs, slots = [placeholder(tensor) for tensor in self.inputs], self._operands[1]
        values: dict[Tensor, Computed] = {}
        problems = []

        def operand(line: int, index: int, x: Tensor) -> Tensor:
            if (slot := slots.get((self.group.nodes[line], index))) is not None:
                return inputs[slot]
            if (line, index) in self.scalars:
                return _from_bits(self.scalars[line, index], x)
            return values.get(x) or immediate(x)

        for line, node in enumerate(self.group.nodes):
            operands = [operand(line, index, x) for index, x in enumerate(node.inputs)]
            values.update(zip(node.outputs, express(node, operands), strict=True))
            if node.operator.problem:
                tensors = map(_reference, [values[node.outputs[0]], *operands])
                problems.append(node.operator.problem(*tensors, **node.attributes))
        outputs = [values[output] for output in self.group.root.outputs]
        arguments = tuple(map(_reference, inputs + outputs))
        return Computation(
            inputs=arguments[: len(inputs)],
            outputs=arguments[len(inputs) :],
            regions={arguments[position]: region for position, region in self._regions.items()},
            constants=frozenset(
                _reference(x)
                for x, t in zip(inputs, self.inputs, strict=True)
                if t.data is not None
            ),
            symbols=self.symbols,
            options=self.options,
            problem=problems[-1] if problems else None,
            feeders=tuple(p for p in problems[:-1] if isinstance(p, Convolution)),
            place=self._place,
        )

    def _place(self, indices: Shape) -> Shape:
        assert self.group.anchor is not None
        shape = self.group.anchor.output.shape
        for view in self.group.epilogue_views:
            if view.operator is transpose:
                indices = tuple(indices[axis] for axis in view.attributes["order"])
            else:
                indices = reshaped(indices, shape, view.output.shape)
            shape = view.output.shape
        return indices


def _from_bits(bits: Extent, like: Tensor) -> Tensor:
    def element(*_: Scalar) -> Scalar:
        if like.dtype != "float32":
            return scalar.cast(to_tir(bits), like.dtype)
        return tirx.reinterpret("float32", scalar.cast(to_tir(bits), "int32"))

    return compute(like.shape, like.dtype, element)


def _reference(tensor: Tensor) -> TensorRef:
    return TensorRef(expression(tensor))


def _is_immediate(tensor: Tensor) -> bool:
    return tensor.data is not None and tensor.data.size == 1
