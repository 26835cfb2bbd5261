"""Emits one kernel as a TIR function: loops, branches, indices and vector lanes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import count, zip_longest
from typing import TYPE_CHECKING, Any, TypeAlias

from tvm import ir, tirx

from ...ir import symbolic
from ...ir.symbolic import Atom, Expr, Extent, Symbol, at_most, estimate
from ...ir.te import DRAW, Scalar, int64, polynomial
from ...targets.cpu import Cpu
from .values import Value, Variable, intrinsic_call, item_bytes, pack, vector_type

if TYPE_CHECKING:
    from .subroutines import Subroutine

Condition: TypeAlias = Value | bool

CACHE_LINE = 64
# Enough dependency chains to keep two four-cycle units nearly busy, within sixteen registers.
_INTERLEAVED = 4
# A loop that takes a few lines of each row covers memory's latency in this many rows.
_STEPS_AHEAD = 12

# Variables are slots of small arrays, which LLVM splits into registers. A TIR `Bind` would do, but
# TVM's code generator runs its analyzer on each one, and that fails on vectors of bool.
_SLOTS_PER_ARRAY = 64
# Of a loop that data ends. It only feeds the estimate of whether threads pay.
_TYPICAL_ITERATIONS = 4
# By whether the divisor is a constant, which LLVM turns into a multiplication.
_DIVISION_CYCLES = {True: 1, False: 8}


@dataclass(frozen=True)
class Lanes:
    """The lanes of a vector. Only the first `count` are active, and only where `condition` holds.

    Adding `index` to an index makes it step from lane to lane. Inactive lanes touch no memory.
    """

    index: Extent
    width: int
    count: Extent
    condition: Value | None = None


SCALAR = Lanes(0, 1, 1)


class _TooCostlyError(Exception):
    """Ends a dry run that has passed its limit."""


class Kernel:
    """A function with the signature that `compiler/program/program.py` describes."""

    has_vectors = True

    def __init__(self, cpu: Cpu, symbols: Sequence[Symbol]) -> None:
        self.cpu = cpu
        self.cycles = 0.0  # a rough cost of one task
        self.task_count: Extent = 1
        self.scratch_bytes: Extent = 0
        self.on_access: Callable[[Any, Extent], None] = lambda memory, position: None
        self.llvm_imports: set[str] = set()  # functions in LLVM's own language that it calls
        self.subroutines: dict[Subroutine, None] = {}  # that it calls
        self.uses_amx = False
        # Loads that a schedule has made ahead of time, by memory and position.
        self.staged: dict[tuple[Any, Extent], Callable[[], Value]] = {}
        self._depth = 0  # of loops and branches
        self._repeats = 1.0
        self._limit = math.inf
        self._max_scalarized_lanes = math.inf
        self._names = count()
        self._declarations: list[Any] = []
        self._statements: list[Any] = []
        self._free_slots: dict[tuple[str, int], list[tuple[Any, Scalar]]] = {}
        self._indices: dict[Extent, Scalar] = {}
        self._scalars: dict[Symbol, Scalar] = {}
        self._vectors: dict[Symbol, Value | None] = {}  # None for a lane's own number
        self._lanes: dict[Symbol, Lanes] = {}
        self._typical: dict[Symbol, Extent] = {}  # of named indices, which may count a loop

        self.address_dtype = "int64" if cpu.pointer_bytes == 8 else "uint32"
        tables = {"buffers": self.address_dtype, "extents": "int64"}
        self._parameters = [
            *(
                tirx.Var(name, ir.PointerType(ir.PrimType(x), "global"))
                for name, x in tables.items()
            ),
            tirx.Var("scratch", self.address_dtype),
            *(tirx.Var(name, "int64") for name in ("begin", "end")),
        ]
        self._buffers, self._table = map(self._declare, self._parameters, tables.values())
        self._symbols = symbols

    def function(self) -> Any:
        body = tirx.SeqStmt([*self._declarations, *self._statements])
        for text in sorted(self.llvm_imports):
            body = tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm(text), body)
        return tirx.PrimFunc(self._parameters, body, ir.PrimType("int32"))

    def emit(self, statement: Any) -> None:
        self._statements.append(statement)

    def spend(self, cycles: float, dtype: str = "bool", width: int = 1) -> None:
        registers = -(-width * item_bytes(dtype) // self.cpu.vector_bytes)
        self.cycles += cycles * registers * self._repeats
        if self.cycles > self._limit:
            raise _TooCostlyError

    def scalarize(self, lanes: Lanes, index: Extent) -> None:
        """Tell the cost model that the code that follows works out an index for each lane."""
        for division in self.divisions_of_lanes(index):
            self.spend(lanes.width * _DIVISION_CYCLES[isinstance(division.right, int)])
        if lanes.width > self._max_scalarized_lanes:
            self.cycles = math.inf
            raise _TooCostlyError

    def estimate_cycles(
        self,
        emit: Callable[[], object],
        limit: float = math.inf,
        scalarized_lanes: float = math.inf,
    ) -> float:
        """Dry-run `emit`: return the rough cycles of its code, and discard it. Stop past `limit`.

        The cost is infinite if it scalarises a vector wider than `scalarized_lanes`.
        """
        limits = self._limit, self._max_scalarized_lanes
        self._limit, self._max_scalarized_lanes = limit, scalarized_lanes
        saved = self.cycles, self._repeats, self.scratch_bytes, self.task_count
        self.cycles, self._repeats = 0.0, 1.0
        with self._block(), suppress(_TooCostlyError):
            emit()
        cost, (self._limit, self._max_scalarized_lanes) = self.cycles, limits
        self.cycles, self._repeats, self.scratch_bytes, self.task_count = saved
        return cost

    # Values

    def width(self, dtype: str) -> int:
        """Return how many elements fill a vector register."""
        return self.cpu.vector_bytes // item_bytes(dtype)

    def constant(self, value: float, dtype: str) -> Value:
        number = float(value) if dtype.startswith("float") else int(value)
        return Value(self, tirx.const(number, dtype), dtype)

    def variable(
        self, dtype: str, width: int = 1, initial: Value | float | None = None
    ) -> Variable:
        # TVM allocates a bit for each bool and then stores a byte.
        stored = "uint8" if dtype == "bool" else dtype
        free = self._free_slots.setdefault((stored, width), [])
        if not free:
            shape, element = (int64(_SLOTS_PER_ARRAY),), vector_type(stored, width)
            array = tirx.decl_buffer(shape, element, self._name("v"), layout=None)
            self._declarations.append(tirx.AllocBuffer(array))
            free += [(array, int64(slot)) for slot in reversed(range(_SLOTS_PER_ARRAY))]
        variable = Variable(self, *free.pop(), dtype, width)
        if initial is not None:
            variable.set(initial)
        return variable

    def hold(self, expr: Scalar, dtype: str, width: int, cycles: float = 0.5) -> Value:
        """Evaluate `expr` here, once."""
        variable = self.variable(dtype, width)
        variable.assign(expr)
        self.spend(cycles, dtype, width)
        return variable.value

    # Memory

    def argument_address(self, position: int) -> Scalar:
        return self._buffers[int64(position)].astype("int64")

    def scratch_address(self, size: Extent) -> Scalar:
        """Set aside `size` bytes of this thread's scratch, starting on a cache line."""
        offset = self.scratch_bytes
        self.scratch_bytes = offset + symbolic.round_up(size, CACHE_LINE)
        return tirx.Add(self._parameters[2].astype("int64"), self.index(offset))

    def buffer_at(self, address: Scalar, dtype: str) -> Any:
        """Declare a flat buffer. LLVM is told that no two buffers overlap."""
        pointer = ir.PointerType(ir.PrimType(dtype), "global")
        return self._declare(ir.Call("tirx.reinterpret", [address], ret_ty=pointer), dtype)

    def prefetch(self, address: Scalar, level: int) -> None:
        """Ask for the line at any address, valid or not, in the cache of that level."""
        pointer = ir.Call("tirx.reinterpret", [address], ret_ty="handle")
        hints = [tirx.const(hint, "int32") for hint in (0, 4 - level, 1)]  # read, locality, data
        call = intrinsic_call("llvm.prefetch", "void", [pointer, *hints], pure=False)
        self.emit(tirx.Evaluate(call))

    def prefetch_for(self, emit: Callable[[], object], index: Extent) -> None:
        """Prefetch what the code of `emit` would touch at places that move with `index`."""
        for memory, position in self.accesses(emit):
            if symbolic.symbols(position) & symbolic.symbols(index):
                memory.prefetch(position, level=2)

    def prefetch_vectors(
        self,
        emit: Callable[[], object],
        lanes: Lanes,
        distance: Callable[[Any, Extent], Extent],
        level: int,
    ) -> None:
        """Prefetch `distance(memory, position)` past each vector that `emit` touches, if not 0."""
        for memory, position in self.accesses(emit, lanes=lanes):
            if self.lane_step(position, lanes) == 1 and (ahead := distance(memory, position)) != 0:
                memory.prefetch_run(position - lanes.index + ahead, lanes.width, level)

    def prefetch_down(self, emit: Callable[[], object], lanes: Lanes, row: Extent) -> None:
        """For a loop down columns, which takes too little of each row for a hardware prefetcher."""

        def distance(_: Any, position: Extent) -> Extent:
            stride = symbolic.slope(position, row) if isinstance(row, Expr) else None
            return 0 if stride is None or at_most(stride, lanes.width) else _STEPS_AHEAD * stride

        self.prefetch_vectors(emit, lanes, distance, level=2)

    def accesses(
        self, emit: Callable[[], object], surely: bool = False, lanes: Lanes = SCALAR
    ) -> list[tuple[Any, Extent]]:
        """Dry-run `emit`, and return each memory and position that it touches and is known here.

        With `surely`, those in its loops and branches are left out.
        """
        known, depth = (
            {*self._symbols, *self._scalars, *symbolic.symbols(lanes.index)},
            self._depth + 1,
        )
        touched: dict[tuple[Any, Extent], None] = {}

        def note(memory: Any, position: Extent) -> None:
            if symbolic.symbols(position) <= known and not (surely and self._depth > depth):
                touched[memory, position] = None

        saved, self.on_access = self.on_access, note
        self.estimate_cycles(emit)
        self.on_access = saved
        return list(touched)

    def placeholder(self, extent: Extent) -> Expr:
        """Return an index below `extent` that has no value, for a dry run."""
        symbol, index = self._symbol("any", extent - 1)
        self._scalars[symbol] = int64(0)
        return index

    # Indices

    def index(self, value: Extent) -> Scalar:
        """Return an index that is the same in all lanes, as an int64 expression."""
        if value not in self._indices:
            self._indices[value] = polynomial(value, self._atom)
        return self._indices[value]

    def let(
        self, value: Extent | Value, last: Extent | None = None, signed: bool = False
    ) -> Extent:
        """Name an index, with a promise that it is from 0 to `last`, unless `signed`."""
        if isinstance(value, int):
            return value
        if last == 0 and not signed:
            return 0
        named = self._named(value, last, signed)
        if isinstance(value, Expr):
            self._typical |= dict.fromkeys(symbolic.symbols(named), self._estimate(value))
        return named

    def _estimate(self, value: Extent) -> int:
        return estimate(symbolic.substitute(value, self._typical))

    def _named(self, value: Expr | Value, last: Extent | None, signed: bool) -> Extent:
        if not isinstance(value, Value):
            value = self.hold(self.index(value), "int64", 1)
        symbol, result = self._symbol("n", last, signed)
        if value.width == 1:
            self._scalars[symbol] = value.cast("int64").expr
        else:
            self._vectors[symbol] = value
        return result

    def unravel(self, flat: Extent, grid: Sequence[Extent]) -> list[Extent]:
        """Split a position in a grid into named indices, each known to be within its extent."""
        indices = zip(symbolic.unravel(flat, grid), grid, strict=True)
        return [self.let(index, extent - 1) for index, extent in indices]

    def varies(self, value: Extent) -> bool:
        """Say whether an index may differ from lane to lane."""
        return isinstance(value, Expr) and not self._vectors.keys().isdisjoint(value.symbols)

    def in_lane(self, value: Extent, lane: int) -> Extent:
        replacements: dict[Symbol, Extent] = {}
        for symbol in sorted(symbolic.symbols(value) & self._vectors.keys(), key=repr):
            vector = self._vectors[symbol]
            replacements[symbol] = lane if vector is None else self.let(vector.lane(lane))
        return symbolic.substitute(value, replacements)

    def index_value(self, value: Extent, lanes: Lanes = SCALAR) -> Value:
        """Return an index as data."""
        if not self.varies(value):
            return Value(self, self.index(value), "int64")
        if (step := self.lane_step(value, lanes)) is not None:
            first = self.index_value(value - step * lanes.index)
            return self._steps(step, "int64", lanes.width).apply(tirx.Add, first)
        if not self.divisions_of_lanes(value):
            return self._vector_index(value, lanes)
        self.scalarize(lanes, value)
        self.spend(2 * lanes.width)
        return pack([self.index_value(self.in_lane(value, lane)) for lane in range(lanes.width)])

    def _steps(self, step: Extent, dtype: str, width: int) -> Value:
        """TVM builds a ramp lane by lane, so only a constant one is quick."""
        ramp = tirx.Ramp(tirx.const(0, dtype), tirx.const(1, dtype), width)
        numbers = Value(self, ramp, dtype, width)
        return numbers.apply(tirx.Mul, self.index_value(step).cast(dtype), cycles=0)

    def lane_step(self, value: Extent, lanes: Lanes) -> Extent | None:
        """Return how much an index grows from each lane to the next, if that is the same."""
        if not isinstance(lanes.index, Expr) or self.is_from_data(value):
            return None
        return symbolic.slope(value, lanes.index)

    def is_from_data(self, value: Extent) -> bool:
        return any(self._vectors.get(symbol) is not None for symbol in symbolic.symbols(value))

    def data_of(self, value: Extent) -> Value | None:
        """Return the vector that `let` gave this name."""
        atom = symbolic.as_atom(value)
        return self._vectors.get(atom) if isinstance(atom, Symbol) else None

    def divisions_of_lanes(self, value: Extent) -> list[symbolic.Apply]:
        """Return the divisions in an index that differ by lane. No vector instruction does them."""
        found = []
        for atom in (atom for monomial, _ in symbolic.terms(value) for atom in monomial):
            if isinstance(atom, symbolic.Apply) and self.varies(symbolic.lift(atom)):
                found += [atom] * (atom.function in ("div", "mod"))
                found += self.divisions_of_lanes(atom.left) + self.divisions_of_lanes(atom.right)
        return found

    def _vector_index(self, value: Extent, lanes: Lanes) -> Value:
        def factor(atom: Atom) -> Value:
            if isinstance(atom, symbolic.Apply):
                left, right = (self.index_value(x, lanes) for x in (atom.left, atom.right))
                return left.apply(tirx.Min if atom.function == "min" else tirx.Max, right)
            vector = self._vectors[atom]
            return self.index_value(lanes.index, lanes) if vector is None else vector.cast("int64")

        parts, uniform = [], value
        for monomial, coefficient in symbolic.terms(value):
            varying = [atom for atom in monomial if self.varies(symbolic.lift(atom))]
            if varying:
                scale = coefficient * symbolic.product(
                    symbolic.lift(atom) for atom in monomial if atom not in varying
                )
                uniform -= scale * symbolic.product(map(symbolic.lift, varying))
                factors = [*map(factor, varying), *([self.index_value(scale)] * (scale != 1))]
                parts.append(reduce(lambda a, b: a.apply(tirx.Mul, b, cycles=1.5), factors))
        return reduce(lambda a, b: a.apply(tirx.Add, b), parts, self.index_value(uniform))

    def less(self, a: Extent, b: Extent, lanes: Lanes = SCALAR) -> Condition:
        """Compare indices: now if that is possible, and once for all lanes if they must agree."""
        if at_most(a + 1, b) or at_most(b, a):
            return not at_most(b, a)
        difference = a - b
        if self.varies(difference) and not self.varies(difference // lanes.width):
            difference = difference // lanes.width
        step = self.lane_step(difference, lanes) if self.varies(difference) else None
        if isinstance(step, int) and abs(step) * lanes.width < 2**30:
            # Clamped, the first lane's difference fits int32, which halves the registers.
            first = self.index_value(difference - step * lanes.index)
            near = first.apply(tirx.Max, -(2**30)).apply(tirx.Min, 2**30).cast("int32")
            return near < self._steps(-step, "int32", lanes.width)
        return self.index_value(difference, lanes) < 0

    def lanes(self, width: int, count: Extent | None = None) -> Lanes:
        count = width if count is None else count
        if count == 1:
            return SCALAR if width == 1 else Lanes(0, width, 1)
        symbol, index = self._symbol("lane", (count if isinstance(count, int) else width) - 1)
        self._vectors[symbol] = None
        self._lanes[symbol] = Lanes(index, width, count)
        return self._lanes[symbol]

    def lanes_of(self, index: Extent) -> Lanes:
        """Return the lanes whose own index was added to this one, if any."""
        return next((self._lanes[s] for s in symbolic.symbols(index) if s in self._lanes), SCALAR)

    def mask(self, lanes: Lanes) -> Value | None:
        """Return which lanes are active, or None if all are."""
        if lanes.count == lanes.width:
            return lanes.condition
        numbers = tirx.Ramp(tirx.const(0, "int32"), tirx.const(1, "int32"), lanes.width)
        limit = self.index_value(lanes.count)
        if self._hides_masks and not isinstance(lanes.count, int):
            limit = replace(limit, expr=tirx.BitwiseXor(limit.expr, self._hidden_zero()))
        prefix = Value(self, numbers, "int32", lanes.width) < limit.cast("int32")
        return prefix if lanes.condition is None else prefix & lanes.condition

    def load_mask(self, lanes: Lanes) -> Value:
        """As `mask`, for lanes that are not all active, in a form that is safe to load with."""
        mask = self.mask(lanes)
        assert mask is not None
        if lanes.condition is None or not self._hides_masks:
            return mask
        never = tirx.Broadcast(tirx.LT(self._hidden_zero(), int64(0)), mask.width)
        return self.hold(tirx.Or(mask.expr, never), "bool", mask.width, 0)

    @property
    def _hides_masks(self) -> bool:
        """Short of AVX-512, LLVM may load a whole register whose mask it finds to be all off."""
        return "avx" in self.cpu.features and "avx512f" not in self.cpu.features

    # Control flow

    @contextmanager
    def tasks(self, count: Extent) -> Iterator[Extent]:
        """Loop over this call's share of `count` tasks. A kernel has one such loop."""
        self.task_count = count
        begin, end = self._parameters[3:]
        with self._loop(begin, tirx.Sub(end, begin), count - 1, 1) as task:
            yield 0 if count == 1 else task

    def follows_on(self, task: Extent) -> Value:
        """Say whether this thread did the task before, so that scratch is as that one left it."""
        address = tirx.Sub(self._parameters[2].astype("int64"), int64(8))
        flag = self.buffer_at(address, "int64")[int64(0)]
        is_later = Value(self, self._parameters[3], "int64") < self.index_value(task)
        return is_later | Value(self, flag, "int64").cast("bool")

    def draw(self, is_seeded: Scalar) -> Value:
        """Ask the runtime, which finds the context through the scratch, for a new number."""
        call = tirx.call_extern("uint64", DRAW, self._parameters[2], is_seeded)
        return self.hold(call, "uint64", 1)

    def hidden(self, value: Extent) -> Extent:
        """Return an index whose value LLVM cannot see, so that it cannot merge loads through it."""
        hidden = tirx.BitwiseXor(self.index(value), self._hidden_zero())
        return self.let(self.hold(hidden, "int64", 1))

    def _hidden_zero(self) -> Scalar:
        return tirx.RShift(self._parameters[3], int64(63))  # the first task is not negative

    @contextmanager
    def loop(self, stop: Extent, start: Extent = 0, last: Extent | None = None) -> Iterator[Extent]:
        """Loop from `start`, which is not negative. `last` may bound the index more simply."""
        length = stop - start
        if length == 1:
            yield start
            return
        bound = stop - 1 if last is None else last
        with self._loop(
            self.index(start), self.index(length), bound, self._estimate(length)
        ) as index:
            yield index

    def vectors(
        self, extent: Extent, width: int, body: Callable[[Extent, Lanes], None], tail: int = 0
    ) -> None:
        """Call `body` with vectors of indices that cover `extent`. The last may be part full.

        What a dynamic extent leaves over goes in vectors of `tail` lanes, if that is given.
        """
        full, rest = extent // width, extent % width
        if full != 0:
            with self.loop(full) as position:
                lanes = self.lanes(width)
                body(position * width + lanes.index, lanes)
        if 0 < tail < width and not isinstance(rest, int):
            with self.loop(symbolic.ceil_div(rest, tail), last=width // tail - 1) as position:
                lanes = self.lanes(
                    tail, self.let(symbolic.minimum(rest - position * tail, tail), tail)
                )
                body(full * width + position * tail + lanes.index, lanes)
        elif rest != 0:
            with self.when(self.less(0, rest)):
                lanes = self.lanes(width, self.let(rest, width - 1))
                body(full * width + lanes.index, lanes)

    def interleave(self, emitters: Sequence[Callable[[], None]]) -> None:
        """Emit independent pieces of code with their statements interleaved.

        A CPU's reorder window is short, so long dependency chains overlap only if they are mixed.
        """
        pieces = []
        for emit in emitters:
            with self._block() as statements:
                emit()
            pieces.append(statements)
        for first in range(0, len(pieces), _INTERLEAVED):
            for group in zip_longest(*pieces[first : first + _INTERLEAVED]):
                self._statements += [statement for statement in group if statement is not None]

    @contextmanager
    def when(self, condition: Condition, likelihood: float = 0.5) -> Iterator[None]:
        if condition is True:
            yield
            return
        with self._block(likelihood if condition is not False else 0) as body:
            yield
        if isinstance(condition, Value) and body:
            self.emit(tirx.IfThenElse(condition.expr, sequence(body), None))

    @contextmanager
    def repeat_while(self, test: Callable[[], Value]) -> Iterator[None]:
        """Loop for as long as the code that `test` emits finds true."""
        goes_on = self.variable("bool", initial=test())
        with self._block(_TYPICAL_ITERATIONS) as body:
            yield
            goes_on.set(test())
        self.emit(tirx.While(goes_on.value.expr, sequence(body)))

    def branch(
        self,
        condition: Condition,
        then: Callable[[], None],
        otherwise: Callable[[], None],
        likelihood: float = 0.5,
    ) -> None:
        if isinstance(condition, bool):
            (then if condition else otherwise)()
            return
        with self._block(likelihood) as first:
            then()
        with self._block(1 - likelihood) as second:
            otherwise()
        self.emit(tirx.IfThenElse(condition.expr, sequence(first), sequence(second)))

    @contextmanager
    def _loop(self, start: Scalar, length: Scalar, last: Extent, trips: int) -> Iterator[Expr]:
        symbol, index = self._symbol("i", last)
        variable = self._scalars[symbol] = tirx.Var(symbol.name[1:], "int64")
        with self._block(max(trips, 1)) as body:
            self.spend(1)
            yield index
        self.emit(tirx.For(variable, start, length, tirx.ForKind.SERIAL, sequence(body)))

    @contextmanager
    def _block(self, repeats: float = 1) -> Iterator[list[Any]]:
        outer = self._statements, self._repeats
        self._statements, self._repeats = [], self._repeats * repeats
        self._depth += 1
        try:
            yield self._statements
        finally:
            self._statements, self._repeats = outer
            self._depth -= 1

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._names)}"

    def _symbol(
        self, prefix: str, last: Extent | None, signed: bool = False
    ) -> tuple[Symbol, Expr]:
        # The NUL keeps these apart from the names of a model's extents.
        name = "\0" + self._name(prefix)
        return Symbol(name, last, signed), symbolic.symbol(name, last, signed)

    def _declare(self, pointer: Scalar, dtype: str) -> Any:
        buffer = tirx.decl_buffer(
            (int64(2**62),), dtype, self._name("b"), data_alignment=item_bytes(dtype), layout=None
        )
        self._declarations.append(tirx.DeclBuffer(buffer, data=pointer))
        return buffer

    def _atom(self, atom: Atom) -> Scalar:
        if isinstance(atom, Symbol):
            if atom not in self._scalars:  # a model may have thousands, and a kernel uses few
                position = self._symbols.index(atom)
                variable = self._scalars[atom] = tirx.Var(f"extent{position}", "int64")
                self._declarations.append(tirx.Bind(variable, self._table[int64(position)]))
            return self._scalars[atom]
        left, right = self.index(atom.left), self.index(atom.right)
        if atom.function in ("min", "max"):
            return (tirx.Min if atom.function == "min" else tirx.Max)(left, right)
        if not isinstance(atom.right, int):
            right = tirx.Max(right, int64(1))  # LLVM may hoist this out of a loop that never runs
        if at_most(0, atom.left):
            divide = tirx.Div if atom.function == "div" else tirx.Mod
            return tirx.Cast("int64", divide(tirx.Cast("uint64", left), tirx.Cast("uint64", right)))
        rest = tirx.Mod(left, right)
        is_negative = tirx.Cast("int64", tirx.LT(rest, int64(0)))
        if atom.function == "div":
            return tirx.Sub(tirx.Div(left, right), is_negative)
        return tirx.Add(rest, tirx.Mul(right, is_negative))


def both(a: Condition, b: Condition) -> Condition:
    if isinstance(a, bool):
        return b if a else False
    return both(b, a) if isinstance(b, bool) else a & b


def negated(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else ~condition


def sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)
