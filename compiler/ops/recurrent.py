"""Recurrent layers: one GEMM for the inputs of all the steps, then the recurrence."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...ir import scalar
from ...ir.graph import FLOATS, Tensor
from ...ir.operator import Kind, common_dtype, operator, require_dtype
from ...ir.problems import Recurrence, unit_index
from ...ir.symbolic import Extent
from ...ir.te import Scalar, TensorRef, to_tir
from .cells import PLAIN_LSTM, Cell, Step
from .elementwise import add, cast
from .linear import matmul
from .movement import concat, narrow, reshape, transpose, unravel
from .procedures import Array, Procedure, procedure
from .reduction import widened
from .requirements import require_rank, require_shape

_REQUIRED = ("gates", "weight", "hidden", "cell")


def _problem(
    result: TensorRef,
    *operands: TensorRef,
    backwards: tuple[bool, ...],
    cell: Cell = PLAIN_LSTM,
    given: tuple[str, ...] = (),
    **zoneout: float,
) -> Recurrence:
    named = dict(zip((*_REQUIRED, *given), operands, strict=True))
    passes = Step(cell, given, **zoneout).passes()
    return Recurrence(result, named["gates"], named, backwards, cell.kind, passes)


@operator(Kind.OPAQUE, problem=_problem)
def recur(
    *operands: Tensor,
    backwards: tuple[bool, ...],
    zoneout_cell: float,
    zoneout_hidden: float,
    cell: Cell = PLAIN_LSTM,
    given: tuple[str, ...] = (),
) -> tuple[Tensor, ...]:
    """See `Recurrence`. The operands are the four that it needs, and then those `given`."""
    (steps, batch, _), units, dtype = operands[0].shape, operands[1].shape[1], operands[0].dtype
    passes = Step(cell, given, zoneout_cell, zoneout_hidden).passes()

    def sequence(p: Procedure, task: Scalar, *arrays: Array) -> None:
        named = dict(zip((*_REQUIRED, *given, "y"), arrays, strict=False))
        d, b = unravel(task, (len(backwards), batch))
        for name, last in zip(("hidden", "cell"), arrays[-2:], strict=True):
            with p.loop(units, independent=True) as u:
                last[d, b, u] = named[name][d, b, u]
            named[name] = last
        for _, weight, sums in (each.product for each in passes if each.product):
            named[sums] = p.array(dtype, named[weight].shape[2:])
        with p.loop(steps) as step:
            t = step
            for direction in (i for i, flag in enumerate(backwards) if flag):
                t = scalar.select(scalar.equal(d, direction), to_tir(steps - 1) - step, t)
            t = p.let(t)
            for each in passes:
                if each.product:
                    _multiply(p, d, b, *(named[name] for name in each.product))
                with p.loop(each.gates * units) as u:
                    each.rule(_Unit(p, named, len(backwards), units, (t, d, b, u)))

    state = (len(backwards), batch, units)
    shapes = (steps, batch, len(backwards) * units), state, state
    results = [Tensor(dtype, shape) for shape in shapes]
    return procedure(operands, results, len(backwards) * batch, sequence)


def _multiply(p: Procedure, d: Scalar, b: Scalar, state: Array, weight: Array, sums: Array) -> None:
    _, units, columns = weight.shape
    with p.loop(columns, independent=True) as j:
        sums[j] = scalar.constant(0, sums.dtype)
    with p.loop(units) as u, p.loop(columns, independent=True) as j:
        sums[j] = scalar.add(sums[j], scalar.multiply(state[d, b, u], weight[d, u, j]))


@dataclass(frozen=True)
class _Unit:
    procedure: Procedure
    arrays: Mapping[str, Array]
    directions: int
    units: Extent
    at: tuple[Scalar, Scalar, Scalar, Scalar]  # time, direction, row of the batch, unit

    def get(self, name: str, gate: int = 0) -> Scalar:
        return self.arrays[name][self._index(name, gate)]

    def set(self, name: str, gate: int, value: Scalar) -> None:
        self.arrays[name][self._index(name, gate)] = value

    def let(self, value: Scalar) -> Scalar:
        return self.procedure.let(value)

    def _index(self, name: str, gate: int) -> tuple[Any, ...]:
        t, d, b, u = self.at
        column, shape = to_tir(gate * self.units) + u, self.arrays[name].shape
        if len(shape) == 1:
            return (column,)
        return unit_index(name, t, d, b, column, to_tir(shape[-1] // self.directions))


def layer(
    x: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None,
    hidden: Tensor,
    memory: Tensor,
    *,
    backwards: tuple[bool, ...],
    cell: Cell = PLAIN_LSTM,
    peepholes: Tensor | None = None,
    running: Tensor | None = None,
    zoneout_cell: float = 0.0,
    zoneout_hidden: float = 0.0,
) -> tuple[Tensor, ...]:
    """Return `y [T, B, D * H]`, and the last `hidden` and `memory` states `[D, B, H]`.

    `x` is `[T, B, I]`. For a cell of G gates the weights are `[D, G * H, I]` and `[D, G * H, H]`,
    and `bias` is `[D, 2 * G * H]`. Where `running [T, B]` is false, a step is skipped and gives 0.
    """
    dtype = common_dtype(*filter(None, (x, input_weight, hidden_weight, bias, hidden, memory)))
    require_dtype(x, FLOATS)
    for role, tensor in ("the input", x), ("the hidden weight", hidden_weight):
        require_rank(tensor, 3, role, exact=True)
    (_, batch, features), units, directions = x.shape, hidden_weight.shape[2], len(backwards)
    width = cell.gates * units
    for role, operand, shape in (
        ("the hidden weight", hidden_weight, (directions, width, units)),
        ("the input weight", input_weight, (directions, width, features)),
        ("the bias", bias, (directions, 2 * width)),
        ("the first hidden state", hidden, (directions, batch, units)),
        ("the first cell state", memory, (directions, batch, units)),
        ("the tensor of peepholes", peepholes, (directions, 3 * units)),
    ):
        if operand is not None:
            require_shape(operand, shape, role)

    optional = {"vectors": peepholes and widened(peepholes), "running": running}
    stacked = reshape(input_weight, shape=(directions * width, input_weight.shape[2]))
    gates = matmul(widened(x), widened(transpose(stacked, order=(1, 0))))
    if bias is not None:
        first, second = (widened(narrow(bias, 1, start, width)) for start in (0, width))
        total = add(first, second)
        if cell.kind == "gru" and not cell.resets_first:  # one bias is reset with its product
            optional["vectors"] = narrow(second, 1, 2 * units, units)
            parts = narrow(total, 1, 0, 2 * units), narrow(first, 1, 2 * units, units)
            total = concat(*parts, axis=1)
        gates = add(gates, reshape(total, shape=(directions * width,)))
    weight = widened(transpose(hidden_weight, order=(0, 2, 1)))
    if cell.resets_first:
        optional["late_weight"] = narrow(weight, 2, 2 * units, units)
        weight = narrow(weight, 2, 0, 2 * units)
    given = {name: operand for name, operand in optional.items() if operand is not None}
    # Attributes are part of the key of a tuning record, and the plain LSTM's has neither of these.
    unusual: dict[str, Any] = {"cell": cell, "given": tuple(given)}
    results = recur(
        *(gates, weight, widened(hidden), widened(memory), *given.values()),
        backwards=backwards,
        zoneout_cell=zoneout_cell,
        zoneout_hidden=zoneout_hidden,
        **(unusual if given or cell != PLAIN_LSTM else {}),
    )
    return tuple(cast(result, dtype=dtype) for result in results)
