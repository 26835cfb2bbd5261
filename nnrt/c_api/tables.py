"""Writes the C tables that the libraries check a model against, from the builders' declarations."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ...compiler.frontends.nnrt import families as families  # importing them fills BUILDERS
from ...compiler.frontends.nnrt.declaration import Declaration
from ...compiler.frontends.nnrt.enums import DataType, Op, TensorType
from ...compiler.frontends.nnrt.parameters import Condition, FromOutputs
from ...compiler.frontends.nnrt.registry import BUILDERS, parameter_keywords
from ...compiler.link.c_text import c_string
from .intervals import accepted_intervals


def c_text(text: str | None) -> str:
    return "NULL" if text is None else c_string(text)


def dtype_table() -> str:
    def row(dtype: DataType) -> str:
        size = np.dtype(dtype.name.lower()).itemsize if dtype else 0
        return f"[OH_NN_{dtype.name}] = {{{c_text(dtype.name.lower())}, {size}}}"

    return f"const nn_dtype nn_dtypes[] = {_braces(map(row, DataType))};\n"


def operator_table() -> str:
    operators = (f"[OH_NN_OPS_{op.name}] = {_operator(op)}" for op in BUILDERS)
    kinds = (f'[OH_NN_{kind.name}] = "OH_NN_{kind.name}"' for kind in TensorType)
    most = max(len(declaration.parameters) for declaration in BUILDERS.values())
    return (
        f'_Static_assert({most} <= NN_MAX_PARAMETERS, "an operator has more parameters");\n'
        f"const nn_operator nn_operators[] = {_braces(operators)};\n"
        "const uint32_t nn_operator_count = sizeof nn_operators / sizeof *nn_operators;\n"
        f"const char *const nn_kinds[] = {_braces(kinds)};\n"
        "const uint32_t nn_kind_count = sizeof nn_kinds / sizeof *nn_kinds;\n"
    )


def _operator(op: Op) -> str:
    declaration = BUILDERS[op]
    count = len(declaration.outputs)
    outputs = "{1, UINT32_MAX}" if declaration.variadic_output else f"{{{count}, {count}}}"
    parameters = [_parameter(declaration, keyword) for keyword in declaration.parameters]
    arrays = _array("nn_parameter", parameters), _array("nn_spelling", _spellings(op))
    return _braces([c_text(op.name), _input_arity(declaration), outputs, *arrays])


def _input_arity(declaration: Declaration) -> str:
    first = next(iter(declaration.inputs.values()))
    if first.at_least is not None:
        return f"{{{first.at_least}, UINT32_MAX}}"
    required = sum(name not in declaration.defaults for name in declaration.inputs)
    return f"{{{required}, {len(declaration.inputs)}}}"


def _parameter(declaration: Declaration, keyword: str) -> str:
    parameter = declaration.parameters[keyword]
    fields = {
        "name": c_text(keyword),
        "dtype": f"OH_NN_{parameter.dtype.upper()}",
        "length": "NN_ANY_LENGTH" if parameter.shape == (-1,) else math.prod(parameter.shape),
        "rank": len(parameter.shape),
        "is_required": int(keyword not in declaration.defaults),
        "counts_outputs": int(declaration.from_outputs.get(keyword) is FromOutputs.COUNT),
        "excludes": c_text(parameter.excludes),
        "allowed": _condition(parameter.allowed, parameter.dtype),
        "supported": _condition(parameter.supported, parameter.dtype),
    }
    return _braces(f".{name} = {value}" for name, value in fields.items())


def _condition(condition: Condition | None, dtype: str) -> str:
    if condition is None:
        return "{NULL, NULL, 0}"
    rows = [_braces(map(_int64, ends)) for ends in accepted_intervals(condition, dtype)]
    return _braces([c_text(condition.text), _array("nn_interval", rows)])


def _spellings(op: Op) -> list[str]:
    """A kind's own parameter comes first, and then any that it stands for in another dtype."""
    declaration = BUILDERS[op]
    keywords = list(declaration.parameters)
    dtypes = [parameter.dtype for parameter in declaration.parameters.values()]
    rows = []
    for kind, own in parameter_keywords(op).items():
        meant = dict.fromkeys([own, *(declaration.keyword_meant(own, dtype) for dtype in dtypes)])
        rows += [f"{{OH_NN_{kind.name}, {keywords.index(keyword)}}}" for keyword in meant]
    return rows


def _array(element: str, rows: Sequence[str]) -> str:
    """Return two initialisers: a pointer to the rows, and their count."""
    return f"(const {element}[]){_braces(rows)}, {len(rows)}" if rows else "NULL, 0"


def _braces(items: Iterable[str]) -> str:
    return "{" + ",\n".join(items) + "}"


def _int64(number: int) -> str:
    return "INT64_MIN" if number == -(2**63) else f"INT64_C({number})"
