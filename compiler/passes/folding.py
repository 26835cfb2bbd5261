"""Constant arithmetic, done by building and running the operators' own kernels on this machine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from ...ir import limits
from ...ir.checks import translating
from ...ir.graph import Graph, Node, Tensor, ancestors, constant
from ...ir.operator import Kind, Operator, fits_in_array
from ...ir.symbolic import at_most, product, symbols
from ...runtime.loader import load
from ...targets.catalog import resolve
from ...toolchain.folders import work_folder
from ..ops.control_flow import is_stop
from ..program.builder import build_library
from .rewriting import rewrite

# A result larger than this and than its operands is cheaper to compute in each run than to store.
_FREE_ELEMENTS = 1 << 16

# Nodes never change, so what is known of them holds for as long as they live. Without these, asking
# about each link of a chain would walk all of it each time.
_IS_CONSTANT: WeakKeyDictionary[Node, bool] = WeakKeyDictionary()
_VALUES: WeakKeyDictionary[Tensor, Tensor] = WeakKeyDictionary()


def fold_constants(graph: Graph, keep: Operator[..., Any] | None = None) -> Graph:
    """Replace what depends on constants alone by its value, except for the operator `keep`.

    What would take more memory than the budget has is left to the run.
    """
    for node in graph.nodes:
        _check_elements(node)
    budget = limits.current_budget()
    room = budget.room(x for node in graph.nodes for x in node.inputs)
    assertions = set(graph.assertions)  # they fail the run, not the compilation
    known: dict[Tensor, None] = {}
    for node in graph.nodes:
        is_kept = node.operator is keep or node.outputs[0] in assertions
        is_ready = all(x.data is not None or x in known for x in node.inputs)
        if is_ready and not is_kept and not _is_dynamic(node) and _is_worth_folding(node, room):
            known.update(dict.fromkeys(node.outputs))
    needed = []
    for x in known:
        is_read = x in graph.results or any(n.outputs[0] not in known for n in graph.readers[x])
        if is_read and _bytes(x) <= budget.room(()):
            budget.spend_bytes(_bytes(x))
            needed.append(x)
    if not needed:
        return graph
    values = (budget.folded(constant(value)) for value in _evaluate(needed))
    return rewrite(graph, replacing=dict(zip(needed, values, strict=True)))


def constant_value(tensor: Tensor) -> NDArray[Any] | None:
    """Return the value of a tensor that depends on constants alone, or else None."""
    value = folded_value(tensor)
    if value is None and is_constant(tensor):
        found = (
            f"it needs the value of {tensor} now, which takes too long or too many bytes to fold"
        )
        raise limits.past_limit(found, limits.FOLDED_BYTES, "store the value in the model")
    return value


def folded_value(tensor: Tensor) -> NDArray[Any] | None:
    """As `constant_value`, but None also if it is too large to compute now."""
    if tensor.data is not None or not is_constant(tensor):
        return tensor.data
    if tensor not in _VALUES:
        nodes, budget = ancestors([tensor], stop=_VALUES.__contains__), limits.current_budget()
        for node in nodes:
            _check_elements(node)
        room = budget.room(x for node in nodes for x in node.inputs)
        stored = [x for node in nodes if node.operator.kind is not Kind.VIEW for x in node.outputs]
        fits = all(_bytes(x) <= room for x in (tensor, *stored)) and fits_in_array(tensor.shape)
        if not fits or not all(map(_is_quick, nodes)):
            return None
        budget.spend_bytes(_bytes(tensor))
        new = {x: _VALUES[x] for node in nodes for x in node.inputs if x in _VALUES}
        for node in nodes:
            copy = node.applied_to(new.get(x, x) for x in node.inputs)
            new.update(zip(node.outputs, copy.outputs, strict=True))
        _VALUES[tensor] = budget.folded(constant(*_evaluate([new[tensor]])))
    return _VALUES[tensor].data


def is_constant(tensor: Tensor) -> bool:
    def is_known(x: Tensor) -> bool:
        return _IS_CONSTANT[x.node] if x.node else x.data is not None

    for node in ancestors([tensor], stop=lambda x: x.node in _IS_CONSTANT):
        _IS_CONSTANT[node] = all(map(is_known, node.inputs)) and not _is_dynamic(node)
    return is_known(tensor)


def _check_elements(node: Node) -> None:
    for x in node.outputs:
        if isinstance(x.size, int) and x.size > limits.MOST_CONSTANT_ELEMENTS and is_constant(x):
            with translating(node.source):
                found = f"its result is a constant of {x.size:,} elements, {x}"
                raise limits.past_limit(found, limits.MOST_CONSTANT_ELEMENTS, "make it smaller")


def _is_worth_folding(node: Node, room: int) -> bool:
    if not all(fits_in_array(x.shape) and _bytes(x) <= room for x in node.outputs):
        return False
    read, written = (sum(x.size for x in side) for side in (node.inputs, node.outputs))
    assert isinstance(read, int) and isinstance(written, int)
    if node.operator.kind is Kind.ANCHOR:
        return _is_quick(node)
    return written <= max(read, _FREE_ELEMENTS)


def _is_quick(node: Node) -> bool:
    """An anchor sums along its first operand's last axis, and over its window if it has one."""
    if node.operator.kind is not Kind.ANCHOR:
        return True
    window = node.attributes["window"].size if "window" in node.attributes else ()
    work = product([node.outputs[0].size, *node.inputs[0].shape[-1:], *window])
    return at_most(work, limits.MOST_FOLDED_WORK)


def _bytes(tensor: Tensor) -> int:
    assert isinstance(tensor.bytes, int)
    return tensor.bytes


def _is_dynamic(node: Node) -> bool:
    extents = [extent for output in node.outputs for extent in output.shape]
    return bool(symbols(*extents) or node.symbols or node.operator.is_random or is_stop(node))


def _evaluate(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    graph = Graph({}, {str(position): tensor for position, tensor in enumerate(tensors)})
    with work_folder() as folder:
        path = build_library(graph, resolve("host"), folder / "constants.so", header=False)
        with load(path, threads=1) as network:
            return network.run([])
