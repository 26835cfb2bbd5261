"""A window as wide as its image takes each row for one pixel."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import nnkiln
from small_models import model


@pytest.mark.parametrize(
    ("channels", "attributes", "kernel"),
    [
        (1, "strides = [1, 1]", "conv4x1"),
        (3, "strides = [2, 5], dilations = [2, 1], pads = [3, 0, 1, 0]", "conv4x1"),
        (1, "pads = [0, 1, 0, 0]", "conv4x50"),
    ],
)
def test_a_text_cnn(tmp_path, channels, attributes, kernel):
    signature = f"g (float[n, {channels}, t, 50] x) => (float[n, 20, a, b] y)"
    source = model(f"{signature} {{ y = Conv <{attributes}> (x, w) }}", w=(20, channels, 4, 50))
    feed = {"x": np.random.default_rng(0).standard_normal((2, channels, 13, 50), "float32")}
    with nnkiln.load(nnkiln.compile(source, tmp_path / "m.so")) as net:
        (expected,) = ReferenceEvaluator(source).run(None, feed)
        np.testing.assert_allclose(net.run(feed)[0], expected, atol=1e-5 * abs(expected).max())
        assert any(step.schedule.split()[0] == kernel for step in net.description.steps)
