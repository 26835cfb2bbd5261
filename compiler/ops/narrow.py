"""Narrow weights: matrices that stay in 4, 8 or 16 bits, and the operators that read them.

A matrix `[N, K]` is stored as panels of `lanes` rows: `codes [panels, words, lanes]`, and for
integers `scales` and perhaps `zeros [panels, blocks, lanes]`. A word is one float, or a uint32
with consecutive codes from its lowest bits up. Frontends make panels of one row, and
`passes/weight_formats.py` widens them to the target's vectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from ...ir import scalar
from ...ir.graph import Node, Tensor, constant
from ...ir.operator import Kind, compute, operator
from ...ir.problems import MIN_BLOCK, NarrowMatmul, WeightFormat
from ...ir.te import Scalar, TensorRef, int64
from .linear import dot

Array = NDArray[Any]


@operator(Kind.INDEX)
def decode(*stored: Tensor, format: WeightFormat) -> Tensor:
    """Return a narrow matrix as float32 `[N, K]`."""
    return compute(format.shape, "float32", lambda n, k: _element(stored, format, n, k))


@operator(Kind.INDEX)
def narrow_rows(indices: Tensor, *stored: Tensor, format: WeightFormat) -> Tensor:
    """As `take` along axis 0 of the decoded matrix."""

    def element(*at: Scalar) -> Scalar:
        return _element(stored, format, scalar.cast(indices[at[:-1]], "int64"), at[-1])

    return compute((*indices.shape, format.shape[1]), "float32", element)


def _narrow_matmul(
    result: TensorRef, a: TensorRef, *stored: TensorRef, format: WeightFormat
) -> NarrowMatmul:
    return NarrowMatmul(result, a, result.tagged("decoded"), stored=stored, format=format)


@operator(Kind.ANCHOR, problem=_narrow_matmul)
def narrow_dot(a: Tensor, *stored: Tensor, format: WeightFormat) -> Tensor:
    """`a [..., K]` times the transpose of the decoded matrix."""
    shape = format.shape[::-1]
    return dot(a, compute(shape, "float32", lambda k, n: _element(stored, format, n, k), "decoded"))


def _element(stored: Sequence[Tensor], format: WeightFormat, n: Scalar, k: Scalar) -> Scalar:
    codes, *parameters = stored
    lanes = codes.shape[-1]
    assert isinstance(lanes, int)
    panel, lane = n // int64(lanes), n % int64(lanes)
    if not parameters:
        return scalar.cast(codes[panel, k, lane], "float32")
    per_word = int64(format.codes_per_word)
    shift = scalar.cast(k % per_word * int64(format.bits), "uint32")
    code = tirx.RShift(codes[panel, k // per_word, lane], shift)
    code = scalar.cast(tirx.BitwiseAnd(code, tirx.const(2**format.bits - 1, "uint32")), "int32")
    block = k // int64(format.block)
    scale, *zeros = (scalar.cast(x[panel, block, lane], "float32") for x in parameters)
    if format.codebook:
        return scalar.multiply(_looked_up(format.codebook, code), scale)
    zero = zeros[0] if zeros else format.midpoint
    return scalar.multiply(scalar.subtract(scalar.cast(code, "float32"), zero), scale)


def _looked_up(table: Sequence[float], code: Scalar, first: int = 0) -> Scalar:
    if len(table) == 1:
        return scalar.constant(table[0], "float32")
    half = len(table) // 2
    low, high = _looked_up(table[:half], code, first), _looked_up(table[half:], code, first + half)
    return scalar.select(scalar.less(code, first + half), low, high)


@dataclass(frozen=True, eq=False)
class NarrowMatrix:
    """The stored arrays of a narrow matrix, each `[N, ...]`, as frontends and passes handle it."""

    arrays: tuple[Array, ...]  # the codes, and for integers the scales and perhaps the zeros
    format: WeightFormat

    @staticmethod
    def of_floats(matrix: Array) -> NarrowMatrix:
        """Keep a float16, bfloat16 or float32 `[N, K]` as it is."""
        n, k = matrix.shape
        return NarrowMatrix((matrix,), WeightFormat((n, k), 8 * matrix.itemsize))

    @staticmethod
    def of_packed(
        packed: Array, scales: Array, zeros: Array | None, format: WeightFormat
    ) -> NarrowMatrix:
        """Stand for `(code - zero) * scale`, or with a codebook for `codebook[code] * scale`.

        `packed` is uint8 `[N, bytes]`, with unsigned codes from the lowest bits up. `scales` and
        `zeros` are `[N, blocks]`; without `zeros`, each is the middle code.
        """
        assert format.block % MIN_BLOCK == 0 and format.bits in (4, 8)
        missing = scales.shape[1] * format.block * format.bits // 8 - packed.shape[1]
        packed = np.pad(packed, [(0, 0), (0, missing)]) if missing else packed
        arrays = [np.ascontiguousarray(packed).view("<u4"), _halved_if_exact(scales)]
        if zeros is not None and (zeros != format.midpoint).any():
            arrays.append(zeros)
        return NarrowMatrix(tuple(arrays), format)

    @staticmethod
    def of_codes(
        codes: Array, scales: Array, zeros: Array | None, format: WeightFormat
    ) -> NarrowMatrix:
        """As `of_packed`, for a uint8 `[N, K]` with one code in each element."""
        if format.bits == 4:
            codes = np.pad(codes, [(0, 0), (0, 1)]) if codes.shape[1] % 2 else codes
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        return NarrowMatrix.of_packed(codes, scales, zeros, format)

    @staticmethod
    def of_integers(codes: Array, scales: Array, zeros: Array | None, block: int) -> NarrowMatrix:
        """As `of_codes`, for int8 or uint8 codes, which take 4 bits each if they all fit.

        `zeros` are floats or have the dtype of `codes`. Without them, each is 0.
        """
        zeros = np.zeros(scales.shape, codes.dtype) if zeros is None else zeros
        is_whole = zeros.dtype == codes.dtype
        bits = 4 if fits_four_bits(codes) and (not is_whole or fits_four_bits(zeros)) else 8
        format = WeightFormat((codes.shape[0], codes.shape[1]), bits, block)
        if codes.dtype == np.int8:
            middle = np.uint8(format.midpoint)
            codes = codes.view(np.uint8) + middle
            zeros = (zeros.view(np.uint8) if is_whole else zeros) + middle
        return NarrowMatrix.of_codes(codes, scales, zeros, format)

    @staticmethod
    def read_by(node: Node, inputs: Sequence[Tensor]) -> NarrowMatrix:
        """Return the matrix of a `decode`, `narrow_rows` or `narrow_dot` with panels of one row."""
        stored = inputs if node.operator is decode else inputs[1:]
        arrays = tuple(x.data[..., 0] for x in stored if x.data is not None)
        assert len(arrays) == len(stored) and stored[0].shape[-1] == 1
        return NarrowMatrix(arrays, node.attributes["format"])

    @staticmethod
    def stacked(matrices: Sequence[NarrowMatrix]) -> NarrowMatrix:
        """Join the rows of matrices that have one `kind`."""
        arrays = tuple(map(np.concatenate, zip(*(x.arrays for x in matrices), strict=True)))
        first = matrices[0].format
        return NarrowMatrix(arrays, replace(first, shape=(len(arrays[0]), first.shape[1])))

    @property
    def kind(self) -> object:
        """All but the number of rows and the values."""
        rows = tuple((x.dtype, x.shape[1]) for x in self.arrays)
        return rows, replace(self.format, shape=(0, self.format.shape[1]))

    def tensors(self, lanes: int = 1) -> tuple[Tensor, ...]:
        return tuple(constant(_panels(array, lanes)) for array in self.arrays)

    def decoded(self) -> Tensor:
        """Return float32 `[N, K]`. Passes keep it narrow for a matmul or a lookup of rows."""
        return decode(*self.tensors(), format=self.format)


def fits_four_bits(codes: Array) -> bool:
    low = -8 if codes.dtype == np.int8 else 0
    # The first row settles it for nearly all that do not.
    return all(low <= x.min() and x.max() < low + 16 for x in (codes[0], codes))


def unpacked(packed: Array, bits: int) -> Array:
    """Split each byte along the last axis into its codes, lowest bits first."""
    if bits == 8:
        return packed
    codes = np.empty((*packed.shape[:-1], packed.shape[-1] * 8 // bits), np.uint8)
    for i in range(8 // bits):
        codes[..., i :: 8 // bits] = packed >> i * bits & 2**bits - 1
    return codes


def _panels(array: Array, lanes: int) -> Array:
    """A view where no padding is needed, so that weights are copied only into the library."""
    if missing := -len(array) % lanes:
        array = np.concatenate([array, np.zeros((missing, array.shape[1]), array.dtype)])
    return array.reshape(-1, lanes, array.shape[1]).swapaxes(1, 2)


def _halved_if_exact(scales: Array) -> Array:
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    return halves if np.array_equal(halves, scales) else scales
