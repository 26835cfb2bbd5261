"""Generates the C that is particular to one model: the tables of `runtime/csrc/program.h`.

Tables are a fraction of the size of code that does the same, and compile in no time.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.checks import Check, Message
from ...ir.symbolic import Expr, Extent, Symbol, as_atom, product, readable, symbols
from ...runtime.dtypes import DTYPE_CODES
from ...runtime.errors import InternalError
from ...targets.cpu import Cpu
from ...targets.features import PROBES
from ..program.arena import named_buffers
from ..program.formulas import INT64_MAX, Value
from ..program.liveness import assigned_buffers
from ..program.memory_plan import DeviceMemoryPlan, MemoryPlan
from ..program.program import (
    Action,
    Assignment,
    Buffer,
    Program,
    Read,
    Set,
    StateBuffers,
    Step,
    Storage,
    Swap,
)
from .c_text import c_string

_TABLE_TYPES = {
    "constants": "const int64_t",
    "formulas": "const kiln_formula",
    "checks": "const kiln_check",
    "phrases": "const kiln_phrase",
    "inputs": "const kiln_port",
    "outputs": "const kiln_port",
    "states": "const kiln_state",
    "arguments": "const kiln_argument",
    "kernels": "kiln_kernel *const",
    "extents": "const kiln_slot",
    "steps": "const kiln_step",
    "failures": "const kiln_failure",
    "assignments": "const kiln_assignment",
    "blocks": "const kiln_block",
    "features": "const kiln_feature",
    "metadata": "const nnkiln_metadata",
}
_DEVICE_TABLE_TYPES = {"images": "const kiln_image", "device_kernels": "const kiln_device_kernel"}
_COUNTED = ("constant", "state", "argument", "extent", "step", "block", "feature")
_RELATIONS = {"==": "KILN_EQUAL", "<=": "KILN_AT_MOST"}


class Level(NamedTuple):
    """A program, the least processor that runs it, and where its description starts."""

    program: Program
    cpu: Cpu
    plan: MemoryPlan
    description_at: int


def entry_source(levels: Sequence[Level], function: str) -> str:
    """Return the entry's C, for levels that come best first. Their formulas are added to."""
    lines = ['#include "program.h"']
    for number, level in enumerate(levels):
        lines += _level_source(level, f"_{number}")
    programs = [f"&program_{number}" for number in range(len(levels))]
    model = "kiln_choose_level()" if len(levels) > 1 else "&model_0"
    lines += [
        f"const kiln_program *const kiln_levels[] = {_row(*programs, 0)};",
        f"const kiln_program *kiln_chosen = {programs[-1]};",
        *(
            f"const nnkiln_model *{name}(void) {{ return {model}; }}"
            for name in ("nnkiln_get_model", function)
        ),
    ]
    return "\n".join(lines) + "\n"


def _level_source(level: Level, suffix: str) -> list[str]:
    """`suffix` ends the name of all that it defines."""
    program, target, plan, description_at = level
    _check_symbols(program)
    formulas = plan.formulas
    tables = _Tables(program, plan)
    rows = tables.rows
    rows["features"] = _feature_rows(target)
    rows["metadata"] = [_row(*map(c_string, pair)) for pair in program.metadata.items()]
    tables.add_blocks()
    fields = {
        "level": c_string(target.name),
        "model": f"&model{suffix}",
        "symbol_count": str(formulas.symbol_count),
        "input_count": str(len(program.inputs)),
        "output_count": str(len(program.outputs)),
        "formula_count": str(len(formulas.rows)),
        "heap_count": str(len(tables.heap_buffers)),
        "weights": "kiln_weights",
    }
    offload = tables.offload(plan.device) if plan.device else {}
    tables.finish()
    rows["kernels"] = [f"kernel_{number}{suffix}" for number in tables.kernels.values()]
    fields |= {f"{name}_count": str(len(rows[f"{name}s"])) for name in _COUNTED}
    fields |= {name: name + suffix for name in _TABLE_TYPES if name != "metadata"}

    lines = [
        f"#define CONSTANT(i) ({formulas.symbol_count} + i)",
        f"#define RESULT(i) ({formulas.symbol_count + len(rows['constants'])} + i)",
        *(
            f'kiln_kernel kernel_{number}{suffix} __asm__("{kernel}");'
            for kernel, number in tables.kernels.items()
        ),
    ]
    for name, kind in (_TABLE_TYPES | (_DEVICE_TABLE_TYPES if offload else {})).items():
        body = "".join(f"  {row},\n" for row in rows[name])
        definition = f"[] = {{\n{body}}};" if body else "[1];"  # C has no empty arrays
        lines.append(f"static {kind} {name}{suffix}{definition}")
    if offload:
        offload |= {"images": f"images{suffix}", "kernels": f"device_kernels{suffix}"}
        lines += _structure("static const kiln_offload offload", offload)
        fields["offload"] = "&offload"
    counted = [fields[f"{name}_count"] for name in ("input", "output", "step", "state")]
    counts = ", ".join([str(description_at), *counted, str(len(program.metadata))])
    return [
        *lines,
        f"static const nnkiln_model model{suffix} = KILN_MODEL({counts}, metadata{suffix});",
        *_structure(f"static const kiln_program program{suffix}", fields),
        "#undef CONSTANT",
        "#undef RESULT",
    ]


