"""One direction of an LSTM: its operands, and how it runs on floats."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ....ir.graph import Tensor
from ....ir.operator import number
from ....ir.symbolic import Extent, Shape
from ...ops import elementwise as e
from ...ops.arithmetic import clip
from ...ops.cells import Activation, Cell
from ...ops.movement import broadcast_to, concat, expand_dims, narrow, squeeze
from ...ops.recurrent import layer
from ...ops.reduction import standardize
from ...ops.requirements import require_rank, require_shape
from .model import damaged
from .recurrences import TANH, activate, dense, scan
from .values import Value

ByGate: TypeAlias = Mapping[str, Value]

GATES = ("input", "forget", "cell", "output")
_PEEPING = ("input", "forget", "output")
_CORE_ORDER = ("input", "output", "forget", "cell")
_CORE_ACTIVATIONS = {
    0: Activation("affine", (1.0, 0.0)),
    1: Activation("relu"),
    TANH: Activation("tanh"),
}
_EPSILON = 1e-8  # LiteRT's


@dataclass(frozen=True)
class Lstm:
    """With no input gate, that gate is 1 less the forget gate. A clip of 0 is none."""

    weights: ByGate
    recurrent: ByGate
    peepholes: ByGate
    biases: ByGate
    projection: Value | None
    projection_bias: Value | None
    norms: ByGate
    activation: int
    cell_clip: float
    projection_clip: float
    is_diagonal: bool = False

    @staticmethod
    def of(
        operands: Sequence[Value | None],
        norms: Sequence[Value | None],
        activation: int,
        clips: tuple[float, float],
        is_diagonal: bool = False,
    ) -> Lstm:
        """`operands` are the 17 from the first weight to the projection's bias."""
        gates = GATES if operands[0] else GATES[1:]

        def by_gate(parts: Sequence[Value | None], role: str, names: Sequence[str]) -> ByGate:
            given = dict(zip(names, parts, strict=False))
            found = {gate: x for gate, x in given.items() if x and gate in gates}
            missing = [gate for gate in names if gate in gates and gate not in found]
            if missing and (found or role not in ("peephole", "norm")):
                raise damaged(f"the {missing[0]} gate has no {role}")
            return found

        return Lstm(
            by_gate(operands[0:4], "weight", GATES),
            by_gate(operands[4:8], "recurrent weight", GATES),
            by_gate(operands[8:11], "peephole", _PEEPING),
            by_gate(operands[11:15], "bias", GATES),
            projection=operands[15],
            projection_bias=operands[16],
            norms=by_gate(norms, "norm", GATES),
            activation=activation,
            cell_clip=clips[0],
            projection_clip=clips[1],
            is_diagonal=is_diagonal,
        )

    @property
    def units(self) -> Extent:
        return self.weights["output"].tensor.shape[0]

    @property
    def width(self) -> Extent:
        """Of the output."""
        return self.projection.tensor.shape[0] if self.projection else self.units

    def check_shapes(self, features: Extent) -> None:
        for matrix in filter(None, (self.weights["output"], self.projection)):
            require_rank(matrix.tensor, 2, "a weight", exact=True)
        units, width = self.units, self.width
        expected: list[tuple[str, ByGate, Shape]] = [
            ("weight", self.weights, (units, features)),
            ("recurrent weight", self.recurrent, (units,) if self.is_diagonal else (units, width)),
            ("peephole", self.peepholes, (units,)),
            ("bias", self.biases, (units,)),
            ("norm", self.norms, (units,)),
        ]
        for role, parts, shape in expected:
            for gate, part in parts.items():
                require_shape(part.tensor, shape, f"the {gate} gate's {role}")
        if self.projection:
            require_shape(self.projection.tensor, (width, units), "the projection")
            if self.projection_bias:
                require_shape(self.projection_bias.tensor, (width,), "the projection's bias")

    def by_gate(self, joined: Tensor) -> dict[str, Tensor]:
        """Part the columns of a matrix, which has those of each gate in turn."""
        units = self.units
        return {gate: narrow(joined, 1, i * units, units) for i, gate in enumerate(self.weights)}


def run_on_floats(
    lstm: Lstm, x: Tensor, states: Sequence[Tensor], backward: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """Return the outputs for `x [time, batch, features]`, and the last output and cell states."""
    is_unusual = lstm.projection or lstm.norms or lstm.is_diagonal
    if not is_unusual and lstm.activation in _CORE_ACTIVATIONS:
        return _in_one_kernel(lstm, x, states, backward)
    recurrent = _joined(lstm.recurrent)

    def step(inputs: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        hidden, cell = states
        if lstm.is_diagonal:
            recalled = e.multiply(concat(*[hidden] * len(lstm.weights), axis=1), recurrent)
        else:
            recalled = dense(hidden, recurrent)
        sums = lstm.by_gate(e.add(inputs, recalled))

        def gate(name: str, cell: Tensor) -> Tensor:
            total = sums[name]
            if name in lstm.peepholes:
                total = e.add(total, e.multiply(cell, lstm.peepholes[name].real))
            if lstm.norms:
                total = e.multiply(standardize(total, [1], _EPSILON), lstm.norms[name].real)
            total = e.add(total, lstm.biases[name].real)
            return activate(total, lstm.activation) if name == "cell" else e.sigmoid(total)

        kept = gate("forget", cell)
        entering = gate("input", cell) if "input" in sums else e.subtract(number(1, x.dtype), kept)
        cell = e.add(e.multiply(kept, cell), e.multiply(entering, gate("cell", cell)))
        cell = _clipped(cell, lstm.cell_clip)
        hidden = e.multiply(gate("output", cell), activate(cell, lstm.activation))
        if lstm.projection:
            hidden = dense(hidden, lstm.projection.real)
            if lstm.projection_bias:
                hidden = e.add(hidden, lstm.projection_bias.real)
            hidden = _clipped(hidden, lstm.projection_clip)
        return [hidden, cell]

    return scan(step, dense(x, _joined(lstm.weights)), states, backward)


def _in_one_kernel(
    lstm: Lstm, x: Tensor, states: Sequence[Tensor], backward: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    def stacked(parts: ByGate) -> Tensor:
        real = {gate: part.real for gate, part in parts.items()}
        if "input" not in real:
            real["input"] = e.negative(real["forget"])  # 1 - sigmoid(z) is sigmoid(-z)
        return expand_dims(concat(*(real[g] for g in _CORE_ORDER if g in real), axis=0), [0])

    bias, squash = stacked(lstm.biases), _CORE_ACTIVATIONS[lstm.activation]
    bias = concat(bias, broadcast_to(number(0, x.dtype), shape=bias.shape), axis=1)
    activations = Activation("sigmoid"), squash, squash
    y, *last = layer(
        *(x, stacked(lstm.weights), stacked(lstm.recurrent), bias),
        *(expand_dims(state, [0]) for state in states),
        backwards=(backward,),
        cell=Cell("lstm", activations, memory_clip=max(lstm.cell_clip, 0)),
        peepholes=stacked(lstm.peepholes) if lstm.peepholes else None,
    )
    return y, [squeeze(state, [0]) for state in last]


def _joined(parts: ByGate) -> Tensor:
    return concat(*(part.real for part in parts.values()), axis=0)


def _clipped(x: Tensor, limit: float) -> Tensor:
    return clip(x, -limit, limit) if limit > 0 else x
