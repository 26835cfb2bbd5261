"""An operand that a converter reads as a list of numbers, such as a shape or axes."""

from __future__ import annotations

from ....ir.graph import Tensor
from ....ir.limits import MAX_PARTS, MAX_RUN_TIME_EXTENTS, past_limit


def check_length(operand: Tensor, role: str) -> None:
    """A model can declare any length, and each element becomes a Python object."""
    most = MAX_RUN_TIME_EXTENTS if operand.data is None else MAX_PARTS
    if isinstance(operand.size, int) and operand.size > most:
        raise past_limit(f"the length of {role} is {operand.size:,}", most, "use fewer numbers")
