"""Declaring ONNX Runtime's own operators, its "contrib" ones, for which ONNX has no schemas.

    @contrib("FastGelu", "X:T bias:T?", T=FLOATS)
    def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor: ...

An input is `name:type`, where the type is a dtype or a variable that a keyword defines. An
attribute is `name:KIND`, with a kind of `AttributeProto`. `?` marks either as optional, and `*` a
last input that repeats, each time with any of its dtypes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

from onnx import AttributeProto

from ....ir.graph import DTYPES
from .registry import Function, converter
from .schemas import DECLARED, Input, Schema

DOMAIN = "com.microsoft"
# The attributes that all convolutions and pools have.
WINDOW = "auto_pad:STRING? pads:INTS? strides:INTS?"


def contrib(
    op_type: str, inputs: str, attributes: str = "", outputs: int = 1, /, **types: Sequence[str]
) -> Callable[[Function], Function]:
    """Declare an operator of `com.microsoft` with up to `outputs`, and register its converter."""
    name = f"{DOMAIN}.{op_type}"
    declare(name, inputs, attributes, outputs, **types)
    return converter(name)


def declare(
    name: str, inputs: str, attributes: str = "", outputs: int = 1, /, **types: Sequence[str]
) -> None:
    """Give an operator a schema, which serves the opsets in which ONNX has none for it."""
    formals = tuple(_input(*entry.split(":"), types=types) for entry in inputs.split())
    kinds = dict(entry.split(":") for entry in attributes.split())
    DECLARED[name] = Schema(
        opset=None,
        inputs=formals,
        most_inputs=sys.maxsize if inputs.endswith("*") else len(formals),
        fewest_inputs=max(i + 1 for i, formal in enumerate(formals) if not formal.optional),
        most_outputs=outputs,
        attributes={key: getattr(AttributeProto, kind.rstrip("?")) for key, kind in kinds.items()},
        required=tuple(key for key, kind in kinds.items() if not kind.endswith("?")),
    )


def _input(name: str, spelling: str, *, types: dict[str, Sequence[str]]) -> Input:
    kind, optional = spelling.rstrip("?*"), spelling.endswith("?")
    if kind in DTYPES:
        return Input(name, optional, (kind,), None)
    return Input(name, optional, tuple(types[kind]), None if spelling.endswith("*") else kind)
