"""One step of each recurrent cell, as the passes that a `Recurrence` takes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from ...ir import scalar
from ...ir.problems import Pass, Unit
from ...ir.te import Scalar


def _softplus(x: Scalar) -> Scalar:
    tail = scalar.function("exp", scalar.negative(scalar.function("fabs", x)))
    return scalar.add(scalar.maximum(x, 0), scalar.function("log", scalar.add(tail, 1)))


def _line(x: Scalar, slope: float, offset: float) -> Scalar:
    return scalar.add(scalar.multiply(x, slope), offset)


def _bounded(x: Scalar, low: float, high: float) -> Scalar:
    return scalar.minimum(scalar.maximum(x, low), high)


# Each function, and the defaults of the numbers that it takes after its argument.
ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], tuple[float, ...]]] = {
    "sigmoid": (lambda x: scalar.function("sigmoid", x), ()),
    "tanh": (lambda x: scalar.function("tanh", x), ()),
    "relu": (lambda x: scalar.maximum(x, 0), ()),
    "affine": (_line, (1.0, 0.0)),
    "leakyrelu": (lambda x, a: scalar.select(scalar.less(x, 0), scalar.multiply(x, a), x), (0.01,)),
    "thresholdedrelu": (lambda x, a: scalar.select(scalar.less(a, x), x, 0), (1.0,)),
    "scaledtanh": (
        lambda x, a, b: scalar.multiply(scalar.function("tanh", scalar.multiply(x, b)), a),
        (1.0, 1.0),
    ),
    "hardsigmoid": (lambda x, a, b: _bounded(_line(x, a, b), 0, 1), (0.2, 0.5)),
    "elu": (
        lambda x, a: scalar.select(scalar.less(x, 0), _line(scalar.function("exp", x), a, -a), x),
        (1.0,),
    ),
    "softsign": (lambda x: scalar.divide(x, scalar.add(scalar.function("fabs", x), 1)), ()),
    "softplus": (_softplus, ()),
}


@dataclass(frozen=True)
class Activation:
    name: str
    numbers: tuple[float, ...] = ()

    def __call__(self, x: Scalar) -> Scalar:
        return ACTIVATIONS[self.name][0](x, *self.numbers)


@dataclass(frozen=True)
class Cell:
    """The gates are in ONNX's order: input, output, forget, cell; or update, reset, hidden."""

    kind: Literal["lstm", "gru", "rnn"]
    activations: tuple[Activation, ...]
    clip: float | None = None  # bounds each gate before its activation
    couples_gates: bool = False  # whether an LSTM's forget gate is 1 less its input gate
    resets_first: bool = False  # whether a GRU resets the state, and not its product
    memory_clip: float = 0.0  # unless it is 0, bounds an LSTM's cell state

    @property
    def gates(self) -> int:
        return {"lstm": 4, "gru": 3, "rnn": 1}[self.kind]


PLAIN_LSTM = Cell("lstm", (Activation("sigmoid"), Activation("tanh"), Activation("tanh")))


@dataclass(frozen=True)
class Step:
    """`given` names the optional arrays. A share of `zoneout` of each state is kept as it was."""

    cell: Cell
    given: Collection[str]
    zoneout_cell: float
    zoneout_hidden: float

    def passes(self) -> tuple[Pass, ...]:
        """They are many, as short chains of work overlap where one long one would not."""
        return tuple({"lstm": self._lstm, "gru": self._gru, "rnn": self._rnn}[self.cell.kind]())

    def _lstm(self) -> Iterator[Pass]:
        f, g, h = self.cell.activations
        peeps = "vectors" in self.given

        def open_gate(unit: Unit, gate: int, cell: Scalar) -> None:
            total = self._total(unit, gate)
            if peeps:
                total = scalar.add(total, scalar.multiply(unit.get("vectors", gate), cell))
            unit.set("sums", gate, self._activated(f, total))

        def open_gates(unit: Unit) -> None:
            for gate in (0, 2) if peeps else (0,):
                open_gate(unit, gate, unit.get("cell") if peeps else None)

        def update_cell(unit: Unit) -> None:
            entering = unit.get("sums", 0)
            kept = scalar.subtract(1, entering) if self.cell.couples_gates else unit.get("sums", 2)
            added = scalar.multiply(entering, self._activated(g, self._total(unit, 3)))
            new = scalar.add(scalar.multiply(kept, unit.get("cell")), added)
            limit = self.cell.memory_clip
            unit.set("sums", 0, _bounded(new, -limit, limit) if limit else new)
            self._carry(unit, "cell", unit.get("sums", 0))
            if peeps:
                open_gate(unit, 1, unit.get("sums", 0))

        def update_hidden(unit: Unit) -> None:
            self._emit(unit, scalar.multiply(unit.get("sums", 1), h(unit.get("sums", 0))))

        yield Pass(open_gates, gates=1 if peeps else 3, product=("hidden", "weight", "sums"))
        yield Pass(update_cell)
        yield Pass(update_hidden)

    def _gru(self) -> Iterator[Pass]:
        f, g = self.cell.activations

        def open_gates(unit: Unit) -> None:
            unit.set("sums", 0, self._activated(f, self._total(unit, 0)))

        def reset(unit: Unit) -> None:
            unit.set("cell", 0, scalar.multiply(unit.get("sums", 1), unit.get("hidden")))

        def update_hidden(unit: Unit) -> None:
            if self.cell.resets_first:
                recalled = unit.get("late_sums")
            else:
                recalled = unit.get("sums", 2)
                if "vectors" in self.given:
                    recalled = scalar.add(recalled, unit.get("vectors"))
                recalled = scalar.multiply(recalled, unit.get("sums", 1))
            new = self._activated(g, scalar.add(recalled, unit.get("gates", 2)))
            kept = unit.get("sums", 0)
            added = scalar.multiply(scalar.subtract(1, kept), new)
            self._emit(unit, scalar.add(added, scalar.multiply(kept, unit.get("hidden"))))

        yield Pass(open_gates, gates=2, product=("hidden", "weight", "sums"))
        if self.cell.resets_first:
            yield Pass(reset)
        late = ("cell", "late_weight", "late_sums") if self.cell.resets_first else None
        yield Pass(update_hidden, product=late)

    def _rnn(self) -> Iterator[Pass]:
        def update_hidden(unit: Unit) -> None:
            self._emit(unit, self._activated(self.cell.activations[0], self._total(unit, 0)))

        yield Pass(update_hidden, product=("hidden", "weight", "sums"))

    def _total(self, unit: Unit, gate: int) -> Scalar:
        return scalar.add(unit.get("sums", gate), unit.get("gates", gate))

    def _activated(self, activation: Activation, x: Scalar) -> Scalar:
        limit = self.cell.clip
        return activation(x if limit is None else _bounded(x, -limit, limit))

    def _emit(self, unit: Unit, new: Scalar) -> None:
        new = unit.let(new)
        is_partial = "running" in self.given
        unit.set("y", 0, scalar.select(unit.get("running"), new, 0) if is_partial else new)
        self._carry(unit, "hidden", new)

    def _carry(self, unit: Unit, state: str, new: Scalar) -> None:
        if share := self.zoneout_cell if state == "cell" else self.zoneout_hidden:
            kept = scalar.multiply(unit.get(state), share)
            new = scalar.add(kept, scalar.multiply(new, 1 - share))
        if "running" in self.given:
            new = scalar.select(unit.get("running"), new, unit.get(state))
        unit.set(state, 0, new)
