"""The LSTM: one matrix product for the inputs of all the steps, and then the recurrence."""

from __future__ import annotations

from ...schedules.expressions import Scalar, to_tir
from ...schedules.problems import Recurrence
from ..graph import FLOATS, Tensor
from . import scalar
from .definition import Kind, common_dtype, operator, require_dtype
from .elementwise import add, cast
from .linear import matmul
from .movement import narrow, reshape, transpose
from .procedures import Array, Procedure, procedure, unravel
from .reduction import widened
from .requirements import require_rank, require_shape


@operator(Kind.OPAQUE, problem=Recurrence)
def recur(
    gates: Tensor,
    weight: Tensor,
    hidden: Tensor,
    cell: Tensor,
    *,
    backwards: tuple[bool, ...],
    zoneout_cell: float,
    zoneout_hidden: float,
) -> tuple[Tensor, ...]:
    """See `Recurrence`."""
    (steps, batch, _), units, dtype = gates.shape, weight.shape[1], gates.dtype
    size = to_tir(units)

    def carried(old: Scalar, new: Scalar, share: float) -> Scalar:
        if share == 0:
            return new
        return scalar.add(scalar.multiply(old, share), scalar.multiply(new, 1 - share))

    def sequence(p: Procedure, task: Scalar, *arrays: Array) -> None:
        gates, weight, first_hidden, first_cell, y, hidden, cell = arrays
        d, b = unravel(task, (len(backwards), batch))
        sums = p.array(dtype, [4 * units])
        with p.loop(units, independent=True) as u:
            hidden[d, b, u], cell[d, b, u] = first_hidden[d, b, u], first_cell[d, b, u]
        with p.loop(steps) as step:
            t = step
            for direction in (i for i, flag in enumerate(backwards) if flag):
                t = scalar.select(scalar.equal(d, direction), to_tir(steps - 1) - step, t)
            t = p.let(t)
            with p.loop(4 * units, independent=True) as j:
                sums[j] = gates[t, b, d * 4 * size + j]
            with p.loop(units) as u, p.loop(4 * units, independent=True) as j:
                sums[j] = scalar.add(sums[j], scalar.multiply(hidden[d, b, u], weight[d, u, j]))
            with p.loop(units) as u:
                i, o, f = (scalar.function("sigmoid", sums[n * size + u]) for n in range(3))
                added = scalar.multiply(i, scalar.function("tanh", sums[3 * size + u]))
                new_cell = p.let(scalar.add(scalar.multiply(f, cell[d, b, u]), added))
                output = p.let(scalar.multiply(o, scalar.function("tanh", new_cell)))
                y[t, b, d * size + u] = output
                cell[d, b, u] = carried(cell[d, b, u], new_cell, zoneout_cell)
                hidden[d, b, u] = carried(hidden[d, b, u], output, zoneout_hidden)

    state = (len(backwards), batch, units)
    shapes = (steps, batch, len(backwards) * units), state, state
    results = [Tensor(dtype, shape) for shape in shapes]
    return procedure([gates, weight, hidden, cell], results, len(backwards) * batch, sequence)


def lstm(
    x: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None,
    hidden: Tensor,
    cell: Tensor,
    *,
    backwards: tuple[bool, ...],
    zoneout_cell: float = 0.0,
    zoneout_hidden: float = 0.0,
) -> tuple[Tensor, ...]:
    """Return `y [T, B, D * H]`, and the last hidden and cell states `[D, B, H]`.

    `x` is `[T, B, I]`, the weights are `[D, 4 * H, I]` and `[D, 4 * H, H]`, and `bias` is
    `[D, 8 * H]`. The gates are in the order input, output, forget, cell.
    """
    dtype = common_dtype(*filter(None, (x, input_weight, hidden_weight, bias, hidden, cell)))
    require_dtype(x, FLOATS)
    for role, tensor in ("the input", x), ("the hidden weight", hidden_weight):
        require_rank(tensor, 3, role, exact=True)
    (_, batch, features), units, directions = x.shape, hidden_weight.shape[2], len(backwards)
    for role, operand, shape in (
        ("the hidden weight", hidden_weight, (directions, 4 * units, units)),
        ("the input weight", input_weight, (directions, 4 * units, features)),
        ("the bias", bias, (directions, 8 * units)),
        ("the first hidden state", hidden, (directions, batch, units)),
        ("the first cell state", cell, (directions, batch, units)),
    ):
        if operand is not None:
            require_shape(operand, shape, role)

    columns = directions * 4 * units
    stacked = reshape(input_weight, shape=(columns, input_weight.shape[2]))
    gates = matmul(widened(x), widened(transpose(stacked, order=(1, 0))))
    if bias is not None:
        halves = (widened(narrow(bias, 1, start, 4 * units)) for start in (0, 4 * units))
        gates = add(gates, reshape(add(*halves), shape=(columns,)))
    results = recur(
        gates,
        *map(widened, (transpose(hidden_weight, order=(0, 2, 1)), hidden, cell)),
        backwards=backwards,
        zoneout_cell=zoneout_cell,
        zoneout_hidden=zoneout_hidden,
    )
    return tuple(cast(result, dtype=dtype) for result in results)
