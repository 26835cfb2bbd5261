"""Convolutions, matmuls and the LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .....ir.checks import require_equal
from .....ir.graph import Tensor
from .....ir.symbolic import Shape, maximum, product
from .....runtime.errors import Error
from ....ops import convolution, linear, recurrent
from ....ops import elementwise as e
from ....ops.broadcasting import stretched
from ....ops.conv_transpose import convolve_transposed
from ....ops.movement import expand_dims, reshape, squeeze, transpose
from ....ops.requirements import divided, require_rank
from ...common.operands import exactly
from ...common.unsupported import unsupported
from ..registry import converter
from ..windows import is_same, window_of


@converter("Conv2DFusion")
def conv_2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sequence[int],
    dilation: Sequence[int],
    pad_mode: int,
    pad_list: Sequence[int],
    group: int,
) -> Tensor:
    """The weight is `[O, kh, kw, C / group]`."""
    filters, *size, _ = _filter_shape(x, weight)
    window = window_of(size, stride, dilation, pad_list)
    if is_same(pad_mode):
        window = convolution.same_padding(x.shape[1:3], window, "after")
    return _with_bias(convolution.convolve(x, weight, window, group or filters), bias)


@converter("Conv2dTransposeFusion")
def conv_2d_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sequence[int],
    dilation: Sequence[int],
    pad_mode: int,
    pad_list: Sequence[int],
    group: int,
    output_paddings: Sequence[int],
) -> Tensor:
    """The weight is `[C, kh, kw, O / group]`, as in ONNX but for the place of its channels."""
    channels, *size, each = _filter_shape(x, weight)
    groups = group or channels
    if groups < 1 or channels % groups:
        raise Error(f"group is {group}; it must divide the weight's {channels} input channels")
    grouped = reshape(weight, shape=(groups, channels // groups, *size, each))
    swapped = transpose(grouped, order=(0, 4, 2, 3, 1))
    filters = reshape(swapped, shape=(groups * each, *size, channels // groups))
    window = window_of(size, stride, dilation, pad_list)
    extra = exactly(2, output_paddings or (0, 0), "output_paddings")
    before, after = (
        window.before,
        tuple(n - more for n, more in zip(window.after, extra, strict=True)),
    )
    if is_same(pad_mode):
        surplus = [
            s - n - more for s, n, more in zip(window.spans, window.strides, extra, strict=True)
        ]
        before = tuple(maximum(n, 0) // 2 for n in surplus)
        after = tuple(n - cut for n, cut in zip(surplus, before, strict=True))
    window = replace(window, before=before, after=after)
    return _with_bias(convolve_transposed(x, filters, window, groups), bias)


@converter("FullConnection")
def full_connection(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, use_axis: bool, axis: int
) -> Tensor:
    """The weight is `[O, K]`. The axes of `x` before `axis` are kept, or else made one."""
    require_rank(weight, 2, "the weight", exact=True)
    filters, k = weight.shape
    if not isinstance(k, int) or k < 1:
        raise unsupported(f"the weight is {weight}; its last extent must be fixed and positive")
    if use_axis and not 1 <= axis <= x.rank:
        raise Error(f"axis is {axis}; for {x} it must be from 1 to {x.rank}")
    kept: Shape = x.shape[:axis] if use_axis else (divided(x.size, k, "the input's size"),)
    y = linear.matmul(reshape(x, shape=(product(kept), k)), transpose(weight, order=(1, 0)))
    return reshape(_with_bias(y, bias), shape=(*kept, filters))


@converter("MatMulFusion")
def matmul(
    a: Tensor, b: Tensor, bias: Tensor | None = None, *, transpose_a: bool, transpose_b: bool
) -> Tensor:
    def matrices(x: Tensor, is_transposed: bool, new_axis: int) -> Tensor:
        require_rank(x, 1)
        if x.rank == 1:
            return expand_dims(x, [new_axis])
        *batch, rows, columns = range(x.rank)
        return transpose(x, order=(*batch, columns, rows)) if is_transposed else x

    left, right = stretched([matrices(a, transpose_a, 0), matrices(b, transpose_b, 1)], kept=2)
    y = _with_bias(linear.matmul(left, right), bias)
    added = [axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1]
    return squeeze(y, added) if added else y


@converter("LSTM")
def lstm(
    x: Tensor,
    *others: Tensor,
    bidirectional: bool,
    num_layers: int,
    zoneout_cell: float,
    zoneout_hidden: float,
    proj_size: int,
) -> tuple[Tensor, ...]:
    """The operands are ONNX's, and so is the result `[T, D, B, H]`."""
    if len(others) != 5 or num_layers > 1 or proj_size:
        raise unsupported(
            "it must be one layer with no projection, and have six inputs: the data, two weights, "
            "the bias and two states. Convert the model from ONNX"
        )
    if not (0 <= zoneout_cell <= 1 and 0 <= zoneout_hidden <= 1):
        raise Error(
            f"the zoneouts are {zoneout_cell} and {zoneout_hidden}; each must be from 0 to 1"
        )
    input_weight, hidden_weight, bias, *states = others
    hidden, cell = (expand_dims(state, [0]) if state.rank == 2 else state for state in states)
    y, hidden, cell = recurrent.layer(
        *(x, input_weight, hidden_weight, bias, hidden, cell),
        backwards=(False, True) if bidirectional else (False,),
        zoneout_cell=zoneout_cell,
        zoneout_hidden=zoneout_hidden,
    )
    directions, batch, units = hidden.shape
    y = reshape(y, shape=(x.shape[0], batch, directions, units))
    return transpose(y, order=(0, 2, 1, 3)), hidden, cell


def _filter_shape(x: Tensor, weight: Tensor) -> list[int]:
    require_rank(x, 4, exact=True)
    require_rank(weight, 4, "the weight", exact=True)
    fixed = [n for n in weight.shape if isinstance(n, int) and n > 0]
    if len(fixed) < 4:
        raise unsupported(f"the weight is {weight}; its extents must be fixed and positive")
    return fixed


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None or bias.size == 0:
        return y
    if bias.size != 1:
        found = f"the bias is {bias}; it must have an element for each of "
        require_equal(bias.size, y.shape[-1], found, y.shape[-1], " channels")
    return e.add(y, reshape(bias, shape=(bias.size,)))
