"""The tensors that operators take and give, and their quantisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ....ir.graph import FLOATS, Tensor
from ....ir.symbolic import Shape, format_shape
from ....runtime.errors import Error
from .arrays import to_array

# int32 is for the bias of a product, which converters often describe although it is implied.
_QUANTIZED_DTYPES = ("int8", "uint8", "int32")


@dataclass(frozen=True, init=False)
class QuantParam:
    """A stored `q` stands for `(q - zero_point) * scale`.

    One entry covers the whole tensor; otherwise there is one for each channel. Without
    `zero_points` they are 0, and without `num_bits` they are 8, the only count that NNRt has.
    A scale may be 0 only where quantisation has no effect: on a parameter or a float tensor.
    """

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    num_bits: tuple[int, ...]

    def __init__(
        self,
        scales: ArrayLike,
        zero_points: ArrayLike | None = None,
        num_bits: ArrayLike | None = None,
    ) -> None:
        steps = to_array(scales, "float64", "scales").ravel().tolist()
        zeros = [0] * len(steps) if zero_points is None else zero_points
        zeros = to_array(zeros, "int32", "zero_points").ravel().tolist()
        bits = [8] * len(steps) if num_bits is None else num_bits
        bits = to_array(bits, "int64", "num_bits").ravel().tolist()
        if not len(steps) == len(zeros) == len(bits) > 0:
            raise Error(
                f"there are {len(steps)} scales, {len(zeros)} zero_points and {len(bits)} "
                "num_bits; give one of each for the tensor, or one of each for every channel"
            )
        if not all(0 <= step < math.inf for step in steps):
            raise _bad_scales(steps)
        if set(bits) != {8}:
            raise Error(f"num_bits is {bits}; each must be 8")
        object.__setattr__(self, "scales", tuple(steps))
        object.__setattr__(self, "zero_points", tuple(zeros))
        object.__setattr__(self, "num_bits", tuple(bits))

    @property
    def per_channel(self) -> bool:
        return len(self.scales) > 1


def read_quant(quant: object) -> QuantParam | None:
    """None is no quantisation."""
    if quant is not None and not isinstance(quant, QuantParam):
        raise Error(f"quant is {quant!r}; it must be an nnrt.QuantParam")
    return quant


def effective_quant(given: object, dtype: str, shape: Shape) -> QuantParam | None:
    """Check what was attached to a tensor of data. Floats are real values, whatever it says."""
    quant = read_quant(given)
    if dtype in FLOATS:
        return None
    check_quant(quant, dtype, shape)
    return quant


def check_quant(quant: QuantParam | None, dtype: str, shape: Shape) -> None:
    """Refuse what cannot be the quantisation of a tensor."""
    if quant is None:
        return
    if dtype not in _QUANTIZED_DTYPES:
        raise Error(f"a {dtype} tensor cannot be quantised; use {', '.join(_QUANTIZED_DTYPES)}")
    check_scales(quant)
    check_fit(quant, dtype, shape)


def check_scales(quant: QuantParam) -> None:
    if not all(quant.scales):
        raise _bad_scales(quant.scales)


def check_fit(quant: QuantParam, dtype: str, shape: Shape) -> None:
    """Refuse zero points that a quantised dtype cannot hold, or scales that fit no axis."""
    if dtype not in _QUANTIZED_DTYPES:
        return
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if not all(low <= zero <= high for zero in quant.zero_points):
        found = list(quant.zero_points)
        raise Error(f"zero_points is {found}; for {dtype} each must be from {low} to {high}")
    count = len(quant.scales)
    if quant.per_channel and all(isinstance(n, int) and n != count for n in shape):
        raise Error(
            f"there are {count} scales for the shape {format_shape(shape)}; "
            "give one, or one for each position along an axis"
        )


def _bad_scales(scales: Sequence[float]) -> Error:
    return Error(f"scales is {list(scales)}; each must be positive and finite")


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor of a model: an input, a constant or the result of an operator."""

    tensor: Tensor
    quant: QuantParam | None = None

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        """Ints and dynamic extents. Either kind may go into a list that is given as an operand."""
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return self.tensor.rank

    def __repr__(self) -> str:
        return f"quantised {self.tensor}" if self.quant else repr(self.tensor)
