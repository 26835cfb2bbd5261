"""The builders of NNRt's operators, a family to a file. Importing one registers its builders."""

from .arithmetic import Arithmetic
from .indexing import Indexing
from .shapes import Shaping


class Operators(
    Arithmetic,
    Indexing,
    Shaping,
):
    """Every operator, as the methods that `Builder` inherits."""
