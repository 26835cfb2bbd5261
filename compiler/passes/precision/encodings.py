"""Chooses, by their error on the calibration data, how a layer's inputs become bytes."""

from __future__ import annotations

import numpy as np

from ...ops.low_precision import ROW_STEPS
from ...ops.narrow import Array
from .calibration import Statistics
from .layers import Layer
from .settings import Encoding, storable

# The shares of a tensor's range to try. Values beyond a smaller one are too rare to be in a sample.
_RANGE_SHARES = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
# A channel that was quiet in the calibration data may not be so in all.
_MIN_CHANNEL_SHARE = 1 / 64
# Such a channel is then clipped, so scales by channel must leave only this much squared error.
_BY_CHANNEL_RATIO = 0.2
# The sample misses the rarest values. Each channel's extreme stands for this many near it.
_EXTREME_ROWS = 8
# How much of a channel's size moves into the weights, as in SmoothQuant.
_SMOOTHING_POWERS = (0.25, 0.5, 0.75)
# Enough columns to tell how rounding treats a matrix.
_SAMPLED_COLUMNS = 256
# Evening out the channels costs two operations for each element, so it must lower the error.
_MIN_ERROR_RATIO = 0.9
_TINY = np.float32(1e-20)


def static_encoding(layer: Layer, x: Statistics) -> Encoding:
    """For a convolution: one scale, or for each channel one halfway between its own and that."""
    sizes = np.maximum(np.maximum(x.high, -x.low), _TINY)
    extremes, importance = np.stack([x.low, x.high]), _importance(layer, x) / sizes.max()

    def encoding(channels: Array, share: float) -> Encoding:
        low, high = min((x.low / channels).min(), 0), max((x.high / channels).max(), 0)
        # The shorter side, as after a SiLU, is a bound and no outlier.
        start, end = max(low, -share * max(high, -low)), min(high, share * max(high, -low))
        step = max((end - start) / 255, _TINY)
        return Encoding(storable(channels * step), storable(x.mean), round(float(-start / step)))

    def error(candidate: Encoding) -> float:
        def squares(rows: Array) -> float:
            steps = rows / candidate.scales
            codes = np.rint(steps).clip(-candidate.zero, 255 - candidate.zero)
            return float(np.square((codes - steps) * (candidate.scales * importance)).sum())

        return squares(x.sample) / len(x.sample) + squares(extremes) * _EXTREME_ROWS / x.rows

    own = np.sqrt(np.maximum(sizes / sizes.max(), _MIN_CHANNEL_SHARE))
    by_tensor, by_channel = (
        min((encoding(channels, share) for share in _RANGE_SHARES), key=error)
        for channels in (np.ones_like(own), own)
    )
    return by_channel if error(by_channel) < _BY_CHANNEL_RATIO * error(by_tensor) else by_tensor


def _importance(layer: Layer, x: Statistics) -> Array:
    """Return how much an error in each channel of the input changes the result."""
    if layer.is_depthwise:  # a quiet channel's result is its own, and may be scaled up later
        floor = (x.high - x.low).max() * _MIN_CHANNEL_SHARE**2 + _TINY
        importance = 1 / np.maximum(x.sample.std(0), floor)
    else:
        weight = layer.weight.astype(np.float64)
        grouped = weight.reshape(layer.node.attributes["groups"], -1, weight.shape[-1])
        importance = np.linalg.norm(grouped, axis=1).ravel()
    return np.asarray(importance / max(importance.max(), _TINY), np.float32)


def smoothing(layer: Layer, x: Statistics, limit: int) -> Encoding | None:
    """For a matmul, whose input may have a few huge channels. None if that gains too little."""
    stride = -(-len(layer.weight) // _SAMPLED_COLUMNS)
    weight = layer.weight[::stride].astype(np.float64)
    # A few rows, such as those of a text's first token, may be huge. They must not decide for all.
    means, sample = storable(np.median(x.sample, 0)), x.sample.astype(np.float64)
    importance = 1 / np.maximum(np.square(sample @ weight.T).sum(1), _TINY)
    sizes = np.maximum(np.maximum(x.high - means, means - x.low), _TINY).astype(np.float64)
    sizes = np.maximum(sizes / sizes.max(), _MIN_CHANNEL_SHARE**2)
    relative = np.abs(weight) / np.maximum(np.abs(weight).max(1, keepdims=True), _TINY)
    reach = np.maximum(relative.max(0), _MIN_CHANNEL_SHARE)

    def error(encoding: Encoding | None) -> float:
        """Each rounding adds noise of a twelfth of its step squared, times the other operand."""
        rows = (sample - encoding.means) / encoding.scales if encoding else sample
        columns = weight * encoding.scales if encoding else weight
        row_steps = (np.maximum(rows.max(1), 0) - np.minimum(rows.min(1), 0)) / ROW_STEPS
        column_steps = np.abs(columns).max(1) / limit
        of_rows = np.square(row_steps) * np.square(columns).sum()
        of_columns = np.square(rows).sum(1) * np.square(column_steps).sum()
        return float((of_rows + of_columns) @ importance)

    factors: list[Array] = [sizes**power / reach ** (1 - power) for power in _SMOOTHING_POWERS]
    best = min((Encoding(storable(scales), means) for scales in factors), key=error)
    return best if error(best) < _MIN_ERROR_RATIO * error(None) else None
