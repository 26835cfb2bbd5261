"""Prints docs/operators.md, from the builders' declarations. `make docs` runs it."""

from __future__ import annotations

import inspect
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum

from ....ir.graph import DTYPES, FLOATS, INTEGERS, NUMBERS, SIGNED, UNSIGNED
from ....ir.symbolic import format_shape
from . import families as families  # importing them registers the builders
from .declaration import Declaration
from .enums import Op
from .parameters import FromOutputs, Parameter
from .registry import BUILDERS, parameter_keywords

_INTRODUCTION = """\
<!-- Generated from the builders by `make docs`. Edit them, not this page. -->

# NNRt operators

Each operator is a method of `nnkiln.Builder` and an `nnrt.Op` for `nnrt.Model`; [nnrt.md](nnrt.md)
shows both. Its operands share one dtype, except those marked "own dtype". A constant operand must
be known when the model is built. With `Model`, a parameter is a constant tensor whose `kind` is
the `nnrt.TensorType` in its row. A value outside the allowed ones is `INVALID_PARAMETER`, and an
allowed one that is not supported is `UNSUPPORTED`.

"Floats" are float16, float32 and float64. "Signed" and "unsigned" are the integers of 8, 16, 32 and
64 bits, and "integers" are both. "Numbers" are integers and floats; "any" adds bool.
"""

# Widest first.
_DTYPE_GROUPS = {
    "any": DTYPES,
    "numbers": NUMBERS,
    "integers": INTEGERS,
    "signed": SIGNED,
    "unsigned": UNSIGNED,
    "floats": FLOATS,
}


def page() -> str:
    by_family: dict[str, list[Op]] = defaultdict(list)
    for op in sorted(BUILDERS, key=lambda op: (BUILDERS[op].build.__module__, op.name)):
        by_family[BUILDERS[op].build.__module__].append(op)
    index = [
        (_title(family), ", ".join(f"[{op.name}](#{op.name.lower()})" for op in ops))
        for family, ops in by_family.items()
    ]
    rules = {rule.__name__: _summary(rule) for rule in (d.quantized for d in BUILDERS.values())}
    blocks = [
        _INTRODUCTION.rstrip(),
        _table(("Family", "Operators"), index),
        "Each operator treats quantised tensors by one of these rules.",
        _table(("Rule", "Meaning"), [(f"`{name}`", rules[name]) for name in sorted(rules)]),
    ]
    for family, ops in by_family.items():
        blocks += [f"## Family: {_title(family)}", _summary(sys.modules[family])]
        blocks += [block for op in ops for block in _section(op, BUILDERS[op])]
    return "\n\n".join(blocks) + "\n"


def _section(op: Op, declaration: Declaration) -> Iterator[str]:
    keywords = list(dict.fromkeys([*declaration.parameters, *declaration.from_outputs]))
    arguments = ", ".join([*declaration.inputs, *(["*", *keywords] if keywords else [])])
    yield f"### {op.name}"
    yield (
        f"`{declaration.build.__name__}({arguments}) -> {', '.join(declaration.outputs)}`, "
        f"number {op.value}. Quantised tensors: `{declaration.quantized.__name__}`."
    )
    yield inspect.getdoc(declaration.build) or ""
    if declaration.variant:
        yield _summary(declaration.variant)
    if declaration.either_order:
        yield "A `Model` may give the operands in the other order, if their dtypes show it."
    yield _table(("Operand", "Dtypes", "Notes"), list(_operand_rows(declaration)))
    if keywords:
        columns = ("Parameter", "Type", "Default", "Values", "`TensorType`")
        yield _table(columns, list(_keyword_rows(op, declaration)))


def _operand_rows(declaration: Declaration) -> Iterator[Sequence[str]]:
    for name, operand in declaration.inputs.items():
        notes = {
            f"a list of {operand.at_least} or more": operand.at_least is not None,
            "optional": name in declaration.defaults,
            "constant": operand.const,
            "own dtype": not operand.shared and len(declaration.inputs) > 1,
        }
        yield f"`{name}`", _dtypes(operand.dtypes), ", ".join(n for n in notes if notes[n])


def _keyword_rows(op: Op, declaration: Declaration) -> Iterator[Sequence[str]]:
    kinds = {keyword: kind for kind, keyword in parameter_keywords(op).items()}
    for name, parameter in declaration.parameters.items():
        dtype = parameter.dtype + (format_shape(parameter.shape) if parameter.shape else "")
        default = _default(declaration, name)
        spellings = " or ".join(f"`{kinds[k].name}`" for k in (name, parameter.also_as) if k)
        yield f"`{name}`", dtype, default, _values(parameter), spellings
    for name, mark in declaration.from_outputs.items():
        if name not in declaration.parameters:
            dtype = "`QuantParam`" if mark is FromOutputs.QUANT else "int"
            yield f"`{name}`", dtype, "none", mark.value, "`Builder` only"


def _default(declaration: Declaration, name: str) -> str:
    if name not in declaration.defaults:
        return "required"
    value = declaration.defaults[name]
    value = declaration.parameters[name].when_absent if value is None else value
    if isinstance(value, IntEnum):
        return f"{value.value} ({value.name})"
    return "none" if value is None else str(list(value) if isinstance(value, tuple) else value)


def _values(parameter: Parameter) -> str:
    parts = [
        parameter.allowed.text if parameter.allowed else "",
        f"supported: {parameter.supported.text}" if parameter.supported else "",
        f"not with `{parameter.excludes}`" if parameter.excludes else "",
    ]
    return "; ".join(filter(None, parts))


def _dtypes(dtypes: Sequence[str]) -> str:
    left, names = set(dtypes), []
    for name, group in _DTYPE_GROUPS.items():
        if left.issuperset(group):
            names.append(name)
            left -= set(group)
    return ", ".join([*names, *(dtype for dtype in DTYPES if dtype in left)])


def _title(module: str) -> str:
    return module.rpartition(".")[2].replace("_", " ")


def _summary(documented: object) -> str:
    return " ".join((inspect.getdoc(documented) or "").partition("\n\n")[0].split())


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    sys.stdout.write(page())
