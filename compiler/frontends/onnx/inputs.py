"""A model's inputs, narrowed by the shapes that the user gives, and the names of its outputs."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from ....ir.graph import Tensor
from ....runtime.errors import Error, ReturnCode
from ..common.input_shapes import Declared, Shapes, resolve_shapes
from .reading import damaged, initializers, read_dtype

# Exporters write these for "unknown", so they tie no extents together.
_PLACEHOLDERS = ("", "?", "*", "-1", "none", "unk", "unknown", "dynamic")


def read_inputs(graph: onnx.GraphProto, shapes: Shapes) -> dict[str, Tensor]:
    """Return the inputs in the file's order. One that has an initializer is a weight."""
    weights = initializers(graph)
    dtypes: dict[str, str] = {}
    declared: dict[str, list[Declared] | None] = {}
    for value in graph.input:
        if value.name in declared:
            raise damaged(f'input "{value.name}" is declared twice')
        if value.name not in weights:
            dtypes[value.name], declared[value.name] = _declaration(value)
    resolved = resolve_shapes(declared, shapes)
    return {name: Tensor(dtypes[name], shape) for name, shape in resolved.items()}


def output_labels(names: Sequence[str]) -> dict[str, str]:
    """Return each output's value by its name in the library. One listed again gets a suffix."""
    labels: dict[str, str] = {}
    for position, name in enumerate(names):
        label = name
        while label in labels or (label != name and label in names):
            label += f"_{position}"
        labels[label] = name
    return labels


def declared_ranks(graph: onnx.GraphProto) -> dict[str, int]:
    """Return the rank of each output that declares one."""
    types = {value.name: value.type.tensor_type for value in graph.output}
    return {name: len(kind.shape.dim) for name, kind in types.items() if kind.HasField("shape")}


def _declaration(value: onnx.ValueInfoProto) -> tuple[str, list[Declared] | None]:
    role = f'input "{value.name}"'
    kind = value.type.WhichOneof("value")
    if kind is None:
        raise damaged(f"{role} has no type")
    if kind != "tensor_type":
        found = kind.removesuffix("_type").replace("_", " ")
        message = f"{role} is of the kind {found}; only dense tensors are supported"
        raise Error(message, ReturnCode.UNSUPPORTED)
    tensor = value.type.tensor_type
    shape = extents_of(value) if tensor.HasField("shape") else None
    return read_dtype(tensor.elem_type, role), shape


def extents_of(value: onnx.ValueInfoProto) -> list[Declared]:
    return [_extent(dim) for dim in value.type.tensor_type.shape.dim]


def _extent(dim: onnx.TensorShapeProto.Dimension) -> Declared:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param.lower() in _PLACEHOLDERS else dim.dim_param
