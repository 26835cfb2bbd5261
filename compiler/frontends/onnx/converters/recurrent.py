"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from .....ir.checks import require_equal
from .....ir.graph import Tensor
from .....ir.operator import known_value, number
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import recurrent
from ....ops.cells import ACTIVATIONS, PLAIN_LSTM, Activation, Cell
from ....ops.gathering import positions, within
from ....ops.movement import broadcast_to, concat, expand_dims, narrow, reshape, transpose
from ....ops.requirements import require_rank, require_shape
from ...common.operands import require_choice
from ..registry import converter

_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _cells(
    plain: Cell, count: int, names: Sequence[bytes], alphas: Sequence[float], betas: Sequence[float]
) -> list[Cell]:
    """Return each direction's cell. Only an activation that takes an alpha or beta uses one up."""
    if not names:
        return [plain] * count
    each, numbers, found = len(plain.activations), (iter(alphas), iter(betas)), []
    # The schema's default for RNN names two, whatever the direction.
    if len(names) != each * count and (plain.kind, len(names)) != ("rnn", 2):
        raise Error(f"activations has {len(names)} names; it must have {each * count}")
    for name in (name.decode(errors="replace").lower() for name in names):
        require_choice(name, ACTIVATIONS, "an activation")
        found.append(Activation(name, tuple(map(next, numbers, ACTIVATIONS[name][1]))))
    return [replace(plain, activations=(*found[i * each :][:each],)) for i in range(count)]


def _layer(
    plain: Cell,
    x: Tensor,
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[bytes] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    require_choice(direction, _BACKWARDS, "direction")
    require_choice(layout, [0, 1], "layout")
    if clip is not None and not clip >= 0:
        raise Error(f"clip is {clip}; it must not be negative")
    backwards = _BACKWARDS[direction]
    count = len(backwards)
    resets_first = plain.kind == "gru" and not linear_before_reset
    plain = replace(plain, clip=clip, couples_gates=bool(input_forget), resets_first=resets_first)
    cells = _cells(plain, count, activations, activation_alpha, activation_beta)

    def time_first(tensor: Tensor, role: str) -> Tensor:
        require_rank(tensor, 3, role, exact=True)
        return transpose(tensor, order=(1, 0, 2)) if layout else tensor

    x = time_first(x, "X")
    require_rank(hidden_weight, 3, "R", exact=True)
    (steps, batch, _), units = x.shape, hidden_weight.shape[2]
    if hidden_size is not None:
        require_equal(units, hidden_size, f"hidden_size is {hidden_size}; by R it must be ", units)
    lengths = lengths and _short_lengths(lengths, x)
    running = lengths and e.less(positions((steps, batch), 0), lengths)
    if peepholes is not None and peepholes.data is not None and not peepholes.data.any():
        peepholes = None
    zeros = broadcast_to(number(0, x.dtype), shape=(count, batch, units))
    hidden = time_first(hidden, "initial_h") if hidden else zeros
    memory = time_first(memory, "initial_c") if memory else zeros

    def directions(first: int, length: int) -> tuple[Tensor, ...]:
        def part(operand: Tensor) -> Tensor:
            if length == count:
                return operand
            require_shape(operand, (count, *operand.shape[1:]), "an operand of both directions")
            return narrow(operand, 0, first, length)

        return recurrent.layer(
            *(x, part(input_weight), part(hidden_weight), bias and part(bias)),
            *(part(hidden), part(memory)),
            backwards=backwards[first : first + length],
            cell=cells[first],
            peepholes=peepholes and part(peepholes),
            running=running,
        )

    if len(set(cells)) == 1:
        y, *states = directions(0, count)
    else:
        pairs = zip(directions(0, 1), directions(1, 1), (2, 0, 0), strict=True)
        y, *states = (concat(a, b, axis=axis) for a, b, axis in pairs)
    if lengths is not None:  # as in ONNX Runtime, an empty sequence ends in zeros
        is_empty = expand_dims(e.equal(lengths, number(0, "int64")), [1])
        states = [e.where(is_empty, number(0, x.dtype), state) for state in states]
    y = reshape(y, shape=(steps, batch, count, units))
    y = transpose(y, order=(1, 0, 2, 3) if layout else (0, 2, 1, 3))
    return y, *(time_first(state, "a state") for state in states)


def _short_lengths(lengths: Tensor, x: Tensor) -> Tensor | None:
    """Return the lengths, checked and as int64, or None if all are known to be full."""
    steps, batch, _ = x.shape
    require_shape(lengths, (batch,), "sequence_lens")
    known = known_value(lengths)
    if known is not None and all(length == steps for length in known.flat):
        return None
    return within(lengths, steps, "a length in sequence_lens")


lstm = converter("LSTM")(partial(_layer, PLAIN_LSTM))
converter("GRU")(partial(_layer, Cell("gru", PLAIN_LSTM.activations[:2])))
converter("RNN")(partial(_layer, Cell("rnn", (Activation("tanh"),))))
