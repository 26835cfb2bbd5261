"""Emits what one thread of a GPU kernel does, as a TIR function."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from tvm import ir, tirx

from ...ir import symbolic
from ...ir.problems import Grid
from ...ir.symbolic import Atom, Expr, Extent, Symbol, as_atom, at_most
from ...ir.te import Scalar, int64, polynomial
from ...targets.gpu import Gpu
from ..emit.kernel import SCALAR, Kernel, Lanes, sequence
from ..emit.values import Value, Variable, item_bytes, vector_type
from .values import ThreadValue, ThreadVariable, call, held_as

# A loop of up to this many iterations is unrolled, so that its loads are all in flight together.
_UNROLLED_ITERATIONS = 8
_INT32_MAX = 2**31 - 1


class ThreadKernel(Kernel):
    """A function with the parameters that `Grid` describes. Each value is a scalar.

    A GPU's integers have 32 bits, so an index that provably fits is computed in that many.
    """

    has_vectors = False  # so the device's own math library is as quick as any

    def __init__(self, gpu: Gpu, symbols: Sequence[Symbol], blocks: Extent, threads: int) -> None:
        super().__init__(gpu.host, ())
        self._declarations.clear()
        self.gpu, self.threads, self.task_count = gpu, threads, blocks
        self.shared_bytes = 0
        self.reads: dict[int, tuple[Scalar, Any]] = {}  # by position: the pointer and its buffer
        self.writes: dict[int, tuple[Scalar, Any]] = {}
        self.needed_dtypes: set[str] = set()
        self.loaded: ChainMap[object, list[Value]] = ChainMap()  # the quads usable in this block
        self._extents = {s: tirx.Var(f"extent{i}", "int64") for i, s in enumerate(symbols)}
        self._used_symbols: set[Symbol] = set()
        self._scalars.update(self._extents)
        self._reaches: dict[Symbol, float] = {}
        self._axes: list[tuple[Scalar, str, int]] = []
        self.block = self._axis("blockIdx.x", blocks)
        self.thread = self._axis("threadIdx.x", threads)

    @property
    def is_outermost(self) -> bool:
        """Whether this is outside every loop and branch, so that all threads get here once."""
        return len(self.loaded.maps) == 1

    def grid(self) -> Grid:
        reads = tuple(position for position in self.reads if position not in self.writes)
        symbols = tuple(symbol for symbol in self._extents if symbol in self._used_symbols)
        return Grid(self.threads, reads, tuple(self.writes), symbols)

    def function(self) -> Any:
        grid, known = self.grid(), {**self.reads, **self.writes}
        used = [known[position] for position in (*grid.reads, *grid.writes)]
        buffers = [tirx.DeclBuffer(buffer, data=pointer) for pointer, buffer in used]
        body = sequence([*buffers, *self._declarations, *self._statements])
        for variable, tag, count in self._axes:
            axis = tirx.IterVar(ir.Range(0, count), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", tirx.const(count, "int32"), body)
        pointers = [pointer for pointer, _ in used]
        return tirx.PrimFunc([*pointers, *(self._extents[s] for s in grid.symbols)], body)

    def barrier(self, also_global: bool = False) -> None:
        """Wait for the block's threads, and see what they wrote."""
        name = "kiln_global_barrier" if also_global else "kiln_barrier"
        self.emit(tirx.Evaluate(tirx.call_extern("int32", name)))

    # Values

    def constant(self, value: float, dtype: str) -> Value:
        self.needed_dtypes.add(dtype)
        if not dtype.startswith("float"):
            return ThreadValue(self, tirx.const(int(value), dtype), dtype)
        # By its bits, since TVM prints too few digits.
        with np.errstate(over="ignore"):
            number = np.array(value, dtype).astype(held_as(dtype))
        bits = number.view(f"int{8 * number.itemsize}")
        literal = tirx.const(int(bits), bits.dtype.name)
        return ThreadValue(self, call(f"kiln_{held_as(dtype)}", dtype, literal), dtype)

    def variable(
        self, dtype: str, width: int = 1, initial: Value | float | None = None
    ) -> Variable:
        self.needed_dtypes.add(dtype)
        array = self._allocate(held_as(dtype), 1, "local")
        variable = ThreadVariable(self, array, tirx.const(0, "int32"), dtype, 1)
        if initial is not None:
            variable.set(initial)
        return variable

    def hold(self, expr: Scalar, dtype: str, width: int, cycles: float = 0.5) -> Value:
        self.needed_dtypes.add(dtype)
        variable = tirx.Var(self._name("v"), vector_type(held_as(dtype), width))
        self.emit(tirx.Bind(variable, expr))
        return ThreadValue(self, variable, dtype, width)

    # Memory

    def parameter(self, dtype: str) -> tuple[Scalar, Any]:
        """Return a new pointer to device memory, and its buffer."""
        pointer = tirx.Var(self._name("p"), ir.PointerType(ir.PrimType(dtype), "global"))
        return pointer, tirx.decl_buffer((int64(2**62),), dtype, self._name("b"), layout=None)

    def shared_buffer(self, dtype: str, count: int) -> Any:
        self.shared_bytes += symbolic.estimate(symbolic.round_up(count * item_bytes(dtype), 16))
        return self._allocate(dtype, count, "shared")

    # Indices

    def index(self, value: Extent) -> Scalar:
        if value not in self._indices:
            self._indices[value] = _as("int64", self._natural(value))
        return self._indices[value]

    def index_value(self, value: Extent, lanes: Lanes = SCALAR) -> Value:
        return ThreadValue(self, self.index(value), "int64")

    def _named(self, value: Expr | Value, last: Extent | None, signed: bool) -> Extent:
        symbol, result = self._symbol("n", last, signed)
        reach = math.inf if isinstance(value, Value) else self._reach(value)
        if last is not None and not signed:
            reach = min(reach, self._reach(last))
        dtype = "int32" if reach <= _INT32_MAX else "int64"
        expr = value.expr if isinstance(value, Value) else self._natural(value)
        self._scalars[symbol] = self.hold(_as(dtype, expr), dtype, 1).expr
        self._reaches[symbol] = reach
        return result

    def less(self, a: Extent, b: Extent, lanes: Lanes = SCALAR) -> Value | bool:
        if at_most(a + 1, b) or at_most(b, a):
            return not at_most(b, a)
        difference = self._natural(a - b)
        return self.hold(tirx.LT(difference, tirx.const(0, difference.ty.dtype)), "bool", 1)

    # Control flow

    @contextmanager
    def below(self, index: Extent, count: Extent) -> Iterator[Extent]:
        """Go on only if `index`, which is not negative, is less than `count`."""
        is_below = self.less(index, count)
        with self.when(is_below):
            yield index if is_below is True else self.let(index, count - 1)

    @contextmanager
    def rolled_loop(self, count: Extent) -> Iterator[Extent]:
        """Loop over a body that is too long to be worth unrolling."""
        if count == 1:
            yield 0
            return
        with self._loop(int64(0), self.index(count), count - 1, _UNROLLED_ITERATIONS + 1) as index:
            yield index

    @contextmanager
    def shared_out(self, count: Extent, part: Extent, parts: int) -> Iterator[Extent]:
        """Loop over the indices below `count` that leave `part` when divided by `parts`."""
        with (
            self.loop(symbolic.ceil_div(count, parts)) as i,
            self.below(i * parts + part, count) as at,
        ):
            yield at

    @contextmanager
    def _loop(self, start: Scalar, length: Scalar, last: Extent, trips: int) -> Iterator[Expr]:
        symbol, index = self._symbol("i", last)
        dtype = "int32" if self._reach(last) < _INT32_MAX else "int64"
        variable = self._scalars[symbol] = tirx.Var(symbol.name[1:], dtype)
        with self._block() as body:
            yield index
        is_short = isinstance(last, int) and trips <= _UNROLLED_ITERATIONS
        kind = tirx.ForKind.UNROLLED if is_short else tirx.ForKind.SERIAL
        self.emit(tirx.For(variable, _as(dtype, start), _as(dtype, length), kind, sequence(body)))

    @contextmanager
    def _block(self, repeats: float = 1) -> Iterator[list[Any]]:
        self.loaded = self.loaded.new_child()
        with super()._block(repeats) as statements:
            yield statements
        self.loaded = self.loaded.parents

    def _axis(self, tag: str, count: Extent) -> Extent:
        variable = tirx.Var(tag.partition("I")[0], "int32")
        extent = count if isinstance(count, int) and count else _INT32_MAX
        self._axes.append((variable, tag, extent))
        symbol, index = self._symbol("t", count - 1)
        self._scalars[symbol] = variable
        self._reaches[symbol] = min(self._reach(count), _INT32_MAX)
        return 0 if count == 1 else index

    def _allocate(self, dtype: str, count: int, scope: str) -> Any:
        alignment = 16 if scope == "shared" else item_bytes(dtype)
        buffer = tirx.decl_buffer(
            (count,), dtype, self._name(scope), scope=scope, data_alignment=alignment, layout=None
        )
        self._declarations.append(tirx.AllocBuffer(buffer))
        return buffer

    def _reach(self, value: Extent) -> float:
        """Return a bound on the magnitude of an index, and of every step of its computation."""
        return sum(
            abs(coefficient) * math.prod(max(self._atom_reach(atom), 1) for atom in monomial)
            for monomial, coefficient in symbolic.terms(value)
        )

    def _atom_reach(self, atom: Atom) -> float:
        if isinstance(atom, Symbol):
            if atom not in self._reaches and atom.last is not None and not atom.signed:
                self._reaches[atom] = self._reach(atom.last)
            return self._reaches.get(atom, math.inf)
        left, right = self._reach(atom.left), self._reach(atom.right)
        if atom.function == "div" and isinstance(atom.right, int) and left < math.inf:
            return left // max(abs(atom.right), 1) + 1
        return {"div": left, "mod": right}.get(atom.function, max(left, right))

    def _natural(self, value: Extent) -> Scalar:
        """Return an index as an int32 if it fits, and otherwise as an int64."""
        dtype = "int32" if self._reach(value) <= _INT32_MAX else "int64"
        if atom := as_atom(value):
            return _as(dtype, self._atom(atom))
        return polynomial(
            value, lambda atom: _as(dtype, self._atom(atom)), lambda n: _as(dtype, int64(n))
        )

    def _atom(self, atom: Atom) -> Scalar:
        if isinstance(atom, Symbol):
            self._used_symbols.add(atom)
            return self._scalars[atom]
        is_narrow = max(self._reach(atom.left), self._reach(atom.right)) <= _INT32_MAX
        if not is_narrow or (atom.function in ("div", "mod") and not at_most(0, atom.left)):
            return super()._atom(atom)
        left, right = self._natural(atom.left), self._natural(atom.right)
        if atom.function in ("min", "max"):
            return (tirx.Min if atom.function == "min" else tirx.Max)(left, right)
        divide = tirx.Div if atom.function == "div" else tirx.Mod
        return _as("int32", divide(_as("uint32", left), _as("uint32", right)))


def _as(dtype: str, expr: Scalar) -> Scalar:
    if str(expr.ty.dtype) == dtype:
        return expr
    if isinstance(expr, tirx.IntImm) and 0 <= expr.value <= _INT32_MAX:
        return tirx.IntImm(dtype, expr.value)
    return tirx.Cast(dtype, expr)
