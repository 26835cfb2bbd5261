"""Whole networks on OpenCL, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import nnkiln
from small_models import cnn, transformer_layer

RNG = np.random.default_rng(0)
IMAGES = [{"x": RNG.standard_normal((2, 3, 48, 48), dtype=np.float32)}]
SENTENCES = [
    {"ids": RNG.integers(0, 50, shape), "mask": np.tri(*shape, shape[1] - 2, np.int64)}
    for shape in [(1, 2), (2, 19)]
]


@pytest.mark.slow
@pytest.mark.parametrize(("make", "feeds"), [(cnn, IMAGES), (transformer_layer, SENTENCES)])
def test_a_network_agrees_with_its_matmuls_on_the_device(make, feeds, opencl, tmp_path):
    model = make()
    oracle = onnxruntime.InferenceSession(model.SerializeToString())
    with nnkiln.load(nnkiln.compile(model, tmp_path / "m.so", target="opencl")) as net:
        for feed in feeds:
            (found,), (expected,) = net.run(feed), oracle.run(None, feed)
            np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())
        steps = net.description.steps
    assert {step.place for step in steps if step.flops} == {"device"}
