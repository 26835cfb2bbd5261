"""Convolution, pooling and resizing. Images are `[N, H, W, C]`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, TypeAlias

from .....ir.checks import require_equal
from .....ir.graph import FLOATS, Tensor
from .....ir.problems import Window
from .....ir.symbolic import minimum
from .....runtime.errors import Error, ReturnCode
from ....ops import convolution, qlinear, resizing
from ....ops import elementwise as e
from ....ops.conv_transpose import convolve_transposed
from ....ops.movement import broadcast_to, copy, expand_dims, reshape
from ....ops.quantized import BYTES
from ....ops.reduction import mean, reduce
from ....ops.requirements import require_rank
from ..enums import CoordinateTransformMode, Op, PadMode, RoundMode
from ..operands import Floats, Input, Numbers, Operand, tensor
from ..parameters import Activation, Flag, OutputQuant, Parameter, at_least, one_of
from ..products import Factor, activate, biased_product
from ..quantization import requantized, stored
from ..registry import Family, builds
from ..values import QuantParam

_ALSO_VALID = 2  # NNRt reads this pad_mode as VALID

Data: TypeAlias = Annotated[Operand, Input((*BYTES, *FLOATS))]
Bias: TypeAlias = Annotated[Operand, Input(("int32", *FLOATS), shared=False)]
Pair: TypeAlias = Annotated[Sequence[int], Parameter("int64", at_least(1), shape=(2,))]
Extra: TypeAlias = Annotated[Sequence[int], Parameter("int64", at_least(0), shape=(2,))]
# NNRt reads the two kinds alike, and its TFLite delegate gives a mode under the kind of a list.
Pad: TypeAlias = Annotated[
    Sequence[int], Parameter("int64", at_least(0), shape=(4,), also_as="pad_mode")
]
PadRule: TypeAlias = Annotated[
    int | None, Parameter("int8", one_of(*PadMode, _ALSO_VALID), excludes="pad", also_as="pad")
]
Positive: TypeAlias = Annotated[int, Parameter("int64", at_least(1))]
Rounding: TypeAlias = Annotated[int, Parameter("int32", one_of(*RoundMode))]

_ALIGNMENTS: dict[int, resizing.Alignment] = {
    CoordinateTransformMode.ASYMMETRIC: "asymmetric",
    CoordinateTransformMode.ALIGN_CORNERS: "align_corners",
    CoordinateTransformMode.HALF_PIXEL: "half_pixel",
}


class Convolution(Family):
    @builds(Op.CONV2D, quantized=stored)
    def conv2d(
        self,
        x: Data,
        weight: Data,
        bias: Bias,
        *,
        strides: Pair = (1, 1),
        pad: Pad = (0, 0, 0, 0),
        dilation: Pair = (1, 1),
        pad_mode: PadRule = None,
        activation_type: Activation = 0,
        group: Positive = 1,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Convolve `x [N, H, W, C]` with `weight [O, kh, kw, C / group]`, and add `bias [O]`.

        `pad` is top, bottom, left, right. With SAME, each extent is `ceil(input / stride)`, and an
        odd pixel of padding goes last. The extents of `weight` must be fixed.

        8-bit tensors must be quantised, and are summed in int32. `x` has one scale; `weight` and
        the output may have one for each output channel. `bias` is then int32, in steps of the
        product of the scales of `x` and `weight`.
        """
        window = _padded(x, _window(_kernel(x, weight), strides, dilation, pad), pad_mode)
        return _convolve(Factor.of("x", x), weight, bias, window, group, activation_type, quant)

    @builds(Op.DEPTHWISE_CONV2D_NATIVE, quantized=stored)
    def depthwise_conv2d_native(
        self,
        x: Data,
        weight: Data,
        bias: Bias,
        *,
        strides: Pair = (1, 1),
        pad: Pad = (0, 0, 0, 0),
        dilation: Pair = (1, 1),
        pad_mode: PadRule = None,
        activation_type: Activation = 0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """CONV2D with a group for each channel, and `weight [C * m, kh, kw, 1]`.

        Output channel `o` reads input channel `o // m`.
        """
        window = _padded(x, _window(_kernel(x, weight), strides, dilation, pad), pad_mode)
        image, (outputs, *_, depth) = Factor.of("x", x), tensor(weight).shape
        *pixels, channels = image.tensor.shape
        if depth != 1:
            raise Error(f"input weight is {tensor(weight)}; its last extent must be 1")
        assert isinstance(outputs, int)
        repeats = outputs // channels if channels != 0 else 0
        found = ("input x has ", channels, " channels")
        require_equal(repeats * channels, outputs, *found, f"; they must divide weight's {outputs}")
        if isinstance(channels, int):
            return _convolve(image, weight, bias, window, channels, activation_type, quant)
        # The groups must be fixed, so each output channel gets an input channel of its own.
        spread = broadcast_to(expand_dims(image.tensor, [-1]), shape=(*pixels, channels, repeats))
        image = replace(image, tensor=copy(reshape(spread, shape=(*pixels, outputs))))
        return _convolve(image, weight, bias, window, outputs, activation_type, quant)

    @builds(Op.CONV2D_TRANSPOSE, quantized=stored)
    def conv2d_transpose(
        self,
        x: Data,
        weight: Data,
        bias: Bias,
        *,
        strides: Pair = (1, 1),
        pad: Pad = (0, 0, 0, 0),
        dilation: Pair = (1, 1),
        output_paddings: Extra = (0, 0),
        pad_mode: PadRule = None,
        activation_type: Activation = 0,
        group: Positive = 1,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Spread `x` with `weight [O, kh, kw, C / group]`, which is not flipped, and add `bias`.

        Pixel `i` and tap `p` add to the output `i * stride + p * dilation - top`. `pad` is cut from
        the result, and `output_paddings`, each below its stride, is added at the end. With SAME,
        each extent is `input * stride + output_padding`. Quantisation is as for CONV2D.

        This layout is the one in NNRt's header. MindSpore Lite has the outer axes the other way
        round, `[C, kh, kw, O]`, so give a weight that comes from there, with one group, as
        `weight.transpose(3, 1, 2, 0)`. If `O` equals `C`, no check can see the mistake.
        """
        window = _window(_kernel(x, weight), strides, dilation, pad)
        if any(n >= stride for n, stride in zip(output_paddings, strides, strict=True)):
            raise Error(
                f"parameter output_paddings is {list(output_paddings)}; "
                f"each value must be below its stride, of {list(strides)}"
            )
        before, after = list(window.before), list(window.after)
        for axis, extra in enumerate(output_paddings):
            after[axis] -= extra
            if pad_mode == PadMode.SAME:
                surplus = window.spans[axis] - strides[axis] - extra
                before[axis] = max(surplus, 0) // 2
                after[axis] = surplus - before[axis]
        window = replace(window, before=tuple(before), after=tuple(after))
        return biased_product(
            lambda image, filters, zeros: convolve_transposed(image, filters, window, group, zeros),
            _image(Factor.of("x", x)),
            Factor.of("weight", weight, 0),
            bias,
            activation=activation_type,
            quant=quant,
        )

    @builds(Op.AVG_POOL, quantized=requantized)
    def avg_pool(
        self,
        x: Floats,
        *,
        kernel_size: Pair | None = None,
        strides: Pair = (1, 1),
        pad_mode: PadRule = None,
        pad: Pad = (0, 0, 0, 0),
        activation_type: Activation = 0,
        round_mode: Rounding = 0,
        global_pool: Flag = False,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return the mean of each window. Padding is in neither the sum nor the count.

        `round_mode` rounds the extents of the result; a window that would start beyond the input is
        dropped. `global_pool` gives `[N, 1, 1, C]`, and without it `kernel_size` is required.
        """
        require_rank(tensor(x), 4, "input x", exact=True)
        if global_pool:
            return activate(mean(tensor(x), (1, 2)), activation_type)
        window = _pool_window(x, kernel_size, strides, pad, pad_mode, round_mode)
        return activate(convolution.average_pool(tensor(x), window=window), activation_type)

    @builds(Op.MAX_POOL, quantized=requantized)
    def max_pool(
        self,
        x: Numbers,
        *,
        kernel_size: Pair | None = None,
        strides: Pair = (1, 1),
        pad_mode: PadRule = None,
        pad: Pad = (0, 0, 0, 0),
        activation_type: Activation = 0,
        round_mode: Rounding = 0,
        global_pool: Flag = False,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return the maximum of each window, which is as for AVG_POOL. Padding never wins."""
        require_rank(tensor(x), 4, "input x", exact=True)
        if global_pool:
            return activate(reduce(tensor(x), axes=(1, 2), reducer="max"), activation_type)
        window = _pool_window(x, kernel_size, strides, pad, pad_mode, round_mode)
        return activate(convolution.max_pool(tensor(x), window=window), activation_type)

    @builds(Op.RESIZE_BILINEAR, quantized=requantized)
    def resize_bilinear(
        self,
        x: Floats,
        *,
        new_height: Positive,
        new_width: Positive,
        preserve_aspect_ratio: Annotated[bool, Parameter("bool", supported=one_of(False))] = False,
        coordinate_transform_mode: Annotated[int, Parameter("int8", one_of(*_ALIGNMENTS))] = 0,
        exclude_outside: Annotated[int, Parameter("int64", one_of(0, 1))] = 0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Resize to `[N, new_height, new_width, C]`, blending the four nearest pixels.

        Output `i` reads the position `i * in / out` (ASYMMETRIC), `i * (in - 1) / (out - 1)`
        (ALIGN_CORNERS) or `(i + 0.5) * in / out - 0.5` (HALF_PIXEL), clamped to the input. There is
        no antialiasing, and `exclude_outside` has no effect.
        """
        image, places = tensor(x), {}
        require_rank(image, 4, "input x", exact=True)
        alignment = _ALIGNMENTS[coordinate_transform_mode]
        for axis, new in enumerate((new_height, new_width), 1):
            if (old := image.shape[axis]) != new:
                scale = e.quotient(*(resizing.as_float(n, "float64") for n in (new, old)))
                places[axis] = resizing.positions(old, new, scale, alignment)
        return resizing.resize(image, places, linear=True)


def _kernel(x: Operand, weight: Operand) -> Sequence[int]:
    require_rank(tensor(x), 4, "input x", exact=True)
    require_rank(tensor(weight), 4, "input weight", exact=True)
    fixed = [extent for extent in tensor(weight).shape if isinstance(extent, int)]
    if len(fixed) < 4:
        message = f"input weight is {tensor(weight)}, which is not supported; fix its extents"
        raise Error(message, ReturnCode.UNSUPPORTED)
    return fixed[1:3]


def _window(
    size: Sequence[int], strides: Sequence[int], dilation: Sequence[int], pad: Sequence[int]
) -> Window:
    return Window(tuple(size), tuple(strides), tuple(dilation), tuple(pad[::2]), tuple(pad[1::2]))


def _padded(x: Operand, window: Window, pad_mode: int | None) -> Window:
    if pad_mode == PadMode.SAME:
        return convolution.same_padding(tensor(x).shape[1:3], window, "after")
    return window


def _pool_window(
    x: Operand,
    size: Sequence[int] | None,
    strides: Sequence[int],
    pad: Sequence[int],
    pad_mode: int | None,
    round_mode: int,
) -> Window:
    if size is None:
        raise Error("parameter kernel_size is missing; give it, or set global_pool")
    if any(before >= k for before, k in zip(pad[::2], size, strict=True)):
        raise Error(
            f"parameter pad is {list(pad)}, so a window holds only padding; "
            f"top and left must be below the kernel_size of {list(size)}"
        )
    window = _window(size, strides, (1, 1), pad)
    if pad_mode == PadMode.SAME:
        return _padded(x, window, pad_mode)
    if round_mode == RoundMode.CEIL:
        window = convolution.ceil_padding(tensor(x).shape[1:3], window)
    # Any more padding would only add windows that start beyond the input.
    after = tuple(minimum(n, k - 1) for n, k in zip(window.after, size, strict=True))
    return replace(window, after=after)


def _image(x: Factor) -> Factor:
    if x.tensor.dtype in BYTES and not x.quant:
        raise Error(f"input x is {x.tensor.dtype} and not quantised; give it a QuantParam")
    return x


def _convolve(
    x: Factor,
    weight: Operand,
    bias: Operand,
    window: Window,
    groups: int,
    activation: int,
    quant: QuantParam | None,
) -> Tensor:
    multiply = partial(qlinear.convolve, window, groups)
    filters = Factor.of("weight", weight, 0)
    return biased_product(multiply, _image(x), filters, bias, activation, quant)
