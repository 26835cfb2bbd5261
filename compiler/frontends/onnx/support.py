"""Refusing, all at once, the operators and opsets that cannot be translated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import onnx
from onnx import defs

from ..custom import ONNX_OPERATORS, STANDARD_DOMAINS
from . import converters as converters  # importing them registers them
from .ordering import node_name
from .reading import damaged
from .registry import NEWEST_OPSET, OLDEST_OPSET, find_converter, unsupported

_NAMES_SHOWN = 3


def standard_opset(model: onnx.ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS]
    if not model.opset_import:
        raise damaged("the model names no opset")
    # A model made only of other domains' operators is refused for those operators.
    opset = versions[0] if versions else NEWEST_OPSET
    if not OLDEST_OPSET <= opset <= defs.onnx_opset_version():
        raise unsupported(
            f"the model uses opset {opset}; export it with one from {OLDEST_OPSET} to "
            f"{NEWEST_OPSET}, or convert it with onnx.version_converter"
        )
    return opset


def require_supported(nodes: Sequence[onnx.NodeProto], opset: int) -> None:
    users: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in nodes:
        users[node.domain, node.op_type].append(node_name(node))
    lines = [
        f"  {obstacle}: {_listed(names)}"
        for (domain, op_type), names in users.items()
        if (obstacle := _obstacle(domain, op_type, opset))
    ]
    if lines:
        count = "1 operator that is" if len(lines) == 1 else f"{len(lines)} operators that are"
        lines += [
            f'try: write your own, as in @nnkiln.operator(onnx="{domain}.{op_type}")'
            for domain, op_type in users
            if domain not in STANDARD_DOMAINS and (domain, op_type) not in ONNX_OPERATORS
        ][:1]
        raise unsupported(
            "\n".join([f"the model uses {count} not supported", *lines])
            + "\ntry: export the model with the operators in docs/onnx.md, or cut it short before "
            "these nodes with output_names"
        )


def _obstacle(domain: str, op_type: str, opset: int) -> str | None:
    """Name the operator, with the reason if there is a special one, or None if it is supported."""
    if (domain, op_type) in ONNX_OPERATORS:
        return None
    if domain not in STANDARD_DOMAINS:
        return f"{domain}.{op_type} (not a standard operator)"
    if not isinstance(op_type, str) or not defs.has(op_type, opset):
        return f"{op_type} (opset {opset} has no such operator)"
    if find_converter(op_type, opset) is None:
        return op_type
    if defs.get_schema(op_type, opset).since_version > NEWEST_OPSET:
        return f"{op_type} (revised after opset {NEWEST_OPSET})"
    return None


def _listed(names: Sequence[str]) -> str:
    shown = ", ".join(f'"{name}"' for name in names[:_NAMES_SHOWN])
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"{'node' if len(names) == 1 else 'nodes'} {shown}{rest}"
