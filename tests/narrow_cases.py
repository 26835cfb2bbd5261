"""Narrow matrices of every format, each with the float64 matrix that it stands for."""

import ml_dtypes
import numpy as np

from core_cases import Cases
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.ops.movement import take, transpose
from nnkiln.compiler.ops.narrow import NarrowMatrix
from nnkiln.compiler.passes.weight_formats import choose_weight_formats
from nnkiln.ir.problems import WeightFormat

CODEBOOK = tuple(np.float32(np.sinh(np.linspace(-2, 2, 16))).tolist())
# Bits, block, zero points, the dtype of the scales, and whether activations may be integers.
FORMATS = {
    "int4": (4, 32, None, "float16", False),
    "int4 by integers": (4, 32, None, "float32", True),
    "int4 with zeros": (4, 16, "uint8", "float32", False),
    "int4 with zeros by integers": (4, 64, "uint8", "float16", True),
    "int4 with float zeros by integers": (4, 8, "float32", "float32", True),
    "int8": (8, 224, "uint8", "float32", False),
    "int8 by integers": (8, 32, None, "float16", True),
    "int8 with zeros by integers": (8, 16, "uint8", "float32", True),
    "codebook": (4, 64, None, "float32", True),
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}


def narrow_matrix(rng, name, n, k):
    if not isinstance(FORMATS[name], tuple):
        values = rng.standard_normal((n, k)).astype(FORMATS[name])
        return NarrowMatrix.of_floats(values), values.astype(np.float64)
    bits, block, zero_dtype, scale_dtype, allows = FORMATS[name]
    blocks, codebook = -(-k // block), CODEBOOK if name == "codebook" else ()
    codes = rng.integers(0, 2**bits, (n, k), np.uint8)
    codes[0], codes[1] = 0, 2**bits - 1  # with flat activations, the largest sums
    scales = rng.uniform(-1, 1, (n, blocks)).astype(scale_dtype)
    zeros = zero_dtype and rng.uniform(0, 2**bits, (n, blocks)).astype(zero_dtype)

    def spread(x):
        return np.repeat(x.astype(np.float64), block, 1)[:, :k]

    centred = codes - (2.0 ** (bits - 1) if zeros is None else spread(zeros))
    values = (np.take(codebook, codes) if codebook else centred) * spread(scales)
    format = WeightFormat((n, k), bits, block, codebook, allows)
    return NarrowMatrix.of_codes(codes, scales, zeros, format), values


def exact_in_bytes(rng, shape):
    """Each eight hold a largest of 127 steps, so rounding to int8 by groups changes nothing."""
    levels = rng.integers(-127, 128, shape).astype(np.float32)
    levels[..., ::8] = rng.choice([-127, 127], levels[..., ::8].shape)
    levels[..., :1, :] = 127
    return levels * 2.0 ** rng.integers(-3, 3, (*shape[:-1], 1))


class NarrowCases(Cases):
    def graph(self):
        graph = super().graph()
        with self.builder.active():
            return choose_weight_formats(graph, self.cpu, self.options)

    def product(self, name, rows, n, k, *schedules):
        """A matmul with a bias and a residual. The tolerance is that of int16 activations."""
        with self.case(f"{name} {rows} {n}x{k}", *schedules):
            matrix, values = narrow_matrix(self.rng, name, n, k)
            x = self.input(*rows, k, make=lambda shape: exact_in_bytes(self.rng, shape))
            bias, residual = self.constant(n), self.input(*rows, n)
            weight = transpose(matrix.decoded(), order=(1, 0))
            result = e.add(e.add(matmul(x, weight), bias), residual)
            tolerance = 5e-5 if "by integers" in name else None
            operands = x, bias, residual
            self.expect(
                result, lambda x, b, r: x @ values.T + b + r, *operands, tolerance=tolerance
            )
        return matrix, values

    def lookup(self, matrix, values):
        with self.case(f"lookup {len(self._expected)}"):
            ids = self.given(np.array([[len(values) - 1, 0, 17], [1, 1, 9]]))
            self.expect(take(matrix.decoded(), ids, axis=0), values.__getitem__, ids)
