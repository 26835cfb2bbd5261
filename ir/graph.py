"""The graph: typed tensors with symbolic extents, and the nodes that make them.

A graph is its inputs and outputs; the nodes are whatever the outputs and assertions depend on.
Nothing in it is changed after it is made, so a pass builds a new graph and dead code falls away.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from itertools import count, starmap
from typing import TYPE_CHECKING, Any

import ml_dtypes  # noqa: F401 (it gives NumPy the name "bfloat16")
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..runtime.description import Labels, Origin
from ..runtime.text import inert
from .limits import Budget
from .symbolic import Atom, Expr, Extent, Shape, Symbol, format_shape, product, symbols

if TYPE_CHECKING:
    from .checks import Check
    from .operator import Operator
    from .te import Scalar

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
NUMBERS = INTEGERS + FLOATS
DTYPES = ("bool", *NUMBERS)
NUMPY_DTYPES = tuple(dtype for dtype in DTYPES if dtype != "bfloat16")  # which are also NNRt's


@dataclass(eq=False, repr=False)
class Tensor:
    """A model's input, a constant (which has `data`) or the result of a `node`."""

    dtype: str
    shape: Shape
    node: Node | None = None
    data: NDArray[Any] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Extent:
        return product(self.shape)

    @property
    def bytes(self) -> Extent:
        return self.size * np.dtype(self.dtype).itemsize

    def made_by(self, operator: Operator[..., Any]) -> Node | None:
        return self.node if self.node and self.node.operator is operator else None

    def __getitem__(self, indices: Any) -> Scalar:
        raise TypeError("a tensor's elements can be read only in the rule of a `compute`")

    def __repr__(self) -> str:
        return f"{self.dtype}{format_shape(self.shape)}"


@dataclass(eq=False, repr=False)
class Node:
    operator: Operator[..., Any]
    inputs: tuple[Tensor, ...]
    attributes: Mapping[str, Any]
    source: str  # the user's node that this came from
    outputs: tuple[Tensor, ...] = ()
    serial: int = field(default_factory=count().__next__)  # higher in a node that was made later

    @property
    def output(self) -> Tensor:
        (only,) = self.outputs
        return only

    def applied_to(self, inputs: Iterable[Tensor]) -> Node:
        """Return a copy that reads other tensors of the same types."""
        copy = Node(self.operator, tuple(inputs), self.attributes, self.source)
        copy.outputs = tuple(Tensor(x.dtype, x.shape, copy) for x in self.outputs)
        if "settings" in vars(self):  # each pass would work them out again
            copy.settings = self.settings
        return copy

    @cached_property
    def settings(self) -> str:
        """The attributes as text, which tells 0.0 from -0.0 where equality does not."""
        return repr(sorted(self.attributes.items()))

    @property
    def symbols(self) -> frozenset[Symbol]:
        """The dynamic extents that the attributes mention."""
        found: list[Extent] = []
        pending = list(self.attributes.values())
        while pending:
            value = pending.pop()
            if isinstance(value, Expr):
                found.append(value)
            elif isinstance(value, tuple):
                pending += value
            elif is_dataclass(value):
                pending += vars(value).values()
        return symbols(*found)


@dataclass(eq=False)
class Variables:
    """The TIR of one model's dynamic extents, which `te.py` fills in and reads both ways."""

    by_atom: dict[Atom, Scalar] = field(default_factory=dict)
    extents: dict[Scalar, Extent] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class State:
    """An input that takes, in a session's next run, the value of an output. The runtime owns both.

    With `next_shape` it is updated in place. Then no kernel reads the input, which only carries
    extents, and the output is the cache itself, whose outermost axis grows.
    """

    input: str
    output: str
    initial: NDArray[Any] | None = None  # else zeros, and empty along an axis that grows
    next_shape: Shape | None = None  # the input's, after a run that succeeds
    is_kept_if_empty: bool = False  # an output with no elements leaves the state as it was
    may_overwrite: bool = False  # in place, and the data says where the new positions go


