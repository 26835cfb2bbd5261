"""Recurrent layers."""

from __future__ import annotations

from typing import Annotated

from .....ir.checks import require_equal
from .....ir.graph import Tensor
from ....ops import recurrent
from ..enums import Op
from ..operands import Floats, tensor
from ..parameters import Flag, Float, Parameter, at_least, between, one_of
from ..registry import Family, builds

Size = Annotated[int, Parameter("int64", at_least(0))]
Share = Annotated[float, Parameter("float32", between(0, 1))]


class Recurrent(Family):
    @builds(Op.LSTM, outputs=("y", "hy", "cy"))
    def lstm(
        self,
        x: Floats,
        w_ih: Floats,
        w_hh: Floats,
        bias: Floats,
        hx: Floats,
        cx: Floats,
        *,
        bidirectional: Flag = False,
        has_bias: Flag = False,
        input_size: Size = 0,
        hidden_size: Size = 0,
        num_layers: Annotated[int, Parameter("int64", at_least(0), supported=one_of(0, 1))] = 0,
        num_directions: Annotated[int, Parameter("int64", one_of(0, 1, 2))] = 0,
        dropout: Float = 0.0,
        zoneout_cell: Share = 0.0,
        zoneout_hidden: Share = 0.0,
        proj_size: Annotated[int, Parameter("int64", at_least(0), supported=one_of(0))] = 0,
    ) -> tuple[Tensor, ...]:
        """Run one LSTM layer over `x [T, B, I]`, giving `y [T, B, D * H]` and the last states.

        `D` is 2 if `bidirectional`, and the second direction walks backwards. `w_ih` is
        `[D, 4 * H, I]`, `w_hh` is `[D, 4 * H, H]`, `bias` is `[D, 8 * H]`, and the states are
        `[D, B, H]`. The gates are in the order input, output, forget, cell. A zoneout is the share
        of the old state that is carried on. A size of 0 is taken from the tensors. `has_bias` and
        `dropout` have no effect.
        """
        backwards = (False, True) if bidirectional else (False,)
        results = recurrent.layer(
            *(tensor(x), tensor(w_ih), tensor(w_hh), tensor(bias), tensor(hx), tensor(cx)),
            backwards=backwards,
            zoneout_cell=zoneout_cell,
            zoneout_hidden=zoneout_hidden,
        )
        for name, given, found in (
            ("input_size", input_size, tensor(x).shape[2]),
            ("hidden_size", hidden_size, tensor(w_hh).shape[2]),
            ("num_directions", num_directions, len(backwards)),
        ):
            if given:
                require_equal(given, found, f"parameter {name} is {given}; it must be 0 or ", found)
        return results
