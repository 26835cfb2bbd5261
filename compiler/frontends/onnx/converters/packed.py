"""DequantizePacked: GGUF's block formats. A block is a row of bytes, held here as int32."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from .....ir.graph import FLOATS, Tensor, ancestors, constant
from .....ir.operator import number
from .....ir.problems import WeightFormat
from .....ir.symbolic import Shape, product
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.arithmetic import affine
from ....ops.bitwise import bitwise_and, reinterpret, shift
from ....ops.movement import concat, expand_dims, narrow, reshape, take
from ....ops.narrow import Array, NarrowMatrix
from ....ops.requirements import divided, non_negative, require_shape
from ....passes.narrow_weights import MIN_ELEMENTS
from ...common.operands import require_choice
from ..reading import read_dtype
from ..registry import converter

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the 4-bit floats. The scales that go with them, powers of two or 8-bit floats, are halved.
_FLOAT4 = tuple(sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
_POWERS = [2.0 ** (exponent - 128) for exponent in range(256)]
_SUBNORMAL_FLOAT8 = [mantissa * 2.0**-10 for mantissa in range(8)]
_NORMAL_FLOAT8 = [(8 + code % 8) * 2.0 ** (code // 8 - 11) for code in range(8, 128)]
_FLOAT8 = (_SUBNORMAL_FLOAT8 + _NORMAL_FLOAT8) * 2  # the sign bit is ignored
_FLOAT8[127] = 0.0  # NaN
# A constant is unpacked in parts, since each element takes several int32 on the way.
_ELEMENTS_AT_ONCE = 1 << 20
_IN_NUMPY: Mapping[object, Callable[..., Array]] = {
    e.add: np.add,
    e.multiply: np.multiply,
    e.negative: np.negative,
    e.cast: np.ndarray.astype,
    bitwise_and: np.bitwise_and,
    reinterpret: np.ndarray.view,
    shift: lambda x, count, left: x << count if left else x >> count,
}


@dataclass(frozen=True)
class _Block:
    """What each format comes to. With a codebook, `levels` are positions in it."""

    levels: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    codebook: tuple[float, ...] = ()

    def decoded(self) -> Tensor:
        levels = _looked_up(self.codebook, self.levels) if self.codebook else self.levels
        return _scaled(levels, self.scales, self.offsets)


Decoder: TypeAlias = Callable[[Tensor], _Block]


def _int(value: int | Sequence[int]) -> Tensor:
    return constant(value, "int32")


def _bytes(block: Tensor, start: int, count: int) -> Tensor:
    return narrow(block, 1, start, count)


def _rows(x: Tensor) -> Tensor:
    return reshape(x, shape=(x.shape[0], product(x.shape[1:])))


def _fields(block: Tensor, start: int, count: int, bits: int, group: int) -> Tensor:
    """From each group of bytes take the lowest `bits` of all, then the next `bits`, and so on."""
    groups = reshape(_bytes(block, start, count), shape=(block.shape[0], count // group, 1, group))
    moved = shift(groups, expand_dims(_int(range(0, 8, bits)), [1]), left=False)
    return _rows(bitwise_and(moved, _int(2**bits - 1)))


def _joined(low: Tensor, high: Tensor, bits: int, less: int = 0) -> Tensor:
    return e.add(low, affine(high, 2**bits, -less))


def _signed(block: Tensor, start: int, count: int) -> Tensor:
    return e.cast(_bytes(block, start, count), dtype="int8")


def _word(block: Tensor, start: int) -> Tensor:
    return _joined(_bytes(block, start, 1), _bytes(block, start + 1, 1), 8)


def _half(block: Tensor, start: int) -> Tensor:
    bits = e.cast(_word(block, start), dtype="uint16")
    return e.cast(reinterpret(bits, dtype="float16"), dtype="float32")


def _looked_up(table: Sequence[float], codes: Tensor) -> Tensor:
    return take(constant(table, "float32"), codes, axis=0)


def _scaled(levels: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each scale, and each offset that is added, serves an equal run of the levels."""
    (blocks, length), runs = levels.shape, scales.shape[1]
    split = reshape(e.cast(levels, dtype="float32"), shape=(blocks, runs, length // runs))
    result = e.multiply(split, expand_dims(scales, [2]))
    return _rows(result if offsets is None else e.add(result, expand_dims(offsets, [2])))


def _less(x: Tensor, amount: int) -> Tensor:
    return affine(x, 1, -amount)


def _nibbles(block: Tensor, start: int) -> Tensor:
    return _fields(block, start, 16, 4, 16)


def _five_bits(block: Tensor, start: int) -> Tensor:
    return _joined(_nibbles(block, start + 4), _fields(block, start, 4, 1, 1), 4)


def _q2_k(block: Tensor) -> _Block:
    pairs = _fields(block, 0, 16, 4, 16)
    scales, offsets = (_scaled(_bytes(pairs, 16 * i, 16), _half(block, 80 + 2 * i)) for i in (0, 1))
    return _Block(_fields(block, 16, 64, 2, 32), scales, e.negative(offsets))


def _q3_k(block: Tensor) -> _Block:
    levels = _joined(_fields(block, 32, 64, 2, 32), _fields(block, 0, 32, 1, 32), 2, less=4)
    scales = _joined(_fields(block, 96, 8, 4, 8), _fields(block, 104, 4, 2, 4), 4, less=32)
    return _Block(levels, _scaled(scales, _half(block, 108)))


def _with_six_bit_scales(block: Tensor, levels: Tensor) -> _Block:
    """Four numbers have a byte each. Four more borrow its top two bits, and have a nibble each."""

    def eight(i: int) -> Tensor:
        first, nibbles = _bytes(block, 4 + 4 * i, 4), _bytes(_fields(block, 12, 4, 4, 4), 4 * i, 4)
        later = _joined(nibbles, shift(first, _int(6), left=False), 4)
        return _scaled(concat(bitwise_and(first, _int(63)), later, axis=1), _half(block, 2 * i))

    return _Block(levels, eight(0), e.negative(eight(1)))


def _q5_k(block: Tensor) -> _Block:
    levels = _joined(_fields(block, 48, 128, 4, 32), _fields(block, 16, 32, 1, 32), 4)
    return _with_six_bit_scales(block, levels)


def _q6_k(block: Tensor) -> _Block:
    levels = _joined(_fields(block, 0, 128, 4, 64), _fields(block, 128, 64, 2, 32), 4, less=32)
    return _Block(levels, _scaled(_signed(block, 192, 16), _half(block, 208)))


def _q8_k(block: Tensor) -> _Block:
    scale = reinterpret(_joined(_word(block, 0), _word(block, 2), 16), dtype="float32")
    return _Block(_signed(block, 4, 256), scale)


def _iq4_xs(block: Tensor) -> _Block:
    scales = _joined(_fields(block, 4, 4, 4, 1), _fields(block, 2, 2, 2, 1), 4, less=32)
    codes = _fields(block, 8, 128, 4, 16)
    return _Block(codes, _scaled(scales, _half(block, 0)), codebook=_NONLINEAR)


def _tq1_0(block: Tensor) -> _Block:
    """Each byte is a fraction of 256, whose digits in base 3 are the levels."""

    def digits(start: int, count: int, places: int) -> Tensor:
        powers = expand_dims(_int([3**place for place in range(places)]), [1])
        rest = bitwise_and(
            e.multiply(expand_dims(_bytes(block, start, count), [1]), powers), _int(255)
        )
        return _rows(shift(affine(rest, 3, 0), _int(8), left=False))

    levels = concat(digits(0, 32, 5), digits(32, 16, 5), digits(48, 4, 4), axis=1)
    return _Block(_less(levels, 1), _half(block, 52))


# Elements in a block, its bytes, and how to decode it.
_FORMATS: dict[str, tuple[int, int, Decoder]] = {
    "q1_0": (128, 18, lambda b: _Block(affine(_fields(b, 2, 16, 1, 1), 2, -1), _half(b, 0))),
    "q2_0": (64, 18, lambda b: _Block(_less(_fields(b, 2, 16, 2, 1), 1), _half(b, 0))),
    "q4_0": (32, 18, lambda b: _Block(_less(_nibbles(b, 2), 8), _half(b, 0))),
    "q4_1": (32, 20, lambda b: _Block(_nibbles(b, 4), _half(b, 0), _half(b, 2))),
    "q5_0": (32, 22, lambda b: _Block(_less(_five_bits(b, 2), 16), _half(b, 0))),
    "q5_1": (32, 24, lambda b: _Block(_five_bits(b, 4), _half(b, 0), _half(b, 2))),
    "q8_0": (32, 34, lambda b: _Block(_signed(b, 2, 32), _half(b, 0))),
    "q8_1": (32, 36, lambda b: _Block(_signed(b, 4, 32), _half(b, 0))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b, _fields(b, 16, 128, 4, 32))),
    "q5_k": (256, 176, _q5_k),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, _q8_k),
    "iq4_nl": (32, 18, lambda b: _Block(_nibbles(b, 2), _half(b, 0), codebook=_NONLINEAR)),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _Block(_less(_fields(b, 0, 64, 2, 32), 1), _half(b, 64))),
    "mxfp4": (32, 17, lambda b: _float4(_nibbles(b, 1), _POWERS, _bytes(b, 0, 1))),
    "nvfp4": (64, 36, lambda b: _float4(_fields(b, 4, 32, 4, 8), _FLOAT8, _bytes(b, 0, 4))),
}