@dataclass(frozen=True)
class Graph:
    """Each extent of an input is an int or a lone symbol. Output names may share a tensor.

    `sync_points` (see `compiler/ops/control_flow.py`) are in the order in which they were made, and
    a node is computed only once one of them or an output needs it. So every check that a node
    relies on has been made by then, even one on an extent that the node does not mention.
    """

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    checks: tuple[Check, ...] = ()
    ranges: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # by symbol, inclusive
    assertions: tuple[Tensor, ...] = ()  # computed in each run, whether or not anything reads them
    sync_points: tuple[Tensor, ...] = ()
    budget: Budget = field(default_factory=Budget)  # as the frontend left it
    variables: Variables = field(default_factory=Variables)
    labels: Mapping[str, Labels] = field(default_factory=dict)  # by output of a classifier
    rounds_each_node: bool = True  # if not, float16 intermediates may be carried in float32
    states: tuple[State, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    origin: Origin | None = None
    precisions: Mapping[str, Any] = field(default_factory=dict)  # as JSON, of the narrowed layers
    typical: Mapping[str, int] = field(default_factory=dict)  # by symbol, what to plan kernels for

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors([*self.sync_points, *self.assertions, *self.outputs.values()])

    @cached_property
    def readers(self) -> Mapping[Tensor, list[Node]]:
        """The nodes that read each tensor, each once."""
        found: dict[Tensor, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs):
                found[tensor].append(node)
        return found

    @cached_property
    def results(self) -> frozenset[Tensor]:
        return frozenset([*self.sync_points, *self.assertions, *self.outputs.values()])

    @cached_property
    def blocks(self) -> Mapping[Node, int]:
        """The number of each node's basic block, which is how many sync points come before it."""
        found, passed = {}, 0
        for node in self.nodes:
            found[node] = passed
            if passed < len(self.sync_points) and node.outputs[0] is self.sync_points[passed]:
                passed += 1
        return found

    @property
    def run_time_extents(self) -> tuple[Expr, ...]:
        """The symbols that the sync points give values to."""
        nodes = filter(None, (token.node for token in self.sync_points))
        return tuple(extent for node in nodes for extent in node.attributes["defines"])

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        extents = [extent for tensor in self.inputs.values() for extent in tensor.shape]
        extents += self.run_time_extents
        return _Symbols(dict.fromkeys(found for extent in extents for found in symbols(extent)))

    def used_once(self, tensor: Tensor) -> bool:
        return len(self.readers[tensor]) == 1 and tensor not in self.results

    def __str__(self) -> str:
        names = {tensor: repr(name) for name, tensor in self.inputs.items()}

        def name(tensor: Tensor) -> str:
            if tensor.data is None:
                return names.setdefault(tensor, f"%{len(names)}")
            return str(tensor.data.tolist()) if tensor.data.size <= 4 else f"constant {tensor}"

        def setting(key: str, value: Any) -> str:
            return f"{key}={value}" if key == "bodies" else inert(f"{key}={value}")

        lines = [inert(f"input {name(tensor)}: {tensor}") for tensor in self.inputs.values()]
        for node in self.nodes:
            arguments = [*map(name, node.inputs), *starmap(setting, node.attributes.items())]
            results = ", ".join(f"{name(tensor)}: {tensor}" for tensor in node.outputs)
            call = f"{node.operator.name}({', '.join(arguments)})"
            lines.append(f"{inert(results)} = {call}  # {inert(node.source)}")
        lines += [f"output {key!r} = {name(tensor)}" for key, tensor in self.outputs.items()]
        return "\n".join(lines)


class _Symbols(tuple[Symbol, ...]):
    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(ascii([symbol.name for symbol in self]).encode()).hexdigest()


def digest_of(listed: tuple[Symbol, ...]) -> str:
    """Identify a list of symbols. A graph's may be thousands long, so it is gone through once."""
    return (listed if isinstance(listed, _Symbols) else _Symbols(listed)).digest


def constant(value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return a constant. The array is not copied, so the caller must leave it unchanged."""
    data = np.asarray(value, dtype)
    return Tensor(data.dtype.name, data.shape, data=data)


def ancestors(
    tensors: Iterable[Tensor], stop: Callable[[Tensor], bool] = lambda _: False
) -> list[Node]:
    """Return the nodes that make these tensors, each after those that it reads."""
    order: list[Node] = []
    seen: set[Node] = set()
    # An explicit stack, since a chain of nodes can be longer than Python lets calls nest.
    stack: list[Tensor | Node] = list(reversed(list(tensors)))
    while stack:
        item = stack.pop()
        if isinstance(item, Node):
            order.append(item)
        elif item.node is not None and item.node not in seen and not stop(item):
            seen.add(item.node)
            stack += [item.node, *reversed(item.node.inputs)]
    return order
