"""A recurrence. A task takes a tile of the batch through the steps of one direction."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from tvm import tirx

from ...ir.problems import Pass, Recurrence, unit_index
from ...ir.symbolic import Extent, Shape, ceil_div, minimum
from ...ir.te import Scalar
from ..emit.builder import KernelBuilder
from ..emit.evaluator import Evaluator
from ..emit.kernel import Lanes
from ..emit.memory import Memory
from ..emit.values import Value
from .arithmetic import Arithmetic
from .blocking import Gemm
from .matmul import packed_panels
from .microkernel import Accumulators, Tile, choose_tile, for_height

_STATES = ("hidden", "cell")


def schedule(problem: Recurrence, builder: KernelBuilder) -> None:
    steps, batch, _ = problem.gates.shape
    directions, units, columns = problem.operands["weight"].shape
    dtype = problem.gates.dtype
    arithmetic = Arithmetic(dtype, dtype)
    tile = choose_tile(builder.choices, builder.cpu, arithmetic, batch, columns)
    if isinstance(batch, int):  # tasks of one size, since there are few to share out
        tile = replace(tile, rows=-(-batch // -(-batch // tile.rows)))
    panels = {
        result: packed_panels(builder, problem.operands[weight], arithmetic, tile.columns)
        for _, weight, result in (each.product for each in problem.passes if each.product)
    }
    width = problem.gates.shape[2] // directions
    gemm = Gemm(directions * steps, batch, width, units, arithmetic)
    name = f"{problem.name} {tile}"
    with builder.kernel(name, gemm.flops, gemm.cycles(builder.cpu)) as evaluator:
        k, grid = evaluator.kernel, (directions, ceil_div(batch, tile.rows))
        y, *last_states = map(builder.memory, builder.outputs.values())
        widths = dict.fromkeys(_STATES, units)
        widths |= {result: packed.shape[1] * tile.columns for result, packed in panels.items()}
        own = {key: Memory.scratch(k, dtype, (tile.rows, n)) for key, n in widths.items()}
        with k.tasks(grid[0] * grid[1]) as number:
            direction, block = k.unravel(number, grid)
            first = block * tile.rows
            rows = tile.rows if batch % tile.rows == 0 else minimum(batch - first, tile.rows)
            task = _Task(problem, evaluator, own, y, direction, first, k.let(rows, tile.rows))
            for state in _STATES:
                task.load(state)
            with k.loop(steps) as step:
                for each in problem.passes:
                    if each.product:
                        state, _, result = each.product
                        operands = own[state], builder.memory(panels[result]), own[result]
                        multiply = partial(task.multiply, step, *operands)
                        for_height(k, tile, batch, batch - first, multiply)
                    task.apply(step, each)
            for state, last in zip(_STATES, last_states, strict=True):
                task.save(state, last)


@dataclass(frozen=True)
class _Task:
    problem: Recurrence
    evaluator: Evaluator
    own: Mapping[str, Memory]  # the states and GEMM results of its rows
    y: Memory
    direction: Extent
    first: Extent  # of its rows of the batch
    rows: Extent

    @property
    def units(self) -> Extent:
        return self.own["hidden"].shape[1]

    def load(self, state: str) -> None:
        def copy(r: Extent, u: Extent, lanes: Lanes) -> None:
            source, at = self.problem.operands[state], (self.direction, self.first + r, u)
            self.own[state].write((r, u), self.evaluator.read(source, at, lanes), lanes)

        self._each_unit(copy)

    def save(self, state: str, target: Memory) -> None:
        def copy(r: Extent, u: Extent, lanes: Lanes) -> None:
            value = self.own[state].read((r, u), lanes)
            target.write((self.direction, self.first + r, u), value, lanes)

        self._each_unit(copy)

    def multiply(
        self, step: Extent, hidden: Memory, panels: Memory, result: Memory, tile: Tile
    ) -> None:
        k, (_, count, k_size, _) = self.evaluator.kernel, panels.shape
        with k.loop(count) as iteration:
            # Every other step starts with the panels that the last one left in the nearest cache.
            panel = k.let(iteration + step % 2 * (count - 1 - 2 * iteration), count - 1)
            acc = Accumulators(k, Arithmetic(result.dtype, result.dtype), tile, k_size)
            acc.add(
                k_size,
                lambda r, u: hidden.read((r, u), k.lanes_of(u)),
                lambda u, column, lanes: panels.read((self.direction, panel, u, column), lanes),
            )
            acc.store(result, lambda r, column: (r, panel * tile.columns + column))

    def apply(self, step: Extent, each: Pass) -> None:
        steps, backwards = self.y.shape[0], self.problem.backwards
        first, last = int(backwards[0]), int(backwards[-1])
        is_backwards = first + (last - first) * self.direction
        time = self.evaluator.kernel.let(step + is_backwards * (steps - 1 - 2 * step), steps - 1)
        self._each_unit(lambda r, u, lanes: each.rule(_Units(self, time, r, u, lanes)), each.gates)

    def _each_unit(self, body: Callable[[Extent, Extent, Lanes], None], gates: int = 1) -> None:
        k = self.evaluator.kernel
        with k.loop(self.rows) as r:
            k.vectors(gates * self.units, 2 * k.width(self.y.dtype), partial(body, r))


@dataclass(frozen=True)
class _Units:
    """A vector of units of one row. A rule sees each value as a variable of its expressions."""

    task: _Task
    time: Extent
    row: Extent
    unit: Extent
    lanes: Lanes
    values: dict[Scalar, Value] = field(default_factory=dict)

    def get(self, name: str, gate: int = 0) -> Scalar:
        task = self.task
        if name in task.own:
            return self._named(task.own[name].read(self._own(gate), self.lanes))
        tensor = task.problem.operands[name]
        at = self._shared(name, gate, tensor.shape)
        return self._named(task.evaluator.read(tensor, at, self.lanes))

    def set(self, name: str, gate: int, value: Scalar) -> None:
        task = self.task
        at = self._own(gate) if name in task.own else self._shared(name, gate, task.y.shape)
        task.own.get(name, task.y).write(at, self._evaluated(value), self.lanes)

    def let(self, value: Scalar) -> Scalar:
        return self._named(self._evaluated(value))

    def _own(self, gate: int) -> Shape:
        return self.row, gate * self.task.units + self.unit

    def _shared(self, name: str, gate: int, shape: Shape) -> Shape:
        task, (row, column) = self.task, self._own(gate)
        width = shape[-1] // len(task.problem.backwards)
        return unit_index(name, self.time, task.direction, task.first + row, column, width)

    def _evaluated(self, value: Scalar) -> Value:
        return self.task.evaluator.value(value, self.values, self.lanes)

    def _named(self, value: Value) -> Scalar:
        variable = tirx.Var("unit", value.dtype)
        self.values[variable] = value
        return variable
