"""Resource variables. A handle is known at compile time, so they become plain data flow."""

from __future__ import annotations

from .....ir.operator import number
from ..flatbuffer import text
from ..model import Subgraph, damaged
from ..registry import Takes, converter
from ..translation import Translator
from ..values import Value


@converter("VAR_HANDLE", takes=Takes.HANDLES)
def var_handle(*, container: bytes | None, shared_name: bytes | None) -> Value:
    name = "/".join(text(part) for part in (container, shared_name) if part)
    return Value(number(0, "int32"), variable=name)


@converter("READ_VARIABLE", takes=Takes.HANDLES)
def read_variable(handle: Value, *, translator: Translator) -> Value:
    return translator.read(_name(handle))


@converter("ASSIGN_VARIABLE", takes=Takes.HANDLES)
def assign_variable(handle: Value, value: Value, *, translator: Translator) -> list[Value]:
    if value.variable is not None:
        raise damaged("the value to assign is a variable's handle")
    translator.write(_name(handle), value)
    return []


@converter("CALL_ONCE")
def call_once(*, init_subgraph: Subgraph) -> list[Value]:
    """`Translator.initialize` has run it, before any node."""
    return []


def _name(handle: Value) -> str:
    if handle.variable is None:
        raise damaged(f"input 0 is {handle.tensor}, and not a variable's handle")
    return handle.variable
