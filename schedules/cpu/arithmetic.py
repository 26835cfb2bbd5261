"""The microkernel's multiply-add: floats one by one, or narrower numbers several to a lane."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from tvm import te, tirx

from ...ir.problems import Convolution, Matmul
from ...ir.symbolic import Extent, ceil_div, estimate, product, round_up
from ...ir.te import Scalar, TensorRef, to_tir
from ...targets.cpu import Cpu
from ..emit.kernel import Kernel, Lanes
from ..emit.values import Value, intrinsic_call, item_bytes, vector_type
from .llvm import call_on_bfloat16_pairs

# Intrinsics by the CPU's feature and vector size.
Table: TypeAlias = Mapping[tuple[str, int], tuple[str, ...]]

# These two sum four products of bytes into a lane.
UNSIGNED_BYTES = {
    ("avx512vnni", 64): ("llvm.x86.avx512.vpdpbusd.512",),
    ("avx512vnni", 32): ("llvm.x86.avx512.vpdpbusd.256",),
    ("avxvnni", 32): ("llvm.x86.avx512.vpdpbusd.256",),
}
SIGNED_BYTES = {("dotprod", 16): ("llvm.aarch64.neon.sdot",)}
# Two rows of eight bytes by two columns, into four lanes.
BYTE_MATRICES = {("i8mm", 16): ("llvm.aarch64.neon.smmla",)}
# Two products of bfloat16 into a float32.
BFLOAT16_PAIRS = {
    ("avx512bf16", 64): ("llvm.x86.avx512bf16.dpbf16ps.512",),
    ("bf16", 16): ("llvm.aarch64.neon.bfdot.v4f32.v8bf16",),
}
# Matrices of `AMX_SIDE` rows, each of as many steps.
AMX_BYTES = {("amx-int8", 64): ("llvm.x86.tdpbusd",)}
AMX_BFLOAT16 = {("amx-bf16", 64): ("llvm.x86.tdpbf16ps",)}
AMX_SIDE = 16
# Two products of 16-bit words.
WORDS = {
    ("avx512bw", 64): ("llvm.x86.avx512.pmaddw.d.512",),
    ("avx2", 32): ("llvm.x86.avx2.pmadd.wd",),
    ("sse2", 16): ("llvm.x86.sse2.pmadd.wd",),
}
# Two products of bytes into a word, then two words into a lane. The first step saturates, so this
# is exact only for narrow weights.
NARROW_BYTES = {
    ("avx512bw", 64): ("llvm.x86.avx512.pmaddubs.w.512", *WORDS["avx512bw", 64]),
    ("avx2", 32): ("llvm.x86.avx2.pmadd.ub.sw", *WORDS["avx2", 32]),
    ("ssse3", 16): ("llvm.x86.ssse3.pmadd.ub.sw.128", *WORDS["sse2", 16]),
}


# Fewer weights than this add little to a library as words, which need no widening.
_MIN_WEIGHTS_AS_BYTES = 1 << 15
# With fewer rows, columns or steps, AMX's matrices are so empty that vectors are as quick.
_MIN_AMX_SIZES = (8, 12, 8)


@dataclass(frozen=True)
class Arithmetic:
    """Each step along K takes `unit` elements of the left operand, stored as `operand`.

    Words have their zero point taken off beforehand. Bytes cannot, so the last row of each panel
    holds the sums of its columns, and the zero point's share is taken off the result.
    """

    dtype: str  # of the accumulators
    operand: str
    intrinsics: tuple[str, ...] = ()  # with none, the same is computed from plain operations

    @property
    def unit(self) -> int:
        return item_bytes(self.dtype) // item_bytes(self.operand)

    @property
    def is_bytes(self) -> bool:
        return self.unit == 4

    @property
    def is_one_instruction(self) -> bool:
        return self.is_bytes and len(self.intrinsics) == 1

    @property
    def is_matrix(self) -> bool:
        return self.intrinsics in BYTE_MATRICES.values()

    @property
    def is_amx(self) -> bool:
        return self.intrinsics in (*AMX_BYTES.values(), *AMX_BFLOAT16.values())

    @property
    def steps_at_once(self) -> int:
        """Each range of K is padded to a multiple of this many steps."""
        return 2 if self.is_matrix else 1

    @property
    def granule(self) -> int:
        """How many elements of the left operand are read together."""
        return self.unit * self.steps_at_once

    def spare_registers(self, cpu: Cpu) -> int:
        """Return how many registers a multiply-add needs for itself."""
        if self.dtype.startswith("float"):
            return int(not cpu.has_fma)
        return 0 if self.is_one_instruction else max(len(self.intrinsics), 1)

    def __str__(self) -> str:
        if self.is_matrix:
            return " int8 mmla"
        if self.is_amx:
            return f" {self.operand} amx"
        return "" if self.dtype == self.operand == "float32" else f" {self.operand}"

    def steps(self, length: Extent) -> Extent:
        return ceil_div(length, self.granule) * self.steps_at_once

    def panel_k_size(self, k_ranges: int, length: Extent) -> Extent:
        steps, column_sums = k_ranges * self.steps(length), 1 if self.is_bytes else 0
        return round_up(steps, AMX_SIDE if self.is_amx else 1) + column_sums

    def left(self, x: TensorRef, zero: TensorRef | None, whole_steps: bool = False) -> TensorRef:
        """Return the left operand as tiles read it, with its last axis padded if that is asked."""
        length = self.steps(x.shape[-1]) * self.unit if whole_steps else x.shape[-1]
        if zero is None or (x.dtype == self.operand and length == x.shape[-1]):
            return x

        def element(*at: Scalar) -> Scalar:
            last = at[-1] if length == x.shape[-1] else tirx.min(at[-1], to_tir(x.shape[-1] - 1))
            value = x.tensor(*at[:-1], last)
            origin = tirx.const(self.origin, "int32") if self.is_bytes else zero.tensor()
            wide = "int32" if self.operand == "int32" else "int16"
            return tirx.Sub(value.astype(wide), origin.astype(wide)).astype(self.operand)

        return TensorRef(te.compute([*map(to_tir, (*x.shape[:-1], length))], element))

    def right(self, b: TensorRef) -> TensorRef:
        """Return a right operand of integers that is not constant with a step in each element."""
        if self.dtype != "int32" or b.dtype == "int32":
            return b
        (*batch, length, columns), bits = b.shape, 32 // self.unit

        def element(*at: Scalar) -> Scalar:
            def part(i: int) -> Scalar:
                row, zero = at[-2] * self.unit + i, tirx.const(0, "uint32")
                value = b.tensor(*at[:-2], row, at[-1]).astype("int32").astype("uint32")
                kept = tirx.BitwiseAnd(value, tirx.const(2**bits - 1, "uint32"))
                shifted = tirx.LShift(kept, tirx.const(i * bits, "uint32"))
                is_whole = i == 0 or length % self.unit == 0
                return (
                    shifted if is_whole else tirx.if_then_else(row < to_tir(length), shifted, zero)
                )

            return reduce(tirx.BitwiseOr, map(part, range(self.unit))).astype("int32")

        return TensorRef(te.compute([*map(to_tir, (*batch, self.steps(length), columns))], element))

    @property
    def origin(self) -> int:
        """The uint8 that is stored as 0 in a byte operand."""
        return 128 if self.operand == "int8" else 0

    def read(self, kernel: Kernel, read: Callable[[Extent, Lanes], Value], step: Extent) -> Value:
        """Read one step's elements of the left operand as a scalar, or a vector of steps."""
        steps = kernel.lanes_of(step)
        lanes = kernel.lanes(self.unit * steps.width)
        value = read((step - steps.index) * self.unit + lanes.index, lanes).broadcast(lanes.width)
        return value.reinterpret(self.dtype) if self.unit > 1 else value

    def multiply_add(self, left: Value, right: Value, acc: Value) -> Value:
        if self.operand == "bfloat16":
            return call_on_bfloat16_pairs(self.intrinsics[0], acc, right, left)
        if acc.is_float:
            return left.fma(right, acc)
        result = self._integer_multiply_add(left, right, acc)
        if self.dtype != "int32":
            return result
        # LLVM would regroup the additions of unrolled steps, and run out of registers.
        return result.reinterpret("float32").intrinsic("llvm.arithmetic.fence").reinterpret("int32")

    def _integer_multiply_add(self, left: Value, right: Value, acc: Value) -> Value:
        if self.unit == 1:
            return left.fma(right, acc)
        a = left.broadcast(right.width).reinterpret(self.operand)
        b = right.reinterpret(self.operand.removeprefix("u"))
        if not self.intrinsics:
            products = a.cast(self.dtype) * b.cast(self.dtype)
            parts = [products.shuffle(range(i, a.width, self.unit)) for i in range(self.unit)]
            return sum(parts, acc)
        k, (name, *others) = acc.kernel, self.intrinsics

        def call(name: str, dtype: str, *operands: Value) -> Value:
            width = acc.width * 4 // item_bytes(dtype)
            expr = intrinsic_call(name, vector_type(dtype, width), [x.expr for x in operands])
            return k.hold(expr, dtype, width)

        if self.is_one_instruction:
            # `sdot` can take a lane only of its last operand, and the unsigned bytes go first.
            return call(name, "int32", acc, *((b, a) if self.operand == "int8" else (a, b)))
        if others:
            a = call(name, "int16", a, b)
            b, name = a.like(1).broadcast(a.width), others[0]
        return acc + call(name, "int32", a, b)

    def rows(self, weights: NDArray[Any]) -> NDArray[Any]:
        """Make `[..., K ranges, length, n]` into the `[..., panel K, n]` that tiles read."""
        *batch, _, length, n = weights.shape
        if self.unit == 1:
            return weights.reshape(*batch, -1, n).astype(self.dtype, copy=False)
        padding = [(0, 0)] * (weights.ndim - 2) + [(0, -length % self.granule), (0, 0)]
        narrow = np.pad(weights.astype(self.operand.removeprefix("u")), padding)
        units = narrow.reshape(*batch, -1, self.unit, n).swapaxes(-1, -2)
        rows = np.ascontiguousarray(units).view(self.dtype)[..., 0]
        if self.is_matrix:  # two steps of four columns become two vectors, of two columns each
            pairs = _whole_vectors(rows, 4).reshape(*batch, rows.shape[-2] // 2, 2, -1, 2, 2)
            rows = np.einsum("...svhc->...hvcs", pairs).reshape(*rows.shape[:-1], -1)
        if self.operand == "float16":  # a step of eight columns becomes a vector for each of its k
            halves = _whole_vectors(rows, 8).view("float16").reshape(*rows.shape[:-1], -1, 8, 2)
            rows = halves.swapaxes(-1, -2).reshape(*rows.shape[:-1], -1).copy().view(self.dtype)
        if self.is_amx:
            rows = _whole_vectors(rows.swapaxes(-1, -2), AMX_SIDE).swapaxes(-1, -2)
        if self.is_bytes:
            totals = weights.sum((-3, -2), self.dtype)[..., None, :]
            rows = np.concatenate([rows, _whole_vectors(totals, rows.shape[-1])], -2)
        return rows

    def stored_dtype(self, weights: Extent) -> str:
        """Return the dtype of a constant's panels. Pairs of words may stay pairs of bytes."""
        is_large = isinstance(weights, int) and weights >= _MIN_WEIGHTS_AS_BYTES
        return "int16" if self.dtype == "int32" and self.unit == 2 and is_large else self.dtype

    def narrowed(self, rows: NDArray[Any], dtype: str) -> NDArray[Any]:
        if self.unit == 1 or dtype == self.dtype:
            return rows.astype(dtype, copy=False)
        return np.ascontiguousarray(rows).view(self.operand).astype(np.int8).view(dtype)

    def widened(self, stored: Value) -> Value:
        if self.unit == 1 or stored.dtype == self.dtype:
            return stored.cast(self.dtype)
        return stored.reinterpret("int8").cast(self.operand).reinterpret(self.dtype)


def _whole_vectors(rows: NDArray[Any], columns: int) -> NDArray[Any]:
    padding = [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % columns)]
    return np.ascontiguousarray(np.pad(rows, padding))


