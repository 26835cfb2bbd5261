"""Takes an image's rows for pixels, where a convolution's window is as wide as they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...ir.graph import Node, Tensor
from ...ir.problems import MIN_CHANNELS_IN_PLACE
from ...ir.symbolic import at_most
from ..ops.convolution import correlate
from ..ops.movement import reshape
from .rewriting import repeat


def convolve_rows(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """A text CNN has such windows. Read from bands of one row, each tile would have one result."""
    if node.operator is not correlate or node.attributes["groups"] != 1 or inputs[0].rank != 4:
        return None
    (x, weight), window = inputs, node.attributes["window"]
    samples, rows, columns, channels = x.shape
    is_full = columns == window.size[1] > 1 and window.before[1] == window.after[1] == 0
    if not is_full or not at_most(channels, MIN_CHANNELS_IN_PLACE - 1):
        return None
    image = reshape(x, shape=(samples, rows, 1, columns * channels))
    filters = reshape(weight, shape=(*weight.shape[:2], 1, columns * weight.shape[3]))
    narrow = replace(window, size=(window.size[0], 1), strides=(window.strides[0], 1))
    result: Tensor = repeat(node, [image, filters], window=narrow)
    return result
