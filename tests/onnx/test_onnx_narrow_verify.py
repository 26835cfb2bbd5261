"""`verify` does not take the rounding of weights or of activations for a miscompiled node."""

import numpy as np
import onnx

import nnkiln


def saved(m, name):
    onnx.save(m.model(), m.folder / name)
    return m.folder / name


def test_narrowed_weights(sketch):
    m, other = sketch(), sketch()
    m.MatMul(m.random(2, 96), m.normal(96, 64))
    other.MatMul(other.random(2, 96), -other.normal(96, 64))
    path = saved(m, "model.onnx")
    library = nnkiln.compile(path, m.folder / "model.so", weights="int4")
    assert nnkiln.verify(path, library).passed
    strict = nnkiln.verify(path, library, tolerance=1e-4)
    assert (strict.passed, strict.node) == (False, None)
    assert "without weights='int4'" in strict.explanation
    assert not nnkiln.verify(saved(other, "other.onnx"), library).passed


def test_integer_activations(sketch):
    m = sketch()
    codes, scales = m.rng.integers(0, 256, (64, 2, 64), np.uint8), abs(m.normal(128))
    sizes = {"K": 256, "N": 64, "block_size": 128, "accuracy_level": 4}
    m.MatMulNBits(m.random(4, 256), codes, scales, domain="com.microsoft", **sizes)
    result = nnkiln.verify(saved(m, "model.onnx"))
    assert result.passed, result.explanation
