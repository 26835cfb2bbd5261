"""Operators that put elements at given positions, among zeros."""

from __future__ import annotations

from .....ir.graph import Tensor
from .....runtime.errors import Error
from ....ops import scatter
from ....ops.requirements import require_shape
from ..enums import Op
from ..operands import AnyData, ConstIndices, Indices, extents, tensor
from ..registry import Family, builds


class Scattering(Family):
    @builds(Op.SCATTER_ND)
    def scatter_nd(self, indices: Indices, updates: AnyData, shape: ConstIndices) -> Tensor:
        """Return zeros of `shape`, after `y[tuple(np.moveaxis(indices, -1, 0))] = updates`.

        A negative index counts from the end, and one out of range fails the run. Of two updates
        with one index, the later stays.
        """
        return scatter.scatter_nd(tensor(indices), tensor(updates), extents(shape, "shape"))

    @builds(Op.SPARSE_TO_DENSE)
    def sparse_to_dense(self, indices: Indices, values: AnyData, shape: ConstIndices) -> Tensor:
        """Return a matrix of zeros with `values [n]` at `indices [n, 2]`, as `scatter_nd` does."""
        positions, sides = tensor(indices), extents(shape, "shape")
        if len(sides) != 2:
            raise Error(f"input shape is {list(sides)}; it must hold two extents")
        if positions.rank != 2 or tensor(values).rank != 1:
            found = f"inputs indices and values are {positions} and {tensor(values)}"
            raise Error(f"{found}; their shapes must be [n, 2] and [n]")
        require_shape(positions, (positions.shape[0], 2), "input indices")
        return scatter.scatter_nd(positions, tensor(values), sides)
