"""Generates the JSON that `runtime/description.py` reads."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ... import __version__
from ...ir.symbolic import Atom, Expr, Extent, Symbol, readable
from ...runtime.description import (
    BLOCKS_FORMAT_VERSION,
    FORMAT_VERSION,
    PLAIN_FORMAT_VERSION,
    Formula,
    Labels,
    Place,
)
from ...targets.gpu import Gpu, Target, host_of
from ..program.arena import Arena
from ..program.memory_plan import MemoryPlan
from ..program.program import COPY, Action, Buffer, Program, StateBuffers, Step


def describe(program: Program, target: Target, plan: MemoryPlan, more: Mapping[str, Any]) -> bytes:
    """`more` has the keys that are of the whole library."""
    repeated = program.repeated_steps
    document = {
        "format": _format(program),
        "nnkiln": __version__,
        "target": target.name,
        "features": host_of(target).features,
        "inputs": [_tensor(buffer) for buffer in program.inputs],
        "outputs": [_tensor(x, program.labels.get(x.name)) for x in program.outputs],
        "ranges": {name: list(map(int, ends)) for name, ends in sorted(program.ranges.items())},
        "weight_bytes": plan.weight_bytes,
        "arena_bytes": _fixed(plan.arenas),
        "steps": [_step(step, i in repeated) for i, step in enumerate(program.steps)],
    }
    document |= more
    if program.metadata:
        document["metadata"] = program.metadata
    if program.origin:
        document["origin"] = asdict(program.origin)
    if program.states:
        document["states"] = [_state(state) for state in program.states]
    if program.blocks:
        document["symbols"] = [symbol.name for symbol in program.symbols]
    if isinstance(target, Gpu) and plan.device:
        document["device"] = {
            "api": target.api,
            "architectures": target.architectures,
            "arena_bytes": _fixed(plan.device.arenas),
        }
    return json.dumps(document, separators=(",", ":")).encode()


def _format(program: Program) -> int:
    """Return the oldest that can say it all, so that as many releases as possible read it."""
    if program.states:
        return FORMAT_VERSION
    return BLOCKS_FORMAT_VERSION if program.blocks else PLAIN_FORMAT_VERSION


def _state(state: StateBuffers) -> dict[str, object]:
    return {
        **_tensor(state.input),
        "output": state.output.name,
        "start": [_formula(extent) for extent in state.start],
        "stored_dtype": state.output.dtype,
        "in_place": state.is_in_place,
    }


def _fixed(arenas: Sequence[Arena]) -> int | None:
    sizes = [arena.bytes for arena in arenas if isinstance(arena.bytes, int)]
    return max(sizes) if len(sizes) == len(arenas) else None


def _place(step: Step) -> Place:
    if step.action is Action.LAUNCH:
        return "device"
    return "transfer" if step.kernel == COPY else "host"


def _tensor(buffer: Buffer, labels: Labels | None = None) -> dict[str, object]:
    return {
        "name": buffer.name,
        "dtype": buffer.dtype,
        "shape": [str(readable(n)) if isinstance(n, Expr) else int(n) for n in buffer.shape],
        "extents": [_formula(extent) for extent in buffer.shape],
        **({"labels": {"values": labels.values, "use": labels.use}} if labels else {}),
    }


def _step(step: Step, repeats: bool) -> dict[str, object]:
    return {
        "kernel": step.kernel,
        "sources": step.sources,
        "schedule": step.schedule,
        "shape": [_formula(extent) for extent in step.shape],
        "flops": _formula(step.flops),
        "place": _place(step),
        **({"repeats": True} if repeats else {}),
    }


def _formula(extent: Extent) -> Formula:
    if not isinstance(extent, Expr):
        return int(extent)
    terms = []
    for monomial, coefficient in extent.terms:
        factors = [_atom(atom) for atom in monomial]
        if coefficient != 1 or not factors:
            factors.append(int(coefficient))
        terms.append(_call("mul", factors))
    return _call("add", terms)


def _atom(atom: Atom) -> Formula:
    if isinstance(atom, Symbol):
        return atom.name
    return [atom.function, _formula(atom.left), _formula(atom.right)]


def _call(function: str, operands: list[Formula]) -> Formula:
    return operands[0] if len(operands) == 1 else [function, *operands]
