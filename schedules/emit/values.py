"""Scalars and vectors inside a kernel, with arithmetic that emits TIR exactly as written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from tvm import ir, tirx
from tvm.target.codegen import llvm_lookup_intrinsic_id

from ...ir.te import Scalar

if TYPE_CHECKING:
    from .kernel import Kernel


@cache
def vector_type(dtype: str, width: int) -> Any:
    return ir.PrimType(dtype if width == 1 else f"{dtype}x{width}")


@cache
def item_bytes(dtype: str) -> int:
    return 16 if dtype == "int128" else np.dtype(dtype).itemsize


@cache
def _intrinsic_id(name: str) -> Scalar:
    return tirx.const(llvm_lookup_intrinsic_id(name), "uint32")


def intrinsic_call(
    name: str, result: Any, arguments: Sequence[Scalar], pure: bool = True
) -> Scalar:
    call = "tirx.call_llvm_pure_intrin" if pure else "tirx.call_llvm_intrin"
    return ir.Call(call, [_intrinsic_id(name), *arguments], ret_ty=result)


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar or a vector. A scalar, or a Python number, broadcasts against a vector."""

    kernel: Kernel
    expr: Scalar
    dtype: str
    width: int = 1

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def broadcast(self, width: int) -> Value:
        if width == self.width:
            return self
        assert self.width == 1
        return Value(self.kernel, tirx.Broadcast(self.expr, width), self.dtype, width)

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else self.kernel.constant(other, self.dtype)

    def apply(self, node: Any, *others: Operand, dtype: str = "", cycles: float = 0.5) -> Value:
        """Build `node` on this value and others, all at the widest of their widths."""
        operands = [self, *map(self.like, others)]
        width = max(operand.width for operand in operands)
        expr = node(*(operand.broadcast(width).expr for operand in operands))
        return self.kernel.hold(expr, dtype or self.dtype, width, cycles)

    def intrinsic(self, name: str, *others: Operand, cycles: float = 0.5) -> Value:
        """Call an LLVM intrinsic whose result has the type of its first argument."""
        return self.apply(lambda *xs: intrinsic_call(name, xs[0].ty, xs), *others, cycles=cycles)

    def wrapping(self, node: Any, other: Operand) -> Value:
        """Integers wrap, as in NumPy. TVM tells LLVM that they cannot at 32 bits and up."""
        if self.is_float or item_bytes(self.dtype) < 4:
            return self.apply(node, other)
        # In twice the bits nothing overflows, and LLVM narrows the operation again.
        signed, wide = self.dtype.removeprefix("u"), f"int{16 * item_bytes(self.dtype)}"

        def widened(x: Scalar, width: int) -> Scalar:
            if signed != self.dtype:
                x = tirx.Cast(vector_type(signed, width), x)
            return tirx.Cast(vector_type(wide, width), x)

        def build(a: Scalar, b: Scalar) -> Scalar:
            return tirx.Cast(a.ty, node(widened(a, width), widened(b, width)))

        width = max(self.width, self.like(other).width)
        return self.apply(build, other)

    def __add__(self, other: Operand) -> Value:
        return self.wrapping(tirx.Add, other)

    def __sub__(self, other: Operand) -> Value:
        return self.wrapping(tirx.Sub, other)

    def __mul__(self, other: Operand) -> Value:
        return self.wrapping(tirx.Mul, other)

    def __truediv__(self, other: Operand) -> Value:
        return self.apply(tirx.Div, other, cycles=4)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __lt__(self, other: Operand) -> Value:
        return self.apply(tirx.LT, other, dtype="bool")

    def __gt__(self, other: Operand) -> Value:
        return self.apply(tirx.GT, other, dtype="bool")

    def equals(self, other: Operand) -> Value:
        if self.dtype == "bool":  # TVM would compare them as floats, which LLVM rejects
            either, both = self | other, self & other
            return both | ~either
        return self.apply(tirx.EQ, other, dtype="bool")

    def __and__(self, other: Operand) -> Value:
        return self.apply(tirx.And if self.dtype == "bool" else tirx.BitwiseAnd, other)

    def __or__(self, other: Operand) -> Value:
        return self.apply(tirx.Or if self.dtype == "bool" else tirx.BitwiseOr, other)

    def __invert__(self) -> Value:
        return self.apply(tirx.Not if self.dtype == "bool" else tirx.BitwiseNot)

    def __lshift__(self, other: Operand) -> Value:
        return self.apply(tirx.LShift, other)

    def __rshift__(self, other: Operand) -> Value:
        return self.apply(tirx.RShift, other)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """Return `self * factor + addend`, in one rounding where the CPU can."""
        if not self.is_float:
            return self * factor + addend
        return self.intrinsic("llvm.fmuladd", factor, addend)

    def select(self, chosen: Operand, otherwise: Operand) -> Value:
        """Use this bool to choose. At least one of the two must be a `Value`."""
        typed = chosen if isinstance(chosen, Value) else otherwise
        assert isinstance(typed, Value)
        return self.apply(tirx.Select, typed.like(chosen), typed.like(otherwise), dtype=typed.dtype)

    def clamp(self, low: float, high: float) -> Value:
        """A NaN stays."""
        raised = (self < low).select(low, self)
        return (raised > high).select(high, raised)

    def cast(self, dtype: str) -> Value:
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return ~self.equals(0)
        if self.is_float and "int" in dtype and self._avoids_truncation:
            return self._rounded_to(dtype)
        return self.apply(lambda x: tirx.Cast(vector_type(dtype, self.width), x), dtype=dtype)

    def truncated(self) -> Value:
        if not self._avoids_truncation:
            return self.intrinsic("llvm.trunc")
        return self.intrinsic("llvm.fabs").intrinsic("llvm.floor").intrinsic("llvm.copysign", self)

    @property
    def _avoids_truncation(self) -> bool:
        return self.width > 1 and not self.kernel.cpu.can_truncate_vectors

    def _rounded_to(self, dtype: str) -> Value:
        """Convert to integers by an instruction that rounds, having made each float whole."""
        if dtype == "uint64":  # `lrint` is signed
            return pack([self.lane(lane).cast(dtype) for lane in range(self.width)])
        signed = "int32" if np.can_cast(dtype, "int32") else "int64"
        whole = (self.cast("float32") if self.dtype == "float16" else self).truncated()
        result = vector_type(signed, self.width)
        rounded = whole.apply(lambda x: intrinsic_call("llvm.lrint", result, [x]), dtype=signed)
        return rounded.cast(dtype)

    def reinterpret(self, dtype: str) -> Value:
        width = self.width * item_bytes(self.dtype) // item_bytes(dtype)
        expr = ir.Call("tirx.reinterpret", [self.expr], ret_ty=vector_type(dtype, width))
        return Value(self.kernel, expr, dtype, width)

    def shuffle(self, lanes: Sequence[int], *others: Value) -> Value:
        """Pick lanes from this vector and the others, counted as if they were joined."""
        sources, repeats = [self, *others], len(set(lanes)) < len(lanes)
        # LLVM never ends if arithmetic meets a shuffle that repeats bytes of an AVX-512 register.
        if repeats:
            sources = [value._fenced() for value in sources]
        expr = tirx.Shuffle([value.expr for value in sources], list(lanes))
        result = self.kernel.hold(expr, self.dtype, len(lanes))
        return result._fenced() if repeats else result

    def _fenced(self) -> Value:
        """Keep LLVM from moving work across whole AVX-512 registers of bytes. It costs nothing."""
        is_bytes = self.dtype in ("int8", "uint8") and self.width % 64 == 0
        if not is_bytes or "avx512bw" not in self.kernel.cpu.features:
            return self
        floats = self.reinterpret("float32")
        return floats.intrinsic("llvm.arithmetic.fence", cycles=0).reinterpret(self.dtype)

    def lane(self, index: int) -> Value:
        return self if self.width == 1 else self.shuffle([index])

    def resized(self, width: int) -> Value:
        """Cut a vector short, or repeat its last lane."""
        if self.width in (1, width):
            return self.broadcast(width)
        copies = [self] * ((width - 1) // self.width)  # TVM wants no fewer lanes in than out
        return self.shuffle([min(index, self.width - 1) for index in range(width)], *copies)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all the lanes, of which there must be a power of two, into a scalar."""
        result = self
        while half := result.width // 2:
            result = combine(result.shuffle(range(half)), result.shuffle(range(half, 2 * half)))
        return result

    def any(self) -> Value:
        if self.width == 1:
            return self
        expr = intrinsic_call("llvm.vector.reduce.or", "bool", [self.expr])
        return self.kernel.hold(expr, "bool", 1)


Operand: TypeAlias = Value | int | float


def pack(scalars: Sequence[Value]) -> Value:
    first, *rest = scalars
    return first.shuffle(range(len(scalars)), *rest) if rest else first


@dataclass(frozen=True, eq=False)
class Variable:
    """A value that changes. LLVM keeps it in a register."""

    kernel: Kernel
    buffer: Any
    slot: Scalar
    dtype: str
    width: int

    def set(self, value: Operand) -> None:
        if not isinstance(value, Value):
            value = self.kernel.constant(value, self.dtype)
        assert value.dtype == self.dtype, f"{value.dtype} stored in a {self.dtype} variable"
        self.assign(value.broadcast(self.width).expr)

    def assign(self, expr: Scalar) -> None:
        if self.dtype == "bool":
            expr = tirx.Cast(vector_type("uint8", self.width), expr)
        self.kernel.emit(tirx.BufferStore(self.buffer, expr, [self.slot]))

    @property
    def value(self) -> Value:
        """The variable as it is wherever this is used, not as it is now."""
        expr = tirx.BufferLoad(self.buffer, [self.slot])
        if self.dtype == "bool":
            expr = tirx.Cast(vector_type("bool", self.width), expr)
        return Value(self.kernel, expr, self.dtype, self.width)
