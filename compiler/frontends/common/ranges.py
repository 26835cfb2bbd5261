"""The numbers from a start up to a limit, as TensorFlow defines them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ....ir.graph import FLOATS, Tensor
from ....ir.symbolic import Extent, ceil_div, maximum
from ....runtime.errors import Error
from ...ops import elementwise as e
from ...ops import movement
from ...ops.requirements import as_scalar
from .indices import extents
from .operands import known_number


def arithmetic_range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    def read(x: Tensor, role: str) -> Any:
        x = as_scalar(x, role)
        return known_number(x, role) if x.dtype in FLOATS else extents(x, role)[0]

    first, end, step = read(start, "the start"), read(limit, "the limit"), read(delta, "the delta")
    if not isinstance(step, int | float) or step == 0:
        raise Error(f"the delta is {step}; it must be a fixed number other than 0")
    if start.dtype in FLOATS:
        with np.errstate(all="ignore"):
            steps = float((np.float32(end) - np.float32(first)) / np.float32(step))
        if not math.isfinite(steps):
            raise Error(f"the range from {first} to {end} by {step} is not finite")
        count: Extent = math.ceil(steps)
    else:
        count = ceil_div((end - first) * (1 if step > 0 else -1), abs(int(step)))
    counted = e.cast(movement.arange(length=maximum(count, 0)), dtype=start.dtype)
    return e.add(e.multiply(counted, as_scalar(delta, "")), as_scalar(start, ""))
