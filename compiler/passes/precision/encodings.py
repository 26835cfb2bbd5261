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
# How much of a channel's size moves into the weights, as in SmoothQuant.
_SMOOTHING_POWERS = (0.25, 0.5, 0.75)
# Enough columns to tell how rounding treats a matrix.
_SAMPLED_COLUMNS = 256
# Evening out the channels costs two operations for each element, so it must lower the error.
_MIN_ERROR_RATIO = 0.9
_TINY = np.float32(1e-20)


def static_encoding(x: Statistics) -> Encoding:
    """For a convolution. Each channel has a scale, halfway between its own and the tensor's."""
    sizes = np.maximum(np.maximum(x.high, -x.low), _TINY)
    shares = np.sqrt(np.maximum(sizes / sizes.max(), _MIN_CHANNEL_SHARE))
    low, high = min((x.low / shares).min(), 0), max((x.high / shares).max(), 0)

    def encoding(share: float) -> Encoding:
        # The shorter side, as after a SiLU, is a bound and no outlier.
        start, end = max(low, -share * max(high, -low)), min(high, share * max(high, -low))
        step = max((end - start) / 255, _TINY)
        return Encoding(storable(shares * step), storable(x.mean), round(float(-start / step)))

    def error(candidate: Encoding) -> float:
        steps = x.sample / candidate.scales
        codes = np.rint(steps).clip(-candidate.zero, 255 - candidate.zero)
        return float(np.square((codes - steps) * (candidate.scales / sizes.max())).sum())

    return min(map(encoding, _RANGE_SHARES), key=error)


def smoothing(layer: Layer, x: Statistics, limit: int) -> Encoding | None:
    """For a matmul, whose input may have a few huge channels. None if that gains too little."""
    stride = -(-len(layer.weight) // _SAMPLED_COLUMNS)
    weight = layer.weight[::stride].astype(np.float64)
    means, sample = storable(x.mean), x.sample.astype(np.float64)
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
        of_rows = np.square(row_steps).sum() * np.square(columns).sum()
        return float(of_rows + np.square(column_steps).sum() * np.square(rows).sum())

    factors: list[Array] = [sizes**power / reach ** (1 - power) for power in _SMOOTHING_POWERS]
    best = min((Encoding(storable(scales), means) for scales in factors), key=error)
    return best if error(best) < _MIN_ERROR_RATIO * error(None) else None
