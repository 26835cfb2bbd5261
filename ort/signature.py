"""A model's inputs, outputs and metadata, in ONNX Runtime's terms."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..runtime.arrays import Array
from ..runtime.description import Description, Labels, Origin, TensorInfo
from ..runtime.errors import Error

_TYPE_NAMES = {"float32": "float", "float64": "double"}
_NO_VERSION = 2**63 - 1


@dataclass
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[NodeArg]
    outputs: Sequence[NodeArg]
    metadata: ModelMetadata


class UnknownRanksError(Error):
    """Only a run can tell the ranks of some inputs, so the model cannot be compiled yet."""

    def __init__(self, signature: Signature) -> None:
        super().__init__("the model gives an input no rank")
        self.signature = signature


def type_name(dtype: np.dtype[Any]) -> str:
    return f"tensor({_TYPE_NAMES.get(dtype.name, dtype.name)})"


def signature_of(description: Description) -> Signature:
    origin = description.origin or Origin()
    # A library of another format has only its own names for extents.
    inputs = [
        _argument(x, origin, () if description.origin else x.shape) for x in description.inputs
    ]
    # ONNX Runtime's shape inference carries the inputs' names to the outputs.
    names = {n for x in inputs for n in x.shape}
    outputs = [_argument(y, origin, names) for y in description.outputs]
    return Signature(inputs, outputs, metadata_of(origin, dict(description.metadata)))


def metadata_of(origin: Origin, pairs: dict[str, str]) -> ModelMetadata:
    return ModelMetadata(
        producer_name=origin.producer_name,
        graph_name=origin.graph_name,
        domain=origin.domain,
        description=origin.description,
        graph_description=origin.graph_description,
        version=_NO_VERSION if origin.version is None else origin.version,
        custom_metadata_map=pairs,
    )


def _argument(tensor: TensorInfo, origin: Origin, names: Container[object]) -> NodeArg:
    """A dynamic extent has its declared name, or else its own if that is among `names`."""
    labels = tensor.labels
    if labels and labels.use == "key":
        key = "string" if labels.values and isinstance(labels.values[0], str) else "int64"
        return NodeArg(tensor.name, f"seq(map({key},tensor(float)))", [])
    declared = origin.shapes.get(tensor.name)
    shape: list[int | str | None] = []
    for axis, extent in enumerate(tensor.shape):
        stated = declared[axis] if declared and len(declared) == len(tensor.shape) else None
        if isinstance(extent, str) and stated is not None:
            shape.append(stated)
        else:
            shape.append(extent if isinstance(extent, int) or extent in names else None)
    is_text = labels and labels.use == "index"
    return NodeArg(tensor.name, "tensor(string)" if is_text else type_name(tensor.dtype), shape)


def labeller(labels: Labels | None) -> Callable[[Array], Any] | None:
    """Return what turns a classifier's numbers into strings or dicts, if the model gives those."""
    if labels is None or labels.use == "column":
        return None
    if labels.use == "key":
        return lambda rows: [
            dict(zip(labels.values, row, strict=True)) for row in np.atleast_2d(rows).tolist()
        ]
    strings = np.array(labels.values, object)
    return lambda indices: strings[indices.ravel()].reshape(indices.shape)
