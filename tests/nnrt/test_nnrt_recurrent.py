"""LSTM against its formulas in NumPy's float64."""

import numpy as np
import pytest

import nnkiln
from nnrt.harness import Case, Given, check_cases

TOLERANCES = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-12}


def lstm(arrays, zoneout_cell=0.0, zoneout_hidden=0.0):
    x, w_ih, w_hh, bias, h, c = (array.astype("float64") for array in arrays)
    directions, batch, units = h.shape
    y = np.zeros((len(x), batch, directions, units))
    for d in range(directions):
        for t in range(len(x))[:: 1 - 2 * d]:
            gates = x[t] @ w_ih[d].T + h[d] @ w_hh[d].T + bias[d].reshape(2, -1).sum(0)
            i, o, f = np.split(1 / (1 + np.exp(-gates[:, : 3 * units])), 3, 1)
            cell = f * c[d] + i * np.tanh(gates[:, 3 * units :])
            y[t, :, d] = o * np.tanh(cell)
            c[d] = zoneout_cell * c[d] + (1 - zoneout_cell) * cell
            h[d] = zoneout_hidden * h[d] + (1 - zoneout_hidden) * y[t, :, d]
    y = y.reshape(len(x), batch, directions * units)
    return [result.astype(arrays[0].dtype) for result in (y, h, c)]


def operands(dtype, steps, batch, units, directions, features=3):
    rng, state = np.random.default_rng(units), (directions, batch, units)
    weights = [(directions, 4 * units, n) for n in (features, units)]
    shapes = [(steps, batch, features), *weights, (directions, 8 * units), state, state]
    return [rng.uniform(-0.5, 0.5, shape).astype(dtype) for shape in shapes]


def test_sizes_around_the_tile(tmp_path):
    cases = []
    for dtype, sizes, weights, zoneout in (
        ("float32", (4, 1, 32, 1), "const", {}),
        ("float32", (3, 7, 17, 2), "input", {"zoneout_cell": 0.25, "zoneout_hidden": 0.5}),
        ("float32", (3, 8, 21, 2), "dynamic", {"zoneout_hidden": 1.0}),
        ("float16", (1, 2, 1, 2), "const", {}),
        ("float64", (2, 3, 5, 1), "const", {"zoneout_cell": 0.75}),
    ):
        arrays, dynamic = operands(dtype, *sizes), weights == "dynamic"
        inputs = [Given(x, weights == "const" and 0 < i < 4, dynamic) for i, x in enumerate(arrays)]
        outputs = [Given(y) for y in lstm(arrays, **zoneout)]
        params, tolerance = {"bidirectional": sizes[-1] == 2, **zoneout}, TOLERANCES[dtype]
        cases.append(Case(str(sizes), "LSTM", inputs, outputs, params, {}, tolerance, tolerance))
    check_cases(cases, "builder", tmp_path)


def test_any_steps_and_batch_on_any_threads(tmp_path):
    b, weights = nnkiln.Builder(), operands("float32", 1, 1, 40, 2)[1:4]
    x = b.input("x", "float32", ["steps", "batch", 3])
    states = [b.input(name, "float32", [2, "batch", 40]) for name in "hc"]
    for y in b.lstm(x, *weights, *states, bidirectional=True):
        b.output(y)
    path = nnkiln.compile(b, tmp_path / "model.so")
    with nnkiln.load(path, threads=1) as one, nnkiln.load(path, threads=2) as two:
        for steps, batch in (0, 2), (2, 0), (20, 25), *((3, n) for n in range(1, 9)):
            x, *_, h, c = operands("float32", steps, batch, 40, 2)
            x[1:2, :1] = np.nan if batch == 3 else 0
            rows = one.run([x, h, c]), two.run([x, h, c]), lstm([x, *weights, h, c])
            for alone, shared, expected in zip(*rows, strict=True):
                np.testing.assert_allclose(alone, expected, 1e-5, 1e-5, strict=True)
                np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize(
    ("keywords", "message", "code"),
    [
        ({"num_layers": 2}, "parameter num_layers is 2", "UNSUPPORTED"),
        ({"proj_size": 1}, "parameter proj_size is 1", "UNSUPPORTED"),
        ({"hidden_size": 3}, "parameter hidden_size is 3; it must be 0 or 4", "INVALID_PARAMETER"),
        ({"num_directions": 2}, "parameter num_directions is 2", "INVALID_PARAMETER"),
        ({"bidirectional": True}, r"it must be \[2, 16, 4\]", "INVALID_PARAMETER"),
    ],
)
def test_refusals(keywords, message, code):
    with pytest.raises(nnkiln.Error, match=message) as caught:
        nnkiln.Builder().lstm(*operands("float32", 2, 1, 4, 1), **keywords)
    assert caught.value.code.name == code
