"""SCATTER_ND and SPARSE_TO_DENSE against assignment in NumPy."""

import numpy as np
import pytest

import nnkiln
from nnrt.harness import DTYPES, Case, Given, check_cases, random_array


def scattered(indices, updates, shape):
    y = np.zeros(shape, updates.dtype)
    for at in np.ndindex(indices.shape[:-1]):
        y[tuple(indices[at])] = updates[at]
    return y


def test_every_dtype_with_repeated_and_negative_indices(tmp_path):
    rng, cases = np.random.default_rng(0), []
    layouts = [((9,), (4, 3), 2), ((2, 3), (5, 3, 7), 1), ((), (3, 2, 35), 2), ((0,), (4, 2), 1)]
    for i, dtype in enumerate(DTYPES):
        lead, shape, depth = layouts[i % 4]
        limits = np.array(shape[:depth])
        indices = rng.integers(-limits, limits, (*lead, depth)).astype(["int32", "int64"][i % 2])
        updates = random_array(rng, dtype, (*lead, *shape[depth:]))
        inputs = [Given(indices, const=i % 3 == 1 and 0 not in lead), Given(updates, dynamic=i > 5)]
        inputs.append(Given(np.array(shape), const=True))
        op = "SCATTER_ND" if i % 4 else "SPARSE_TO_DENSE"
        cases.append(Case(dtype, op, inputs, [Given(scattered(indices, updates, shape))]))
    check_cases(cases, "builder", tmp_path)


def test_dynamic_shapes_on_threads_and_bad_indices(tmp_path):
    b, rng = nnkiln.Builder(), np.random.default_rng(1)
    indices, updates = b.input("i", "int32", ["n", -1]), b.input("u", "float32", ["n", "width"])
    b.output(b.scatter_nd(indices, updates, [3, 4, updates.shape[1]]))
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so"), threads=2) as network:
        for count, width in (300, 2500), (5, 1), (0, 3), (2, 0):
            arrays = [rng.integers(0, 3, (count, 2), "int32"), rng.random((count, width), "f")]
            np.testing.assert_array_equal(network.run(arrays)[0], scattered(*arrays, (3, 4, width)))
        for bad in [0, 4], [-4, 0]:
            with pytest.raises(nnkiln.Error, match=r"\(SCATTER_ND\).*out of range") as caught:
                network.run([np.array([bad], "int32"), np.ones((1, 2), "float32")])
            assert caught.value.code == nnkiln.nnrt.ReturnCode.FAILED
        with pytest.raises(nnkiln.Error, match=r"indices is \[1, 3\]; it must be \[1, 2\]"):
            network.run([np.zeros((1, 3), "int32"), np.ones((1, 2), "float32")])


@pytest.mark.parametrize(
    ("method", "indices", "updates", "shape", "message"),
    [
        ("scatter_nd", (2, 3), (2,), [4, 4], "from 1 to the result's rank, 2"),
        ("scatter_nd", (2, 1), (2, 3), [4, 4], r"is \[2, 3\]; it must be \[2, 4\]"),
        ("scatter_nd", (2, 2), (2,), [4, -1], "none may be negative"),
        ("sparse_to_dense", (2, 1), (2, 4), [4, 4], r"must be \[n, 2\]"),
        ("sparse_to_dense", (2, 2), (2, 4), [4, 4, 4], "must hold two extents"),
    ],
)
def test_refusals(method, indices, updates, shape, message):
    with pytest.raises(nnkiln.Error, match=message):
        getattr(nnkiln.Builder(), method)(np.zeros(indices, "int32"), np.zeros(updates), shape)
