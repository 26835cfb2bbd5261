"""An operand that a converter reads as a list of numbers, such as a shape or axes."""

from __future__ import annotations

from ..graph import Tensor
from ..limits import MOST_PARTS, MOST_RANK, past_limit

# Each that is not constant gets a symbol and checks. Pads have two for each axis.
_MOST_UNKNOWN = 4 * MOST_RANK


def check_length(operand: Tensor, role: str) -> None:
    """A model can declare any length, and each element becomes a Python object."""
    most = _MOST_UNKNOWN if operand.data is None else MOST_PARTS
    if isinstance(operand.size, int) and operand.size > most:
        raise past_limit(f"the length of {role} is {operand.size:,}", most, "use fewer numbers")
