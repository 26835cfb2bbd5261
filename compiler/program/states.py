"""The shape that each state has before a session's first run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count

from ...ir.checks import Check
from ...ir.graph import Graph
from ...ir.symbolic import Expr, Extent, Shape, Symbol, as_atom, substitute, symbol, symbols
from ...runtime.errors import Error

# Checks are tried on numbers, since a broadcast's formula does not simplify. Each other extent has
# a value of its own between these two, and no small sum of such values is another.
_SMALL, _LARGE = 2, 2**61
_FIRST_PROBE = 100_003


def starting_shapes(graph: Graph) -> dict[str, Shape]:
    """Return each state's shape in numbers and extents of the caller's inputs.

    An extent that only states have is what the model's checks tie it to, and otherwise 0.
    """
    hidden = {state.input for state in graph.states}
    shapes = [x.shape for name, x in graph.inputs.items() if name not in hidden]
    given = symbols(*(extent for shape in shapes for extent in shape))
    own = symbols(*(extent for name in hidden for extent in graph.inputs[name].shape)) - given
    checks = list(_equalities(graph)) if own else []
    starts: dict[Symbol, Extent] = {}
    for state in graph.states:
        before = graph.inputs[state.input].shape
        after = state.next_shape or graph.outputs[state.output].shape
        for axis, (extent, following) in enumerate(zip(before, after, strict=True)):
            atom = as_atom(extent)
            if not isinstance(atom, Symbol) or atom not in own or atom in starts:
                continue
            if state.initial is not None:
                starts[atom] = state.initial.shape[axis]
                continue
            tied = _tied_to(atom, following, checks, given, own)
            found = f'state "{state.input}" has the dynamic extent {extent} on axis {axis}'
            advice = "give it a number or an input's extent with `shapes`"
            if tied is None and following == extent:
                raise Error(f"{found}, which neither grows nor follows another input; {advice}")
            low, _ = graph.ranges.get(atom.name, (0, 0))
            if tied is None and low > 0:
                raise Error(f"{found}, which starts at 0, but is declared from {low}; allow 0")
            starts[atom] = 0 if tied is None else tied
    return {
        name: tuple(substitute(extent, starts) for extent in graph.inputs[name].shape)
        for name in hidden
    }


def _equalities(graph: Graph) -> Iterator[Check]:
    yield from (check for check in graph.checks if check.relation == "==")
    for node in filter(None, (token.node for token in graph.sync_points)):
        for body in node.attributes.get("bodies", ()):
            yield from _equalities(body.graph)


def _tied_to(
    extent: Symbol,
    following: Extent,
    checks: Sequence[Check],
    given: frozenset[Symbol],
    own: frozenset[Symbol],
) -> Extent | None:
    """Return the number or the input's extent that the checks allow, if they refuse the rest."""
    relevant = [check for check in checks if extent in symbols(check.left, check.right)]
    differences = {check.left - check.right for check in relevant}
    others = sorted(symbols(*differences) - own, key=repr)
    probes = {other: _FIRST_PROBE * n**3 + n for other, n in zip(others, count(2))}

    def holding(value: Extent) -> set[Extent]:
        values: dict[Symbol, Extent] = {**probes, **dict.fromkeys(own, substitute(value, probes))}
        return {difference for difference in differences if substitute(difference, values) == 0}

    sides = [following, *(side for check in relevant for side in (check.left, check.right))]
    candidates: list[Extent] = [symbol(other.name) for other in others if other in given]
    candidates += [side for side in dict.fromkeys(sides) if not isinstance(side, Expr) and side]
    for candidate in candidates:
        held = holding(candidate)
        smaller = _SMALL if isinstance(candidate, Expr) else 0
        if held - holding(smaller) and held - holding(_LARGE):
            return candidate
    return None
