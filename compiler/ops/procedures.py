"""Operators that no rule for one element can say, written as loops. They are `Kind.OPAQUE`.

    def row(p: Procedure, task: Scalar, x: Array, y: Array) -> None:
        total = p.variable(scalar.constant(0, x.dtype))
        with p.loop(x.shape[1]) as i:
            total.set(scalar.add(total.value, x[task, i]))
            y[task, i] = total.value

    (y,) = procedure([x], [Tensor(x.dtype, x.shape)], x.shape[0], row)

The result is a `te.extern` whose body is one parallel loop, with no target in it. As in a rule,
indices use Python's operators and data goes through `scalar`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from tvm import te, tirx

from ...ir.graph import Tensor
from ...ir.operator import Computed, as_index, expression
from ...ir.symbolic import Extent, Shape
from ...ir.te import INDEPENDENT, Scalar, TeTensor, dtype_of, int64, to_tir


@dataclass(frozen=True, eq=False)
class Array:
    """An operand, a result or a task's own memory. An element is read where it is used."""

    procedure: Procedure
    buffer: Any
    dtype: str
    shape: Shape

    def __getitem__(self, indices: Any) -> Scalar:
        return tirx.BufferLoad(self.buffer, _indices(indices))

    def __setitem__(self, indices: Any, value: Scalar) -> None:
        self.procedure.emit(tirx.BufferStore(self.buffer, value, _indices(indices)))

    @property
    def value(self) -> Scalar:
        """The one element of a variable."""
        return self[()]

    def set(self, value: Scalar) -> None:
        self[()] = value


class Procedure:
    """Collects the statements of one task."""

    def __init__(self) -> None:
        self._allocations: list[Any] = []
        self._statements: list[Any] = []

    def body(self) -> Any:
        return _sequence([*self._allocations, *self._statements])

    def emit(self, statement: Any) -> None:
        self._statements.append(statement)

    def array(self, dtype: str, shape: Sequence[Extent]) -> Array:
        """Return memory of this task's own, with nothing in it yet."""
        buffer = tirx.decl_buffer([to_tir(n) for n in shape], dtype, "local", layout=None)
        self._allocations.append(tirx.AllocBuffer(buffer))
        return Array(self, buffer, dtype, tuple(shape))

    def variable(self, initial: Scalar | Extent) -> Array:
        value = to_tir(initial) if isinstance(initial, Extent) else initial
        variable = self.array(dtype_of(value), ())
        variable.set(value)
        return variable

    def let(self, value: Scalar) -> Scalar:
        """Return `value` as it is now, whatever is later written to the arrays that it reads."""
        return self.variable(value).value

    @contextmanager
    def loop(self, count: Scalar | Extent, *, independent: bool = False) -> Iterator[Scalar]:
        """Count from 0. An `independent` loop only writes array elements, others each iteration."""
        index = tirx.Var("i", "int64")
        with self._block() as body:
            yield index
        marks = {INDEPENDENT: 1} if independent else {}
        serial = tirx.ForKind.SERIAL
        self.emit(tirx.For(index, int64(0), as_index(count), serial, _sequence(body), None, marks))

    @contextmanager
    def repeat_while(self, condition: Scalar) -> Iterator[None]:
        with self._block() as body:
            yield
        self.emit(tirx.While(condition, _sequence(body)))

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        with self._block() as body:
            yield
        self.emit(tirx.IfThenElse(condition, _sequence(body), None))

    @contextmanager
    def _block(self) -> Iterator[list[Any]]:
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer


def procedure(
    operands: Sequence[Tensor], results: Sequence[Tensor], tasks: Extent, write: Callable[..., None]
) -> tuple[Tensor, ...]:
    """Define tensors with the dtypes and shapes of `results`. They must be all of an operator's.

    `write` gets a `Procedure`, the task's number, and an `Array` for each operand and each result.
    Tasks may run at the same time, and between them must write every element of the results.
    """

    @cache
    def build() -> list[TeTensor]:
        inputs = {x: expression(x) for x in operands}
        # TVM wants an operand's buffer to have the very same objects as its extents.
        shapes = {x: tensor.shape for x, tensor in inputs.items()}
        shapes |= {y: [to_tir(extent) for extent in y.shape] for y in results}
        buffers = {x: tirx.decl_buffer(shape, x.dtype, layout=None) for x, shape in shapes.items()}
        p, task = Procedure(), tirx.Var("task", "int64")
        write(p, task, *(Array(p, buffers[x], x.dtype, x.shape) for x in (*operands, *results)))
        made = te.extern(
            [shapes[y] for y in results],
            list(inputs.values()),
            lambda *_: tirx.For(task, int64(0), to_tir(tasks), tirx.ForKind.PARALLEL, p.body()),
            in_buffers=[buffers[x] for x in inputs],
            out_buffers=[buffers[y] for y in results],
        )
        return made if isinstance(made, list) else [made]

    return tuple(
        Computed(y.dtype, y.shape, build=partial(lambda i: build()[i], position))
        for position, y in enumerate(results)
    )


def _indices(indices: Any) -> list[Scalar]:
    return [as_index(i) for i in (indices if isinstance(indices, tuple | list) else [indices])]


def _sequence(statements: list[Any]) -> Any:
    return tirx.SeqStmt(statements) if len(statements) > 1 else statements[0]
