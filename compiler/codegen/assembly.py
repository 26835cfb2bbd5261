"""From a graph to a library: fuse, build the kernels, give each tensor a buffer, and link."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...schedules.gpu.source import preamble
from ...schedules.problems import Grid, Options, Packing, Temporary
from ...schedules.symbolic import at_most, estimate, minimum
from ...targets.cpu import Cpu
from ...targets.gpu import Gpu, Target
from ..checks import Check, translating
from ..graph import Graph, Node, Tensor
from ..ops.guards import guard
from ..ops.movement import copy, reshape
from ..passes.chaining import chain_convolutions
from ..passes.hosting import checks_of_inputs
from ..passes.joining import Placement, fuse_in_place
from ..records import Record
from .device_code import NO_CODE, build_device_code
from .kernels import Built, Progress, build_kernels
from .library import write_library
from .lowering import Lowering
from .program import Action, Buffer, Failure, Program, Step, Storage
from .recorded import build_as_recorded


def build_library(
    graph: Graph,
    target: Target,
    path: Path,
    *,
    options: Options = Options(),  # noqa: B008 (it is frozen)
    header: bool = True,
    progress: Progress = lambda stage, done, total: None,
    dump: Path | None = None,
    records: Sequence[Record] | None = None,
) -> Path:
    lowered = lower(graph, target, options)
    if dump:
        (dump / "3-fused.txt").write_text("".join(f"{x.group}\n" for x in lowered.lowerings))
    kernels, used = build_as_recorded(
        lowered.lowerings, records or (), lambda some: build_kernels(some, target, progress, dump)
    )
    if records is not None:
        progress("records", sum(record is not None for record in used), len(used))
    progress("weights", 0, 1)
    program = lowered.program(kernels)
    progress("link", 0, 1)
    return link_program(program, kernels, path, target, header=header)


@dataclass(frozen=True)
class Lowered:
    """A graph as groups, in order. Each of `homes` is stored in the output of that name."""

    graph: Graph
    homes: dict[Tensor, str]
    placements: Mapping[Tensor, Placement]
    lowerings: Sequence[Lowering]

    def program(self, kernels: Sequence[Built]) -> Program:
        return _Assembler(self.graph, self.homes, self.placements).program(self.lowerings, kernels)


def lower(graph: Graph, target: Target, options: Options) -> Lowered:
    graph, homes = _with_own_outputs(graph)
    groups, placements = fuse_in_place(graph, set(homes))
    if isinstance(target, Cpu):
        groups = chain_convolutions(graph, groups, {*homes, *placements}, target.l2_bytes)
    hosted = checks_of_inputs(graph, groups) if isinstance(target, Gpu) else []
    lowerings = [
        Lowering(group, graph.symbols, options, placements, on_host=group in hosted)
        for group in dict.fromkeys([*hosted, *groups])
    ]
    return Lowered(graph, homes, placements, lowerings)


def link_program(
    program: Program, kernels: Sequence[Built], path: Path, target: Target, *, header: bool = False
) -> Path:
    code = NO_CODE
    if isinstance(target, Gpu):
        sources = {name: x.code.decode() for x in kernels if x.is_for_device for name in x.names}
        code = build_device_code(sources, preamble(target), target)
    with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
        objects = {}
        for built in kernels:
            if not built.is_for_device and built.names[0] not in objects:
                file = Path(folder, f"{built.names[0]}.o")
                file.write_bytes(built.code)
                objects.update(dict.fromkeys(built.names, file))
        return write_library(program, objects, path, target, header=header, code=code)


def _with_own_outputs(graph: Graph) -> tuple[Graph, dict[Tensor, str]]:
    """Find for each output a computed tensor of its own, to be stored in the caller's memory."""
    outputs, homes = {}, {}
    for name, tensor in graph.outputs.items():
        home = tensor
        while view := home.made_by(reshape):
            home = view.inputs[0]
        if home.node is None or home in homes:
            with translating(f"output {name!r}"):
                home = tensor = copy(tensor)
        outputs[name], homes[home] = tensor, name
    return replace(graph, outputs=outputs), homes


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
    def __init__(
        self, graph: Graph, homes: dict[Tensor, str], placements: Mapping[Tensor, Placement]
    ) -> None:
        self._graph, self._placements = graph, placements
        self._outputs = {
            name: Buffer(Storage.OUTPUT, t.dtype, t.shape, name)
            for name, t in graph.outputs.items()
        }
        self._buffers = {
            t: Buffer(Storage.INPUT, t.dtype, t.shape, n) for n, t in graph.inputs.items()
        }
        self._buffers.update({tensor: self._outputs[name] for tensor, name in homes.items()})
        self._weights: dict[tuple[Tensor, Packing | None], Buffer] = {}

    def program(self, lowerings: Sequence[Lowering], kernels: Sequence[Built]) -> Program:
        graph = self._graph
        steps = [s for pair in zip(lowerings, kernels, strict=True) for s in self._steps(*pair)]
        return Program(
            inputs=tuple(self._buffers[tensor] for tensor in graph.inputs.values()),
            outputs=tuple(self._outputs.values()),
            symbols=graph.symbols,
            checks=graph.checks,
            steps=tuple(steps),
            ranges=graph.ranges,
        )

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
