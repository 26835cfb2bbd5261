"""Refusing, all at once, the operators and opsets that cannot be translated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import defs

from ..common.custom import ONNX_OPERATORS, STANDARD_DOMAINS
from ..common.unsupported import refuse_operators, unsupported
from . import converters as converters  # importing them registers them
from .functions import is_function
from .inlining import highest_versions, opset_of
from .ordering import node_name
from .reading import damaged
from .registry import NEWEST_OPSET, OLDEST_OPSET, find_converter
from .schemas import DECLARED, definition

# The converters for other domains are all of first versions.
_NEWEST_VERSIONS = {"ai.onnx.ml": 5}
_OTHER_KINDS = {
    "tensor(string)": "strings",
    "seq": "sequences",
    "optional": "optionals",
    "map": "maps",
}


def standard_opset(model: onnx.ModelProto) -> int:
    if not model.opset_import:
        raise damaged("the model names no opset")
    # A model made only of other domains' operators is refused for those operators.
    opset = highest_versions(model.opset_import).get("", NEWEST_OPSET)
    if not OLDEST_OPSET <= opset <= defs.onnx_opset_version():
        raise unsupported(
            f"the model uses opset {opset}; export it with one from {OLDEST_OPSET} to "
            f"{NEWEST_OPSET}, or convert it with onnx.version_converter"
        )
    return opset


def require_supported(nodes: Sequence[onnx.NodeProto], opset: int) -> None:
    kinds = [(node.domain, node.op_type, opset_of(node, opset)) for node in nodes]
    obstacles = {kind: found for kind in dict.fromkeys(kinds) if (found := _obstacle(*kind))}
    uses = [
        (obstacles[kind], node_name(node))
        for node, kind in zip(nodes, kinds, strict=True)
        if kind in obstacles
    ]
    hints = [
        f'write your own, as in @nnkiln.operator(onnx="{domain}.{op_type}")'
        for domain, op_type, _ in obstacles
        if domain not in STANDARD_DOMAINS
    ]
    refuse_operators(uses, "export", "docs/onnx.md", hints[:1])


def supported_operators() -> list[tuple[str, str]]:
    """Return the domain and the type of each, in the order of the types."""
    known = sorted((schema.name, schema.domain) for schema in defs.get_all_schemas())
    return [(domain, name) for name, domain in known if not _obstacle(domain, name, NEWEST_OPSET)]


def _obstacle(domain: str, op_type: str, opset: int) -> str | None:
    """Name the operator, with the reason if there is a special one, or None if it is supported."""
    if (domain, op_type) in ONNX_OPERATORS:
        return None
    is_standard = domain in STANDARD_DOMAINS
    name = op_type if is_standard else f"{domain}.{op_type}"
    schema = definition(name, opset) if isinstance(op_type, str) and "." not in op_type else None
    if schema is None and name in DECLARED:
        return None
    if schema is None and domain == "com.microsoft.nchwc":
        return f"{name} (it is laid out for one CPU; optimise with ORT_ENABLE_EXTENDED at most)"
    if schema is None:
        reason = f"opset {opset} has no such operator" if is_standard else "not a standard operator"
        return f"{name} ({reason})"
    if find_converter(name, opset) is None and (_excluded(schema) or not is_function(schema)):
        return name + _excluded(schema)
    if schema.since_version > (NEWEST_OPSET if is_standard else _NEWEST_VERSIONS.get(domain, 1)):
        return f"{name} (revised after opset {NEWEST_OPSET})"
    return None


def _excluded(schema: Any) -> str:
    """Say so if the operator is for training, or cannot work on plain numeric tensors."""
    if schema.domain.endswith(".training"):
        return " (it is for training)"
    for formal in [*schema.inputs, *schema.outputs]:
        for prefix, kind in _OTHER_KINDS.items():
            if all(allowed.startswith(prefix) for allowed in formal.types):
                return f" (it works on {kind})"
    return ""
