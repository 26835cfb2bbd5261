"""Fourier transforms and mel filters. The window functions come by expansion."""

from __future__ import annotations

from onnx import TensorProto

from .....ir.checks import require_at_most
from .....ir.graph import Tensor
from .....ir.operator import from_known, normalize_axis, number
from .....ir.symbolic import Extent, maximum, minimum
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.arithmetic import affine
from ....ops.fourier import transform
from ....ops.gathering import positions
from ....ops.movement import expand_dims, narrow, pad, replaced, take, transpose
from ....ops.reduction import widened
from ....ops.requirements import as_scalar, require_rank, require_shape
from ...common.operands import known_axis, known_count
from ..reading import read_dtype
from ..registry import converter


def _positive(tensor: Tensor, role: str) -> Extent:
    value = known_count(tensor, role)
    require_at_most(1, value, f"{role} is ", value, "; it must be at least 1")
    return maximum(value, 1)  # so that kernels know it too


def _require_parts(x: Tensor, allowed: tuple[int, ...]) -> None:
    if x.shape[-1] not in allowed:
        kinds = " or ".join({1: "1 (real)", 2: "2 (complex)"}[count] for count in allowed)
        raise Error(f"the signal is {x}; in this transform its last extent must be {kinds}")


def _real(value: Extent, dtype: str) -> Tensor:
    return e.cast(from_known(value, "int64"), dtype=dtype)


def _fitted(x: Tensor, kept: Extent, length: Extent) -> Tensor:
    """Keep at most `kept` samples, and add zeros up to `length`."""
    axis, none = x.rank - 2, (0,) * x.rank
    x = narrow(x, axis, 0, minimum(x.shape[axis], kept))
    after = replaced(none, axis, length - x.shape[axis])
    return pad(x, before=none, after=after, mode="constant", value=0)


@converter("DFT")
def dft_with_attribute(
    x: Tensor, size: Tensor | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    require_rank(x, 2)
    _require_parts(x, (1, 2) if not onesided else (2,) if inverse else (1,))
    if (axis := normalize_axis(axis, x.rank)) == x.rank - 1:
        raise Error("axis is the last, which holds real and imaginary parts; choose another")
    order = (*(i for i in range(x.rank - 1) if i != axis), axis, x.rank - 1)
    signal, from_half = transpose(widened(x), order=order), inverse and onesided
    length = 2 * (x.shape[axis] - 1) if from_half else x.shape[axis]
    length = _positive(size or from_known(length, "int64"), "dft_length")
    half = length // 2 + 1
    signal = _fitted(signal, half if from_half else length, length)
    if from_half:
        # A frequency also stands for its mirror image, which adds the same real part.
        twice = affine(positions((length, 1), 0), 2, 0)
        is_own = e.logical_or(*(e.equal(twice, from_known(n, "int64")) for n in (0, length)))
        signal = e.where(is_own, signal, affine(signal, 2, 0))
    result = transform(signal, half if onesided and not inverse else length, bool(inverse))
    if from_half:
        result = narrow(result, x.rank - 1, 0, 1)
    if inverse:
        result = e.quotient(result, _real(length, result.dtype))
    return e.cast(transpose(result, order=tuple(map(order.index, range(x.rank)))), dtype=x.dtype)


@converter("DFT", since=20)
def dft(
    x: Tensor,
    size: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = known_axis(axis) if axis else -2
    return dft_with_attribute(x, size, axis=along, inverse=inverse, onesided=onesided)


@converter("STFT")
def short_time_transform(
    signal: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    size: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if signal.rank == 2:  # as PyTorch exports a real signal
        signal = expand_dims(signal, [2])
    require_rank(signal, 3, "the signal", exact=True)
    _require_parts(signal, (1,) if onesided else (1, 2))
    samples, hop = signal.shape[1], _positive(step, "frame_step")
    length = window.size if window else samples
    length = _positive(size or from_known(length, "int64"), "frame_length")
    require_at_most(length, samples, "a frame has ", length, " samples, but the signal ", samples)
    grid = ((samples - length) // hop + 1, length)
    starts = e.multiply(positions(grid, 0), from_known(hop, "int64"))
    frames = take(widened(signal), e.add(starts, positions(grid, 1)), axis=1)
    if window:
        require_shape(window, (length,), "the window")
        frames = e.multiply(frames, expand_dims(widened(window), [1]))
    return e.cast(transform(frames, length // 2 + 1 if onesided else length), dtype=signal.dtype)


@converter("MelWeightMatrix")
def mel_weights(
    bands: Tensor,
    size: Tensor,
    rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int = TensorProto.FLOAT,
) -> Tensor:
    length = _positive(size, "dft_length")
    shape = (length // 2 + 1, _positive(bands, "num_mel_bins"))
    row, column = (e.cast(positions(shape, axis), dtype="float64") for axis in (0, 1))
    named = {"lower_edge_hertz": lowest, "upper_edge_hertz": highest, "sample_rate": rate}
    low, high, hertz = (e.cast(as_scalar(x, role), dtype="float64") for role, x in named.items())
    # The corners are evenly spaced in mels, which are a multiple of log(1 + f / 700).
    first, last = (e.log(affine(x, 1 / 700, 1)) for x in (low, high))
    step = e.quotient(e.subtract(last, first), _real(shape[1] + 2, "float64"))

    def corner(offset: int) -> Tensor:
        frequency = affine(e.exp(e.add(e.multiply(affine(column, 1, offset), step), first)), 1, -1)
        scaled = e.multiply(affine(frequency, 700, 0), _real(length + 1, "float64"))
        return e.floor(e.quotient(scaled, hertz))

    left, peak, right = map(corner, range(3))
    end = e.where(e.less(row, peak), left, right)
    # A side with no width falls at once, to minus infinity.
    fall = e.quotient(e.absolute(e.subtract(row, peak)), e.absolute(e.subtract(end, peak)))
    weights = e.where(e.equal(row, peak), number(1, "float64"), e.relu(affine(fall, -1, 1)))
    return e.cast(weights, dtype=read_dtype(output_datatype, "the result"))
