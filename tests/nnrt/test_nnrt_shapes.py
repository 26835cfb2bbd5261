"""SHAPE and STACK against NumPy."""

import numpy as np
import pytest

import nnkiln
from nnrt.harness import DTYPES, Case, Given, check_cases, random_array

both_ways = pytest.mark.parametrize(("way", "dynamic"), [("model", True), ("builder", False)])


@both_ways
def test_shape_of_every_dtype(way, dynamic, tmp_path):
    shapes = [(2, 3), (5,), (1, 4, 2, 3), (3, 0), ()]
    arrays = [np.zeros(shapes[i % len(shapes)], dtype) for i, dtype in enumerate(DTYPES)]
    cases = [
        Case(x.dtype.name, "SHAPE", [Given(x, dynamic=dynamic)], [Given(np.int32(x.shape))])
        for x in arrays
    ]
    check_cases(cases, way, tmp_path)


def test_shape_follows_each_run(tmp_path):
    b = nnkiln.Builder()
    b.output(b.shape(b.input("x", "uint8", ("n", 3, "m"))))
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        for shape in (1, 3, 7), (4, 3, 2), (0, 3, 2**31 - 1):
            assert network.run([np.zeros(shape, "uint8")])[0].tolist() == list(shape)
        with pytest.raises(nnkiln.Error, match=r"\(SHAPE\): axis 2 has extent 2147483648"):
            network.run([np.zeros((0, 3, 2**31), "uint8")])


@both_ways
def test_stack_of_every_dtype(way, dynamic, tmp_path):
    rng, cases = np.random.default_rng(0), []
    for i, dtype in enumerate(DTYPES):
        shape = [(3, 17), (), (2, 1, 5), (33,)][i % 4]
        axis = int(rng.integers(-len(shape) - 1, len(shape) + 1))
        xs = [random_array(rng, dtype, shape) for _ in range(2 + i % 3)]
        inputs = [Given(x, dynamic=dynamic) for x in xs]
        outputs = [Given(np.stack(xs, axis), dynamic=dynamic)]
        cases.append(Case(f"{dtype}{shape} on {axis}", "STACK", inputs, outputs, {"axis": axis}))
    check_cases(cases, way, tmp_path)


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "message"),
    [
        ("float32", (2, 3), 3, "axis is 3 .* it must be from -3 to 2"),
        ("float32", (2, 4), 0, r"input 0 is \[2, 3\] and input 1 is \[2, 4\]"),
        ("float32", (6,), 0, "all must have one shape"),
        ("int32", (2, 3), 0, r"input xs\[0\] is float32 and input xs\[1\] is int32"),
    ],
)
def test_stack_refusals(dtype, shape, axis, message):
    b = nnkiln.Builder()
    xs = [b.input("a", "float32", (2, 3)), b.input("b", dtype, shape)]
    with pytest.raises(nnkiln.Error, match=message):
        b.stack(xs, axis=axis)
