"""Recurrent layers, running sums and ranking."""

import numpy as np
import pytest

import nnkiln


def lstm_weights(m, directions=1):
    return [m.normal(directions, *shape) / 2 for shape in ((20, 3), (20, 5), (40,))]


def test_lstm(sketch):
    m = sketch()
    x = m.input(m.normal(4, 2, 3), ["steps", "batch", 3], "x")
    m.LSTM(x, *lstm_weights(m)[:2], hidden_size=5, direction="reverse", outputs=3)
    states = m.random(2, 2, 5), m.random(2, 2, 5)
    both = {"direction": "bidirectional", "activations": ["Sigmoid", "Tanh", "Tanh"] * 2}
    lengths = np.int32([3, 3])
    m.LSTM(
        m.random(3, 2, 3), *lstm_weights(m, 2), lengths, *states, hidden_size=5, outputs=3, **both
    )
    m.check({"x": m.normal(1, 7, 3)})


def test_lstm_with_the_batch_first(sketch, tmp_path):
    from onnx.reference import ReferenceEvaluator  # ONNX Runtime refuses this layout

    m = sketch()
    m.LSTM(m.random(2, 4, 3), *lstm_weights(m), hidden_size=5, layout=1, outputs=2)
    with nnkiln.load(nnkiln.compile(m.model(), tmp_path / "model.so")) as network:
        expected = ReferenceEvaluator(m.model()).run(None, m.feeds)
        for found, wanted in zip(network.run(m.feeds), expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-5, 1e-5, strict=True)


def weights(m, gates, directions, units):
    shapes = (gates * units, 3), (gates * units, units), (2 * gates * units,)
    return [m.normal(directions, *shape) / 3 for shape in shapes]


def test_cells_of_every_kind_on_sequences_of_any_length(sketch):
    m = sketch()
    x = m.input(m.normal(5, 3, 3), ["steps", "batch", 3], "x")
    lengths = m.input(np.int32([5, 2, 0]), ["batch"], "lengths")
    state = m.input(m.normal(2, 3, 19), [2, "batch", 19], "state")
    both = {"direction": "bidirectional", "hidden_size": 19}
    peepholes = m.normal(2, 57)
    m.LSTM(x, *weights(m, 4, 2, 19), lengths, state, state, peepholes, clip=0.7, outputs=3, **both)
    for linear in 0, 1:
        operands = x, *weights(m, 3, 2, 19), lengths if linear else None, state
        m.GRU(*operands, linear_before_reset=linear, outputs=2, **both)
    m.RNN(x, *weights(m, 1, 1, 4), lengths, hidden_size=4, direction="reverse", outputs=2)
    m.ReverseSequence(x, m.Cast(lengths, to=7))
    other = {"x": m.normal(2, 9, 3), "lengths": np.arange(9, dtype=np.int32) % 3}
    m.check({**other, "state": m.normal(2, 9, 19)})
    m.check_fails({"lengths": np.int32([1, 6, 1])}, "from 0 to 5, but is 6")


def test_activations_differ_by_direction_and_use_up_their_numbers_in_order(sketch):
    m = sketch()
    x = m.random(3, 2, 3)
    options = {"direction": "bidirectional", "hidden_size": 5, "outputs": 2}
    options |= {"activation_alpha": [0.3, 0.4, 0.5, 0.6], "activation_beta": [0.5, 0.7]}
    names = ["HardSigmoid", "Relu", "ScaledTanh", "Softsign", "Elu", "LeakyRelu"]
    m.LSTM(x, *weights(m, 4, 2, 5), activations=names, input_forget=1, **options)
    names = ["Sigmoid", "Softplus", "Affine", "ThresholdedRelu"]
    m.GRU(x, *weights(m, 3, 2, 5)[:2], activations=names, **options)
    m.check()


@pytest.mark.parametrize(
    ("more", "attributes", "message"),
    [
        ([], {"clip": -1.0}, "clip is -1"),
        ([], {"activations": ["Gelu", "Tanh", "Tanh"]}, "an activation is 'gelu'"),
        ([], {"activations": ["Tanh"]}, "it must have 3"),
        ([np.int32([4, 3, 1])], {}, "sequence_lens is"),
        ([None, None, None, np.ones((1, 14), "float32")], {}, "peepholes"),
    ],
)
def test_lstm_refusals(sketch, tmp_path, more, attributes, message):
    m = sketch()
    m.LSTM(m.random(4, 2, 3), *lstm_weights(m), *more, hidden_size=5, **attributes)
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.compile(m.model(), tmp_path / "model.so")


def test_ranking(sketch):
    m = sketch()
    x = m.input(m.normal(5, 41).round(), ["rows", "columns"], "x")
    for axis, last in (0, 0), (-1, 1):
        m.ArgMax(x, axis=axis, select_last_index=last, keepdims=last)
        m.ArgMin(m.Abs(x), axis=axis, select_last_index=1 - last)
    m.TopK(x, [3], outputs=2)
    m.TopK(x, [1], axis=0, largest=0, outputs=2)
    m.TopK(x, m.Shape(x, start=1), largest=0, outputs=2)
    m.check({"x": m.normal(1, 3)})
    old = sketch(9)
    old.TopK(old.random(4, 6), k=2, outputs=2)
    old.check()


def test_nan_is_the_extreme_as_in_numpy(sketch, tmp_path):
    m = sketch()
    array = m.normal(3, 50)
    array[0, [7, 40]], array[1] = np.nan, np.inf
    x = m.input(array)
    m.ArgMax(x, axis=1, keepdims=0)
    m.ArgMin(x, axis=1, keepdims=0)
    with nnkiln.load(nnkiln.compile(m.model(), tmp_path / "model.so")) as network:
        np.testing.assert_array_equal(network.run(m.feeds), [array.argmax(1), array.argmin(1)])


def test_long_and_wide_running_sums(sketch):
    m = sketch()
    x = m.input(m.rng.integers(-9, 9, (2, 100_000, 3)), ["a", "b", "c"], "x")
    for axis, flag in (0, 0), (1, 1), (2, 1):
        m.CumSum(x, np.int64(axis), exclusive=flag, reverse=axis % 2)
    m.check({"x": m.rng.integers(-9, 9, (3, 1, 21))})
