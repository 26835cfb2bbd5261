"""What an operator does about quantised tensors. A builder names one of these rules.

A rule gets the builder as `run`, the operands, and the quantisation that is asked of the outputs.
That has an entry for each output of a `Model`; from `Builder` it has one or none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TypeAlias

from ....runtime.errors import Error, ReturnCode
from ...graph import Tensor
from .values import QuantParam, Value

Run: TypeAlias = Callable[[Sequence[Value]], Sequence[Tensor]]
Wanted: TypeAlias = Sequence[QuantParam | None]
QuantRule: TypeAlias = Callable[[Run, Sequence[Value], Wanted], list[Value]]


def refused(run: Run, operands: Sequence[Value], wanted: Wanted) -> list[Value]:
    """Quantised tensors are not supported."""
    if any(x.quant for x in operands) or any(wanted):
        raise Error(
            "quantised tensors are not supported by this operator; give it float tensors",
            ReturnCode.UNSUPPORTED,
        )
    return [Value(result) for result in run(operands)]


def stored(run: Run, operands: Sequence[Value], wanted: Wanted) -> list[Value]:
    """The operator gets the stored integers, and reads their quantisation if it needs it."""
    results = run(operands)
    return [Value(*pair) for pair in zip_longest(results, wanted[: len(results)])]


def kept(run: Run, operands: Sequence[Value], wanted: Wanted) -> list[Value]:
    """The operator only moves data, so the results keep the one scale that the data has."""
    results = run(operands)
    # Indices are int32 or int64, and only narrower data is quantised here.
    found = {x.quant for x in operands if x.quant or x.dtype in ("int8", "uint8")}
    found |= {quant for quant in wanted if quant}
    if not any(found):
        return [Value(result) for result in results]
    quant = found.pop()
    narrow = all(result.dtype in ("int8", "uint8") for result in results)
    if found or quant is None or quant.per_channel or not narrow:
        raise Error(
            "the tensors differ in quantisation, or have it per channel or on int32, which is not "
            "supported; give the 8-bit data and the outputs one scale and zero point",
            ReturnCode.UNSUPPORTED,
        )
    return [Value(result, quant) for result in results]
