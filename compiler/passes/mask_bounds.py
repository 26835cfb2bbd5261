"""Finds the range of keys that each query sees, so that a mask becomes the bounds of a loop."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...ir.graph import Tensor
from ...ir.operator import from_known, number
from ...ir.symbolic import Extent
from ..ops import elementwise as e
from ..ops.caches import in_range
from ..ops.linear import ScoreStep, after_steps
from ..ops.movement import arange
from ..ops.reduction import reduce
from .rewriting import scalar_value

# A key is hidden where its mask is this far below the row's highest: half of float16's range,
# whose lowest number such a model masks with. Its weight is then 0, unless scores differ as much.
_HIDDEN_BELOW = 2.0**15

_SELECTS = (ScoreStep(e.where, 1, 3), ScoreStep(e.where, 2, 3))
_MASKS = (*_SELECTS, ScoreStep(e.add, 0, 2), ScoreStep(e.add, 1, 2), ScoreStep(e.subtract, 0, 2))


def bound_by_masks(
    steps: tuple[ScoreStep, ...], operands: Sequence[Tensor], keys: Extent
) -> tuple[Tensor, Tensor, tuple[ScoreStep, ...], list[Tensor]]:
    """Return each query's first key and end, and the steps and operands that apply between them."""
    ends_by_hiding = steps[-1:] == _SELECTS[:1] and scalar_value(operands[-1]) == -math.inf
    if ends_by_hiding and (stated := operands[-2].made_by(in_range)):
        first, end = stated.inputs
        return first, end, steps[:-1], list(operands[:-2])
    masks = list(steps)
    while any(step not in _MASKS for step in masks):
        masks.pop(0)
    used = operands[len(operands) - sum(step.count - 1 for step in masks) :]
    first, end = _unmasked_range(after_steps(number(0, "float32"), masks, used), keys)
    return first, end, steps, list(operands)


def _unmasked_range(mask: Tensor, keys: Extent) -> tuple[Tensor, Tensor]:
    """The run finds it, whatever the mask's formula. A row that is all masked keeps every key."""
    zero, count = number(0, "int64"), from_known(keys, "int64")
    if mask.rank == 0 or mask.shape[-1] != keys:
        return zero, count
    axes, columns = (mask.rank - 1,), arange(length=keys)
    highest = reduce(mask, axes=axes, reducer="max")
    is_hidden = e.less(mask, e.subtract(highest, number(_HIDDEN_BELOW, "float32")))
    first = reduce(e.where(is_hidden, count, columns), axes=axes, reducer="min")
    ends = e.where(is_hidden, zero, e.add(columns, number(1, "int64")))
    return first, reduce(ends, axes=axes, reducer="max")
