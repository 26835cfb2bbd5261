"""LSTMs, plain RNNs and the SVDF. Each leaves its last states where it found the first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from .....ir.graph import Tensor
from .....ir.operator import require_dtype
from .....ir.symbolic import Extent
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.fixed_point import rescale, saturate
from ....ops.movement import concat, expand_dims, narrow, reshape, squeeze, transpose
from ....ops.reduction import reduce
from ....ops.requirements import divided, require_rank, require_shape
from ...common.unsupported import unsupported
from ..integer_lstm import IntegerLstm, integer_dense, scale_of, to_int8, wide
from ..lstm import GATES, Lstm, run_on_floats
from ..model import Entry, Operation, damaged
from ..recurrences import activate, dense, scan, state_rows
from ..registry import Takes, converter
from ..translation import Translator
from ..values import Value

_LSTM_WEIGHTS = 17


class _States:
    """The state operands of a node, by their positions. Only variable tensors are updated."""

    def __init__(
        self, operation: Operation, translator: Translator, operands: Mapping[int, Value | None]
    ) -> None:
        self._translator = translator
        self._entries = [operation.inputs[position] for position in operands]
        self.values = [x for x in operands.values() if x]
        if len(self.values) < len(operands):
            raise damaged(f"its state, input {' or '.join(map(str, operands))}, is missing")

    def rows(self, batch: Extent, *widths: Extent) -> list[Tensor]:
        pairs = zip(self.values, widths, strict=True)
        return [state_rows(state.tensor, batch, width) for state, width in pairs]

    def store(self, tensors: Sequence[Tensor]) -> None:
        for entry, old, new in zip(self._entries, self.values, tensors, strict=True):
            shape = old.tensor.shape if old.tensor.size == new.size else new.shape
            if entry and entry.is_state:
                self._translator.write(entry, Value(reshape(new, shape=shape), entry.quant))


@converter("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", takes=Takes.VALUES)
def lstm(
    x: Value,
    *operands: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    kernel_type: int = 0,
    time_major: bool = True,
    diagonal_recurrent_tensors: bool = False,
    operation: Operation,
    translator: Translator,
    outputs: Sequence[Entry],
) -> Value:
    if kernel_type:
        raise unsupported("it has the basic kernel; convert the model with the full one")
    if len(operands) not in (19, 23):
        raise damaged(f"it has {len(operands) + 1} inputs, and takes 20 or 24")
    cell = Lstm.of(
        *(operands[:_LSTM_WEIGHTS], operands[19:], fused_activation_function),
        *((cell_clip, proj_clip), diagonal_recurrent_tensors),
    )
    is_one_step = operation.kind == "LSTM" and x.tensor.rank == 2
    steps = expand_dims(x.tensor, [0]) if is_one_step else _time_first(x.tensor, time_major)
    states = _States(operation, translator, {18: operands[17], 19: operands[18]})
    y = _lstm(cell, Value(steps, x.quant), states, operation.intermediates)
    y = squeeze(y, [0]) if is_one_step else _time_first(y, time_major)
    return Value(y, outputs[0].quant if outputs else None)


@converter("BIDIRECTIONAL_SEQUENCE_LSTM", takes=Takes.VALUES)
def bidirectional_lstm(
    x: Value,
    *operands: Value | None,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    merge_outputs: bool,
    time_major: bool,
    operation: Operation,
    translator: Translator,
) -> list[Tensor]:
    if len(operands) != 47:
        raise damaged(f"it has {len(operands) + 1} inputs, and takes 48")
    results = []
    for side in range(2):
        weights = operands[_LSTM_WEIGHTS * side :][:_LSTM_WEIGHTS]
        cell = Lstm.of(weights, (), fused_activation_function, (cell_clip, proj_clip))
        extra = dict(zip(GATES, operands[39 + 4 * side :], strict=False))
        steps = _side_input(x, operands[38], any(extra.values()), side, time_major)
        widened = {gate: _beside(weight, extra[gate]) for gate, weight in cell.weights.items()}
        places = 35 + 2 * side, 36 + 2 * side
        states = _States(operation, translator, {i: operands[i - 1] for i in places})
        y = _lstm(replace(cell, weights=widened), Value(steps), states, (), backward=bool(side))
        results.append(_time_first(y, time_major))
    return [concat(*results, axis=2)] if merge_outputs else results


def _lstm(
    cell: Lstm, x: Value, states: _States, intermediates: Sequence[Entry], backward: bool = False
) -> Tensor:
    _, batch, features = x.tensor.shape
    cell.check_shapes(features)
    first = states.rows(batch, cell.width, cell.units)
    if x.quant:
        hidden, memory = states.values
        y, last = IntegerLstm(cell, hidden, memory, intermediates).run(x, first)
    else:
        y, last = run_on_floats(cell, x.tensor, first, backward)
    states.store(last)
    return y


@converter("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", takes=Takes.VALUES)
def rnn(
    x: Value,
    weight: Value,
    recurrent: Value,
    bias: Value,
    state: Value,
    *,
    fused_activation_function: int,
    time_major: bool = True,
    operation: Operation,
    translator: Translator,
) -> Tensor:
    is_one_step = operation.kind == "RNN"
    steps = _time_first(expand_dims(x.real, [0]) if is_one_step else x.real, time_major)
    states = _States(operation, translator, {4: state})
    y = _rnn(steps, weight, recurrent, bias, states, fused_activation_function, backward=False)
    return squeeze(y, [0]) if is_one_step else _time_first(y, time_major)


@converter("BIDIRECTIONAL_SEQUENCE_RNN", takes=Takes.VALUES)
def bidirectional_rnn(
    x: Value,
    *operands: Value | None,
    fused_activation_function: int,
    merge_outputs: bool,
    time_major: bool,
    operation: Operation,
    translator: Translator,
) -> list[Tensor]:
    given = [operand for operand in operands[:8] if operand]
    if len(operands) != 11 or len(given) != 8:
        raise damaged(f"it has {len(operands) + 1} inputs, and takes 12, of which it needs 9")
    results = []
    for side in range(2):
        (weight, recurrent, bias, state), extra = given[4 * side :][:4], operands[9 + side]
        y = _rnn(
            _side_input(x, operands[8], extra is not None, side, time_major),
            *(_beside(weight, extra), recurrent, bias),
            _States(operation, translator, {4 + 4 * side: state}),
            fused_activation_function,
            backward=bool(side),
        )
        results.append(_time_first(y, time_major))
    return [concat(*results, axis=2)] if merge_outputs else results


def _rnn(
    x: Tensor,
    weight: Value,
    recurrent: Value,
    bias: Value,
    states: _States,
    activation: int,
    backward: bool,
) -> Tensor:
    (_, batch, features), units = x.shape, bias.tensor.size
    require_shape(bias.tensor, (units,), "the bias")
    require_shape(weight.tensor, (units, features), "the weight")
    require_shape(recurrent.tensor, (units, units), "the recurrent weight")

    def step(inputs: Tensor, hidden: Sequence[Tensor]) -> list[Tensor]:
        return [activate(e.add(inputs, dense(hidden[0], recurrent.real)), activation)]

    inputs = e.add(dense(x, weight.real), bias.real)
    y, last = scan(step, inputs, states.rows(batch, units), backward)
    states.store(last)
    return y


@converter("SVDF", takes=Takes.VALUES)
def svdf(
    x: Value,
    feature_weight: Value,
    time_weight: Value,
    bias: Value | None = None,
    state: Value | None = None,
    *,
    rank: int,
    fused_activation_function: int,
    operation: Operation,
    translator: Translator,
    outputs: Sequence[Entry],
) -> Value:
    """Each filter weighs its last results over time, and a unit adds up `rank` filters."""
    if state is None or len(outputs) != 1:
        raise damaged("it must have a state as input 4, and one output")
    require_rank(x.tensor, 2, exact=True)
    require_rank(time_weight.tensor, 2, "the time weight", exact=True)
    (batch, features), (filters, memory) = x.tensor.shape, time_weight.tensor.shape
    if rank < 1 or not isinstance(memory, int) or memory < 1:
        raise Error(f"the rank is {rank} and the memory {memory}; both must be fixed and positive")
    units = divided(filters, rank, "the number of filters")
    require_shape(feature_weight.tensor, (filters, features), "the feature weight")
    if bias:
        require_shape(bias.tensor, (units,), "the bias")
    states = _States(operation, translator, {4: state})

    def over_time(newest: Tensor, weight: Tensor) -> Tensor:
        past = reshape(states.rows(batch, filters * memory)[0], shape=(batch, filters, memory))
        window = concat(narrow(past, 2, 1, memory - 1), expand_dims(newest, [2]), axis=2)
        states.store([window])
        terms = e.multiply(e.cast(window, dtype=weight.dtype), weight)
        terms = reshape(terms, shape=(batch, units, rank * memory))
        total = squeeze(reduce(terms, axes=(2,), reducer="sum"), [2])
        return e.add(total, e.cast(bias.tensor, dtype=total.dtype)) if bias else total

    if x.quant is None:
        total = over_time(dense(x.tensor, feature_weight.real), time_weight.real)
        return Value(activate(total, fused_activation_function))
    if bias:
        require_dtype(bias.tensor, ["int32"], "the bias")
    # LiteRT leaves the activation of integers to the output's saturation.
    with np.errstate(over="ignore"):  # `rescale` refuses what overflows
        state_scale = scale_of(state, "int16", "the state")
        into = scale_of(x, "int8", "the input") * scale_of(feature_weight, "int8", "a weight")
        out = state_scale * scale_of(time_weight, "int16", "the time weight")
        into, out = into / state_scale, out / scale_of(outputs[0], "int8", "the output")
    newest = saturate(rescale(integer_dense(x, feature_weight.tensor), into), "int16")
    total = over_time(e.cast(newest, dtype="int16"), wide(time_weight.tensor))
    return Value(to_int8(rescale(total, out), outputs[0].quant), outputs[0].quant)


def _time_first(x: Tensor, time_major: bool) -> Tensor:
    """Done twice, it gives the first order again."""
    require_rank(x, 3, exact=True)
    return x if time_major else transpose(x, order=(1, 0, 2))


def _side_input(
    x: Value, auxiliary: Value | None, has_weights: bool, side: int, time_major: bool
) -> Tensor:
    """An auxiliary input with weights joins the first. Without them, it is the backward side's."""
    steps = _time_first(x.real, time_major)
    if auxiliary is None:
        return steps
    other = _time_first(auxiliary.real, time_major)
    if has_weights:
        return concat(steps, other, axis=2)
    return other if side else steps


def _beside(weight: Value, auxiliary: Value | None) -> Value:
    if auxiliary is None:
        return weight
    require_rank(weight.tensor, 2, "a weight", exact=True)
    return Value(concat(weight.real, auxiliary.real, axis=1))
