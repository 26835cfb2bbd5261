"""Convolutions. ONNX images are channels first, and the core's are channels last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from .....ir.checks import require_at_most, require_equal, shape_text
from .....ir.graph import Tensor
from .....ir.limits import check_rank, past_limit
from .....ir.problems import Window
from .....ir.symbolic import Extent, format_shape, maximum, product
from .....runtime.errors import Error
from ....ops import convolution
from ....ops import elementwise as e
from ....ops.activations import swish
from ....ops.conv_transpose import convolve_transposed, overlap_add_planes
from ....ops.movement import concat, narrow, pad, reshape, transpose
from ....ops.reduction import widened
from ....ops.requirements import require_rank, require_shape
from ...common.operands import known_shape, require_choice
from ...common.unsupported import unsupported
from ..registry import converter

# A stride or a pad is multiplied by extents, and the product must fit in 64 bits.
_MAX_STEP = 2**31 - 1


def to_core(x: Tensor) -> Tensor:
    return transpose(x, order=convolution.channels_last(x))


def from_core(x: Tensor) -> Tensor:
    return transpose(x, order=convolution.channels_first(x))


def read_window(
    x: Tensor,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> Window:
    require_rank(x, 3)
    count = x.rank - 2

    def listed(name: str, values: Sequence[int], length: int, least: int) -> tuple[int, ...]:
        if len(values) != length or min(values) < least:
            wanted = f"{length} numbers of at least {least}"
            raise Error(f"{name} is {list(values)}; for an input of {x} it must be {wanted}")
        if max(values) > _MAX_STEP:
            raise past_limit(f"{name} is {list(values)}", _MAX_STEP, "make it smaller")
        return tuple(values)

    padding = listed("pads", pads or [0] * 2 * count, 2 * count, 0)
    window = Window(
        listed("kernel_shape", kernel_shape, count, 1),
        listed("strides", strides or [1] * count, count, 1),
        listed("dilations", dilations or [1] * count, count, 1),
        padding[:count],
        padding[count:],
    )
    auto_pad = auto_pad or "NOTSET"
    require_choice(auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), "auto_pad")
    if auto_pad != "NOTSET" and any(pads):
        raise Error(f"auto_pad is {auto_pad} and pads is {list(pads)}; give only one of them")
    if auto_pad in ("NOTSET", "VALID"):
        return window
    return convolution.same_padding(
        x.shape[2:], window, "after" if auto_pad == "SAME_UPPER" else "before"
    )


def filter_window(
    x: Tensor,
    weight: Tensor,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> Window:
    require_rank(x, 3)
    require_rank(weight, x.rank, f"for an input of {x}, the weight", exact=True)
    size = list(kernel_shape) or [n for n in weight.shape[2:] if isinstance(n, int)]
    if not kernel_shape and len(size) < x.rank - 2:
        raise unsupported(f"the weight is {weight}; fix its extents with --shape")
    window = read_window(x, size, strides, dilations, pads, auto_pad)
    found = (f"kernel_shape is {size}; the weight needs ", *shape_text(weight.shape[2:]))
    for stated, extent in zip(size, weight.shape[2:], strict=True):
        require_equal(stated, extent, *found)
    return window


def conv_filters(
    x: Tensor, weight: Tensor, window: Window, group: int, bias: Tensor | None = None
) -> Tensor:
    outputs = (bias if bias and bias.rank == 1 else weight).shape[0]
    return to_core(_sized(weight, window, outputs, x.shape[1] // max(group, 1)))


def _sized(weight: Tensor, window: Window, *channels: Extent) -> Tensor:
    """Give a weight that is computed in the run the simplest extents that it is known to have."""
    found = ("the weight is ", *shape_text(weight.shape), "; it does not fit the input's channels")
    pairs = zip(weight.shape, channels, strict=False)
    first = [n if isinstance(n, int) else require_equal(n, other, *found) for n, other in pairs]
    return reshape(weight, shape=(*first, *window.size))


@converter("Conv")
def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **geometry: Any
) -> Tensor:
    window = filter_window(x, weight, **geometry)
    filters = conv_filters(x, weight, window, group, bias)
    return biased(convolution.convolve(to_core(x), filters, window, group), bias)


@converter("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **geometry: Any,
) -> Tensor:
    window = filter_window(x, weight, auto_pad=auto_pad, **geometry)
    window = _cuts(x, window, auto_pad, output_padding, output_shape)
    weight = _sized(weight, window, x.shape[1], weight.shape[1])
    inputs, outputs, *size = weight.shape
    if group < 1 or (isinstance(inputs, int) and inputs % group != 0):
        raise Error(f"group is {group}; it must be positive and divide {inputs} input channels")
    grouped = reshape(weight, shape=(group, inputs // group, outputs, *size))
    by_output = transpose(grouped, order=convolution.channels_last(grouped))
    filters = reshape(by_output, shape=(group * outputs, *size, inputs // group))
    return biased(convolve_transposed(to_core(x), filters, window, group), bias)


def _cuts(
    x: Tensor,
    window: Window,
    auto_pad: str,
    output_padding: Sequence[int],
    output_shape: Sequence[int],
) -> Window:
    """Return the window with what a transposed convolution cuts from each end of its result."""
    image = x.shape[2:]
    extra = list(output_padding or [0] * len(image))
    limits = [max(pair) for pair in zip(window.strides, window.dilations, strict=True)]
    if len(extra) != len(image) or not all(0 <= n < limits[i] for i, n in enumerate(extra)):
        raise Error(f"output_padding is {extra}; it must be at least 0 and below {limits}")
    if len(output_shape) not in (0, len(image), x.rank):
        raise Error(f"output_shape is {list(output_shape)}; it must be {len(image)} numbers")
    before, after = list(window.before), list(window.after)
    for axis, n in enumerate(image):
        if output_shape or auto_pad.startswith("SAME"):
            stride = window.strides[axis]
            full = (n - 1) * stride + window.spans[axis] + extra[axis]
            wanted = output_shape[axis - len(image)] if output_shape else n * stride
            cut = maximum(full - wanted, 0)
            before[axis] = cut // 2 if auto_pad == "SAME_UPPER" else cut - cut // 2
            after[axis] = (full - wanted if output_shape else cut) - before[axis]
        after[axis] -= extra[axis]
    return replace(window, before=tuple(before), after=tuple(after))


def biased(result: Tensor, bias: Tensor | None) -> Tensor:
    """Finish a convolution: add any bias, and put the channels first again."""
    if bias is not None:
        require_shape(bias, result.shape[-1:], "the bias")
        result = e.add(result, bias)
    return from_core(result)


@converter("CausalConvWithState")
def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    require_choice(activation, ("none", "silu", "swish"), "activation")
    require_rank(x, 3, exact=True)
    window = filter_window(x, weight, (), (), [dilation], (), "NOTSET")
    (images, _, length), (channels, *_), history = x.shape, weight.shape, window.spans[0] - 1
    require_shape(weight, (x.shape[1], 1, *window.size), "the weight")
    if past is None:
        whole = pad(x, before=(0, 0, history), after=(0, 0, 0), mode="constant", value=0)
    else:
        require_shape(past, (images, channels, history), "past_state")
        whole = concat(past, x, axis=2)
    # With no new pixel, one of padding gives the window room.
    window = replace(window, after=(maximum(1 - length, 0),))
    if not isinstance(channels, int):
        raise unsupported(f"the weight is {weight}; fix its extents with --shape")
    sums = convolution.convolve(to_core(widened(whole)), to_core(widened(weight)), window, channels)
    y = narrow(biased(sums, bias and widened(bias)), 2, 0, length)
    y = y if activation == "none" else swish(y)
    return e.cast(y, dtype=x.dtype), narrow(whole, 2, length, history)


@converter("Col2Im")
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    require_rank(x, 3, exact=True)
    image, block = known_shape(image_shape, "image_shape"), known_shape(block_shape, "block_shape")
    if len(image) != len(block) or not image:
        found = f"image_shape is {format_shape(image)} and block_shape is {format_shape(block)}"
        raise Error(f"{found}; they must name the same axes, and at least one")
    check_rank(len(image) + 2, "the result")
    taps, count = product(block), len(block)
    require_at_most(1, taps, "block_shape is ", *shape_text(block), "; all must be positive")
    channels = x.shape[1] // taps
    result = Tensor(x.dtype, (x.shape[0], channels, *image))
    window = read_window(result, [1] * count, strides, dilations, pads, "NOTSET")
    window = replace(window, size=cast(tuple[int, ...], block))  # `overlap_add` takes any extents
    blocks = convolution.output_shape(Tensor(x.dtype, (1, *image, 1)), window)
    found_rows = ("the input has ", x.shape[1], " rows; they must be a multiple of ", taps)
    require_equal(x.shape[1], channels * taps, *found_rows)
    found_blocks = ("the input has ", x.shape[2], " blocks; the image holds ", product(blocks))
    require_equal(x.shape[2], product(blocks), *found_blocks)
    # What is cut from the end is less than the padding, if the last block stops short of it.
    geometry = zip(blocks, window.strides, window.spans, window.before, image, strict=True)
    after = tuple((n - 1) * step + span - lo - side for n, step, span, lo, side in geometry)
    wide = e.cast(x, dtype="int32") if x.dtype == "bool" else widened(x)
    planes = reshape(wide, shape=(x.shape[0] * channels, taps, *blocks))
    sums = overlap_add_planes(planes, replace(window, after=after))
    return e.cast(reshape(sums, shape=result.shape), dtype=x.dtype)
