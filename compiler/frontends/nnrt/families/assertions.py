"""Checks that a model makes on its own data."""

from __future__ import annotations

from typing import Annotated

from .....ir.graph import Tensor
from ....ops.guards import assertion
from ....ops.requirements import as_scalar
from ..enums import Op
from ..operands import AnyData, Bools, tensor
from ..parameters import Parameter, at_least
from ..quantization import kept
from ..registry import Family, builds


class Assertions(Family):
    @builds(Op.ASSERT, quantized=kept, either_order=True)
    def assert_(
        self,
        condition: Bools,
        data: AnyData,
        *,
        summarize: Annotated[int, Parameter("int64", at_least(0))] = 0,
    ) -> Tensor:
        """Return `data`, or fail the run if the one bool `condition` is false.

        The error lists up to `summarize` elements of `data`. The check is made even if nothing
        uses the result.
        """
        return assertion(as_scalar(tensor(condition), "input condition"), tensor(data), summarize)
