"""The state of a graph that is being built. Operators add their nodes to the active builder."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..runtime.errors import Error
from .graph import Graph, Node, Tensor, Variables
from .limits import Budget
from .symbolic import Expr, Extent, Shape, Symbol, symbol, symbols

if TYPE_CHECKING:
    from .checks import Check


@dataclass
class Scope:
    """What belongs to the model's own graph, or to one body of a branch or a loop."""

    checks: list[Check] = field(default_factory=list)  # those that must wait for a run
    sync_points: list[Tensor] = field(default_factory=list)
    # The symbols that hold run-time values. A body knows those of the scopes around it.
    symbols_of: ChainMap[Hashable, Shape] = field(default_factory=ChainMap)


@dataclass(eq=False)
class GraphBuilder:
    """Every frontend and pass makes its nodes inside `with GraphBuilder().active():`."""

    budget: Budget = field(default_factory=Budget)
    variables: Variables = field(default_factory=Variables)
    scope: Scope = field(default_factory=Scope)
    source: str = ""  # the user's node that is being translated
    is_defining: bool = False  # inside an operator's definition, where calls add no nodes
    retracing_depth: int = 0  # how many nested loops are being traced for a second time
    open_ranks: int = 0  # for how many conditions both ranks are being traced
    symbol_names: set[str] = field(default_factory=set)
    origins: dict[Symbol, Node] = field(default_factory=dict)  # the sync point that defines each
    value_numbers: dict[Hashable, int] = field(default_factory=dict)  # equal for equal values
    elements: dict[Tensor, Any] = field(default_factory=dict)  # of shape tensors, as far as known
    # For each common extent of a dynamic broadcast, the extents that it was made from.
    broadcast_members: dict[Extent, frozenset[Extent]] = field(default_factory=dict)

    @classmethod
    def for_rewriting(cls, graph: Graph) -> GraphBuilder:
        """Passes keep a graph's meaning, so the checks that they make again are not kept."""
        return cls(graph.budget.for_passes(), graph.variables)

    @contextmanager
    def active(self) -> Iterator[GraphBuilder]:
        token = _active.set(self)
        try:
            yield self
        finally:
            _active.reset(token)

    @contextmanager
    def setting(self, **state: Any) -> Iterator[None]:
        """Change some fields for the length of a `with` block."""
        earlier = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        try:
            yield
        finally:
            vars(self).update(earlier)

    @contextmanager
    def body(self) -> Iterator[Scope]:
        """Collect the checks and sync points of a branch or a loop apart from those around it."""
        with self.setting(scope=Scope(symbols_of=self.scope.symbols_of.new_child())):
            yield self.scope

    def declare(self, inputs: Iterable[Tensor]) -> None:
        """Keep new symbols from taking the names of these inputs' extents."""
        self.symbol_names |= {found.name for x in inputs for found in symbols(*x.shape)}

    def new_symbol(self, hint: str, last: Extent | None = None, signed: bool = False) -> Expr:
        number = len(self.symbol_names)
        while (name := f"{hint}_{number}") in self.symbol_names:
            number += 1
        self.symbol_names.add(name)
        return symbol(name, last, signed)

    def add_sync_point(self, token: Tensor) -> None:
        assert token.node is not None
        self.scope.sync_points.append(token)
        self.origins |= dict.fromkeys(symbols(*token.node.attributes["defines"]), token.node)

    def finish(
        self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], **others: Any
    ) -> Graph:
        """Return the graph. `others` are more of its fields, such as `ranges`."""
        return Graph(
            inputs,
            outputs,
            checks=tuple(dict.fromkeys(self.scope.checks)),
            sync_points=tuple(self.scope.sync_points),
            budget=self.budget,
            variables=self.variables,
            **others,
        )


_active: ContextVar[GraphBuilder] = ContextVar("graph builder")


def current_builder() -> GraphBuilder:
    """Raises `LookupError` if none is active, rather than lose a check or a limit."""
    return _active.get()


@contextmanager
def translating(source: str) -> Iterator[None]:
    """Attribute the nodes, checks and errors made inside to `source`, as in 'node "a" (Add)'."""
    builder = current_builder()
    outer, builder.source = builder.source, source
    try:
        yield
    except Error as error:
        _blame(error, builder.source)
        raise
    finally:
        builder.source = outer


@contextmanager
def errors_from(source: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        _blame(error, source)
        raise


def _blame(error: Error, source: str) -> None:
    if source and not error.args[0].startswith(source):
        error.args = (f"{source}: {error.args[0]}",)
