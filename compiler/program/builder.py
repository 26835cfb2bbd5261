"""Gives each tensor of a lowered graph a buffer, and each kernel its steps."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ...ir.checks import Check
from ...ir.graph import Graph, Node, Tensor
from ...ir.problems import Grid, Packing, Temporary
from ...ir.symbolic import at_most, estimate, minimum
from ..codegen.kernels import Built
from ..codegen.lowering import Lowering
from ..fusion.concat import Placement
from ..ops.guards import guard
from .blocks import Script, WaitingChecks, write_sync_point
from .program import Action, Buffer, Failure, Program, Step, Storage


@dataclass(frozen=True)
class SyncPoint:
    node: Node
    bodies: tuple[Lowered, ...]


@dataclass(frozen=True)
class Lowered:
    """A graph as groups and sync points, in order. Each of `homes` is stored as the output so named."""

    graph: Graph
    homes: dict[Tensor, str]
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
        graph, script = self.graph, Script()
        inputs = [Buffer(Storage.INPUT, x.dtype, x.shape, n) for n, x in graph.inputs.items()]
        outputs = [Buffer(Storage.OUTPUT, x.dtype, x.shape, n) for n, x in graph.outputs.items()]
        _Assembler(self, script, iter(kernels), inputs, outputs).write()
        script.end_segment()
        is_plain = not graph.sync_points
        return Program(
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            symbols=graph.symbols,
            checks=graph.checks if is_plain else (),
            steps=tuple(script.steps),
            ranges=graph.ranges,
            segments=() if is_plain else tuple(script.segments),
        )


def _temporary(wanted: Temporary) -> Buffer:
    if wanted.fill is None:
        return Buffer(Storage.ARENA, wanted.dtype, wanted.shape)
    data = np.full([estimate(extent) for extent in wanted.shape], wanted.fill, wanted.dtype)
    return Buffer(Storage.WEIGHT, wanted.dtype, wanted.shape, data=data)


def _launched(step: Step, grid: Grid) -> Step:
    buffers = tuple(step.buffers[position] for position in (*grid.reads, *grid.writes))
    writes = tuple(range(len(grid.reads), len(buffers)))
    return replace(step, action=Action.LAUNCH, grid=grid, buffers=buffers, writes=writes)


class _Assembler:
    """Writes one graph into a script. It takes a kernel from `kernels` for each group."""

    def __init__(
        self,
        lowered: Lowered,
        script: Script,
        kernels: Iterator[Built],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
    ) -> None:
        self._lowered, self._script, self._kernels = lowered, script, kernels
        self._placements = lowered.placements
        self._buffers = dict(zip(lowered.graph.inputs.values(), inputs, strict=True))
        by_name = dict(zip(lowered.graph.outputs, outputs, strict=True))
        self._buffers.update({tensor: by_name[name] for tensor, name in lowered.homes.items()})
        self._weights: dict[tuple[Tensor, Packing | None], Buffer] = {}

    def write(self) -> None:
        graph, script = self._lowered.graph, self._script
        waiting = WaitingChecks(graph.checks, graph.run_time_extents)
        script.begin_with(waiting.ready())
        for item in self._lowered.items:
            if isinstance(item, Lowering):
                script.steps += self._steps(item, next(self._kernels))
                continue
            node = item.node
            operands, results = (list(map(self._buffer, x)) for x in (node.inputs, node.outputs))
            writers = [partial(self._write_body, body) for body in item.bodies]
            write_sync_point(script, node, operands, results[1:], writers)
            script.begin_with(waiting.ready(node.attributes["defines"]))

    def _write_body(self, body: Lowered, inputs: Sequence[Buffer]) -> list[Buffer]:
        outputs = [Buffer(Storage.ARENA, x.dtype, x.shape) for x in body.graph.outputs.values()]
        _Assembler(body, self._script, self._kernels, inputs, outputs).write()
        return outputs

    def _steps(self, lowering: Lowering, built: Built) -> list[Step]:
        plan, group = built.plan, lowering.group
        buffers = [self._buffer(t, plan.packings.get(i)) for i, t in enumerate(lowering.inputs)]
        buffers += map(self._buffer, group.root.outputs)
        buffers += map(_temporary, plan.temporaries)
        steps = [
            Step(
                kernel=name,
                buffers=tuple(buffers),
                tasks=launch.tasks,
                cycles=launch.cycles,
                scratch_bytes=launch.scratch_bytes,
                writes=tuple(range(len(lowering.inputs), len(buffers))),
                sources=tuple(dict.fromkeys(node.source for node in group.nodes if node.source)),
                schedule=launch.schedule,
                shape=group.root.outputs[0].shape,
                flops=launch.flops,
            )
            for name, launch in zip(built.names, plan.launches, strict=True)
        ]
        steps = [
            _launched(step, launch.grid) if launch.grid else step
            for step, launch in zip(steps, plan.launches, strict=True)
        ]
        if group.root.operator is guard:
            steps[-1] = replace(steps[-1], failure=self._failure(group.root))
        return steps

    def _failure(self, node: Node) -> Failure:
        flag, evidence = map(self._buffer, node.inputs[1:])
        message = (f"{node.source}: ", *node.attributes["message"])
        needed, allowed = minimum(node.output.size, 1), node.attributes.get("allowed", 1)
        if at_most(needed, allowed):
            return Failure(flag, message, evidence)
        complaint = (f"{node.source}: an index is out of range, since its axis is empty",)
        return Failure(flag, message, evidence, Check(needed, "<=", allowed, complaint))

    def _buffer(self, tensor: Tensor, packing: Packing | None = None) -> Buffer:
        if tensor in self._placements:
            tensor = self._placements[tensor].whole
        if tensor.data is None:
            return self._buffers.setdefault(
                tensor, Buffer(Storage.ARENA, tensor.dtype, tensor.shape)
            )
        if (tensor, packing) not in self._weights:
            data = np.asarray(packing(tensor.data) if packing else tensor.data, order="C")
            weight = Buffer(Storage.WEIGHT, data.dtype.name, data.shape, data=data)
            self._weights[tensor, packing] = weight
        return self._weights[tensor, packing]
