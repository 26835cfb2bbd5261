"""Expanding an operator that ONNX defines as a function of others, when it has no converter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner
from onnx.checker import ValidationError
from onnx.defs import SchemaError
from onnx.shape_inference import InferenceError

from ....ir.graph import Tensor
from ....runtime.errors import Error
from ..common.custom import STANDARD_DOMAINS
from .schemas import definition

_DOMAIN = "nnkiln.expansion"  # the inliner takes only local functions


@dataclass(frozen=True)
class Expansion:
    """Nodes, in order, that read a node's inputs and write its outputs."""

    nodes: Sequence[onnx.NodeProto]
    opset: int


def is_function(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def expand(
    node: onnx.NodeProto, operands: Sequence[Tensor | None], name: str, opset: int
) -> Expansion:
    schema, call = definition(name, opset), onnx.NodeProto()
    call.CopyFrom(node)
    given = {attribute.name for attribute in node.attribute}
    defaults = [a.default_value for key, a in schema.attributes.items() if key not in given]
    call.attribute.extend(default for default in defaults if default.name)
    function = _function(call, operands, schema, opset)
    call.domain, call.overload = _DOMAIN, ""
    function.domain, function.name = _DOMAIN, call.op_type
    graph = onnx.GraphProto(
        node=[call],
        input=[onnx.ValueInfoProto(name=name) for name in dict.fromkeys(node.input) if name],
        output=[onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    imports = [*function.opset_import, helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=imports, functions=[function])
    own = next((x.version for x in function.opset_import if x.domain in STANDARD_DOMAINS), opset)
    return Expansion(inliner.inline_local_functions(model).graph.node, own)


def _function(
    call: onnx.NodeProto, operands: Sequence[Tensor | None], schema: Any, opset: int
) -> onnx.FunctionProto:
    """Return the body for the model's opset. It may depend on the attributes and the types."""
    function, is_fixed = onnx.FunctionProto(), schema.has_function
    versions = (
        schema.function_opset_versions
        if is_fixed
        else schema.context_dependent_function_opset_versions
    )
    version = max((v for v in versions if v <= opset), default=min(versions))
    if is_fixed:
        function.ParseFromString(schema.get_function_with_opset_version(version))
        return function
    types = [tensor_type(x).SerializeToString() for x in operands]
    try:
        body = schema.get_context_dependent_function_with_opset_version(
            version, call.SerializeToString(), types
        )
    except (InferenceError, RuntimeError, SchemaError, ValidationError, ValueError) as error:
        raise Error(f"ONNX's definition refuses it: {error}") from None
    function.ParseFromString(body)
    if not function.node:
        raise Error("ONNX's definition has no form for these attributes and inputs; check them")
    return function


def tensor_type(x: Tensor | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [extent if isinstance(extent, int) else None for extent in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), shape)
