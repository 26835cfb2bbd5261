"""One thread's scalars, in the TIR that TVM can print as both CUDA C and OpenCL C.

A float16 is held as a float32 that was rounded to it, since OpenCL may have no such type.
The functions named `kiln_*` are in `source.preamble`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from tvm import tirx

from ...ir.te import Scalar
from ..emit.values import Operand, Value, Variable, item_bytes

if TYPE_CHECKING:
    from .kernel import ThreadKernel

_C_NAMES = {"llvm.fmuladd": "fma", "llvm.nearbyint": "rint"}


def held_as(dtype: str) -> str:
    return "float32" if dtype == "float16" else dtype


def call(name: str, dtype: str, *arguments: Scalar) -> Scalar:
    return tirx.call_pure_extern(held_as(dtype), name, *arguments)


@dataclass(frozen=True, eq=False)
class ThreadValue(Value):
    @property
    def _divides_inexactly(self) -> bool:
        return cast("ThreadKernel", self.kernel).gpu.api == "opencl"

    def apply(self, node: Any, *others: Operand, dtype: str = "", cycles: float = 0.5) -> Value:
        dtype = dtype or self.dtype

        def build(*operands: Scalar) -> Scalar:
            if node is tirx.Select:  # OpenCL's own wants a condition as wide as the operands
                return call("kiln_select", dtype, *operands)
            result = node(*operands)
            if node is tirx.Div and held_as(dtype) == "float32" and self._divides_inexactly:
                quotient = self.kernel.hold(result, "float32", 1).expr
                result = call("kiln_correct_quotient", dtype, quotient, *operands)
            return call("kiln_to_half", dtype, result) if dtype == "float16" else result

        return super().apply(build, *others, dtype=dtype)

    def intrinsic(self, name: str, *others: Operand, cycles: float = 0.5) -> Value:
        suffix = "" if self.dtype == "float64" else "f"
        function = _C_NAMES.get(name, name.removeprefix("llvm.")) + suffix
        return self.apply(lambda *xs: call(function, self.dtype, *xs), *others)

    def wrapping(self, node: Any, other: Operand) -> Value:
        """In C only unsigned integers wrap, and only those that are not promoted to int."""
        if self.is_float:
            return self.apply(node, other)
        unsigned = "uint64" if item_bytes(self.dtype) == 8 else "uint32"
        return self.apply(
            lambda *xs: tirx.Cast(self.dtype, node(*(tirx.Cast(unsigned, x) for x in xs))), other
        )

    def cast(self, dtype: str) -> Value:
        if dtype == "float16" and self.dtype == "float64":  # two roundings would differ from one
            return self.apply(lambda x: x, dtype=dtype)
        if dtype in (self.dtype, "bool"):
            return super().cast(dtype)
        return self.apply(lambda x: tirx.Cast(held_as(dtype), x), dtype=dtype)

    def reinterpret(self, dtype: str) -> Value:
        if self.dtype == dtype:
            return self
        if self.is_float:
            bits = f"uint{8 * item_bytes(dtype)}"
            expr = call(f"kiln_bits_of_{self.dtype}", bits, self.expr)
            return self.kernel.hold(expr, bits, 1).reinterpret(dtype)
        if dtype.startswith("float"):
            bits = self.cast(f"uint{8 * item_bytes(dtype)}").expr
            return self.kernel.hold(call(f"kiln_{dtype}", dtype, bits), dtype, 1)
        return self.cast(dtype)


@dataclass(frozen=True, eq=False)
class ThreadVariable(Variable):
    def assign(self, expr: Scalar) -> None:
        self.kernel.emit(tirx.BufferStore(self.buffer, expr, [self.slot]))

    @property
    def value(self) -> Value:
        return ThreadValue(self.kernel, tirx.BufferLoad(self.buffer, [self.slot]), self.dtype)
