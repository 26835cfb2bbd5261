"""What an operator does about quantised tensors. A builder names one of these rules.

A rule gets the builder as `run`, the operands, and the quantisation that is asked of the outputs.
That has an entry for each output of a `Model`; from `Builder` it has one or none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TypeAlias

import numpy as np

from ....ir.checks import require_equal
from ....ir.graph import FLOATS, Tensor, constant
from ....runtime.errors import Error, ReturnCode
from ...ops import elementwise as e
from ...ops.qlinear import QuantizedTensor, round_steps
from ...ops.quantized import BYTES
from .arrays import cast_number
from .operands import Operand, quant_of, tensor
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


def ranked(run: Run, operands: Sequence[Value], wanted: Wanted) -> list[Value]:
    """The operator orders the stored integers. Values keep their one scale; indices have none."""
    if not any(x.quant for x in operands) and not any(wanted):
        return [Value(result) for result in run(operands)]
    first, *others = run(operands)
    is_data = first.dtype in BYTES
    for_indices = wanted[1:] if is_data else wanted
    data, *counts = operands
    if any(for_indices) or any(k.quant for k in counts) or data.dtype not in BYTES:
        raise Error(
            "quantised int32 tensors and counts are not supported; quantise only the 8-bit data",
            ReturnCode.UNSUPPORTED,
        )
    (values,) = kept(lambda _: [first if is_data else data.tensor], [data], wanted)
    return [values if is_data else Value(first), *map(Value, others)]


def requantized(run: Run, operands: Sequence[Value], wanted: Wanted) -> list[Value]:
    """The operator computes on the real values in float32, and its result is quantised."""
    return _on_real_values(run, operands, wanted, "float32")


def requantized_in_float64(run: Run, operands: Sequence[Value], wanted: Wanted) -> list[Value]:
    """The operator computes on the real values in float64, and its result is quantised."""
    # For operators that jump, such as FLOOR and LESS: a float32 rounding could change the side.
    return _on_real_values(run, operands, wanted, "float64")


def kept_or_requantized(run: Run, operands: Sequence[Value], wanted: Wanted) -> list[Value]:
    """The operator moves data from several inputs, and rescales it only if their scales differ."""
    found = {x.quant for x in operands if x.dtype != "bool"} | {quant for quant in wanted if quant}
    is_shared = len(found) == 1 and not any(quant and quant.per_channel for quant in found)
    return (kept if is_shared else requantized)(run, operands, wanted)


def _on_real_values(run: Run, operands: Sequence[Value], wanted: Wanted, real: str) -> list[Value]:
    if not any(x.quant for x in operands) and not any(wanted):
        return [Value(result) for result in run(operands)]
    narrow = list(dict.fromkeys(x.dtype for x in operands if x.dtype in BYTES))
    if not narrow or any(x.dtype in BYTES and not x.quant for x in operands):
        raise Error(
            "only some of the tensors are quantised; give the data as int8 or uint8 with a "
            "QuantParam on each tensor, or quantise none"
        )
    if len(narrow) > 1:
        raise Error("the inputs are int8 and uint8; convert them to one with QUANT_DTYPE_CAST")

    def real_value(x: Value) -> Value:
        if x.quant:
            return Value(dequantized(x.tensor, x.quant, real))
        return Value(e.cast(x.tensor, dtype=real)) if x.dtype in FLOATS else x

    results = run([real_value(x) for x in operands])
    return [
        Value(quantized(result, required(quant), narrow[0]), quant)
        if result.dtype in FLOATS
        else Value(result, quant)
        for result, quant in zip_longest(results, wanted[: len(results)])
    ]


def stored_number(value: float, x: Operand, role: str) -> float:
    """Return the element of `x`'s dtype that stands for `value`, for an operator that is `kept`."""
    dtype, quant = tensor(x).dtype, quant_of(x)
    if quant:
        limits = np.iinfo(dtype)
        steps = np.clip(value / quant.scales[0] + quant.zero_points[0], limits.min, limits.max)
        value = float(steps + np.copysign(0.5, steps))
    element: float = cast_number(value, dtype, role)
    return element


def required(quant: QuantParam | None) -> QuantParam:
    """Return the quantisation of the output of an operator on quantised tensors."""
    if quant is None:
        raise Error(
            "the inputs are quantised and the output is not; give the output a QuantParam, "
            "which in a Builder is the keyword quant"
        )
    return quant


def dequantized(x: Tensor, quant: QuantParam, dtype: str, axis: int | None = None) -> Tensor:
    """Return the real values, as float32 or float64."""
    _check_scales(quant, dtype)
    return QuantizedTensor(x, *scale_and_zero(x, quant, dtype, x.dtype, axis)).real()


def quantized(x: Tensor, quant: QuantParam, dtype: str, axis: int | None = None) -> Tensor:
    """Return the integers that stand for float32 or float64 `x`."""
    _check_scales(quant, x.dtype)
    scale, zero = scale_and_zero(x, quant, x.dtype, dtype, axis)
    return round_steps(e.quotient(x, scale), zero, "away")


def scale_and_zero(
    x: Tensor, quant: QuantParam, real: str, dtype: str, axis: int | None
) -> tuple[Tensor, Tensor]:
    """Return the scales as `real` and the zero points as `dtype`, along `axis` of `x`.

    Without `axis`, it is the last axis, or else the only one with an element for each entry.
    """
    count = len(quant.scales)
    shape: tuple[int, ...] = ()
    if count > 1:
        if axis is None:
            fitting = [i for i, extent in enumerate(x.shape) if extent == count]
            is_elsewhere = len(fitting) == 1 and isinstance(x.shape[-1], int)
            axis = fitting[0] if is_elsewhere else x.rank - 1
        found = (f"there are {count} scales for the ", x.shape[axis], f" channels on axis {axis}")
        remedy = "; give one, or one for each channel"
        require_equal(x.shape[axis], count, *found, f" of {x}", remedy)
        shape = (count, *(1,) * (x.rank - 1 - axis))
    zeros = np.reshape(quant.zero_points, shape).astype(dtype)
    return constant(np.reshape(quant.scales, shape), real), constant(zeros)


def _check_scales(quant: QuantParam, dtype: str) -> None:
    # Room is left for the 255 steps of a value and for a product of two.
    if dtype == "float32" and not all(1e-16 < scale < 1e16 for scale in quant.scales):
        raise Error(
            f"scales is {list(quant.scales)}, which is not supported; "
            "each must be between 1e-16 and 1e16",
            ReturnCode.UNSUPPORTED,
        )
