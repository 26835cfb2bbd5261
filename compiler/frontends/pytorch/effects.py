"""Refuses what an ONNX export would silently drop: training, and writes to inputs or buffers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..common.unsupported import unsupported

_EVAL = "call .eval() on the module first"


def require_inference(program: Any) -> None:
    signature = program.graph_signature
    names = signature.inputs_to_buffers | signature.inputs_to_parameters
    lasting = {
        value.untyped_storage()._cdata: names.get(node.name, node.name)
        for node in program.graph.find_nodes(op="placeholder")
        if isinstance(value := node.meta.get("val"), torch.Tensor)
    }
    written = [*signature.buffers_to_mutate.values(), *signature.user_inputs_to_mutate.values()]
    for node, arguments in _calls(program):
        kind = node.target.__name__
        is_dropping = arguments.get("train") and arguments.get("p", arguments.get("dropout"))
        if is_dropping or arguments.get("dropout_p"):
            raise unsupported(f"the model drops values in {kind}, as in training; {_EVAL}")
        if arguments.get("training") and arguments.get("running_mean") is not None:
            raise unsupported(f"the model updates statistics in {kind}, as in training; {_EVAL}")
        for parameter in node.target._schema.arguments:
            if parameter.alias_info and parameter.alias_info.is_write:
                value = getattr(arguments.get(parameter.name), "meta", {}).get("val")
                if isinstance(value, torch.Tensor) and value.untyped_storage()._cdata in lasting:
                    written.append(lasting[value.untyped_storage()._cdata])
    if written:
        raise unsupported(
            f'the model changes "{written[0]}" in place, which a library cannot do; {_EVAL}, '
            "or return the new value, and keep it with state="
        )


def _calls(program: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each operator's node with its arguments by name, also inside branches and loops."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if schema := getattr(node.target, "_schema", None):
                names = (parameter.name for parameter in schema.arguments)
                yield node, dict(zip(names, node.args, strict=False)) | node.kwargs