def _float4(codes: Tensor, scales: Sequence[float], scale_codes: Tensor) -> _Block:
    return _Block(codes, _looked_up(scales, scale_codes), codebook=_FLOAT4)


@converter("DequantizePacked")
def dequantize_packed(
    x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1
) -> Tensor:
    require_choice(format, [f"gguf:{name}" for name in _FORMATS], "format")
    elements, size, decode = _FORMATS[format.removeprefix("gguf:")]
    dtype, wanted = read_dtype(output_dtype, "output_dtype"), non_negative(tuple(shape), "shape")
    if not wanted or dtype not in FLOATS:
        raise Error(f"the result is {Tensor(dtype, wanted)}; it must be floats, with an axis")
    blocks = product(wanted[:-1]) * divided(wanted[-1], elements, "the last extent")
    require_shape(x, (blocks * size,), "x")
    if blocks == 0:
        return number(0, dtype, wanted)
    rows = reshape(x, shape=(blocks, size))
    if rows.data is None:
        decoded = decode(e.cast(rows, dtype="int32")).decoded()
    else:
        decoded = _weight(rows.data, decode, elements, wanted)
    return reshape(e.cast(decoded, dtype=dtype), shape=wanted)


def _evaluated(tensors: Sequence[Tensor], given: Mapping[Tensor, Array]) -> list[Array]:
    """Run a decoder's operators in NumPy, which saves building kernels for each weight."""
    values = dict(given)

    def value(x: Tensor) -> Array:
        return values[x] if x.data is None else x.data

    with np.errstate(all="ignore"):
        for node in ancestors(tensors):
            function = node.operator.move or _IN_NUMPY[node.operator]
            values[node.output] = function(*map(value, node.inputs), **node.attributes)
    return [value(x) for x in tensors]


