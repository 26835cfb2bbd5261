"""The schedule for a `te.extern` whose body is one parallel loop, which becomes the tasks.

Its statements are emitted as they are. Expressions go through the evaluator, and so keep their
IEEE meaning. Its variables become registers, and its arrays lie in scratch.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tvm import te, tirx

from ...ir.problems import Computation
from ...ir.symbolic import Expr, Extent, Symbol, as_atom, estimate, product, slope
from ...ir.te import INDEPENDENT, Scalar, TensorRef, dtype_of, extent_of, held_dtype
from ...runtime.errors import Error, ReturnCode
from ..emit.builder import KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import SCALAR, Kernel, Lanes
from ..emit.memory import Memory
from ..emit.values import Variable, item_bytes

# Stores that miss L1 hold up the loads behind them. A page ahead covers the latency of L3.
_BYTES_AHEAD = 4096
# Anything smaller may be in L1 already.
_MIN_FETCHED_BYTES = 1 << 16


def accepts(computation: Computation) -> bool:
    return isinstance(computation.outputs[0].op, te.ExternOp)


def schedule(builder: KernelBuilder) -> None:
    op = builder.computation.outputs[0].op
    with builder.kernel("procedure") as evaluator:
        emitter = _StatementEmitter(evaluator)
        for buffer, tensor in zip(op.input_placeholders, op.inputs, strict=True):
            evaluator.buffers[buffer] = partial(evaluator.read, TensorRef(tensor))
        for tensor, argument in builder.outputs.items():
            emitter.add_array(op.output_placeholders[tensor.index], builder.memory(argument))
        tasks = extent_of(op.body.extent)
        assert tasks is not None, "a procedure's count of tasks is not an extent"
        with evaluator.kernel.tasks(tasks) as task:
            emitter.emit(op.body.body, {op.body.loop_var: task}, SCALAR)


def _in_powers_of_two(k: Kernel, count: int, body: Callable[[Extent, Lanes], None]) -> None:
    """A short loop soon reads what it wrote, and would wait for a masked store."""
    for width in (1 << bit for bit in reversed(range(count.bit_length())) if count >> bit & 1):
        lanes = k.lanes(width)
        body(count - count % (2 * width) + lanes.index, lanes)


class _StatementEmitter:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._kernel = evaluator, evaluator.kernel
        self._places: dict[Any, Memory | Variable] = {}

    def add_array(self, buffer: Any, memory: Memory) -> None:
        self._places[buffer], self._evaluator.buffers[buffer] = memory, memory.read

    def emit(self, statement: Any, indices: Mapping[Scalar, Extent], lanes: Lanes) -> None:
        k, evaluator = self._kernel, self._evaluator
        if isinstance(statement, tirx.SeqStmt):
            for part in statement.seq:
                self.emit(part, indices, lanes)
        elif isinstance(statement, tirx.AllocBuffer):
            self._allocate(statement.buffer)
        elif isinstance(statement, tirx.BufferStore):
            place = self._places[statement.buffer]
            value = evaluator.value(statement.value, indices, lanes)
            if isinstance(place, Variable):
                place.set(value)
            else:
                at = [evaluator.index(index, indices, lanes) for index in statement.indices]
                place.write(at, value, lanes)
        elif isinstance(statement, tirx.For):
            self._loop(statement, indices)
        elif isinstance(statement, tirx.IfThenElse) and statement.else_case is None:
            with k.when(evaluator.value(statement.condition, indices)):
                self.emit(statement.then_case, indices, lanes)
        elif isinstance(statement, tirx.While):
            with k.repeat_while(lambda: evaluator.value(statement.condition, indices)):
                self.emit(statement.body, indices, lanes)
        else:
            kind = type(statement).__name__
            raise Error(f"the CPU has no code for this {kind} statement", ReturnCode.UNSUPPORTED)

    def _allocate(self, buffer: Any) -> None:
        k, dtype = self._kernel, held_dtype(str(buffer.dtype))
        if shape := [self._evaluator.index(extent, {}) for extent in buffer.shape]:
            self.add_array(buffer, Memory.scratch(k, dtype, shape))
            return
        variable = self._places[buffer] = k.variable(dtype)
        self._evaluator.buffers[buffer] = lambda *_: k.hold(variable.value.expr, dtype, 1, 0)

    def _loop(self, loop: Any, indices: Mapping[Scalar, Extent]) -> None:
        k, count = self._kernel, self._evaluator.index(loop.extent, indices)

        def body(index: Extent, lanes: Lanes) -> None:
            self.emit(loop.body, {**indices, loop.loop_var: index}, lanes)

        if INDEPENDENT in loop.annotations and count != 1:
            store = loop.body.seq[0] if isinstance(loop.body, tirx.SeqStmt) else loop.body
            width = max(k.width(held_dtype(dtype_of(store.value))), k.width("float32"))
            if isinstance(count, int) and count < 2 * width:
                _in_powers_of_two(k, count, body)
            else:
                k.vectors(count, width, partial(self._fetching, body, [*indices.values()][-1]))
        elif count != 0:
            with k.loop(count) as index:
                body(index, SCALAR)

    def _fetching(
        self, body: Callable[[Extent, Lanes], None], outer: Extent, index: Extent, lanes: Lanes
    ) -> None:
        """Ask for the rows that a later iteration of the loop around this one will touch."""

        def distance(memory: Memory, position: Extent) -> Extent:
            assert isinstance(outer, Expr)
            size, stride = item_bytes(memory.dtype), slope(position, outer)
            if not stride or estimate(product(memory.shape)) * size < _MIN_FETCHED_BYTES:
                return 0
            return -(-_BYTES_AHEAD // max(abs(estimate(stride)) * size, 1)) * stride

        if isinstance(as_atom(outer), Symbol):
            self._kernel.prefetch_vectors(partial(body, index, lanes), lanes, distance, level=1)
        body(index, lanes)
