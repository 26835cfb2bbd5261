"""Gives each tensor of a lowered graph a buffer, and each kernel its steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from ...ir.checks import Check
from ...ir.graph import Graph, Node, State, Tensor
from ...ir.problems import Grid, Packing, Temporary
from ...ir.symbolic import at_most, estimate, minimum
from ...runtime.resource_limits import usable_cores
from ..codegen.kernels import Built
from ..codegen.lowering import Lowering
from ..fusion.concat import Placement
from ..ops.guards import guard
from .blocks import PendingChecks, ProgramBuilder
from .program import Action, Buffer, Failure, Program, StateBuffers, Step, Storage
from .states import starting_shapes

_Weights: TypeAlias = dict[tuple[Tensor, Packing | None], Buffer]

# Memory bounds the speed of more, and each holds the temporaries of one weight.
_MAX_PACKERS = 4


@dataclass(frozen=True)
class SyncPoint:
    node: Node
    bodies: tuple[Lowered, ...]


@dataclass(frozen=True)
class Lowered:
    """A graph as groups and sync points, in order."""

    graph: Graph
    output_buffers: dict[Tensor, str]  # the output in whose buffer each of these is computed
    placements: Mapping[Tensor, Placement]
    items: Sequence[Lowering | SyncPoint]

    @cached_property
    def lowerings(self) -> list[Lowering]:
        """All the groups, with those inside bodies, in the order of their steps."""
        found = []
        for item in self.items:
            if isinstance(item, SyncPoint):
                found += [lowering for body in item.bodies for lowering in body.lowerings]
            else:
                found.append(item)
        return found

    def program(self, kernels: Sequence[Built]) -> Program:
        return self.programs(kernels)[0]

    def programs(self, *versions: Sequence[Built]) -> list[Program]:
        """Return a program for each version of the kernels. They pack a weight only once."""
        kernels = [built for version in versions for built in version]
        weights = _packed_weights(self.lowerings * len(versions), kernels)
        return [self._program(version, weights) for version in versions]

    def _program(self, kernels: Sequence[Built], weights: _Weights) -> Program:
        graph, builder = self.graph, ProgramBuilder()
        inputs = [Buffer(Storage.INPUT, x.dtype, x.shape, n) for n, x in graph.inputs.items()]
        outputs = [Buffer(Storage.OUTPUT, x.dtype, x.shape, n) for n, x in graph.outputs.items()]
        _GraphEmitter(self, builder, iter(kernels), weights, inputs, outputs).emit()
        builder.end_block()
        is_one_block = not graph.sync_points
        states = _state_buffers(graph, inputs, outputs)
        hidden = {buffer for state in states for buffer in (state.input, state.output)}
        return Program(
            inputs=tuple(buffer for buffer in inputs if buffer not in hidden),
            outputs=tuple(buffer for buffer in outputs if buffer not in hidden),
            states=states,
            symbols=graph.symbols,
            checks=graph.checks if is_one_block else (),
            steps=tuple(builder.steps),
            ranges=graph.ranges,
            labels=graph.labels,
            metadata=graph.metadata,
            origin=graph.origin,
            blocks=() if is_one_block else tuple(builder.blocks),
        )


def _packed_weights(lowerings: Sequence[Lowering], kernels: Sequence[Built]) -> _Weights:
    """Pack on several threads, which NumPy lets run side by side as it copies."""
    wanted = dict.fromkeys(
        (lowering.inputs[position], packing)
        for lowering, built in zip(lowerings, kernels, strict=True)
        for position, packing in built.plan.packings.items()
    )
    pool = ThreadPoolExecutor(min(usable_cores(), _MAX_PACKERS))
    try:
        return dict(zip(wanted, pool.map(lambda pair: _weight(*pair), wanted), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def _weight(tensor: Tensor, packing: Packing | None) -> Buffer:
    assert tensor.data is not None
    data = np.asarray(packing(tensor.data) if packing else tensor.data, order="C")
    return Buffer(Storage.WEIGHT, data.dtype.name, data.shape, data=data)


def _state_buffers(
    graph: Graph, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> tuple[StateBuffers, ...]:
    before, after = ({x.name: x for x in buffers} for buffers in (inputs, outputs))
    starts = starting_shapes(graph)
    return tuple(
        StateBuffers(
            input=before[state.input],
            output=after[state.output],
            start=starts[state.input],
            next_shape=state.next_shape or after[state.output].shape,
            initial=_initial(state),
            is_in_place=state.next_shape is not None,
            is_kept_if_empty=state.is_kept_if_empty,
            may_overwrite=state.may_overwrite,
        )
        for state in graph.states
    )


def _initial(state: State) -> Buffer | None:
    if state.initial is None or not any(state.initial.tobytes()):
        return None
    return Buffer(Storage.WEIGHT, state.initial.dtype.name, state.initial.shape, data=state.initial)


def _temporary(wanted: Temporary) -> Buffer:
    if wanted.fill is None:
        return Buffer(Storage.ARENA, wanted.dtype, wanted.shape)
    data = np.full([estimate(extent) for extent in wanted.shape], wanted.fill, wanted.dtype)
    return Buffer(Storage.WEIGHT, wanted.dtype, wanted.shape, data=data)


def _on_device(step: Step, grid: Grid) -> Step:
    buffers = tuple(step.buffers[position] for position in (*grid.reads, *grid.writes))
    writes = tuple(range(len(grid.reads), len(buffers)))
    return replace(step, action=Action.LAUNCH, grid=grid, buffers=buffers, writes=writes)


class _GraphEmitter:
    """Emits one graph into a program. It takes a kernel from `kernels` for each group."""

    def __init__(
        self,
        lowered: Lowered,
        builder: ProgramBuilder,
        kernels: Iterator[Built],
        weights: _Weights,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
    ) -> None:
        self._lowered, self._builder, self._kernels = lowered, builder, kernels
        self._placements = lowered.placements
        self._buffers = dict(zip(lowered.graph.inputs.values(), inputs, strict=True))
        by_name = dict(zip(lowered.graph.outputs, outputs, strict=True))
        self._buffers |= {x: by_name[name] for x, name in lowered.output_buffers.items()}
        self._weights = weights

    def emit(self) -> None:
        graph, builder = self._lowered.graph, self._builder
        pending = PendingChecks(graph.checks, graph.run_time_extents)
        builder.add_checks(pending.ready())
        for item in self._lowered.items:
            if isinstance(item, Lowering):
                builder.steps += self._steps(item, next(self._kernels))
                continue
            node = item.node
            operands = [self._buffer(x) for x in node.inputs]
            results = [self._buffer(x) for x in node.outputs[1:]]
            emitters = [partial(self._emit_body, body) for body in item.bodies]
            builder.emit_sync_point(node, operands, results, emitters)
            builder.add_checks(pending.ready(node.attributes["defines"]))

    def _emit_body(self, body: Lowered, inputs: Sequence[Buffer]) -> list[Buffer]:
        outputs = [Buffer(Storage.ARENA, x.dtype, x.shape) for x in body.graph.outputs.values()]
        _GraphEmitter(body, self._builder, self._kernels, self._weights, inputs, outputs).emit()
        return outputs

    def _steps(self, lowering: Lowering, built: Built) -> list[Step]:
        plan, group = built.plan, lowering.group
        buffers = [self._buffer(t, plan.packings.get(i)) for i, t in enumerate(lowering.inputs)]
        buffers += map(self._buffer, group.root.outputs)
        buffers += map(_temporary, plan.temporaries)
        steps: list[Step] = []
        for name, launch in zip(built.names, plan.launches, strict=True):
            step = Step(
                kernel=name,
                buffers=tuple(buffers),
                tasks=launch.tasks,
                cycles=launch.cycles,
                extents=built.extents,
                scratch_bytes=launch.scratch_bytes,
                writes=tuple(range(len(lowering.inputs), len(buffers))),
                sources=tuple(dict.fromkeys(node.source for node in group.nodes if node.source)),
                schedule=launch.schedule,
                shape=group.root.outputs[0].shape,
                flops=launch.flops,
            )
            steps.append(_on_device(step, launch.grid) if launch.grid else step)
        if group.root.operator is guard:
            steps[-1] = replace(steps[-1], failure=self._failure(group.root))
        return steps

    def _failure(self, node: Node) -> Failure:
        flag, evidence = map(self._buffer, node.inputs[1:])
        message = (f"{node.source}: ", *node.attributes["message"])
        needed, allowed = minimum(node.output.size, 1), node.attributes.get("allowed", 1)
        if at_most(needed, allowed):
            return Failure(flag, message, evidence)
        reason = (f"{node.source}: an index is out of range, since its axis is empty",)
        return Failure(flag, message, evidence, Check(needed, "<=", allowed, reason))

    def _buffer(self, tensor: Tensor, packing: Packing | None = None) -> Buffer:
        if tensor in self._placements:
            tensor = self._placements[tensor].whole
        if tensor.data is None:
            return self._buffers.setdefault(
                tensor, Buffer(Storage.ARENA, tensor.dtype, tensor.shape)
            )
        if (tensor, packing) not in self._weights:
            self._weights[tensor, packing] = _weight(tensor, packing)
        return self._weights[tensor, packing]
