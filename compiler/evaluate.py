"""The values of constant tensors, found by building and running their own kernels here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from numpy.typing import NDArray

from ..ir import limits
from ..ir.builder import current_builder, translating
from ..ir.graph import Graph, Node, Tensor, ancestors, constant
from ..ir.operator import Kind, fits_in_array
from ..ir.symbolic import at_most, product, symbols
from ..runtime.loader import load
from ..targets.catalog import resolve
from ..toolchain.folders import work_folder
from .build import build_library
from .ops.control_flow import is_sync_point
from .options import CompileOptions

# Nodes never change, so what is known of them holds for as long as they live. Without these, asking
# about each link of a chain would walk all of it each time.
_IS_CONSTANT: WeakKeyDictionary[Node, bool] = WeakKeyDictionary()
_VALUES: WeakKeyDictionary[Tensor, Tensor] = WeakKeyDictionary()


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
        nodes, budget = ancestors([tensor], stop=_VALUES.__contains__), current_builder().budget
        for node in nodes:
            check_elements(node)
        room = budget.room(x for node in nodes for x in node.inputs)
        stored = [x for node in nodes if node.operator.kind is not Kind.VIEW for x in node.outputs]
        fits = all(fixed_bytes(x) <= room for x in (tensor, *stored)) and fits_in_array(
            tensor.shape
        )
        if not fits or not all(map(is_quick, nodes)):
            return None
        budget.spend_bytes(fixed_bytes(tensor))
        new = {x: _VALUES[x] for node in nodes for x in node.inputs if x in _VALUES}
        for node in nodes:
            copy = node.applied_to(new.get(x, x) for x in node.inputs)
            new.update(zip(node.outputs, copy.outputs, strict=True))
        _VALUES[tensor] = budget.folded(constant(*evaluate([new[tensor]])))
    return _VALUES[tensor].data


def is_constant(tensor: Tensor) -> bool:
    def is_known(x: Tensor) -> bool:
        return _IS_CONSTANT[x.node] if x.node else x.data is not None

    for node in ancestors([tensor], stop=lambda x: x.node in _IS_CONSTANT):
        _IS_CONSTANT[node] = all(map(is_known, node.inputs)) and not is_dynamic(node)
    return is_known(tensor)


def check_elements(node: Node) -> None:
    for x in node.outputs:
        if isinstance(x.size, int) and x.size > limits.MAX_CONSTANT_ELEMENTS and is_constant(x):
            with translating(node.source):
                found = f"its result is a constant of {x.size:,} elements, {x}"
                raise limits.past_limit(found, limits.MAX_CONSTANT_ELEMENTS, "make it smaller")


def is_quick(node: Node) -> bool:
    """An anchor sums along its first operand's last axis, and over its window if it has one."""
    if node.operator.kind is not Kind.ANCHOR:
        return True
    window = node.attributes["window"].size if "window" in node.attributes else ()
    work = product([node.outputs[0].size, *node.inputs[0].shape[-1:], *window])
    return at_most(work, limits.MAX_FOLDED_WORK)


def fixed_bytes(tensor: Tensor) -> int:
    assert isinstance(tensor.bytes, int)
    return tensor.bytes


def is_dynamic(node: Node) -> bool:
    extents = [extent for output in node.outputs for extent in output.shape]
    return bool(symbols(*extents) or node.symbols or node.operator.is_random or is_sync_point(node))


def evaluate(tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
    outputs = {str(position): tensor for position, tensor in enumerate(tensors)}
    graph = Graph({}, outputs, variables=current_builder().variables)
    with work_folder() as folder:
        # What will read these constants is not known here, and may need their zeros exact.
        options, path = CompileOptions(winograd=False), folder / "constants.so"
        build_library(graph, resolve("host"), path, options=options, header=False)
        with load(path, threads=1) as network:
            return network.run([])
