"""Makes a key-value cache that is state grow in place, in the layout that attention reads.

It takes an `attention` whose keys and values are views of two states' outputs, each of which is
that state's input with new positions. Any other state stays as it is, and is copied in each run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

from ...ir.graph import HALVES, Graph, Node, State, Tensor
from ...ir.symbolic import Extent, Shape, product
from ...targets.cpu import Cpu
from ..ops import elementwise as e
from ..ops.caches import append_to_cache, decoder_attention, write_cache
from ..ops.linear import ScoreStep, attention
from ..ops.movement import broadcast_to, concat, reshape, transpose
from .mask_bounds import bound_by_masks
from .rewriting import rewrite

# With three query heads, a tile's scores fill twelve registers.
_TILE_VECTORS = 4

# For each axis of a view, the cache's axes that it runs through with their extents, outermost
# first. None stands for an axis along which the cache is repeated. Extents of 1 are left out.
_Axes: TypeAlias = list[list[tuple[int | None, Extent]]]


@dataclass(frozen=True, eq=False)
class _Cache:
    """A state that `node` extends. `order` lists its axes as heads, positions and features."""

    state: State
    node: Node
    order: tuple[int, ...]
    group: int  # how many query heads read each of its heads

    @property
    def shape(self) -> Shape:
        return tuple(self.node.output.shape[axis] for axis in self.order)

    @property
    def past(self) -> Extent:
        return self.node.inputs[0].shape[self.order[-2]]


def grow_caches_in_place(graph: Graph, cpu: Cpu, dtype: str | None) -> Graph:
    states = {found: x for x in graph.states if (found := _extension(graph, x))}
    matches = {node: pair for node in graph.nodes if (pair := _caches_of(node, states))}
    while matches:
        result = _rewritten(graph, matches, cpu, dtype)
        # In place, the past is nowhere but in the tiles. So nothing else may want it.
        wanted = {*result.results, *(x for node in result.nodes for x in node.inputs)}
        pairs = set(matches.values())
        usable = {
            node: pair
            for node, pair in matches.items()
            if not any(graph.inputs[x.state.input] in wanted for x in pair)
            and not any(_overlap(pair, other) for other in pairs)
        }
        if len(usable) == len(matches):
            return result
        matches = usable
    return graph


def _overlap(a: Sequence[_Cache], b: Sequence[_Cache]) -> bool:
    """Say whether two attentions read one state, but could not share one append."""
    first, second = ([(x.state, x.order) for x in pair] for pair in (a, b))
    return first != second and any(x.state is y.state for x in a for y in b)


def _extension(graph: Graph, state: State) -> Node | None:
    """Return the node that makes a state's output from its input and new positions."""
    node, past = _uncast(graph.outputs[state.output]).node, graph.inputs[state.input]
    if node is None or node.operator not in (concat, write_cache) or state.initial is not None:
        return None
    if node.operator is concat and len(node.inputs) != 2:
        return None
    if _uncast(node.inputs[0]) is not past or past.dtype not in ("float32", *HALVES):
        return None
    return None if isinstance(past.shape[_position_axis(node)], int) else node


def _position_axis(node: Node) -> int:
    return int(node.attributes["axis"]) if node.operator is concat else 2


def _uncast(x: Tensor) -> Tensor:
    """Look through casts between float32 and the halves."""
    while (node := x.made_by(e.cast)) and {x.dtype, node.inputs[0].dtype} <= {"float32", *HALVES}:
        x = node.inputs[0]
    return x


def _caches_of(node: Node, states: dict[Node, State]) -> tuple[_Cache, _Cache] | None:
    if node.operator is not attention or node.output.dtype != "float32":
        return None
    batch = node.output.shape[:-2]
    keys = _cache_behind(node.inputs[1], batch, -1, states)
    values = _cache_behind(node.inputs[2], batch, -2, states)
    if keys is None or values is None or keys.state is values.state:
        return None
    if not all(isinstance(n, int) and n > 0 for n in (node.inputs[0].shape[-1], values.shape[-1])):
        return None
    first, second = ((x.shape[:-1], x.group, x.node.inputs[2:]) for x in (keys, values))
    is_alike = first == second and (keys.past == values.past or keys.node.operator is write_cache)
    return (keys, values) if is_alike else None


