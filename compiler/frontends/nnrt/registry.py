"""The builder of each NNRt operator, and the decorator that makes a method into one."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, overload

from ....ir.graph import Tensor
from ....runtime.errors import Error, ReturnCode
from .declaration import Declaration, Variant, declare
from .enums import Op, TensorType
from .quantization import QuantRule, refused
from .values import Value

Arguments = ParamSpec("Arguments")

# Filled by importing `families`.
BUILDERS: dict[Op, Declaration] = {}

# Besides these, a keyword differs from the tail of its tensor type only in case and underscores.
_RESPELLED = {"strides": "stride", "global_pool": "global"}


class Family(ABC):
    """The base of a class of builders. `Builder` inherits them all as its methods."""

    @abstractmethod
    def _call(
        self, declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Value]:
        """Add an operation to the model, given the arguments of its method."""


@dataclass(frozen=True)
class _Registration:
    op: Op
    outputs: tuple[str, ...]
    quantized: QuantRule
    variant: Variant | None
    either_order: bool

    @overload
    def __call__(self, method: Callable[Arguments, Tensor]) -> Callable[Arguments, Value]: ...

    @overload
    def __call__(
        self, method: Callable[Arguments, Sequence[Tensor]]
    ) -> Callable[Arguments, tuple[Value, ...]]: ...

    def __call__(self, method: Callable[..., Any]) -> Callable[..., Any]:
        if self.op in BUILDERS:
            raise TypeError(f"{self.op.name} already has a builder")
        declaration = declare(self.op.name, method, self.outputs, self.quantized)
        declaration = replace(declaration, variant=self.variant, either_order=self.either_order)
        BUILDERS[self.op] = declaration
        several = len(self.outputs) > 1 or declaration.variadic_output

        @functools.wraps(method)
        def add_operation(builder: Family, /, *args: Any, **kwargs: Any) -> Any:
            results = builder._call(declaration, args, kwargs)
            return tuple(results) if several else results[0]

        return add_operation


def builds(
    op: Op,
    *,
    outputs: tuple[str, ...] = ("y",),
    quantized: QuantRule = refused,
    variant: Variant | None = None,
    either_order: bool = False,
) -> _Registration:
    """Make a method of a `Family` the builder of `op`.

    `outputs` names the results, as `("values", "indices")`, or `("ys...",)` for any number.
    `Declaration` describes the rest.
    """
    return _Registration(op, outputs, quantized, variant, either_order)


def find_builder(op: Op) -> Declaration:
    if op not in BUILDERS:
        available = ", ".join(sorted(known.name for known in BUILDERS))
        raise Error(f"this operator has no builder; these do: {available}", ReturnCode.UNSUPPORTED)
    return BUILDERS[op]


@functools.cache
def parameter_keywords(op: Op) -> Mapping[TensorType, str]:
    """Return the keyword that each of an operator's parameter tensors stands for."""
    types = {_letters(kind.name): kind for kind in TensorType}
    found = {}
    for keyword in BUILDERS[op].parameters:
        spelling = keyword if _letters(op.name + keyword) in types else _RESPELLED[keyword]
        found[types[_letters(op.name + spelling)]] = keyword
    return found


def _letters(name: str) -> str:
    return name.replace("_", "").lower()
