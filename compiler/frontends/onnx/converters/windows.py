"""Convolution and pooling. ONNX images are channels first, and the core's are channels last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .....runtime.errors import Error
from .....schedules.problems import Window
from .....schedules.symbolic import maximum
from ....graph import Tensor
from ....ops import elementwise as e
from ....ops import windows
from ....ops.movement import reshape, transpose
from ....ops.reduction import mean, reduce
from ....ops.requirements import require_rank, require_shape
from ....ops.transposed import convolve_transposed
from ..operands import require_choice
from ..registry import converter, unsupported


def to_core(x: Tensor) -> Tensor:
    return transpose(x, order=windows.channels_last(x))


def from_core(x: Tensor) -> Tensor:
    return transpose(x, order=windows.channels_first(x))


def _window(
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
    return windows.same_padding(
        x.shape[2:], window, "after" if auto_pad == "SAME_UPPER" else "before"
    )


def filter_window(
    x: Tensor,
    weight: Tensor,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    auto_pad: str,
) -> Window:
    require_rank(x, 3)
    require_rank(weight, x.rank, f"for an input of {x}, the weight", exact=True)
    fixed = [extent for extent in weight.shape if isinstance(extent, int)]
    if len(fixed) < weight.rank:
        raise unsupported(f"the weight is {weight}; fix its extents with --shape")
    if kernel_shape and list(kernel_shape) != fixed[2:]:
        raise Error(f"kernel_shape is {list(kernel_shape)}; the weight needs {fixed[2:]}")
    return _window(x, fixed[2:], strides, dilations, pads, auto_pad)


def _rounded(x: Tensor, window: Window, ceil_mode: int, auto_pad: str) -> Window:
    """The SAME modes fix the output's extents, whatever the rounding."""
    if ceil_mode and not auto_pad.startswith("SAME"):
        return windows.ceil_padding(x.shape[2:], window)
    return window


@converter("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = filter_window(x, weight, kernel_shape, strides, dilations, pads, auto_pad)
    return _biased(windows.convolve(to_core(x), to_core(weight), window, group), bias)


@converter("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = filter_window(x, weight, kernel_shape, strides, dilations, pads, auto_pad)
    window = _cuts(x, window, auto_pad, output_padding, output_shape)
    inputs, outputs, *size = weight.shape
    if group < 1 or inputs % group != 0:
        raise Error(f"group is {group}; it must be positive and divide {inputs} input channels")
    grouped = reshape(weight, shape=(group, inputs // group, outputs, *size))
    by_output = transpose(grouped, order=windows.channels_last(grouped))
    filters = reshape(by_output, shape=(group * outputs, *size, inputs // group))
    return _biased(convolve_transposed(to_core(x), filters, window, group), bias)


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


def _biased(result: Tensor, bias: Tensor | None) -> Tensor:
    """Finish a convolution: add any bias, and put the channels first again."""
    if bias is not None:
        require_shape(bias, result.shape[-1:], "the bias")
        result = e.add(result, bias)
    return from_core(result)


@converter("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,  # bears only on the output of indices, which is refused
    strides: Sequence[int] = (),
) -> Tensor:
    window = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = _rounded(x, window, ceil_mode, auto_pad)
    return from_core(windows.max_pool(to_core(x), window=window))


@converter("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    stated = _window(x, kernel_shape, strides, dilations, pads, auto_pad)
    window = _rounded(x, stated, ceil_mode, auto_pad)
    counted = stated if count_include_pad else None
    return from_core(windows.average_pool(to_core(x), window=window, counted=counted))


@converter("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    require_rank(x, 2)
    return mean(x, range(2, x.rank))


@converter("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    require_rank(x, 2)
    return reduce(x, axes=tuple(range(2, x.rank)), reducer="max")
