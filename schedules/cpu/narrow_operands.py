"""The operands of a matmul with narrow weights, a group of K at a time.

A group lies within one block of the weights, and integer activations have a scale for each.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ...ir.problems import NarrowMatmul, WeightFormat
from ...ir.symbolic import Extent, product, unravel
from ...ir.te import Scalar, TensorRef, int64, to_tir
from ..emit.builder import Argument, KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import CACHE_LINE
from ..emit.memory import Memory
from ..emit.values import Value, item_bytes
from . import generic
from .narrow_arithmetic import IntegerDot, as_float, float_planes

# The usual block of 4-bit files, and the most that int16 accumulators can take.
_MAX_GROUP = 32
# Floats have no blocks, so their group is only the unrolling of the loop over K.
_MAX_FLOAT_GROUP = 8
# Steps in an iteration of an integer tile: two of them leave no register to spare on AVX2.
_UNROLL = 2
# Adding this leaves a float's nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23
# Keeps the inverse of a scale finite.
_MIN_MAGNITUDE = 1e-30


@dataclass(frozen=True)
class Operands:
    """What all the kernels of one matmul agree on. Without `dot`, activations stay float32."""

    problem: NarrowMatmul
    dot: IntegerDot | None
    left: TensorRef  # with K padded to whole groups
    quantized: Argument | None  # [rows, groups, steps + 2]: the steps, a scale and a correction

    @property
    def format(self) -> WeightFormat:
        return self.problem.format

    @property
    def rows(self) -> Extent:
        return product(self.left.shape[:-1])

    @property
    def panels(self) -> int:
        return _fixed(self.problem.stored[0].shape[0])

    @property
    def group(self) -> int:
        return group_size(self.format)

    @property
    def groups(self) -> int:
        return _fixed(self.left.shape[-1]) // self.group

    @property
    def steps(self) -> int:
        """The multiply-adds that a group takes."""
        return self.group // (self.dot.unit if self.dot else 1)

    @property
    def has_scales(self) -> bool:
        return len(self.problem.stored) > 1

    @property
    def has_zeros(self) -> bool:
        return len(self.problem.stored) > 2


def group_size(format: WeightFormat) -> int:
    if format.block:
        return math.gcd(format.block, _MAX_GROUP)
    return math.gcd(format.shape[1], _MAX_FLOAT_GROUP)


def _fixed(extent: Extent) -> int:
    assert isinstance(extent, int)
    return extent


def prepare_operands(
    builder: KernelBuilder, problem: NarrowMatmul, dot: IntegerDot | None
) -> Operands:
    """Emit the kernels that pad or quantise the activations, if any are needed."""
    left, group = problem.a, group_size(problem.format)
    if problem.format.shape[1] % group:
        left = _padded(left, group)
    if left is not problem.a or (dot is None and builder.strides(left)[-1] is None):
        generic.materialize(builder, left)
    if dot is None:
        return Operands(problem, None, left, None)
    shape = (product(left.shape[:-1]), left.shape[-1] // group, group // dot.unit + 2)
    operands = Operands(problem, dot, left, builder.temporary("int32", shape))
    with builder.kernel(f"quantize {dot.operand}") as evaluator:
        k = evaluator.kernel
        with k.tasks(operands.rows) as row, k.loop(operands.groups) as position:
            lanes = k.lanes(group)
            at = (*unravel(row, left.shape[:-1]), position * group + lanes.index)
            values = evaluator.read(left, at, lanes).broadcast(group)
            assert operands.quantized is not None
            _quantize(operands, values, builder.memory(operands.quantized), row, position)
    return operands


def _padded(x: TensorRef, group: int) -> TensorRef:
    length = _fixed(x.shape[-1])

    def element(*at: Scalar) -> Scalar:
        return tirx.if_then_else(at[-1] < int64(length), x.tensor(*at), tirx.const(0, "float32"))

    shape = (*x.shape[:-1], length + -length % group)
    return TensorRef(te.compute(list(map(to_tir, shape)), element))


def _quantize(operands: Operands, x: Value, target: Memory, row: Extent, group: Extent) -> None:
    k, dot, steps = x.kernel, operands.dot, operands.steps
    assert dot is not None
    limit = 2 ** (8 * item_bytes(dot.operand) - 1) - 1
    # As integers a NaN is the largest, so it reaches the scale and then the result.
    largest = (x.reinterpret("int32") & 0x7FFFFFFF).fold(lambda a, b: a.apply(tirx.Max, b))
    largest = largest.reinterpret("float32")
    largest = (largest < _MIN_MAGNITUDE).select(_MIN_MAGNITUDE, largest)
    levels = x.fma(limit / largest, _ROUNDER).reinterpret("int32").cast("int16")
    ordered = levels.cast(dot.operand).shuffle(dot.order(operands.format, operands.group))
    lanes = k.lanes(steps)
    target.write((row, group, lanes.index), ordered.reinterpret("int32"), lanes)
    scale = largest * (1 / limit)
    target.write((row, group, steps), scale.reinterpret("int32"))

    # The zero point's share of the products follows from the sum of the activations.
    total = levels.cast("int32").fold(lambda a, b: a + b)
    if operands.has_zeros:
        correction = (total.cast("float32") * scale * -1).reinterpret("int32")
    else:
        correction = total * (dot.offset(operands.format) - operands.format.midpoint)
        correction = correction & 0xFFFF if dot.accumulates_in_words else correction
    target.write((row, group, steps + 1), correction)


@dataclass(frozen=True)
class WeightGroup:
    """One panel's weights in one group. `step` gives the right operand of each multiply-add."""

    step: Callable[[Extent], Value]
    scale: Callable[[], Value] | None
    offset: Callable[[], Value] | None  # the scale times the zero point, for integer activations