class _Tables:
    def __init__(self, program: Program, plan: MemoryPlan) -> None:
        self.rows: dict[str, list[str]] = {name: [] for name in _TABLE_TYPES}
        self.kernels: dict[str, int] = {}
        self.heap_buffers: dict[Buffer, int] = {}
        self._launched: dict[str, tuple[int, Step]] = {}  # each kernel's number, and a step of it
        self._program, self._plan = program, plan
        self._blocks = list(program.steps_by_block())
        self._formulas, self._offsets = plan.formulas, plan.offsets
        self._symbols = {symbol: slot for slot, symbol in enumerate(program.symbols)}
        self._run_time = program.run_time_symbols
        self._used: set[Value] = set()  # by the current block
        self._allocated: set[Buffer] = set()
        self._constants: dict[int, int] = {}
        self._ports = {
            buffer: index
            for buffers in (program.all_inputs, program.all_outputs)
            for index, buffer in enumerate(buffers)
        }

    def slot(self, value: Value) -> str:
        if isinstance(value, int):
            return f"CONSTANT({self._constants.setdefault(value, len(self._constants))})"
        self._used.add(value)
        row = value.number - self._formulas.symbol_count
        return f"RESULT({row})" if row >= 0 else str(value.number)

    def add_blocks(self) -> None:
        """The entry block evaluates all that the input shapes decide, and the last the rest."""
        program = self._program
        self.rows["inputs"] = [self._port(buffer) for buffer in program.all_inputs]
        self.rows["outputs"] = [self._port(buffer) for buffer in program.all_outputs]
        outputs = [x for buffer in program.all_outputs for x in (*buffer.shape, buffer.bytes)]
        self.rows["states"] = [self._state(state) for state in program.states]
        outputs += [extent for state in program.states for extent in state.next_shape]
        early = [x for x in outputs if self._is_known_before_run(x)]
        early += [buffer.bytes for buffer in program.all_inputs]
        self._add_block(0, early + outputs if len(self._blocks) == 1 else early)
        for number in range(1, len(self._blocks)):
            self._add_block(number, outputs if number == len(self._blocks) - 1 else [])

    def _add_block(self, number: int, sizes: Sequence[Extent]) -> None:
        block, steps = self._blocks[number]
        formulas, device = self._formulas, self._plan.device
        self._used = set()
        named = dict.fromkeys(buffer for step in steps for buffer in named_buffers(step))
        first_allocation = len(self.rows["arguments"])
        for buffer in named:
            if self._is_allocated_late(buffer) and buffer not in self._allocated:
                self._add_argument(buffer, sized=True)
        allocations = _row(first_allocation, len(self.rows["arguments"]))
        self._allocated.update(named, *map(assigned_buffers, block.assignments))

        tables = ("formulas", "checks", "steps", "arguments", "assignments")
        starts = [len(self.rows[table]) for table in tables]
        self._add_checks((*self._program.checks, *block.checks) if number == 0 else block.checks)
        for step in steps:
            self._add_step(step)
        for assignment in block.assignments:
            self._add_assignment(assignment)
        scratch = dict.fromkeys(formulas.value(step.scratch_bytes) for step in steps)
        extents = dict.fromkeys([*sizes, *(extent for buffer in named for extent in buffer.shape)])
        values = (
            self._plan.arenas[number].bytes,
            device.arenas[number].bytes if device else 0,
            formulas.combine("max", scratch, 0),
            formulas.combine("min", map(formulas.value, extents), 0),
            formulas.value(block.condition),
        )
        slots = list(map(self.slot, values))
        for function, *operands in formulas.needed_for(self._used):
            self._add("formulas", f"KILN_{function.upper()}", *map(self.slot, operands))
        ranges = [_row(a, len(self.rows[table])) for a, table in zip(starts, tables, strict=True)]
        self._add("blocks", *ranges, allocations, *slots, block.otherwise)

    def _is_allocated_late(self, buffer: Buffer) -> bool:
        if buffer.storage is Storage.OUTPUT:
            return not self._is_known_before_run(*buffer.shape)
        return buffer.storage is Storage.HEAP

    def _is_known_before_run(self, *extents: Extent) -> bool:
        return symbols(*extents).isdisjoint(self._run_time)

    def _port(self, buffer: Buffer) -> str:
        shape = buffer.shape
        bounds = [self._bounds(extent) for extent in shape]
        names = [c_string(str(readable(e))) if isinstance(e, Expr) else 0 for e in shape]
        tensor = _row(
            c_string(buffer.name),
            _dtype_code(buffer),
            np.dtype(buffer.dtype).itemsize,
            len(shape),
            _array("int64_t", (-1 if isinstance(e, Expr) else e for e in shape)),
            _array("char *const", names),
            _array("int64_t", (low for low, _ in bounds)),
            _array("int64_t", (high for _, high in bounds)),
        )
        extents = _array("kiln_slot", map(self._extent, shape))
        known = [self._extent(e if self._is_known_before_run(e) else -1) for e in shape]
        before_run = 0 if self._is_known_before_run(*shape) else _array("kiln_slot", known)
        return _row(tensor, extents, before_run, self._extent(buffer.bytes))

    def _state(self, state: StateBuffers) -> str:
        overwriter: int | str = "KILN_NONE"
        if state.may_overwrite:
            steps = enumerate(self._program.steps)
            overwriter = next((i for i, step in steps if state.output in step.buffers), overwriter)
        return _row(
            _array("kiln_slot", map(self._extent, state.start)),
            _array("kiln_slot", map(self._extent, state.next_shape)),
            self.slot(self._offsets[state.initial]) if state.initial else "KILN_NONE",
            int(state.is_in_place),
            int(state.is_kept_if_empty),
            overwriter,
        )

    def _add_checks(self, checks: Sequence[Check]) -> None:
        seen = set()
        for check in checks:
            condition = (self._extent(check.left), check.relation, self._extent(check.right))
            if condition not in seen:  # a repeat could never be the first to fail
                seen.add(condition)
                left, relation, right = condition
                message = self._message(check.message)
                self._add("checks", left, _RELATIONS[relation], right, message)

    def _add_argument(self, buffer: Buffer, sized: bool) -> int:
        size = self._extent(buffer.bytes) if sized else "KILN_NONE"
        return self._add("arguments", f"KILN_{buffer.storage.name}", self._position(buffer), size)

    def _add_assignment(self, assignment: Assignment) -> None:
        source: int | str
        if isinstance(assignment, Set):
            # A formula holds the value, even if an earlier assignment changes a symbol in it.
            value = self._formulas.apply("add", self._formulas.value(assignment.value), 0)
            symbol = self._symbols[assignment.symbol]
            self._add("assignments", "KILN_SET", symbol, self.slot(value), 0)
        elif isinstance(assignment, Read):
            symbol = self._symbols[assignment.symbol]
            source = self._add_argument(assignment.source, sized=False)
            self._add(
                "assignments", "KILN_READ", symbol, source, self.slot(8 * assignment.position)
            )
        elif isinstance(assignment, Swap):
            target, source = self._position(assignment.target), self._position(assignment.source)
            self._add("assignments", "KILN_SWAP", target, source, 0)
        else:
            target = self._position(assignment.target)
            source = self._add_argument(assignment.source, sized=True)
            self._add("assignments", "KILN_STORE", target, source, self._extent(assignment.offset))

    def _add_step(self, step: Step) -> None:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", step.kernel):
            raise InternalError(f"the kernel name {step.kernel!r} is not a C identifier")
        first = len(self.rows["arguments"])
        for buffer in named_buffers(step):
            is_on_device = buffer.storage in (Storage.DEVICE_ARENA, Storage.DEVICE_WEIGHT)
            if buffer.storage in (Storage.INPUT, Storage.OUTPUT) and buffer not in self._ports:
                kind = buffer.storage.value
                raise InternalError(f"kernel {step.kernel} uses an {kind} that the program lacks")
            self._add_argument(buffer, sized=is_on_device)
        failure: int | str = "KILN_NONE"
        if step.failure:
            flag, evidence = first + len(step.buffers), step.failure.evidence
            count = self._extent(product(evidence.shape))
            message = self._message(step.failure.message)
            failure = self._add("failures", message, flag, flag + 1, _dtype_code(evidence), count)
        if step.action is Action.LAUNCH:
            kernel = self._launched.setdefault(step.kernel, (len(self._launched), step))[0]
        else:
            kernel = self.kernels.setdefault(step.kernel, len(self.kernels))
        tasks, cycles = self._extent(step.tasks), self._extent(step.cycles)
        start = len(self.rows["extents"])
        self.rows["extents"] += map(self._extent, step.extents or ())
        extents = _row(start, len(self.rows["extents"]))
        action = f"KILN_{step.action.name}"
        self._add("steps", action, kernel, first, tasks, cycles, failure, extents)

    def offload(self, device: DeviceMemoryPlan) -> dict[str, object]:
        """Fill in the device's tables, after the steps, and return the fields that list them."""
        images = device.code.images
        self.rows["images"] = [
            _row(image.unit, image.capability, int(image.is_text), offset)
            for image, offset in zip(images, device.image_offsets, strict=True)
        ]
        self.rows["device_kernels"] = []
        for name, (_, step) in self._launched.items():
            assert step.grid is not None
            slots = [self._symbols[symbol] for symbol in step.grid.symbols]
            counts = (step.grid.threads, len(step.buffers), len(slots))
            unit = device.code.units[name]
            self._add("device_kernels", c_string(name), unit, *counts, _array("kiln_slot", slots))
        return {
            "launcher": "&kiln_device_launcher",
            "unit_count": len({image.unit for image in images}),
            "image_count": len(images),
            "kernel_count": len(self._launched),
            "alignment": device.alignment,
            "weight_offset": device.weight_offset,
            "weight_bytes": device.weight_bytes,
        }

    def finish(self) -> None:
        """Fill in the tables that the others refer to."""
        self.rows["constants"] = [str(constant) for constant in self._constants]

    def _add(self, table: str, *fields: object) -> int:
        self.rows[table].append(_row(*fields))
        return len(self.rows[table]) - 1

    def _extent(self, extent: Extent) -> str:
        return self.slot(self._formulas.value(extent))

    def _bounds(self, extent: Extent) -> tuple[int, int]:
        if not isinstance(extent, Expr):
            return extent, extent
        atom = as_atom(extent)
        ranges = self._program.ranges if isinstance(atom, Symbol) else {}
        low, high = ranges.get(str(atom), (0, INT64_MAX))
        return max(low, 0), min(high, INT64_MAX)

    def _position(self, buffer: Buffer) -> int | str:
        if buffer.storage is Storage.HEAP:
            return self.heap_buffers.setdefault(buffer, len(self.heap_buffers))
        return self._ports[buffer] if buffer in self._ports else self.slot(self._offsets[buffer])

    def _message(self, message: Message) -> int:
        first, text = len(self.rows["phrases"]), ""
        for part in message:
            if isinstance(part, Expr):
                self._add("phrases", c_string(text), self._extent(part))
                text = ""
            else:
                text += str(part)
        self._add("phrases", c_string(text), "KILN_NONE")
        return first