def _cache_behind(
    x: Tensor, batch: Shape, position_axis: int, states: dict[Node, State]
) -> _Cache | None:
    """Match an operand whose heads are a cache's, each repeated, with positions on that axis."""
    views = []
    while (node := _uncast(x).node) and node.operator in (reshape, transpose, broadcast_to):
        views.append(node)
        x = node.inputs[0]
    if node is None or node not in states:
        return None
    axes: _Axes | None = [[] if n == 1 else [(i, n)] for i, n in enumerate(node.output.shape)]
    for view in reversed(views):
        axes = axes and _viewed(axes, view)
    if not axes:
        return None
    last = node.output.rank - 1
    positions, features = axes[position_axis], axes[-3 - position_axis]
    heads = [factor for axis in _broadcast(axes[:-2], batch) for factor in axis]
    group: Extent = 1
    while heads and heads[-1][0] is None:
        group *= heads.pop()[1]
    order = [axis for axis, _ in (*heads, *positions, *features) if axis is not None]
    if len(positions) != 1 or len(features) != 1 or len(order) != len(heads) + 2:
        return None
    if order[-2] != _position_axis(node) or not isinstance(group, int) or group < 1:
        return None
    order = [*sorted(set(range(last + 1)) - set(order)), *order]
    if node.operator is write_cache and order[-1] != last:
        return None
    return _Cache(states[node], node, tuple(order), group)


def _viewed(axes: _Axes, view: Node) -> _Axes | None:
    """Follow a view, unless it splits one of the cache's axes."""
    if view.operator is transpose:
        return [axes[axis] for axis in view.attributes["order"]]
    if view.operator is broadcast_to:
        return _broadcast(axes, view.output.shape)
    factors = [factor for axis in axes for factor in axis]
    result: _Axes = []
    for extent in view.output.shape:
        result.append([])
        while product(n for _, n in result[-1]) != extent:
            if not factors:
                return None
            result[-1].append(factors.pop(0))
    return None if factors else result


def _broadcast(axes: _Axes, shape: Shape) -> _Axes:
    padded = [*([] for _ in range(len(shape) - len(axes))), *axes]
    return [axis or ([] if n == 1 else [(None, n)]) for axis, n in zip(padded, shape, strict=True)]


def _rewritten(
    graph: Graph, matches: dict[Node, tuple[_Cache, _Cache]], cpu: Cpu, dtype: str | None
) -> Graph:
    caches = {x.node: x for pair in matches.values() for x in pair}
    operands: dict[Node, Sequence[Tensor]] = {}  # of the nodes that extend them, in the new graph
    tiled: dict[str, Tensor] = {}  # by output
    lanes = cpu.vector_bytes // 4

    @cache
    def append(key_node: Node, value_node: Node) -> tuple[Tensor, Tensor]:
        keys, values = caches[key_node], caches[value_node]
        new = [transpose(operands[x.node][1], order=x.order) for x in (keys, values)]
        by_sequence = [keys.node.output.shape[0] if i == 0 else 1 for i in keys.order[:-2]]
        starts = [reshape(x, shape=tuple(by_sequence)) for x in operands[key_node][2:]]
        is_half = all(graph.inputs[x.state.input].dtype == "float16" for x in (keys, values))
        pair = append_to_cache(
            *new,
            *starts,
            past=keys.past,
            length=keys.shape[-2],
            tile=_TILE_VECTORS * lanes,
            lanes=lanes,
            dtype="float16" if is_half else dtype or "float32",
        )
        tiled.update(zip((keys.state.output, values.state.output), pair, strict=True))
        return pair

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node in caches:
            operands[node] = inputs
        if node not in matches:
            return None
        keys, values = matches[node]
        *batch, queries, features = node.output.shape
        query, _, _, *others = inputs
        has_sinks = node.attributes.get("has_sinks", False)
        sinks = [others.pop()] if has_sinks else []
        steps = node.attributes.get("steps") or (ScoreStep(e.add, 0, 2),) * len(others)
        first, end, steps, others = bound_by_masks(steps, others, keys.shape[-2])
        assert isinstance(features, int)
        return decoder_attention(
            broadcast_to(query, shape=(*batch, queries, query.shape[-1])),
            *(*append(keys.node, values.node), first, end, *others, *sinks),
            length=keys.shape[-2],
            features=features,
            group=keys.group,
            scale=node.attributes["scale"],
            steps=steps,
            zero_nans=node.attributes.get("zero_nans", False),
            has_sinks=has_sinks,
        )

    result = rewrite(graph, rule)
    in_place = {
        x.state: replace(
            x.state, next_shape=x.node.output.shape, may_overwrite=x.node.operator is write_cache
        )
        for x in caches.values()
    }
    states = tuple(in_place.get(x, x) for x in graph.states)
    # The layers' bounds are equal, and a rewrite makes them one.
    return rewrite(replace(result, outputs={**result.outputs, **tiled}, states=states))