class Reader:
    """Reads the operands inside one kernel."""

    def __init__(self, operands: Operands, builder: KernelBuilder, evaluator: Evaluator) -> None:
        self.operands, self.kernel, self._evaluator = operands, evaluator.kernel, evaluator
        self.width = self.kernel.width("float32")
        stored = [builder.memory(builder.stored[x]) for x in operands.problem.stored]
        self.codes, *self.parameters = stored
        self._quantized = builder.memory(operands.quantized) if operands.quantized else None

    def weights(self, panel: Extent, group: Extent) -> WeightGroup:
        """Decode a word when the first of its steps is asked for, to keep few registers live."""
        operands, lanes = self.operands, self.kernel.lanes(self.width)
        format, dot = operands.format, operands.dot
        words = operands.group // format.codes_per_word
        decoded: dict[int, list[Value]] = {}

        def parameter(position: int) -> Value:
            at = (panel, group // (format.block // operands.group), lanes.index)
            return as_float(self.parameters[position].read(at, lanes))

        zero = parameter(1) if operands.has_zeros and not dot else format.midpoint

        def step(number: Extent) -> Value:
            assert isinstance(number, int)
            index, plane = divmod(number, operands.steps // words)
            if index not in decoded:
                word = self.codes.read((panel, group * words + index, lanes.index), lanes)
                decoded[index] = (
                    dot.planes(word, format) if dot else float_planes(word, format, zero)
                )
            return decoded[index][plane]

        def offset() -> Value:
            assert dot is not None
            return parameter(0) * (parameter(1) - dot.offset(format))

        scale = (lambda: parameter(0)) if operands.has_scales else None
        return WeightGroup(step, scale, offset if dot and operands.has_zeros else None)

    def prefetch(self, panel: Extent, group: Extent, ahead: int, level: int) -> None:
        """Ask for a group's worth of a panel's codes, `ahead` bytes on, and for its parameters."""
        operands, size = self.operands, item_bytes(self.codes.dtype)
        words = operands.group // operands.format.codes_per_word
        start = self.codes.position((panel, group * words, 0))
        for offset in range(0, words * self.width * size, CACHE_LINE):
            self.codes.prefetch(start + (ahead + offset) // size, level)
        for memory in self.parameters:
            at = memory.position((panel, group // (operands.format.block // operands.group), 0))
            memory.prefetch(at + ahead // 4 // item_bytes(memory.dtype), level)

    def accumulate(
        self,
        rows: Sequence[Extent],
        group: Extent,
        weights: Sequence[WeightGroup],
        totals: Sequence[Sequence[Value]],
    ) -> list[list[Value]]:
        """Return `totals[row][panel]` plus the products of one group."""
        if self.operands.dot:
            return self._accumulate_integers(rows, group, weights, totals)
        left, steps = self.operands.left, self.operands.steps
        is_scaled = weights[0].scale is not None
        zero = self.kernel.constant(0, "float32").broadcast(self.width)
        sums = [[zero if is_scaled else total for total in row] for row in totals]
        for step in range(steps):
            right = [panel.step(step) for panel in weights]
            for row, acc in zip(rows, sums, strict=True):
                at = (*unravel(row, left.shape[:-1]), group * steps + step)
                factor = self._evaluator.read(left, at)
                acc[:] = [factor.fma(x, total) for x, total in zip(right, acc, strict=True)]
        for column, panel in enumerate(weights):
            if panel.scale:
                scale = panel.scale()
                for acc, row_totals in zip(sums, totals, strict=True):
                    acc[column] = acc[column].fma(scale, row_totals[column])
        return sums

    def _accumulate_integers(
        self,
        rows: Sequence[Extent],
        group: Extent,
        weights: Sequence[WeightGroup],
        totals: Sequence[Sequence[Value]],
    ) -> list[list[Value]]:
        k, dot, steps, left = self.kernel, self.operands.dot, self.operands.steps, self._quantized
        assert dot is not None and left is not None
        zero = k.constant(0, "int32")
        starts = [zero if weights[0].offset else left.read((r, group, steps + 1)) for r in rows]
        sums = [[k.variable("int32", self.width, start) for _ in weights] for start in starts]
        # A multiply-add on Arm takes one lane of a register, so one load serves several steps.
        together = self.width if k.cpu.has_indexed_lanes and steps % self.width == 0 else 1
        lanes = k.lanes(together)

        def add(first: Extent, count: int) -> None:
            held = {}
            for offset in range(count):
                right = [panel.step(first + offset) for panel in weights]
                for r, (row, acc) in enumerate(zip(rows, sums, strict=True)):
                    if offset % together == 0:
                        held[r] = left.read((row, group, first + offset + lanes.index), lanes)
                    factor = held[r]
                    if together > 1:
                        factor = factor.shuffle([offset % together] * together)
                    for codes, total in zip(right, acc, strict=True):
                        total.set(dot.multiply_add(factor, codes, total.value))

        if len(rows) == 1:
            add(0, steps)
        else:
            # Unrolled whole, LLVM finishes one accumulator before the next, and spills the rest.
            unroll = max(together, _UNROLL)
            with k.loop(k.hidden(steps // unroll)) as iteration:
                add(iteration * unroll, unroll)

        results = [list(row) for row in totals]
        for column, panel in enumerate(weights):
            assert panel.scale is not None
            scale, offset = panel.scale(), panel.offset and panel.offset()
            for row, acc, result in zip(rows, sums, results, strict=True):
                factor = scale * left.read((row, group, steps)).reinterpret("float32")
                result[column] = dot.total(acc[column].value).fma(factor, result[column])
                if offset is not None:
                    share = left.read((row, group, steps + 1)).reinterpret("float32")
                    result[column] = offset.fma(share, result[column])
        return results
