"""The LSTM's recurrence. A task takes a tile of the batch through the steps of one direction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ..expressions import TensorRef
from ..problems import Recurrence
from ..symbolic import Extent, ceil_div, minimum
from . import functions
from .arithmetic import Arithmetic
from .blocking import Product
from .draft import Draft
from .evaluator import Evaluator
from .kernel import Lanes
from .matmul import packed_panels
from .memory import Memory
from .tiles import Sums, Tile, choose_tile, for_height
from .values import Value


def schedule(problem: Recurrence, draft: Draft) -> None:
    (steps, batch, _), (directions, units, columns) = problem.gates.shape, problem.weight.shape
    arithmetic = Arithmetic(problem.gates.dtype, problem.gates.dtype)
    tile = choose_tile(draft.choices, draft.cpu, arithmetic, batch, columns)
    if isinstance(batch, int):  # tasks of one size, since there are few to share out
        tile = replace(tile, rows=-(-batch // -(-batch // tile.rows)))
    dtype = problem.gates.dtype
    panels = packed_panels(draft, problem.weight, arithmetic, tile.columns)
    work = Product(directions * steps, batch, columns, units, arithmetic, True, 0)
    with draft.kernel(f"lstm {tile}", work.flops, work.cycles(draft.cpu)) as evaluator:
        k, grid = evaluator.kernel, (directions, ceil_div(batch, tile.rows))
        y, last_hidden, last_cell = map(draft.memory, draft.outputs.values())
        hidden, cell = (Memory.scratch(k, dtype, (tile.rows, units)) for _ in range(2))
        sums = Memory.scratch(k, dtype, (tile.rows, panels.shape[1] * tile.columns))
        with k.tasks(grid[0] * grid[1]) as number:
            direction, block = k.unravel(number, grid)
            first = block * tile.rows
            rows = tile.rows if batch % tile.rows == 0 else minimum(batch - first, tile.rows)
            task = _Task(problem, evaluator, direction, first, k.let(rows, tile.rows))
            task.load(problem.hidden, hidden)
            task.load(problem.cell, cell)
            with k.loop(steps) as step:
                multiply = partial(task.multiply, step, hidden, draft.memory(panels), sums)
                for_height(k, tile, batch, batch - first, multiply)
                task.advance(step, sums, hidden, cell, y)
            task.save(hidden, last_hidden)
            task.save(cell, last_cell)


@dataclass(frozen=True)
class _Task:
    problem: Recurrence
    evaluator: Evaluator
    direction: Extent
    first: Extent  # of its rows of the batch
    rows: Extent

    def load(self, source: TensorRef, state: Memory) -> None:
        def copy(r: Extent, u: Extent, lanes: Lanes) -> None:
            at = (self.direction, self.first + r, u)
            state.write((r, u), self.evaluator.read(source, at, lanes), lanes)

        self._each_unit(copy)

    def save(self, state: Memory, target: Memory) -> None:
        def copy(r: Extent, u: Extent, lanes: Lanes) -> None:
            target.write((self.direction, self.first + r, u), state.read((r, u), lanes), lanes)

        self._each_unit(copy)

    def multiply(
        self, step: Extent, hidden: Memory, panels: Memory, sums: Memory, tile: Tile
    ) -> None:
        k, (_, count, depth, _) = self.evaluator.kernel, panels.shape
        with k.loop(count) as turn:
            # Every other step starts with the panels that the last one left in the nearest cache.
            panel = k.let(turn + step % 2 * (count - 1 - 2 * turn), count - 1)
            totals = Sums(k, Arithmetic(sums.dtype, sums.dtype), tile)
            totals.add(
                depth,
                lambda r, u: hidden.read((r, u), k.lanes_of(u)),
                lambda u, column, lanes: panels.read((self.direction, panel, u, column), lanes),
            )
            totals.store(sums, lambda r, column: (r, panel * tile.columns + column))

    def advance(self, step: Extent, sums: Memory, hidden: Memory, cell: Memory, y: Memory) -> None:
        """Apply the gates, in several passes: short chains overlap where one long one would not."""
        problem, k = self.problem, self.evaluator.kernel
        steps, units = y.shape[0], hidden.shape[1]
        first, last = map(int, (problem.backwards[0], problem.backwards[-1]))
        is_backwards = first + (last - first) * self.direction
        time = k.let(step + is_backwards * (steps - 1 - 2 * step), steps - 1)

        def gate(function: str, number: int, r: Extent, u: Extent, lanes: Lanes) -> Value:
            column = number * units + u
            at = (time, self.first + r, self.direction * 4 * units + column)
            total = sums.read((r, column), lanes) + self.evaluator.read(problem.gates, at, lanes)
            return functions.apply(function, total)

        def carry(state: Memory, r: Extent, u: Extent, new: Value, lanes: Lanes) -> None:
            share = problem.zoneout_cell if state is cell else problem.zoneout_hidden
            kept = state.read((r, u), lanes) * share + new * (1 - share) if share else new
            state.write((r, u), kept, lanes)

        def open_gates(r: Extent, u: Extent, lanes: Lanes) -> None:
            sums.write((r, u), gate("sigmoid", 0, r, u, lanes), lanes)

        def update_cell(r: Extent, u: Extent, lanes: Lanes) -> None:
            added = sums.read((r, u), lanes) * gate("tanh", 3, r, u, lanes)
            new = sums.read((r, 2 * units + u), lanes).fma(cell.read((r, u), lanes), added)
            sums.write((r, u), new, lanes)
            carry(cell, r, u, new, lanes)

        def update_hidden(r: Extent, u: Extent, lanes: Lanes) -> None:
            squashed = functions.apply("tanh", sums.read((r, u), lanes))
            new = sums.read((r, units + u), lanes) * squashed
            y.write((time, self.first + r, self.direction * units + u), new, lanes)
            carry(hidden, r, u, new, lanes)

        self._each_unit(open_gates, gates=3)
        self._each_unit(update_cell)
        self._each_unit(update_hidden)

    def _each_unit(self, body: Callable[[Extent, Extent, Lanes], None], gates: int = 1) -> None:
        k, (_, units, _) = self.evaluator.kernel, self.problem.weight.shape
        with k.loop(self.rows) as r:
            k.vectors(gates * units, 2 * k.width(self.problem.gates.dtype), partial(body, r))
