"""Einstein summation, as transposes, sums and matmuls."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TypeAlias

from ...ir.checks import require_equal
from ...ir.graph import Tensor
from ...ir.symbolic import Extent, estimate, product
from ...runtime.errors import Error
from . import elementwise as e
from .gathering import pick
from .linear import dot
from .movement import arange, reshape, transpose
from .reduction import reduce, widened

# A letter, or for an axis of the ellipsis its position from the end of that.
Label: TypeAlias = str | int

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True, eq=False)
class _Factor:
    tensor: Tensor
    labels: tuple[Label, ...]

    @property
    def extents(self) -> dict[Label, Extent]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def arranged(self, *axes: Sequence[Label]) -> Tensor:
        """Join each run of labels into one axis. Labels that this lacks count as extents of 1."""
        extents = self.extents
        order = tuple(self.labels.index(x) for run in axes for x in run if x in extents)
        shape = tuple(product(extents.get(x, 1) for x in run) for run in axes)
        return reshape(transpose(self.tensor, order=order), shape=shape)

    def keeping(self, needed: Collection[Label]) -> _Factor:
        """Sum over the other labels."""
        axes = tuple(axis for axis, x in enumerate(self.labels) if x not in needed)
        kept = {x: extent for x, extent in self.extents.items() if x in needed}
        total = reduce(self.tensor, axes=axes, reducer="sum")
        return _Factor(reshape(total, shape=tuple(kept.values())), tuple(kept))


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """As `np.einsum`. Operands are multiplied in pairs, the pair with the least result first."""
    terms, result = _parse(equation, operands)
    factors = [_diagonal(widened(x), labels) for x, labels in zip(operands, terms, strict=True)]
    extents: dict[Label, Extent] = {}
    for label, extent in (pair for factor in factors for pair in factor.extents.items()):
        known = extents.get(label, 1)
        if extent == 1 or known == 1:
            extents[label] = extent if known == 1 else known
        else:
            extents[label] = require_equal(known, extent, *_mismatch(label, known, extent))
    # An extent of 1 broadcasts, which is the same as having no such axis.
    factors = [x.keeping([label for label, n in x.extents.items() if n != 1]) for x in factors]

    def needed_after(*used: _Factor) -> set[Label]:
        return {*result, *(label for x in factors if x not in used for label in x.labels)}

    def cost(pair: tuple[_Factor, _Factor]) -> int:
        kept = needed_after(*pair) & {*pair[0].labels, *pair[1].labels}
        return estimate(product(extents[label] for label in kept))

    factors = [x.keeping(needed_after(x)) for x in factors]
    while len(factors) > 1:
        pair = min(combinations(factors, 2), key=cost)
        made = _contract(*pair, needed_after(*pair), extents)
        factors = [made, *(x for x in factors if x not in pair)]
    return e.cast(factors[0].arranged(*([x] for x in result)), dtype=operands[0].dtype)


def _contract(a: _Factor, b: _Factor, needed: set[Label], extents: dict[Label, Extent]) -> _Factor:
    if a.tensor.data is not None:  # weights are packed ahead of time only on the right
        a, b = b, a
    batch = [x for x in a.labels if x in b.labels and x in needed]
    depth = [x for x in a.labels if x not in needed]
    rows = [x for x in a.labels if x not in b.labels]
    columns = [x for x in b.labels if x not in a.labels]
    labels = (*batch, *rows, *columns)
    if not depth:
        left, right = (factor.arranged(*([x] for x in labels)) for factor in (a, b))
        return _Factor(e.multiply(left, right), labels)
    outer = [[x] for x in batch]
    matrix = dot(a.arranged(*outer, rows, depth), b.arranged(*outer, depth, columns))
    return _Factor(reshape(matrix, shape=tuple(extents[x] for x in labels)), labels)


def _diagonal(x: Tensor, labels: list[Label]) -> _Factor:
    """Make one axis of those that share a label."""
    for label in dict.fromkeys(labels):
        axes = [axis for axis, other in enumerate(labels) if other == label]
        if len(axes) > 1:
            extent, rest = x.shape[axes[0]], [axis for axis in range(x.rank) if axis not in axes]
            for axis in axes:
                require_equal(extent, x.shape[axis], *_mismatch(label, extent, x.shape[axis]))
            x = pick(transpose(x, order=(*axes, *rest)), [arange(length=extent)] * len(axes))
            labels = [label, *(labels[axis] for axis in rest)]
    return _Factor(x, tuple(labels))


def _mismatch(label: Label, first: Extent, second: Extent) -> tuple[str | Extent, ...]:
    name = f"the index {label}" if isinstance(label, str) else f"axis {label} of the ellipsis"
    return f"{name} has the extents ", first, " and ", second, "; they must be equal"


def _parse(equation: str, operands: Sequence[Tensor]) -> tuple[list[list[Label]], list[Label]]:
    found = f"the equation is {equation!r}"

    def labels_of(term: str, spare: int) -> list[Label]:
        if not (parts := _TERM.fullmatch(term)):
            raise Error(f"{found}; each term must be letters, with at most one '...'")
        return [*parts[1], *(range(-spare, 0) if parts[2] else ()), *parts[3]]

    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise Error(f"{found}; it must have a term for each of {len(operands)} inputs")
    terms = []
    for text, x in zip(texts, operands, strict=True):
        terms.append(labels_of(text, x.rank - len(labels_of(text, 0))))
        if len(terms[-1]) != x.rank:
            raise Error(f"{found}, and {text!r} is for {x}; it must have an index for each axis")
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        right = "..." + "".join(sorted(x for x in counts if isinstance(x, str) and counts[x] == 1))
    result = labels_of(right, sum(isinstance(label, int) for label in counts))
    if len(set(result)) < len(result) or not set(result) <= counts.keys():
        raise Error(f"{found}; the result's indices must differ, and each must be an input's")
    return terms, result
