"""The window of a convolution or a pool, from its attributes."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.problems import Window
from ....runtime.errors import Error
from ..common.operands import exactly
from .registry import chosen

_MAX_INT32 = 2**31 - 1


def window_of(
    size: Sequence[int], strides: Sequence[int], dilations: Sequence[int], pads: Sequence[int]
) -> Window:
    """`pads` are the top, bottom, left and right. A list that is left out has its usual values."""
    strides, dilations = strides or (1, 1), dilations or (1, 1)
    for name, pair in ("size", size), ("stride", strides), ("dilation", dilations):
        if len(pair) != 2 or not all(1 <= n <= _MAX_INT32 for n in pair):
            raise Error(f"the window's {name} is {list(pair)}; it must be two positive int32s")
    if not all(0 <= n <= _MAX_INT32 for n in pads):
        raise Error(f"the padding is {list(pads)}; it must be int32s, and none negative")
    margins = exactly(4, pads or (0,) * 4, "the padding")
    return Window(tuple(size), tuple(strides), tuple(dilations), margins[::2], margins[1::2])


def is_same(pad_mode: int) -> bool:
    """The list of pads counts in the mode VALID as it does in the mode PAD."""
    return chosen(pad_mode, ("PAD", "SAME", "VALID"), "pad_mode") == "SAME"
