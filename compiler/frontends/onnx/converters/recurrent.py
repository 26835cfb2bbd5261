"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

from ....checks import require_equal
from ....graph import Tensor
from ....ops import recurrent
from ....ops.definition import known_value, number
from ....ops.movement import broadcast_to, reshape, transpose
from ....ops.requirements import require_rank
from ..operands import require_choice
from ..registry import converter, unsupported

_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_ACTIVATIONS = ["sigmoid", "tanh", "tanh"]


@converter("LSTM")
def lstm(
    x: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[bytes] = (),
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    require_choice(direction, _BACKWARDS, "direction")
    require_choice(input_forget, [0], "input_forget")
    require_choice(layout, [0, 1], "layout")
    backwards = _BACKWARDS[direction]
    names = [name.decode(errors="replace") for name in activations]
    if names and [name.lower() for name in names] != _ACTIVATIONS * len(backwards):
        raise unsupported(f"activations is {names}; each direction must have Sigmoid, Tanh, Tanh")
    if peepholes is not None and (peepholes.data is None or peepholes.data.any()):
        raise unsupported("the peephole input P is not supported; export without it")

    def time_first(tensor: Tensor, role: str) -> Tensor:
        require_rank(tensor, 3, role, exact=True)
        return transpose(tensor, order=(1, 0, 2)) if layout else tensor

    x = time_first(x, "X")
    require_rank(hidden_weight, 3, "R", exact=True)
    (steps, batch, _), units = x.shape, hidden_weight.shape[2]
    if hidden_size is not None:
        require_equal(units, hidden_size, f"hidden_size is {hidden_size}; by R it must be ", units)
    if lengths is not None:
        known = known_value(lengths)
        if known is None or any(length != steps for length in known.flat):
            raise unsupported(
                "sequence_lens is not supported unless each is known to be the length of X; "
                "export without packed sequences"
            )
    zeros = broadcast_to(number(0, x.dtype), shape=(len(backwards), batch, units))
    y, *states = recurrent.lstm(
        *(x, input_weight, hidden_weight, bias),
        time_first(hidden, "initial_h") if hidden else zeros,
        time_first(cell, "initial_c") if cell else zeros,
        backwards=backwards,
    )
    y = reshape(y, shape=(steps, batch, len(backwards), units))
    y = transpose(y, order=(1, 0, 2, 3) if layout else (0, 2, 1, 3))
    return y, *(time_first(state, "a state") for state in states)
