"""Exports a graph of `torch.compile` to ONNX, and says which calls the export holds for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..compiler.frontends.pytorch.export import export
from ..runtime.arrays import Array
from ..runtime.errors import Error

_NUMBERS = {
    torch.SymBool: torch.bool,
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float64,
}


def scalar_positions(graph: Any) -> list[int]:
    """Return the arguments that are Python's floats, which Dynamo wraps in tensors."""
    return [
        position
        for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if getattr(_example(node), "shape", None) == () and all(map(_is_item, node.users))
    ]


def _is_item(node: Any) -> bool:
    return node.target in ("item", torch.ops.aten._local_scalar_dense.default)


def _example(node: Any) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def _symbol(extent: Any) -> str | None:
    is_dynamic = isinstance(extent, torch.SymInt) and not extent.node.expr.is_number
    return str(extent.node.expr) if is_dynamic else None


class Trace:
    """`inputs` has the position among the graph's arguments of each of `model`'s inputs."""

    def __init__(
        self, graph: Any, arguments: Sequence[Any], scalars: Sequence[int], fixed: Mapping[int, Any]
    ) -> None:
        self.constants, self._scalars = fixed, scalars
        function = _Function(graph, arguments, fixed)
        self.inputs = function.inputs
        examples = tuple(_detached(arguments[position]) for position in self.inputs)
        # AOTAutograd's first call comes inside a dispatch mode of its own.
        with torch.inference_mode(False), _disable_current_modes():
            exported = export(function.eval(), (examples,), (function.dynamic_shapes(),))
        self.model, self._returned = exported.model, _returned(graph)
        # What the export has assumed beyond Dynamo's guards: a position, an axis, and its bounds.
        self._bounds: list[tuple[int, int, int, int]] = []
        bounds = exported.bounds()
        for position, value in zip(self.inputs, self.model.graph.input, strict=True):
            names = map(_symbol, getattr(function.examples[position], "shape", ()))
            dims = value.type.tensor_type.shape.dim
            for axis, (name, dim) in enumerate(zip(names, dims, strict=False)):
                if name and dim.HasField("dim_value"):
                    self._bounds.append((position, axis, dim.dim_value, dim.dim_value))
                elif name:
                    dim.dim_param = name  # Dynamo knows which extents are equal
                    if (value.name, axis) in bounds:
                        self._bounds.append((position, axis, *bounds[value.name, axis]))

    @classmethod
    def first_of(
        cls,
        graph: Any,
        arguments: Sequence[Any],
        scalars: Sequence[int],
        attempts: Sequence[Mapping[int, Any]],
    ) -> Trace:
        """Try each choice of the scalars to compile in."""
        *others, last = attempts
        for fixed in others:
            try:
                return cls(graph, arguments, scalars, fixed)
            except Error:
                if fixed == last:
                    raise
        return cls(graph, arguments, scalars, last)

    def accepts(self, arguments: Sequence[Any], scalars: Sequence[float]) -> bool:
        for position, axis, low, high in self._bounds:
            if not low <= arguments[position].shape[axis] <= high:
                return False
        return all(
            self.constants.get(i, x) == x for i, x in zip(self._scalars, scalars, strict=True)
        )

    def results(self, arrays: Sequence[Array]) -> list[Any]:
        remaining = iter(arrays)
        return [_converted(next(remaining), kind) if kind else x for kind, x in self._returned]


def _returned(graph: Any) -> list[tuple[Any, Any]]:
    """Return each result's type and None, or for a constant None and its value."""
    found: list[tuple[Any, Any]] = []
    for result in graph.graph.output_node().args[0]:
        value = _example(result) if isinstance(result, torch.fx.Node) else result
        kind = next((x for x in (torch.Tensor, *_NUMBERS) if isinstance(value, x)), None)
        found.append((kind, None if kind else value))
    return found


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else torch.tensor(value)


def _converted(array: Array, kind: Any) -> Any:
    if kind is not torch.Tensor:
        return array.item()
    if array.dtype.kind == "V":  # bfloat16, which NumPy itself lacks
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class _Scalar:
    """Stands for a wrapped float that is compiled in."""

    def __init__(self, value: float) -> None:
        self._value = value

    def item(self) -> float:
        return self._value


class _Function(torch.nn.Module):  # type: ignore[misc]
    """The graph as a function of tensors alone. An extent is read from a tensor that has it."""

    def __init__(self, graph: Any, arguments: Sequence[Any], fixed: Mapping[int, Any]) -> None:
        super().__init__()
        self.graph, self._fixed = graph, fixed
        self.examples = list(map(_example, graph.graph.find_nodes(op="placeholder")))
        self._extents = {
            name: (position, axis)
            for position, example in enumerate(self.examples)
            for axis, name in enumerate(map(_symbol, getattr(example, "shape", ())))
            if name
        }
        self._constants = {
            position: arguments[position]
            for position, example in enumerate(self.examples)
            if not isinstance(example, torch.Tensor) and not _symbol(example)
        }
        self.inputs = [
            position
            for position, example in enumerate(self.examples)
            if position not in (*fixed, *self._constants) and _symbol(example) not in self._extents
        ]

    def dynamic_shapes(self) -> tuple[Any, ...]:
        shapes = (getattr(self.examples[position], "shape", ()) for position in self.inputs)
        automatic = torch.export.Dim.AUTO
        return tuple({i: automatic for i, n in enumerate(x) if _symbol(n)} or None for x in shapes)

    def forward(self, tensors: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.inputs, tensors, strict=True))

        def argument(position: int, example: Any) -> Any:
            if position in self._fixed:
                return _Scalar(self._fixed[position])
            if position in self._constants:
                return self._constants[position]
            if position in given:
                is_tensor = isinstance(example, torch.Tensor)
                return given[position] if is_tensor else given[position].item()
            source, axis = self._extents[str(_symbol(example))]
            return given[source].shape[axis]

        values = self.graph(*map(argument, range(len(self.examples)), self.examples))
        return [
            value if kind is torch.Tensor else torch.scalar_tensor(value, dtype=_NUMBERS[kind])
            for value, (kind, _) in zip(values, _returned(self.graph), strict=True)
            if kind
        ]
