"""Refusing, as what they are, the files that hold no graph for inference that can be compiled."""

from __future__ import annotations

from collections.abc import Sequence

from ..common.unsupported import refuse_operators, unsupported
from .model import Model, Operation
from .registry import CONVERTERS
from .schema import TRAINING

# The types of the Custom nodes that hold a whole model, compiled for one accelerator.
_BLOBS = ("ThirdPartyModel", "ACL", "NNIE", "DPICO")


def require_one_graph(model: Model) -> None:
    if model.subgraphs > 1:
        raise unsupported(
            f"the model has {model.subgraphs} subgraphs, as for control flow, and a .ms file may "
            "have only one; compile the ONNX or TFLite model that it was converted from"
        )


def require_inference(operations: Sequence[Operation]) -> None:
    if kinds := list(dict.fromkeys(x.kind for x in operations if x.kind in TRAINING)):
        raise unsupported(
            f"the model is a training graph: it uses {', '.join(kinds)}; export it for inference, "
            "or end it before those nodes with output_names"
        )


def require_supported(operations: Sequence[Operation]) -> None:
    require_inference(operations)
    for operation in operations:
        if operation.kind == "Custom" and (kind := operation.attributes["type"]) in _BLOBS:
            raise unsupported(
                f"{operation} is of the type {kind}: an offline model, which is a vendor's blob "
                "for its own accelerator; compile the model that it was made from"
            )
    uses = [
        (f"Custom (of the type {x.attributes['type']})" if x.kind == "Custom" else x.kind, x.name)
        for x in operations
        if x.kind not in CONVERTERS
    ]
    refuse_operators(uses, "convert", "docs/mindspore.md")
