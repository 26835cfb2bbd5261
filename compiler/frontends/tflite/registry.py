"""The converters, each of which translates one built-in operator onto the core.

    @converter("SOFTMAX")
    def softmax(x: Tensor, *, beta: float = 0.0) -> Tensor: ...

Positional parameters are the node's inputs; one whose default is None may be left out.
Keyword-only ones are fields of its options, by their names in the schema, or else `outputs`, the
entries of its results, the `operation` itself, or the `translator`, which holds the state. A fused
activation is applied afterwards, unless the converter takes it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from ....ir.graph import Tensor
from .model import Entry, Operation, damaged
from .values import Value, activated, from_real

if TYPE_CHECKING:
    from .translation import Translator

Function = TypeVar("Function", bound=Callable[..., Any])

_ACTIVATION = "fused_activation_function"


class Takes(Enum):
    """What a converter is given for a quantised operand, and gives back."""

    REAL = "the float32 numbers that it stands for"
    LEVELS = "its levels, which it only moves; or real numbers, if the scales do not allow that"
    STORED = "the integers of the file, whatever they stand for"
    VALUES = "the `Value`"
    HANDLES = "the `Value`, which it only passes on, and which may be a variable's handle"


@dataclass(frozen=True)
class Converter:
    translate: Callable[..., Any]
    takes: Takes
    is_custom: bool

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.translate).parameters.values())

    def __call__(
        self, operation: Operation, operands: Sequence[Value | None], translator: Translator
    ) -> list[Value]:
        self._check_operands(operands)
        keywords = self._keywords(operation, translator)
        activation = 0 if _ACTIVATION in keywords else operation.options.get(_ACTIVATION, 0)
        takes = self.takes
        if takes is Takes.LEVELS and not _share_a_scale(operands, operation.outputs):
            takes = Takes.REAL
        results = self.translate(*(x and _argument(x, takes) for x in operands), **keywords)
        results = [results] if isinstance(results, Tensor | Value) else results
        if len(results) != len(operation.outputs):
            raise damaged(f"it lists {len(operation.outputs)} outputs, and has {len(results)}")
        pairs = zip(results, operation.outputs, strict=True)
        return [_value(result, entry, takes, activation) for result, entry in pairs]

    def _check_operands(self, operands: Sequence[Value | None]) -> None:
        places = [p for p in self._parameters if p.kind is not p.KEYWORD_ONLY]
        if self.takes is not Takes.HANDLES and any(x and x.variable is not None for x in operands):
            raise damaged("one of its inputs is a variable's handle")
        if places and places[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            rest = places.pop()
            if "None" in rest.annotation:
                rest = rest.replace(kind=rest.POSITIONAL_ONLY, default=None)
            places += [rest] * max(len(operands) - len(places), 1)
        if len(operands) > len(places):
            raise damaged(f"it has {len(operands)} inputs, and takes at most {len(places)}")
        for i, place in enumerate(places):
            if place.default is place.empty and (i >= len(operands) or operands[i] is None):
                raise damaged(f"input {i} ({place.name}) is missing")

    def _keywords(self, operation: Operation, translator: Translator) -> dict[str, Any]:
        own = {"outputs": operation.outputs, "operation": operation, "translator": translator}
        given = {**operation.options, **own}
        wanted = [p for p in self._parameters if p.kind is p.KEYWORD_ONLY]
        if missing := [p.name for p in wanted if p.default is p.empty and p.name not in given]:
            raise damaged(f"its options lack {', '.join(missing)}")
        return {p.name: given[p.name] for p in wanted if p.name in given}


CONVERTERS: dict[str, Converter] = {}


def converter(
    *kinds: str, takes: Takes = Takes.REAL, is_custom: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for kind in kinds:
            assert kind not in CONVERTERS, f"{kind} has two converters"
            CONVERTERS[kind] = Converter(function, takes, is_custom)
        return function

    return register


def _share_a_scale(operands: Sequence[Value | None], outputs: Sequence[Entry]) -> bool:
    found = [(x.tensor.dtype, x.quant) for x in operands if x and x.quant]
    wanted = [(entry.dtype, entry.quant) for entry in outputs if entry.quant]
    forms = {(dtype, q.scale.tobytes(), q.zero.tobytes()) for dtype, q in found + wanted}
    return bool(found and wanted) and len(forms) == 1 and not found[0][1].per_channel


def _argument(x: Value, takes: Takes) -> Tensor | Value:
    if takes in (Takes.VALUES, Takes.HANDLES):
        return x
    if takes is Takes.REAL:
        return x.real
    return x.levels if takes is Takes.LEVELS else x.tensor


def _value(result: Tensor | Value, entry: Entry, takes: Takes, activation: int) -> Value:
    if isinstance(result, Value):
        return (
            result.declared_as(entry)
            if takes is Takes.HANDLES
            else activated(result, entry, activation)
        )
    if takes is Takes.LEVELS:
        return activated(Value.of_levels(result, entry), entry, activation)
    if takes is Takes.STORED:
        return activated(Value(result, entry.quant), entry, activation)
    return from_real(result, entry, activation)
