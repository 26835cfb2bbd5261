"""NNRt's convolution, pooling and resizing (see docs/operators.md), in NumPy and float64."""

import numpy as np


def activated(y, activation_type=0):
    return [y, np.maximum(y, 0), np.clip(y, 0, 6)][activation_type]


def same_pad(image, spans, strides):
    pad = []
    for n, span, stride in zip(image, spans, strides, strict=True):
        total = max((-(-n // stride) - 1) * stride + span - n, 0)
        pad += [total // 2, total - total // 2]
    return pad


def spans_of(weight, dilation):
    return [(k - 1) * d + 1 for k, d in zip(weight.shape[1:3], dilation, strict=True)]


def mixed(pixels, taps, group):
    """Multiply `pixels [..., C]` by `taps [O, C / group]`."""
    parts = zip(np.split(pixels, group, -1), np.split(taps, group), strict=True)
    return np.concatenate([x.astype(float) @ w.T.astype(float) for x, w in parts], -1)


def conv2d(
    x, weight, bias, strides=(1, 1), pad=(0,) * 4, dilation=(1, 1), pad_mode=None, group=1, **act
):
    spans = spans_of(weight, dilation)
    if pad_mode == 0:
        pad = same_pad(x.shape[1:3], spans, strides)
    x = np.pad(x, [(0, 0), pad[:2], pad[2:], (0, 0)])
    cells = np.lib.stride_tricks.sliding_window_view(x, spans, (1, 2))
    cells = cells[:, :: strides[0], :: strides[1], :, :: dilation[0], :: dilation[1]]
    taps = np.ndindex(weight.shape[1:3])
    y = sum(mixed(cells[..., p, q], weight[:, p, q], group) for p, q in taps)
    return activated(y + bias, **act)


def depthwise_conv2d_native(x, weight, bias, **params):
    return conv2d(x, weight, bias, group=x.shape[-1], **params)


def conv2d_transpose(
    x,
    weight,
    bias,
    strides=(1, 1),
    pad=(0,) * 4,
    dilation=(1, 1),
    output_paddings=(0, 0),
    pad_mode=None,
    group=1,
    **act,
):
    image, before = np.array(x.shape[1:3]), np.array(pad[::2])
    full = (image - 1) * strides + spans_of(weight, dilation)
    out = full - before - pad[1::2] + output_paddings
    if pad_mode == 0:
        out = image * strides + output_paddings
        before = np.maximum(full - out, 0) // 2
    y = np.zeros((len(x), *out, len(weight)))
    for p, q in np.ndindex(weight.shape[1:3]):
        products = mixed(x, weight[:, p, q], group)
        for i, j in np.ndindex(*image):
            row, column = np.multiply((i, j), strides) + np.multiply((p, q), dilation) - before
            if 0 <= row < out[0] and 0 <= column < out[1]:
                y[:, row, column] += products[:, i, j]
    return activated(y + bias, **act)


def pool(
    reduce,
    x,
    kernel_size=None,
    strides=(1, 1),
    pad=(0,) * 4,
    pad_mode=None,
    round_mode=0,
    global_pool=False,
    **act,
):
    y = x.astype(float)
    if global_pool:
        return activated(reduce(y, (1, 2), keepdims=True), **act)
    if pad_mode == 0:
        pad, round_mode = same_pad(x.shape[1:3], kernel_size, strides), 0
    for axis, k, stride, before, after in zip(
        (1, 2), kernel_size, strides, pad[::2], pad[1::2], strict=True
    ):
        n = x.shape[axis]
        count = int([np.floor, np.ceil][round_mode]((n + before + after - k) / stride)) + 1
        starts = [i * stride - before for i in range(count) if i * stride - before < n]
        cells = [y.take(range(max(start, 0), min(start + k, n)), axis) for start in starts]
        y = np.stack([reduce(part, axis) for part in cells], axis)
    return activated(y, **act)


def avg_pool(x, **params):
    return pool(np.mean, x, **params)


def max_pool(x, **params):
    return pool(np.max, x, **params)


def resize_bilinear(x, new_height, new_width, coordinate_transform_mode=0):
    y = x.astype(float)
    for axis, new in (1, new_height), (2, new_width):
        old, i = x.shape[axis], np.arange(new)
        places = [i * old / new, i * (old - 1) / max(new - 1, 1), (i + 0.5) * old / new - 0.5]
        place = places[coordinate_transform_mode]
        y = np.apply_along_axis(
            lambda line, at: np.interp(at, range(len(line)), line), axis, y, place
        )
    return y


def matmul(a, b, transpose_a=False, transpose_b=False, **act):
    a, b = (x.swapaxes(-1, -2) if swap else x for x, swap in ((a, transpose_a), (b, transpose_b)))
    return activated(a.astype(float) @ b.astype(float), **act)


def full_connection(x, weight, bias=0, axis=None, **act):
    rows = x.shape[:axis] if axis else (-1,)
    y = x.reshape(*rows, weight.shape[1]).astype(float) @ weight.T.astype(float)
    return activated(y + bias, **act)


def compute(op, *arrays, **params):
    return globals()[op.lower()](*arrays, **params)
