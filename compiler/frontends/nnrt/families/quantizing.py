"""Conversion to and from quantised tensors."""

from __future__ import annotations

from typing import Annotated, TypeAlias

from .....ir.graph import FLOATS, Tensor
from .....ir.operator import normalize_axis
from .....runtime.errors import Error
from ....ops.elementwise import cast
from ....ops.quantized import BYTES
from ..arrays import dtype_name
from ..enums import DataType, Op
from ..operands import Input, Operand, quant_of, tensor
from ..parameters import Int, OutputQuant, Parameter, between
from ..quantization import dequantized, quantized, stored
from ..registry import Family, builds
from ..values import QuantParam

_DTYPES = (*BYTES, *FLOATS)

TypeCode: TypeAlias = Annotated[
    int, Parameter("int64", between(int(DataType.BOOL), int(DataType.FLOAT64)))
]


class Quantizing(Family):
    @builds(Op.QUANT_DTYPE_CAST, quantized=stored)
    def quant_dtype_cast(
        self,
        x: Annotated[Operand, Input((*BYTES, "int32", *FLOATS))],
        *,
        src_t: TypeCode,
        dst_t: TypeCode,
        axis: Int = 0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Quantise, dequantise, or do both, from the `DataType` `src_t` to `dst_t`.

        Quantising gives `round(x / scale + zero_point)`, saturated, with ties away from zero and
        NaN as the lowest value. The arithmetic is float64. Several scales run along `axis`.
        """
        data, source, target = tensor(x), dtype_name(src_t), dtype_name(dst_t)
        if source != data.dtype:
            raise Error(f"parameter src_t is {src_t} ({source}); input x is {data.dtype}")
        if target not in _DTYPES:
            choices = ", ".join(_DTYPES)
            raise Error(f"parameter dst_t is {dst_t} ({target}); it must be one of {choices}")
        for role, dtype, given in ("input x", source, quant_of(x)), ("the output", target, quant):
            if dtype not in FLOATS and not given:
                raise Error(f"{role} is {dtype} and not quantised; give it a QuantParam")

        def along(scales: QuantParam) -> int | None:
            return normalize_axis(axis, data.rank, "parameter axis") if scales.per_channel else None

        if old := quant_of(x):
            data = dequantized(data, old, "float64", along(old))
        if quant and target in BYTES:
            return quantized(cast(data, dtype="float64"), quant, target, along(quant))
        return cast(data, dtype=target)
