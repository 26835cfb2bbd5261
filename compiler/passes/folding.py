"""Constant arithmetic, done by building and running the operators' own kernels on this machine."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...runtime.loader import load
from ...schedules.symbolic import symbols
from ...targets.catalog import resolve
from ..codegen.assembly import build_library
from ..graph import Graph, Node, Tensor, ancestors, constant
from ..ops.definition import Kind, Operator
from ..ops.stops import is_stop
from .rewriting import rewrite

# A result larger than this and than its operands is cheaper to compute in each run than to store.
_FREE_ELEMENTS = 1 << 16


def fold_constants(graph: Graph, keep: Operator[..., Any] | None = None) -> Graph:
    """Replace what depends on constants alone by its value, except for the operator `keep`."""
    # An assertion fails the run, not the compilation.
    nodes = [node for node in graph.nodes if node.outputs[0] not in graph.assertions]
    known = _constant_results([node for node in nodes if node.operator is not keep], limited=True)
    needed = [
        tensor
        for tensor in known
        if tensor in graph.results or any(n.outputs[0] not in known for n in graph.readers[tensor])
    ]
    if not needed:
        return graph
    values = map(constant, _evaluate(needed))
    return rewrite(graph, replacing=dict(zip(needed, values, strict=True)))


def constant_value(tensor: Tensor) -> NDArray[Any] | None:
    """Return the value of a tensor that depends on constants alone, or else None."""
    if tensor.data is not None:
        return tensor.data
    return _evaluate([tensor])[0] if is_constant(tensor) else None


def is_constant(tensor: Tensor) -> bool:
    return tensor.data is not None or tensor in _constant_results(ancestors([tensor]), False)


def _constant_results(nodes: Sequence[Node], limited: bool) -> dict[Tensor, None]:
    known: dict[Tensor, None] = {}
    for node in nodes:
        if not all(x.data is not None or x in known for x in node.inputs) or _is_dynamic(node):
            continue
        read, written = (sum(x.size for x in side) for side in (node.inputs, node.outputs))
        assert isinstance(read, int) and isinstance(written, int)
        if not limited or written <= max(read, _FREE_ELEMENTS) or node.operator.kind is Kind.ANCHOR:
            known.update(dict.fromkeys(node.outputs))
    return known


def _is_dynamic(node: Node) -> bool:
    extents = [extent for output in node.outputs for extent in output.shape]
    return bool(symbols(*extents) or node.symbols or node.operator.is_random or is_stop(node))


def _evaluate(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    graph = Graph({}, {str(position): tensor for position, tensor in enumerate(tensors)})
    with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
        path = build_library(graph, resolve("host"), Path(folder, "constants.so"), header=False)
        with load(path, threads=1) as network:
            return network.run([])
