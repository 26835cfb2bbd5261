"""What a model says of itself, which goes into the library's description."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from ....runtime.description import Origin
from .inputs import output_labels


def read_metadata(model: onnx.ModelProto) -> dict[str, str]:
    return {pair.key: pair.value for pair in model.metadata_props}


def read_origin(model: onnx.ModelProto, names: Iterable[str]) -> Origin:
    """`names` are those of the library's inputs and outputs."""
    graph = model.graph
    outputs = output_labels([value.name for value in graph.output])
    declared = dict(zip(outputs, graph.output, strict=True)) | {x.name: x for x in graph.input}
    return Origin(
        producer_name=model.producer_name,
        graph_name=graph.name,
        domain=model.domain,
        description=model.doc_string,
        graph_description=graph.doc_string,
        version=model.model_version if model.HasField("model_version") else None,
        shapes={name: declared_shape(declared[name]) for name in names if name in declared},
    )


def declared_shape(value: onnx.ValueInfoProto) -> list[int | str | None] | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [
        n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else n.dim_param or None
        for n in tensor.shape.dim
    ]
