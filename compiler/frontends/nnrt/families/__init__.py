"""The builders of NNRt's operators, a family to a file. Importing one registers its builders."""

from .activations import Activations
from .arithmetic import Arithmetic
from .blocks import Blocks
from .constants import Constants
from .functions import Functions
from .indexing import Indexing
from .logic import Logic
from .norms import Norms
from .reductions import Reductions
from .shapes import Shaping


class Operators(
    Activations,
    Arithmetic,
    Blocks,
    Constants,
    Functions,
    Indexing,
    Logic,
    Norms,
    Reductions,
    Shaping,
):
    """Every operator, as the methods that `Builder` inherits."""
