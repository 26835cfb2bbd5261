"""Whole networks on OpenCL, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest

import nnkiln
from small_models import cnn, decoder, transformer_layer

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


@pytest.mark.slow
def test_a_session_carries_its_state(opencl, tmp_path):
    model, ids, at = decoder(), RNG.integers(0, 128, (2, 9)), np.tile(np.arange(9), (2, 1))
    mask, empty = np.ones_like(ids), np.zeros((2, 1, 0, 16), "f")
    oracle = onnxruntime.InferenceSession(model.SerializeToString())
    names = [x.name for x in oracle.get_inputs()]
    (expected,) = oracle.run(
        ["logits"], dict(zip(names, [ids, mask, at, empty, empty], strict=True))
    )
    library = nnkiln.compile(model, tmp_path / "m.so", target="opencl", state="auto")
    with nnkiln.load(library) as net, net.session() as session:
        for start, end in (0, 5), (5, 6), (6, 7), (7, 9):
            with pytest.raises(nnkiln.Error, match="out of range"):
                session.run([ids[:, start:end] + 128, mask[:, :end], at[:, start:end]])
            (found,) = session.run([ids[:, start:end], mask[:, :end], at[:, start:end]])
            np.testing.assert_allclose(found, expected[:, start:end], atol=1e-5)
