"""How a microkernel decodes narrow weights, and multiplies them by float or integer activations.

A lane is an output column, so nothing is summed across lanes. Shifting and masking a word of
codes gives its planes, each the right operand of one multiply-add.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ...ir.problems import WeightFormat
from ...targets.cpu import Cpu
from ..emit.bfloat16 import from_bits
from ..emit.values import Value, intrinsic_call, item_bytes, vector_type
from .arithmetic import NARROW_BYTES, SIGNED_BYTES, UNSIGNED_BYTES, WORDS, Table, intrinsics_for

# By vector size. Each picks a float for every lane from one register.
_PERMUTES = {
    ("avx512f", 64): ("llvm.x86.avx512.permvar.sf.512",),
    ("avx2", 32): ("llvm.x86.avx2.permps",),
}


@dataclass(frozen=True)
class IntegerDot:
    """Multiplies unsigned codes by activations that are `operand`, several to an int32 lane."""

    operand: str
    intrinsics: tuple[str, ...]
    wants_signed_codes: bool = False

    @property
    def unit(self) -> int:
        return 4 // item_bytes(self.operand)

    @property
    def accumulates_in_words(self) -> bool:
        """With `pmaddubsw`, a lane is two int16 sums. 16 products of 15 by 127 fit in each."""
        return len(self.intrinsics) == 2

    def offset(self, format: WeightFormat) -> int:
        """Return how much `planes` takes off each code."""
        return 128 if self.wants_signed_codes and format.bits == 8 else 0

    def planes(self, word: Value, format: WeightFormat) -> list[Value]:
        count = format.codes_per_word // self.unit
        if count == 1:
            return [word.apply(tirx.BitwiseXor, 0x80808080) if self.offset(format) else word]
        halves = word.reinterpret("uint16")
        mask = (2**format.bits - 1) * (0x0101 if self.unit == 4 else 1)
        shifted = [halves >> format.bits * i if i else halves for i in range(count)]
        return [(plane & mask).reinterpret("uint32") for plane in shifted]

    def order(self, format: WeightFormat, count: int) -> list[int]:
        """Return the order in which the planes of successive words meet `count` activations."""
        size, planes = format.codes_per_word, format.codes_per_word // self.unit
        starts = (word + plane for word in range(0, count, size) for plane in range(planes))
        return [start + slot * planes for start in starts for slot in range(self.unit)]

    def multiply_add(self, activations: Value, codes: Value, acc: Value) -> Value:
        a = activations.broadcast(acc.width).reinterpret(self.operand)
        is_signed = self.wants_signed_codes or self.operand == "int16"
        b = codes.reinterpret(self.operand if is_signed else "uint8")
        if self.accumulates_in_words:
            products = _call(self.intrinsics[0], "int16", b, a)
            result = acc.reinterpret("int16").apply(tirx.Add, products)
        elif self.operand == "int16":
            result = acc.apply(tirx.Add, _call(self.intrinsics[0], "int32", b, a))
        else:
            result = _call(self.intrinsics[0], "int32", acc, b, a)
        # LLVM would regroup the additions of unrolled steps, and run out of registers.
        return result.reinterpret("float32").intrinsic("llvm.arithmetic.fence").reinterpret("int32")

    def total(self, acc: Value) -> Value:
        if self.accumulates_in_words:
            words = acc.reinterpret("int16")
            acc = _call(self.intrinsics[1], "int32", words, words.like(1).broadcast(words.width))
        return acc.cast("float32")


def integer_dots(cpu: Cpu, format: WeightFormat) -> list[IntegerDot]:
    """Return the ways to multiply by integer activations, quickest first, if that is allowed."""
    if not format.allows_integer_activations or format.bits > 8 or format.codebook:
        return []
    # A pair of products of 8-bit codes could saturate `pmaddubsw`.
    tables: list[tuple[str, Table]]
    tables = [("int8", UNSIGNED_BYTES), ("int8", SIGNED_BYTES), ("int8", NARROW_BYTES)]
    usable = [*(tables if format.bits == 4 else tables[:2]), ("int16", WORDS)]
    cpu = replace(cpu, vector_bytes=cpu.register_bytes)
    return [
        IntegerDot(operand, intrinsics, wants_signed_codes=table is SIGNED_BYTES)
        for operand, table in usable
        if (intrinsics := intrinsics_for(cpu, table))
    ]


def as_float(stored: Value) -> Value:
    """Widen a weight, a scale or a zero point. A uint16 holds a bfloat16."""
    if stored.dtype == "uint16":
        return from_bits(stored)
    return (stored.cast("int32") if stored.dtype == "uint8" else stored).cast("float32")


def float_planes(word: Value, format: WeightFormat, zero: Value | int) -> list[Value]:
    """Return a word's weights in the order of K, as floats that are yet to be scaled."""
    if format.bits > 8:
        return [as_float(word)]
    shifts = range(0, 32, format.bits)
    codes = [((word >> i if i else word) & 2**format.bits - 1).reinterpret("int32") for i in shifts]
    if format.codebook:
        return [_looked_up(format.codebook, code) for code in codes]
    return [code.cast("float32") - zero for code in codes]


def _looked_up(table: Sequence[float], code: Value) -> Value:
    k, permute = code.kernel, intrinsics_for(code.kernel.cpu, _PERMUTES)
    if permute and len(table) == code.width:
        entries = tirx.Shuffle([tirx.const(x, "float32") for x in table], list(range(len(table))))
        return _call(permute[0], "float32", Value(k, entries, "float32", code.width), code)
    if len(table) == 1:
        return k.constant(table[0], "float32")
    half = len(table) // 2
    is_low = (code & half).equals(0)
    return is_low.select(_looked_up(table[:half], code), _looked_up(table[half:], code))


def _call(name: str, dtype: str, *operands: Value) -> Value:
    """A vector of several registers takes a call for each."""
    k = operands[0].kernel
    count, results = k.cpu.vector_bytes // k.cpu.register_bytes, []
    width = k.width(dtype) // count
    for i in range(count):
        lanes = (range(i * x.width // count, (i + 1) * x.width // count) for x in operands)
        parts = map(Value.shuffle, operands, lanes) if count > 1 else operands
        expr = intrinsic_call(name, vector_type(dtype, width), [x.expr for x in parts])
        results.append(k.hold(expr, dtype, width))
    return results[0].shuffle(range(count * width), *results[1:]) if count > 1 else results[0]
