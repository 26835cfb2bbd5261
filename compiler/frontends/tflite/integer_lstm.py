"""The LSTM of int8 data and a 16-bit cell state, with each rounding where LiteRT has it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....ir.graph import Tensor, constant
from ....ir.operator import number, require_dtype
from ...ops import elementwise as e
from ...ops import fixed_point
from ...ops.fixed_point import rescale, saturate
from ...ops.movement import concat, squeeze, take, transpose
from ...ops.quantized import integer_matmul
from ...ops.reduction import reduce
from ..common.unsupported import unsupported
from .int16_functions import LOWEST, ONE, logistic_table, tanh_table
from .lstm import GATES, ByGate, Lstm
from .model import Entry, Quantization
from .recurrences import scan
from .values import Value

_GATE_INTEGER_BITS = 3
_GATE_SCALE = np.float32(2.0 ** (_GATE_INTEGER_BITS - 15))
_MAX_CELL_INTEGER_BITS = 6
_INTERMEDIATES = 5  # a scale for each gate before its norm, and one for the unprojected output
_NORM_BITS = 10  # the fraction bits of a normalised value


def scale_of(x: Value | Entry, dtype: str, role: str) -> np.float32:
    """Return the one scale of a tensor that must be of this dtype."""
    if x.dtype != dtype or x.quant is None or x.quant.per_channel:
        found = f"{x.dtype} with {x.quant.scale.size if x.quant else 0} scales"
        raise unsupported(f"{role} is {found}; with quantised data it must be {dtype}, with one")
    return np.float32(x.quant.scale)


def wide(x: Tensor) -> Tensor:
    return e.cast(x, dtype="int64")


def integer_dense(x: Value, weight: Tensor) -> Tensor:
    """Return int64 accumulators. `weight` is int8, with a row for each result."""
    columns = transpose(weight, order=(1, 0))
    return wide(integer_matmul(x.levels, x.zero, columns, number(0, "int8")))


def to_int8(steps: Tensor, quant: Quantization | None) -> Tensor:
    assert quant is not None
    return e.cast(saturate(e.add(steps, constant(quant.zero, "int64")), "int8"), dtype="int8")


@dataclass(frozen=True)
class IntegerLstm:
    """`hidden` and `cell` are the states, which give their quantisation."""

    lstm: Lstm
    hidden: Value
    cell: Value
    intermediates: Sequence[Entry]

    def run(self, x: Value, states: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the outputs for `x [time, batch, features]`, and the last states."""
        lstm = self.lstm
        if len(self.intermediates) != _INTERMEDIATES or lstm.is_diagonal:
            raise unsupported(
                f"a quantised LSTM must have full weights and {_INTERMEDIATES} intermediate tensors"
                f", and this has {len(self.intermediates)}; quantise it with a 16-bit cell state"
            )
        for bias in filter(None, (*lstm.biases.values(), lstm.projection_bias)):
            require_dtype(bias.tensor, ["int32"], "a bias")
        with np.errstate(over="ignore"):  # `rescale` refuses what overflows
            factors = self._factors(lstm.weights, scale_of(x, "int8", "the input"))
            totals = integer_dense(x, _joined(lstm.weights))
            if not lstm.norms:
                totals = e.add(totals, wide(_joined(lstm.biases)))
            inputs = e.cast(saturate(rescale(totals, factors), "int16"), dtype="int16")
            return scan(self._step, inputs, states)

    def _step(self, inputs: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        lstm, hidden, cell = self.lstm, Value(states[0], self.hidden.quant), wide(states[1])
        factors = self._factors(lstm.recurrent, scale_of(hidden, "int8", "the output state"))
        recalled = rescale(integer_dense(hidden, _joined(lstm.recurrent)), factors)
        sums = lstm.by_gate(saturate(e.add(wide(inputs), recalled), "int16"))

        kept = self._gate("forget", sums, cell)
        has_input_gate = "input" in sums
        entering = (
            self._gate("input", sums, cell) if has_input_gate else e.subtract(_int64(ONE), kept)
        )
        added = _product(entering, self._gate("cell", sums, cell), 15 + self._cell_integer_bits)
        cell = saturate(e.add(_product(kept, cell, 15), added), "int16")
        cell = _clipped(cell, lstm.cell_clip, self.cell, "int16")

        squashed = _look_up(tanh_table(self._cell_integer_bits), cell)
        output = self._output(e.multiply(self._gate("output", sums, cell), squashed))
        return [output, e.cast(cell, dtype="int16")]

    def _gate(self, name: str, sums: dict[str, Tensor], cell: Tensor) -> Tensor:
        lstm, total = self.lstm, sums[name]
        if peephole := lstm.peepholes.get(name):
            cell_scale = np.float32(2.0 ** (self._cell_integer_bits - 15))
            factor = cell_scale * scale_of(peephole, "int16", "a peephole") / self._scale(name)
            seen = rescale(e.multiply(cell, wide(peephole.tensor)), factor)
            total = saturate(e.add(total, seen), "int16")
        if lstm.norms:
            total = _normalized(total, lstm.norms[name], lstm.biases[name].tensor)
        table = tanh_table(_GATE_INTEGER_BITS) if name == "cell" else logistic_table()
        return _look_up(table, total)

    def _output(self, product: Tensor) -> Tensor:
        """`product` has 30 fraction bits."""
        lstm, inner = self.lstm, self.intermediates[-1]
        scale = scale_of(inner, "int8", "the last intermediate tensor")
        steps = rescale(product, np.float32(2.0**-30 / float(scale)))
        if lstm.projection is None:
            return to_int8(steps, inner.quant)
        # Before a projection, LiteRT saturates as if the zero point had the other sign.
        assert inner.quant is not None
        zero = constant(inner.quant.zero, "int64")
        stored = e.cast(saturate(e.subtract(steps, zero), "int8"), dtype="int8")
        factor = scale_of(lstm.projection, "int8", "the projection") * scale
        factor /= scale_of(self.hidden, "int8", "the output state")
        weight = lstm.projection.tensor
        sums = squeeze(reduce(wide(weight), axes=(1,), reducer="sum"), [1])
        total = e.add(integer_dense(Value(stored), weight), e.multiply(sums, zero))
        if lstm.projection_bias:
            total = e.add(total, wide(lstm.projection_bias.tensor))
        output = to_int8(rescale(total, factor), self.hidden.quant)
        return _clipped(output, lstm.projection_clip, self.hidden, "int8")

    def _scale(self, gate: str) -> np.float32:
        """Return the scale in which a gate's terms are added up."""
        if not self.lstm.norms:
            return _GATE_SCALE
        return scale_of(self.intermediates[GATES.index(gate)], "int16", "an intermediate tensor")

    def _factors(self, weights: ByGate, scale: np.float32) -> NDArray[Any]:
        """Return, for each column, the ratio of its accumulator's scale to its gate's."""
        factors = [
            scale_of(x, "int8", "a weight") * scale / self._scale(g) for g, x in weights.items()
        ]
        return np.repeat(factors, _fixed_width(self.lstm.biases["cell"].tensor))

    @property
    def _cell_integer_bits(self) -> int:
        scale = scale_of(self.cell, "int16", "the cell state")
        bits = 15 + round(math.log2(scale))
        if not 0 <= bits <= _MAX_CELL_INTEGER_BITS:
            raise unsupported(f"the cell state's scale is {scale}; it must be from 2^-15 to 2^-9")
        return bits


def _normalized(x: Tensor, weight: Value, bias: Tensor) -> Tensor:
    """Return the layer norm of each row, in the gates' scale."""
    scale, count = scale_of(weight, "int16", "a norm's weight"), _fixed_width(x)
    total, squares = (reduce(y, axes=(1,), reducer="sum") for y in (x, e.multiply(x, x)))
    unit = 2**_NORM_BITS
    mean = e.quotient(e.multiply(total, _int64(unit)), _int64(count))
    spread = e.subtract(
        e.multiply(squares, _int64(unit**2 // max(count, 1))), e.multiply(mean, mean)
    )
    variance = e.quotient(spread, _int64(unit**2))
    least = int(np.clip(10_000 * scale, 1, 2**30))
    variance = e.where(e.less(variance, _int64(1)), _int64(least), variance)
    centred = e.subtract(e.multiply(x, _int64(unit)), mean)
    standard = fixed_point.multiply(centred, *fixed_point.inverse_root(variance))
    weighted = e.add(e.multiply(standard, wide(weight.tensor)), wide(bias))
    lowered = fixed_point.rounding_shift(weighted, _int64(_NORM_BITS))
    return saturate(rescale(lowered, scale, 15 - _GATE_INTEGER_BITS), "int16")


def _fixed_width(x: Tensor) -> int:
    if not isinstance(width := x.shape[-1], int):
        raise unsupported("the number of units is dynamic; store the weights as constants")
    return width


def _joined(parts: ByGate) -> Tensor:
    return concat(*(part.tensor for part in parts.values()), axis=0)


def _product(a: Tensor, b: Tensor, bits: int) -> Tensor:
    return fixed_point.rounding_shift(e.multiply(a, b), _int64(bits))


def _look_up(table: NDArray[np.int16], x: Tensor) -> Tensor:
    return wide(take(constant(table), e.subtract(x, _int64(LOWEST)), axis=0))


def _clipped(x: Tensor, limit: float, like: Value, dtype: str) -> Tensor:
    """As in LiteRT, the limit is on the stored integers, whatever their zero point."""
    steps = float(np.float32(limit) / scale_of(like, dtype, "a state"))
    if not steps >= 1:
        return x
    most = int(min(steps, np.iinfo(dtype).max))
    return e.minimum(e.maximum(x, number(-most, x.dtype)), number(most, x.dtype))


def _int64(value: int) -> Tensor:
    return number(value, "int64")
