"""The builders of NNRt's operators, a family to a file. Importing one registers its builders."""

from .activations import Activations
from .arithmetic import Arithmetic
from .assertions import Assertions
from .blocks import Blocks
from .constants import Constants
from .convolution import Convolution
from .detection import Detection
from .functions import Functions
from .indexing import Indexing
from .logic import Logic
from .matrices import Matrices
from .norms import Norms
from .quantizing import Quantizing
from .ranking import Ranking
from .recurrent import Recurrent
from .reductions import Reductions
from .scattering import Scattering
from .shapes import Shaping


class Operators(
    Activations,
    Arithmetic,
    Assertions,
    Blocks,
    Constants,
    Convolution,
    Detection,
    Functions,
    Indexing,
    Logic,
    Matrices,
    Norms,
    Quantizing,
    Ranking,
    Recurrent,
    Reductions,
    Scattering,
    Shaping,
):
    """Every operator, as the methods that `Builder` inherits."""
