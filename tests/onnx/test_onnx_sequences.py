"""LSTM, running sums and ranking."""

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


@pytest.mark.parametrize(
    ("more", "attributes", "message"),
    [
        ([], {"clip": 1.0}, "clip"),
        ([], {"input_forget": 1}, "input_forget"),
        ([], {"activations": ["Relu", "Tanh", "Tanh"]}, "activations"),
        ([np.int32([4, 3])], {}, "sequence_lens"),
        ([None, None, None, np.ones((1, 15), "float32")], {}, "peephole"),
    ],
)
def test_lstm_refusals(sketch, tmp_path, more, attributes, message):
    m = sketch()
    m.LSTM(m.random(4, 2, 3), *lstm_weights(m), *more, hidden_size=5, **attributes)
    with pytest.raises(nnkiln.Error, match=message) as caught:
        nnkiln.compile(m.model(), tmp_path / "model.so")
    assert caught.value.code.name == "UNSUPPORTED"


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
