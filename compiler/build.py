"""From a simplified graph to a library: fuse, build the kernels, plan the program, and link."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..ir.builder import GraphBuilder, translating
from ..ir.graph import Graph, Tensor
from ..ir.problems import ScheduleOptions
from ..ir.symbolic import expecting
from ..schedules.gpu.source import preamble
from ..targets.cpu import Cpu
from ..targets.features import AMX
from ..targets.gpu import Gpu, Target
from .codegen.apply_records import build_as_recorded
from .codegen.device_code import NO_CODE, build_device_code
from .codegen.kernels import Built, build_kernels
from .codegen.levels import build_levels
from .codegen.lowering import Lowering
from .codegen.records import Record
from .fusion.concat import fuse_in_place
from .fusion.conv_chains import chain_convolutions
from .fusion.exactness import exact_results
from .fusion.groups import Group
from .fusion.host_placement import checks_of_inputs
from .fusion.output_layouts import fuse_output_transposes
from .instrument import Instrument
from .link.library import naming_kernels, write_library
from .ops.control_flow import is_sync_point
from .ops.convolution import correlate
from .ops.movement import copy, reshape
from .options import CompileOptions
from .program.builder import Lowered, SyncPoint
from .program.program import Program
from .program.size_checks import with_size_checks


def build_library(
    graph: Graph,
    target: Target,
    path: Path,
    *,
    options: CompileOptions = CompileOptions(),  # noqa: B008 (it is frozen)
    header: bool = True,
    instrument: Instrument | None = None,
    records: Sequence[Record] | None = None,
) -> Path:
    watch = instrument or Instrument()
    with watch.stage("fuse", "fuse the graph"):
        lowered = lower(graph, target, options.for_schedules)
        watch.dump("3-fused.txt", *(lowering.group for lowering in lowered.lowerings))
    with watch.stage("kernels", "build the kernels"):
        build = partial(build_kernels, target=target, progress=watch.progress, dump=watch.folder)
        kernels, used = build_as_recorded(lowered.lowerings, records or (), build)
        by_level: dict[Cpu, list[Built]] = {}
        if isinstance(target, Cpu):
            by_level = build_levels(
                lowered.lowerings, kernels, target, lambda groups, cpu: build(groups, target=cpu)
            )
    if records is not None:
        watch.progress("records", sum(record is not None for record in used), len(used))
    watch.progress("weights", 0, 1)
    with watch.stage("weights", "pack the weights"):
        program, *others = lowered.programs(kernels, *by_level.values())
    watch.progress("link", 0, 1)
    with watch.stage("link", "link the library"):
        followed = {id(record): record.as_json() for record in used if record}
        recorded = options.recorded() | {"records": list(followed.values())}
        if graph.precisions:
            recorded["layers"] = graph.precisions
        return link_program(
            program,
            [*kernels, *(x for own in by_level.values() for x in own)],
            path,
            target,
            header=header,
            options=recorded,
            levels=dict(zip(by_level, others, strict=True)),
            cmake=bool(options.cmake),
        )


def lower(graph: Graph, target: Target, options: ScheduleOptions) -> Lowered:
    if isinstance(target, Cpu):  # its graph says the precision of each layer
        options = replace(options, precision="float32")
    with GraphBuilder.for_rewriting(graph).active(), expecting(graph.typical):
        return _lower(graph, target, options, graph, exact_results(graph))


def _lower(
    graph: Graph, target: Target, options: ScheduleOptions, model: Graph, exact: set[Tensor]
) -> Lowered:
    """`graph` is the whole `model`, or one of its bodies. Winograd computes nothing in `exact`."""
    graph, output_buffers = _with_own_outputs(with_size_checks(graph))
    groups, placements = fuse_in_place(graph, set(output_buffers))
    if isinstance(target, Cpu):
        stored = {*output_buffers, *placements}
        groups = chain_convolutions(graph, groups, stored, target.l2_bytes)
        groups = fuse_output_transposes(graph, groups, stored)
    hosted = dict.fromkeys(checks_of_inputs(graph, groups) if isinstance(target, Gpu) else [])

    def item(group: Group) -> Lowering | SyncPoint:
        if not is_sync_point(group.root):
            anchor = group.anchor
            is_exact = anchor and anchor.operator is correlate and anchor.output in exact
            return Lowering(
                group,
                model.symbols,
                replace(options, winograd=False) if is_exact else options,
                placements,
                variables=model.variables,
                on_host=group in hosted,
                typical=model.typical,
            )
        bodies = group.root.attributes.get("bodies", ())
        lowered = (_lower(body.graph, target, options, model, exact) for body in bodies)
        return SyncPoint(group.root, tuple(lowered))

    return Lowered(
        graph, output_buffers, placements, list(map(item, dict.fromkeys([*hosted, *groups])))
    )


def link_program(
    program: Program,
    kernels: Sequence[Built],
    path: Path,
    target: Target,
    *,
    header: bool = False,
    **more: Any,
) -> Path:
    """`more` are further options of `write_library`."""
    code = NO_CODE
    if isinstance(target, Gpu):
        sources = {name: x.code.decode() for x in kernels if x.is_for_device for name in x.names}
        with naming_kernels(program):
            code = build_device_code(sources, preamble(target), target)
    elif not any(launch.uses_amx for x in kernels for launch in x.plan.launches):
        # Asking for AMX makes every signal frame of the process 8 KB larger.
        target = replace(target, features=tuple(x for x in target.features if x not in AMX))
    objects = {name: x.code for x in kernels if not x.is_for_device for name in x.names}
    called = list({x: None for kernel in kernels for x in kernel.subroutine_code})
    return write_library(
        program, objects, path, target, header=header, code=code, subroutines=called, **more
    )


def _with_own_outputs(graph: Graph) -> tuple[Graph, dict[Tensor, str]]:
    """Find for each output a computed tensor of its own, to be stored in the caller's memory."""
    outputs, output_buffers = {}, {}
    for name, tensor in graph.outputs.items():
        stored = tensor
        # Before the last sync point, the checks that make the sizes equal may not have been made.
        while (view := stored.made_by(reshape)) and _is_in_last_block(graph, view.inputs[0]):
            stored = view.inputs[0]
        if stored.node is None or is_sync_point(stored.node) or stored in output_buffers:
            with translating(f"output {name!r}"):
                stored = tensor = copy(tensor)
        outputs[name], output_buffers[stored] = tensor, name
    return replace(graph, outputs=outputs), output_buffers


def _is_in_last_block(graph: Graph, tensor: Tensor) -> bool:
    return tensor.node is None or graph.blocks[tensor.node] == len(graph.sync_points)
