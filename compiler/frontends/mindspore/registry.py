"""The converters, each of which translates one primitive onto the core.

    @converter("LogSoftmax")
    def log_softmax(x: Tensor, *, axis: int) -> Tensor: ...

Positional parameters are the node's inputs, as real numbers; one whose default is None may be left
out. Keyword-only ones are its attributes, by their names in `schema.py`, or the `operation` itself.
A fused activation is applied afterwards, unless the converter takes `activation_type`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from ....ir.graph import Tensor
from ..common.model_files import damaged
from ..common.unsupported import unsupported
from .activations import activated
from .model import Operation

Function = TypeVar("Function", bound=Callable[..., Any])
Choice = TypeVar("Choice")

_ACTIVATION = "activation_type"


@dataclass(frozen=True)
class Converter:
    translate: Callable[..., Any]

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.translate).parameters.values())

    def __call__(self, operation: Operation, operands: Sequence[Tensor]) -> list[Tensor]:
        self._check_count(len(operands))
        given = {**operation.attributes, "operation": operation}
        keywords = {p.name: given[p.name] for p in self._parameters if p.kind is p.KEYWORD_ONLY}
        results = self.translate(*operands, **keywords)
        if not isinstance(results, Tensor):
            return list(results)
        is_fused = _ACTIVATION in given and _ACTIVATION not in keywords
        return [activated(results, given[_ACTIVATION]) if is_fused else results]

    def _check_count(self, count: int) -> None:
        places = [p for p in self._parameters if p.kind is not p.KEYWORD_ONLY]
        if missing := [p.name for p in places[count:] if p.default is p.empty]:
            raise damaged(f"input {count} ({missing[0]}) is missing")
        if count > len(places) and places[-1].kind is not inspect.Parameter.VAR_POSITIONAL:
            raise unsupported(f"it has {count} inputs; it may have at most {len(places)}")


CONVERTERS: dict[str, Converter] = {}


def converter(*kinds: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for kind in kinds:
            assert kind not in CONVERTERS, f"{kind} has two converters"
            CONVERTERS[kind] = Converter(function)
        return function

    return register


def chosen(number: int, choices: Sequence[Choice] | Mapping[int, Choice], name: str) -> Choice:
    """Return what the number of an enumeration stands for."""
    table = choices if isinstance(choices, Mapping) else dict(enumerate(choices))
    if number not in table:
        raise unsupported(f"{name} is number {number}; it must be {', '.join(map(str, table))}")
    return table[number]
