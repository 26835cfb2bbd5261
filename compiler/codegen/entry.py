"""Generates the C that is particular to one model: the tables of `runtime/csrc/program.h`.

Tables are a fraction of the size of code that does the same, and compile in no time.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import numpy as np

from ...runtime.dtypes import DTYPE_CODES
from ...runtime.errors import InternalError
from ...schedules.symbolic import Expr, Extent, Symbol, as_atom, product
from ...targets.cpu import Cpu
from ...targets.features import PROBES
from ..checks import Message
from .arena import named_buffers
from .c_text import c_string
from .formulas import INT64_MAX, Formulas, Value
from .layout import DeviceLayout, Layout
from .program import Action, Buffer, Program, Step, Storage

_TABLE_TYPES = {
    "constants": "const int64_t",
    "formulas": "const kiln_formula",
    "checks": "const kiln_check",
    "phrases": "const kiln_phrase",
    "inputs": "const kiln_port",
    "outputs": "const kiln_port",
    "arguments": "const kiln_argument",
    "kernels": "kiln_kernel *const",
    "steps": "const kiln_step",
    "failures": "const kiln_failure",
    "features": "const kiln_feature",
}
_DEVICE_TABLE_TYPES = {"images": "const kiln_image", "device_kernels": "const kiln_device_kernel"}
_COUNTED = ("constant", "formula", "check", "input", "output", "argument", "step", "feature")
_RELATIONS = {"==": "KILN_EQUAL", "<=": "KILN_AT_MOST"}


def entry_source(program: Program, target: Cpu, layout: Layout, function: str) -> str:
    """Return the entry's C. The layout's formulas are added to."""
    _check_symbols(program)
    formulas = layout.formulas
    tables = _Tables(program, formulas, layout.offsets)
    rows = tables.rows
    rows["features"] = _feature_rows(target)
    rows["inputs"] = [tables.port(buffer) for buffer in program.inputs]
    rows["outputs"] = [tables.port(buffer) for buffer in program.outputs]
    tables.add_checks()
    for step in program.steps:
        tables.add_step(step)
    scratch = dict.fromkeys(formulas.value(step.scratch_bytes) for step in program.steps)
    fields = {
        "symbol_count": str(formulas.symbol_count),
        "weights": "kiln_weights",
        "arena_bytes": tables.slot(layout.arena.bytes),
        "scratch_bytes": tables.slot(formulas.combine("max", scratch, 0)),
        "least_size": tables.slot(_least_size(program, layout)),
    }
    offload = tables.offload(layout.device) if layout.device else {}
    tables.finish()
    fields |= {f"{name}_count": str(len(rows[f"{name}s"])) for name in _COUNTED}
    fields |= {name: name for name in _TABLE_TYPES}

    lines = [
        '#include "program.h"',
        f"#define CONSTANT(i) ({formulas.symbol_count} + i)",
        f"#define RESULT(i) ({formulas.symbol_count + len(rows['constants'])} + i)",
        *(
            f'kiln_kernel kernel_{number} __asm__("{kernel}");'
            for kernel, number in tables.kernels.items()
        ),
    ]
    for name, kind in (_TABLE_TYPES | (_DEVICE_TABLE_TYPES if offload else {})).items():
        body = "".join(f"  {row},\n" for row in rows[name])
        lines.append(f"static {kind} {name}" + (f"[] = {{\n{body}}};" if body else "[1];"))
    if offload:
        lines += _structure("static const kiln_offload offload", offload)
        fields["offload"] = "&offload"
    counts = f"{len(program.inputs)}, {len(program.outputs)}, {len(program.steps)}"
    lines += [
        *_structure("const kiln_program kiln_tables", fields),
        f"static const nnkiln_model model = KILN_MODEL({counts});",
        "const nnkiln_model *nnkiln_get_model(void) { return &model; }",
        f"const nnkiln_model *{function}(void) {{ return &model; }}",
    ]
    return "\n".join(lines) + "\n"


class _Tables:
    def __init__(self, program: Program, formulas: Formulas, offsets: dict[Buffer, Value]) -> None:
        self.rows: dict[str, list[str]] = {name: [] for name in _TABLE_TYPES}
        self.kernels: dict[str, int] = {}
        self._launched: dict[str, tuple[int, Step]] = {}  # each kernel's number, and a step of it
        self._program, self._formulas, self._offsets = program, formulas, offsets
        self._constants: dict[int, int] = {}
        self._ports = {
            buffer: index
            for buffers in (program.inputs, program.outputs)
            for index, buffer in enumerate(buffers)
        }

    def slot(self, value: Value) -> str:
        if isinstance(value, int):
            return f"CONSTANT({self._constants.setdefault(value, len(self._constants))})"
        row = value.number - self._formulas.symbol_count
        return f"RESULT({row})" if row >= 0 else str(value.number)

    def port(self, buffer: Buffer) -> str:
        shape = buffer.shape
        bounds = [self._bounds(extent) for extent in shape]
        tensor = _row(
            c_string(buffer.name),
            _dtype_code(buffer),
            np.dtype(buffer.dtype).itemsize,
            len(shape),
            _array("int64_t", (-1 if isinstance(e, Expr) else e for e in shape)),
            _array("char *const", (c_string(str(e)) if isinstance(e, Expr) else 0 for e in shape)),
            _array("int64_t", (low for low, _ in bounds)),
            _array("int64_t", (high for _, high in bounds)),
        )
        extents = _array("kiln_slot", map(self._extent, shape))
        return _row(tensor, extents, self._extent(buffer.bytes))

    def add_checks(self) -> None:
        seen = set()
        for check in self._program.checks:
            condition = (self._extent(check.left), check.relation, self._extent(check.right))
            if condition not in seen:  # a repeat could never be the first to fail
                seen.add(condition)
                left, relation, right = condition
                message = self._message(check.message)
                self._add("checks", left, _RELATIONS[relation], right, message)

    def add_step(self, step: Step) -> None:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", step.kernel):
            raise InternalError(f"the kernel name {step.kernel!r} is not a C identifier")
        first = len(self.rows["arguments"])
        for buffer in named_buffers(step):
            is_remote = buffer.storage in (Storage.DEVICE_ARENA, Storage.DEVICE_WEIGHT)
            size = self._extent(buffer.bytes) if is_remote else "KILN_NONE"
            position = self._position(buffer, step)
            self._add("arguments", f"KILN_{buffer.storage.name}", position, size)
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
        self._add("steps", f"KILN_{step.action.name}", kernel, first, tasks, cycles, failure)

    def offload(self, device: DeviceLayout) -> dict[str, object]:
        """Fill in the device's tables, after the steps, and return the fields that list them."""
        images = device.code.images
        self.rows["images"] = [
            _row(image.unit, image.capability, int(image.is_text), offset)
            for image, offset in zip(images, device.image_offsets, strict=True)
        ]
        self.rows["device_kernels"] = []
        for name, (_, step) in self._launched.items():
            assert step.grid is not None
            symbols = [self._program.symbols.index(symbol) for symbol in step.grid.symbols]
            counts = (step.grid.threads, len(step.buffers), len(symbols))
            unit = device.code.units[name]
            self._add("device_kernels", c_string(name), unit, *counts, _array("kiln_slot", symbols))
        return {
            "launcher": "&kiln_device_launcher",
            "unit_count": len({image.unit for image in images}),
            "image_count": len(images),
            "kernel_count": len(self._launched),
            "alignment": device.alignment,
            "images": "images",
            "kernels": "device_kernels",
            "weight_offset": device.weight_offset,
            "weight_bytes": device.weight_bytes,
            "arena_bytes": self.slot(device.arena.bytes),
        }

    def finish(self) -> None:
        """Fill in the tables that the others refer to."""
        for function, left, right in self._formulas.rows:
            self._add("formulas", f"KILN_{function.upper()}", self.slot(left), self.slot(right))
        self.rows["constants"] = [str(constant) for constant in self._constants]
        self.rows["kernels"] = [f"kernel_{number}" for number in self.kernels.values()]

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

    def _position(self, buffer: Buffer, step: Step) -> int | str:
        if buffer.storage not in (Storage.INPUT, Storage.OUTPUT):
            return self.slot(self._offsets[buffer])
        if buffer not in self._ports:
            kind = buffer.storage.value
            raise InternalError(f"kernel {step.kernel} uses an {kind} that the program lacks")
        return self._ports[buffer]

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
    found = {as_atom(e) for buffer in program.inputs for e in buffer.shape if isinstance(e, Expr)}
    if found != set(program.symbols) or len(found) != len(program.symbols):
        names = ", ".join(map(str, program.symbols))
        raise InternalError(f"the inputs' dynamic extents are not the program's symbols ({names})")


def _least_size(program: Program, layout: Layout) -> Value:
    formulas, buffers = layout.formulas, (*program.outputs, *layout.offsets)
    extents = dict.fromkeys(extent for buffer in buffers for extent in buffer.shape)
    return formulas.combine("min", map(formulas.value, extents), 0)


def _feature_rows(target: Cpu) -> list[str]:
    probes = PROBES[target.architecture]
    if unknown := [name for name in target.features if name not in probes]:
        raise InternalError(f"target {target.name} has features with no probe: {unknown}")
    complaint = (
        "this CPU lacks {}, which the library's target ({}) needs; "
        "compile the model on this machine, or for a more basic target"
    )
    return [
        _row(*probe[1:], c_string(complaint.format(name, target.name)))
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
