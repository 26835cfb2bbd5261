"""An operand that a converter reads as a list of numbers, such as a shape or axes."""

from __future__ import annotations

from ..graph import Tensor
from ..limits import check_parts


def check_length(operand: Tensor, role: str) -> None:
    """A model can declare any length, and each element becomes a Python object."""
    if isinstance(operand.size, int):
        check_parts(operand.size, f"the length of {role}")
