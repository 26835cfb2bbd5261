"""A graph that is the attribute of a node, as the node's converter is given it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx

from ....runtime.errors import Error
from .values import Value


@dataclass(frozen=True)
class Subgraph:
    """`translate` takes the graph's inputs by name. Each call makes its nodes anew."""

    name: str
    proto: onnx.GraphProto
    translate: Callable[[onnx.GraphProto, Mapping[str, Value]], Sequence[Value]]

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        weights = {stored.name for stored in self.proto.initializer}
        return [value for value in self.proto.input if value.name not in weights]

    def require_counts(self, inputs: int, least_outputs: int) -> None:
        if len(self.inputs) != inputs or len(self.proto.output) < least_outputs:
            raise Error(
                f"{self.name} has {len(self.inputs)} inputs and {len(self.proto.output)} outputs; "
                f"it must have {inputs}, and at least {least_outputs}"
            )

    def __call__(self, *operands: Value) -> Sequence[Value]:
        names = (value.name for value in self.inputs)
        return self.translate(self.proto, dict(zip(names, operands, strict=True)))
