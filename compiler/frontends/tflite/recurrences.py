"""What the recurrent operators share: their states, activations, and the loop over time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ....ir.graph import Tensor
from ....ir.symbolic import Extent
from ...ops import elementwise as e
from ...ops.arithmetic import clip
from ...ops.broadcasting import stretched_to
from ...ops.linear import matmul
from ...ops.movement import (
    broadcast_to,
    expand_dims,
    narrow,
    reshape,
    slice_axis,
    squeeze,
    transpose,
)
from ..common.control_flow import Iteration, repeat
from ..common.unsupported import unsupported

# From one step's input and the states to the new states, of which the first is the output.
Step: TypeAlias = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]

TANH = 4
_ACTIVATIONS: dict[int, Callable[[Tensor], Tensor]] = {
    0: lambda x: x,
    1: e.relu,
    2: lambda x: clip(x, -1, 1),
    3: lambda x: clip(x, 0, 6),
    TANH: e.tanh,
}


def activate(x: Tensor, activation: int) -> Tensor:
    if activation not in _ACTIVATIONS:
        raise unsupported(f"the activation is number {activation}; use TANH, a RELU or none")
    return _ACTIVATIONS[activation](x)


def dense(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` has a row for each result."""
    return matmul(x, transpose(weight, order=(1, 0)))


def state_rows(state: Tensor, batch: Extent, width: Extent) -> Tensor:
    """Return a state as `[batch, width]`. A file declares one row if its batch is dynamic."""
    count = batch if isinstance(state.size, int) and state.size != width else state.size // width
    rows = stretched_to(reshape(state, shape=(count, width)), (batch, width), "the state")
    return broadcast_to(rows, shape=(batch, width))


def scan(
    step: Step, inputs: Tensor, states: Sequence[Tensor], backward: bool = False
) -> tuple[Tensor, Sequence[Tensor]]:
    """Run `step` along the first axis of `inputs`. Return its outputs, and the last states."""
    length = inputs.shape[0]
    if length == 1:
        last = step(squeeze(inputs, [0]), states)
        return expand_dims(last[0], [0]), last

    def iteration(index: Extent, carried: Sequence[Tensor]) -> Iteration:
        row = narrow(inputs, 0, length - 1 - index if backward else index, 1)
        new = step(squeeze(row, [0]), carried)
        return Iteration(new, new[:1])

    last, (outputs,), _ = repeat(length, 1, states, iteration)
    return slice_axis(outputs, 0, None, None, -1) if backward else outputs, last
