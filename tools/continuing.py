"""Feeds for an engine that takes a library's state as inputs, and for a session's second run."""

from __future__ import annotations

import numpy as np

from ..runtime.description import Description, evaluate
from ..runtime.feeds import Feed


def initial_state(description: Description, feed: Feed) -> Feed:
    """Return the state inputs of an ONNX model's first run."""
    extents = description.symbol_values([feed[tensor.name].shape for tensor in description.inputs])
    return {
        state.name: np.zeros([evaluate(extent, extents) for extent in state.start], state.dtype)
        for state in description.states
    }


def following_feed(description: Description, feed: Feed) -> Feed:
    """Return the same data again. Where a cache grows, masks and positions go on from the first."""
    if not any(0 in state.start for state in description.states):
        return feed
    following = dict(feed)
    for tensor in description.inputs:
        array, name = feed[tensor.name], tensor.name.lower()
        if not tensor.shape:
            continue
        others = [x for x in description.inputs if x is not tensor]
        last = tensor.shape[-1]
        is_own = isinstance(last, str) and all(last not in x.shape for x in others)
        if "mask" in name and is_own:
            following[tensor.name] = np.concatenate([array, array], axis=-1)
        elif "position" in name:
            following[tensor.name] = array + array.dtype.type(array.shape[-1])
    return following
