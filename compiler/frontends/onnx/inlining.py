"""Replacing the calls of a model's local functions with their nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx
from onnx import helper, inliner
from onnx.checker import ValidationError

from ....runtime.errors import Error, ReturnCode
from ..common.custom import STANDARD_DOMAINS
from .expansion import all_nodes, call_levels, callee

# The key under which a node notes its function's opset, where that is not the model's.
_OWN_OPSET = "nnkiln.opset"


def highest_versions(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Return each domain's opset. The standard domain is ""."""
    versions: dict[str, int] = {}
    for entry in imports:
        domain = "" if entry.domain in STANDARD_DOMAINS else entry.domain
        versions[domain] = max(entry.version, versions.get(domain, entry.version))
    return versions


def opset_of(node: onnx.NodeProto, opset: int) -> int:
    """Return the opset by which to read a node of a model that has `opset`."""
    for entry in node.metadata_props:
        if entry.key == _OWN_OPSET and entry.value.isdecimal():
            return int(entry.value[:9])
    return opset


def inline_calls(model: onnx.ModelProto, graph: onnx.GraphProto) -> onnx.ModelProto:
    """Return a model of `graph`, whose nodes may call `model`'s functions, without those calls.

    ONNX's inliner knows no default attributes and takes only one opset for each domain.
    """
    levels = call_levels(model)
    functions = [function for level in levels for function in level]
    versions = highest_versions(entry for x in functions for entry in x.opset_import)
    versions |= highest_versions(model.opset_import)
    imports = [helper.make_opsetid(*entry) for entry in versions.items()]
    # Only once its caller is inlined can it be told which attributes a call lacks.
    has_defaults = any(function.attribute_proto for function in functions)
    flat = onnx.ModelProto(ir_version=model.ir_version, opset_import=imports, graph=graph)
    for level in levels if has_defaults else [functions]:
        flat.functions.extend(level)
        for function in flat.functions:
            _adopt(function, imports, versions.get(""))
        _add_defaults(flat.graph, flat.functions)
        try:
            flat = inliner.inline_local_functions(flat)
        except (RuntimeError, ValidationError, ValueError) as error:
            message = f"the model's functions cannot be inlined: {error}"
            remedy = "export or download the model again"
            raise Error(f"{message}; {remedy}", ReturnCode.INVALID_FILE) from None
    return flat


def _adopt(
    function: onnx.FunctionProto, imports: Sequence[onnx.OperatorSetIdProto], opset: int | None
) -> None:
    own = highest_versions(function.opset_import).get("", opset)
    if own != opset:
        for node in all_nodes(function.node):
            node.metadata_props.add(key=_OWN_OPSET, value=str(own))
    del function.opset_import[:]
    function.opset_import.extend(imports)


def _add_defaults(graph: onnx.GraphProto, functions: Iterable[onnx.FunctionProto]) -> None:
    defaults = {(x.domain, x.name, x.overload): x.attribute_proto for x in functions}
    for node in list(all_nodes(graph.node)):
        given = {attribute.name for attribute in node.attribute}
        node.attribute.extend(x for x in defaults.get(callee(node), ()) if x.name not in given)