FLOAT32 = Arithmetic("float32", "float32")


def arithmetics(cpu: Cpu, problem: Matmul | Convolution) -> list[Arithmetic]:
    """Return the ways to multiply and accumulate a problem, quickest first."""
    given = str((problem.a if isinstance(problem, Matmul) else problem.x).tensor.dtype)
    if given == "bfloat16":
        halves = (AMX_BFLOAT16, BFLOAT16_PAIRS) if _fills_amx(problem, 2) else (BFLOAT16_PAIRS,)
        usable = (intrinsics_for(cpu, table) for table in halves)
        return [Arithmetic("float32", given, intrinsics) for intrinsics in usable if intrinsics]
    if given == "float16":
        return [Arithmetic("float32", given)] if "fullfp16" in cpu.features else []
    if problem.zero is None:
        dtype = problem.result.dtype
        return [Arithmetic(dtype, dtype)] if item_bytes(dtype) >= 4 else []
    tables: list[tuple[str, Table]]
    tables = [("uint8", UNSIGNED_BYTES), ("int8", SIGNED_BYTES)]
    if estimate(product(problem.result.shape[:-1])) > 1:  # a lone row would fill half a matrix
        tables.insert(0, ("int8", BYTE_MATRICES))
    if _fills_amx(problem, 4):
        tables.insert(0, ("uint8", AMX_BYTES))
    if problem.is_narrow:
        tables.append(("uint8", NARROW_BYTES))
    tables.append(("int16", WORDS))
    found = [
        Arithmetic("int32", operand, intrinsics)
        for operand, table in tables
        if (intrinsics := intrinsics_for(cpu, table)) is not None
    ]
    return [*found, Arithmetic("int32", "int32")]


def _fills_amx(problem: Matmul | Convolution, unit: int) -> bool:
    *rows, columns = problem.result.shape
    if isinstance(problem, Matmul):
        k_size = problem.a.shape[-1]
        rows = rows if product(problem.b.shape[:-2]) == 1 else rows[-1:]
    else:
        k_size, columns = product(problem.weight.shape[1:]), columns // problem.groups
        channels = estimate(problem.weight.shape[-1])
        if channels % unit or channels < AMX_SIDE:  # packing each tap would take too long
            return False
    sizes = (estimate(product(rows)), estimate(columns), estimate(k_size) // unit)
    return all(size >= least for size, least in zip(sizes, _MIN_AMX_SIZES, strict=True))


def intrinsics_for(cpu: Cpu, table: Table) -> tuple[str, ...] | None:
    has_short_forms = cpu.vector_bytes == 64 or "avx512vl" in cpu.features
    usable = (name for name in cpu.features if has_short_forms or not name.startswith("avx512"))
    keys = ((feature, cpu.vector_bytes) for feature in usable)
    return next((table[key] for key in keys if key in table), None)
