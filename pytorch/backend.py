"""`torch.compile(backend="nnkiln")`, which finds `compile_graph` by its entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from ..runtime.errors import Error, ReturnCode
from .graphs import CompiledGraph

_OPTIONS = ("threads", "weights", "winograd", "records")
_NO_GRADIENTS = (
    "nnkiln computes no gradients; call the model under torch.no_grad(), or train it without "
    'backend="nnkiln"'
)


def compile_graph(
    graph: Any,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` are some of `nnkiln.compile`'s keywords. `mode` has no effect."""
    if unknown := sorted(set(options or ()) - set(_OPTIONS)):
        raise Error(f"there is no option {unknown[0]!r}; choose from {', '.join(_OPTIONS)}")
    tensors = [x for x in example_inputs if isinstance(x, torch.Tensor)]
    if other := next((x.device for x in tensors if x.device.type != "cpu"), None):
        message = f"a tensor is on {other}, but this back end runs on the CPU; move it there"
        raise Error(message, ReturnCode.UNSUPPORTED)
    if _has_aliasing(graph):
        compiler = partial(_compile_functional, options or {})
        with torch.no_grad():
            run = aot_autograd(fw_compiler=compiler)(graph, example_inputs)
    else:
        placeholders = enumerate(graph.graph.find_nodes(op="placeholder"))
        weights = [position for position, node in placeholders if _is_weight(node)]
        run = CompiledGraph(graph, weights, options or {})
    # Dynamo compiles again if either of these changes.
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return partial(_without_gradients, run)
    return run  # type: ignore[no-any-return]


def _is_weight(node: Any) -> bool:
    return "_dynamo_static_input_type" in node.meta.get("tensor_dict", ()) or isinstance(
        node.meta["example_value"], torch.nn.Parameter
    )


def _has_aliasing(graph: Any) -> bool:
    """Say whether it writes to an input, or returns a view of one or of another output."""
    inputs, outputs = (
        [x for node in nodes if isinstance(x := node.meta.get("example_value"), torch.Tensor)]
        for nodes in (
            graph.graph.find_nodes(op="placeholder"),
            graph.graph.output_node().all_input_nodes,
        )
    )
    read, returned = ({x.untyped_storage()._cdata for x in side} for side in (inputs, outputs))
    return any(x._version for x in inputs) or len(returned - read) < len(outputs)


def _compile_functional(options: Mapping[str, Any], graph: Any, examples: Sequence[Any]) -> Any:
    """AOTAutograd has made writes and views into outputs, and applies them after each run."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    weights = set(metadata.static_input_indices) - set(metadata.mutated_inp_runtime_indices)
    compiled = CompiledGraph(graph, sorted(weights), options)

    def run(arguments: list[Any]) -> list[Any]:
        return list(compiled(*arguments))

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _without_gradients(run: Callable[..., Any], *arguments: Any) -> Any:
    """Parameters require gradients by default, so with only those it is `backward` that fails."""
    for x in arguments:
        is_wanted = isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf
        if is_wanted and not isinstance(x, torch.nn.Parameter):
            raise Error(f"an input requires gradients, but {_NO_GRADIENTS}", ReturnCode.UNSUPPORTED)
    return _Inference.apply(run, *arguments)


class _Inference(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, run: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
        return tuple(run(*arguments))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> None:
        raise Error(_NO_GRADIENTS, ReturnCode.UNSUPPORTED)
