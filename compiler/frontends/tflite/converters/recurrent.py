"""The LSTM that Keras layers are converted to. Its states are zero at the start of each run."""

from __future__ import annotations

from .....ir.graph import Tensor
from .....ir.operator import number
from .....ir.symbolic import Extent
from ....ops import movement
from ....ops.cells import Activation, Cell
from ....ops.recurrent import layer
from ....ops.requirements import require_rank
from ...common.unsupported import unsupported
from ..model import damaged
from ..registry import Takes, converter
from ..values import Value

_ACTIVATIONS = {0: "affine", 1: "relu", 4: "tanh"}
# The file has the gates as input, forget, cell, output; the core as input, output, forget, cell.
_GATE_ORDER = (0, 3, 1, 2)


def _is_zero(state: Value | None) -> bool:
    return state is not None and state.tensor.data is not None and not state.tensor.data.any()


@converter("UNIDIRECTIONAL_SEQUENCE_LSTM", takes=Takes.VALUES)
def unidirectional_sequence_lstm(
    x: Value,
    *operands: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    time_major: bool,
    diagonal_recurrent_tensors: bool,
) -> Tensor:
    if len(operands) not in (19, 23):
        raise damaged(f"it has {len(operands) + 1} inputs, and takes 20 or 24")
    obstacles = {
        "quantised data": x.quant,
        "coupled gates": operands[0] is None,
        "states that are not variables": not all(map(_is_zero, operands[17:19])),
        "peepholes": any(operands[8:11]),
        "a projection": any(operands[15:17]),
        "layer normalisation": any(operands[19:]),
        "diagonal weights": diagonal_recurrent_tensors,
        "an activation other than tanh or relu": fused_activation_function not in _ACTIVATIONS,
    }
    if found := [name for name, is_there in obstacles.items() if is_there]:
        raise unsupported(f"an LSTM with {' and '.join(found)} is not supported; use a plain one")

    def gates(first: int, rank: int) -> Tensor:
        parts = [part.real for i in _GATE_ORDER if (part := operands[first + i])]
        if len(parts) < len(_GATE_ORDER) or any(part.rank != rank for part in parts):
            raise damaged(f"inputs {first + 1} to {first + 4} must all be there, of rank {rank}")
        return movement.expand_dims(movement.concat(*parts, axis=0), [0])

    def zeros(*shape: Extent) -> Tensor:
        return movement.broadcast_to(number(0, x.tensor.dtype), shape=shape)

    require_rank(x.tensor, 3, exact=True)
    order = (0, 1, 2) if time_major else (1, 0, 2)
    steps, hidden_weight, bias = (
        movement.transpose(x.tensor, order=order),
        gates(4, 2),
        gates(11, 1),
    )
    name = _ACTIVATIONS[fused_activation_function]
    squash = Activation(name, (1.0, 0.0) if name == "affine" else ())
    state = zeros(1, steps.shape[1], hidden_weight.shape[2])
    y, *_ = layer(
        *(steps, gates(0, 2), hidden_weight),
        *(movement.concat(bias, zeros(*bias.shape), axis=1), state, state),
        backwards=(False,),
        cell=Cell("lstm", (Activation("sigmoid"), squash, squash), memory_clip=max(cell_clip, 0)),
    )
    return movement.transpose(y, order=order)
