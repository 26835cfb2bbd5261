"""The function that an operator's `activation_type` applies to its result."""

from __future__ import annotations

from ....ir.graph import Tensor
from ...ops.arithmetic import clip
from ...ops.elementwise import relu
from .enums import FuseType


def activate(y: Tensor, activation_type: int) -> Tensor:
    if activation_type == FuseType.RELU6:
        return clip(y, 0, 6)
    return relu(y) if activation_type == FuseType.RELU else y