def _weight(data: Array, decode: Decoder, elements: int, shape: Shape) -> Tensor:
    """Unpack a constant now, into a narrow matrix where that is worth it."""
    parts = []
    for first in range(0, len(data), _ELEMENTS_AT_ONCE // elements):
        some = data[first : first + _ELEMENTS_AT_ONCE // elements]
        source = Tensor("uint8", some.shape)
        block = decode(e.cast(source, dtype="int32"))
        tensors = [e.cast(block.levels, dtype="int8"), block.scales]
        tensors += [block.offsets] if block.offsets else []
        parts.append(_evaluated(tensors, {source: some}))
    levels, scales, *offsets = map(np.concatenate, zip(*parts, strict=True))
    is_finite = all(np.isfinite(x).all() for x in (scales, *offsets))
    if len(shape) < 2 or levels.size < MIN_ELEMENTS or not is_finite:
        added = constant(offsets[0]) if offsets else None
        whole = _Block(constant(levels), constant(scales), added, block.codebook)
        return constant(*_evaluated([whole.decoded()], {}))
    k, run = shape[-1], levels.size // scales.size
    assert isinstance(k, int)
    scales = scales.reshape(-1, k // run)
    if block.codebook:
        codes = levels.view(np.uint8).reshape(-1, k)
        format = WeightFormat((len(codes), k), 4, run, block.codebook)
        return NarrowMatrix.of_codes(codes, scales, None, format).decoded()
    if not offsets:
        return NarrowMatrix.of_integers(levels.reshape(-1, k), scales, None, run).decoded()
    # `level * scale + offset` has the zero `-offset / scale`. Without a scale it is `1 * offset`.
    offset, is_flat = offsets[0].reshape(scales.shape), scales == 0
    runs = levels.view(np.uint8).reshape(*scales.shape, run)
    runs[is_flat] = 1
    zeros = np.divide(-offset, scales, out=np.zeros_like(scales), where=~is_flat)
    scales = np.where(is_flat, offset, scales)
    return NarrowMatrix.of_integers(runs.reshape(-1, k), scales, zeros, run).decoded()