def _check_symbols(program: Program) -> None:
    extents = (extent for buffer in program.all_inputs for extent in buffer.shape)
    found = {as_atom(extent) for extent in extents if isinstance(extent, Expr)}
    found |= program.run_time_symbols
    if found != set(program.symbols) or len(found) != len(program.symbols):
        names = ", ".join(map(str, program.symbols))
        raise InternalError(f"the inputs' dynamic extents are not the program's symbols ({names})")


def _feature_rows(target: Cpu) -> list[str]:
    probes = PROBES[target.architecture]
    if unknown := [name for name in target.features if name not in probes]:
        raise InternalError(f"target {target.name} has features with no probe: {unknown}")
    message = (
        "this CPU lacks {}, which the library's target ({}) needs; "
        "compile the model on this machine, or for a more basic target"
    )
    return [
        _row(*probe[1:], c_string(message.format(name, target.name)))
        for name, probe in probes.items()
        if name in target.features
    ]


def _dtype_code(buffer: Buffer) -> int:
    if buffer.dtype not in DTYPE_CODES:
        raise InternalError(f"the C interface has no dtype {buffer.dtype}")
    return DTYPE_CODES[buffer.dtype]


def _structure(declaration: str, fields: Mapping[str, object]) -> list[str]:
    return [f"{declaration} = {{", *(f"  .{name} = {x}," for name, x in fields.items()), "};"]


def _row(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def _array(kind: str, elements: Iterable[object]) -> str:
    return f"(const {kind}[]){_row(*(list(elements) or [0]))}"
