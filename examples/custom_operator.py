"""Adds an operator from a TE function, and uses it from `Builder` and in an ONNX model.

python examples/custom_operator.py
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tvm import te

import nnkiln

ONNX_TEXT = """
<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
model (float[batch, 8] x) => (float[batch, 8] y) {
    y = com.example.PeakNorm<floor = 0.5>(x)
}
"""


@nnkiln.operator(onnx="com.example.PeakNorm")
def peak_norm(x: te.Tensor, *, floor: float = 1e-6) -> te.Tensor:
    """Divide each row by its largest magnitude, or by `floor` if that is larger."""
    rows, columns = x.shape
    k = te.reduce_axis((0, columns))
    peak = te.compute([rows], lambda i: te.max(te.abs(x[i, k]), axis=k))
    return te.compute(x.shape, lambda i, j: x[i, j] / te.max(peak[i], floor))


def main() -> None:
    b = nnkiln.Builder()
    b.output(b.apply(peak_norm, b.input("x", "float32", ("batch", 8)), floor=0.5), name="y")
    models: dict[str, Any] = {"Builder": b, "ONNX": onnx.parser.parse_model(ONNX_TEXT)}

    x = np.random.default_rng(0).standard_normal((3, 8), "float32")
    x[0] /= 10  # so that `floor` matters
    expected = x / np.maximum(np.abs(x).max(axis=1, keepdims=True), 0.5)
    with tempfile.TemporaryDirectory() as folder:
        for name, model in models.items():
            with nnkiln.load(nnkiln.compile(model, Path(folder, "model.so"))) as network:
                (y,) = network.run({"x": x})
            np.testing.assert_allclose(y, expected, rtol=1e-6)
            print(f"{name}: matches NumPy")


if __name__ == "__main__":
    main()
