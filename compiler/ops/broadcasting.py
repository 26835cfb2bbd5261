"""Broadcasting in which a dynamic extent may turn out to be 1.

Core operators tie a dynamic extent to the one that it meets. A frontend that promises more first
stretches the operands, which adds nothing where the extents are known to be equal.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, reduce

from ...ir import scalar
from ...ir.builder import current_builder
from ...ir.checks import require_equal, shape_text
from ...ir.graph import Tensor
from ...ir.operator import Kind, compute, operator
from ...ir.symbolic import Extent, Shape, at_most, maximum, minimum, substitute, symbols
from ...ir.te import STRETCH, Scalar, to_tir
from .movement import BEYOND_ANY_EXTENT, replaced
from .requirements import require_broadcasts

# Where slices clamp and strides round: near 0, at odd sizes, and at large ones.
_PROBES = (0, 1, 2, 3, 17, 256, 1021)
_MAX_PROBED = 3
# The usual few extents are combined in turn.
_MAX_CHAIN = 5


@operator(Kind.VIEW)
def stretch(x: Tensor, *, shape: Shape) -> Tensor:
    """Repeat `x` along each axis where its extent is not that of `shape`, and so must be 1."""
    if shape == x.shape:
        return x

    def element(*at: Scalar) -> Scalar:
        indices = [
            i if have == want else i * to_tir(maximum(minimum(have - 1, 1), 0))
            for i, have, want in zip(at, x.shape, shape, strict=True)
        ]
        if x.shape[-1] == shape[-1]:
            return x[indices]
        # A stride that is not known to be 1 would turn each vector load into a gather.
        sides = (x[replaced(indices, x.rank - 1, i)] for i in (at[-1], 0))
        return scalar.guarded(to_tir(x.shape[-1]) > 1, *sides)

    return compute(shape, x.dtype, element, STRETCH)


def stretched_shapes(shapes: Sequence[Shape], rigid: Collection[int] = ()) -> list[Shape]:
    """Return the shapes, with each dynamic extent that may be a 1 among others made the common one.

    The extents of the shapes at the positions `rigid` are left to be tied.
    """
    results = [list(shape) for shape in shapes]
    listed = [part for shape in shapes for part in (" and ", *shape_text(shape))][1:]
    message = ("the shapes ", *listed, " do not broadcast; each extent must match or be 1")
    for axis in range(-max(map(len, shapes), default=0), 0):
        met = {i: x[axis] for i, x in enumerate(shapes) if len(x) >= -axis and x[axis] != 1}
        if len(set(met.values())) < 2:
            continue
        firm = [n for i, n in met.items() if i in rigid or isinstance(n, int) or at_most(2, n)]
        common = firm[0] if firm else _common(list(met.values()))
        for i, extent in met.items():
            if extent not in firm and not _go_together(extent, common):
                require_equal((extent - 1) * (extent - common), 0, *message)
                results[i][axis] = common
    return list(map(tuple, results))


def stretched(xs: Sequence[Tensor], rigid: Collection[int] = (), kept: int = 0) -> list[Tensor]:
    """Prepare operands for broadcasting along all but their last `kept` axes."""
    cuts = [max(x.rank - kept, 0) for x in xs]
    shapes = stretched_shapes([x.shape[:cut] for x, cut in zip(xs, cuts, strict=True)], rigid)
    return [stretch(x, shape=(*s, *x.shape[len(s) :])) for x, s in zip(xs, shapes, strict=True)]


def stretched_to(x: Tensor, shape: Shape, role: str) -> Tensor:
    """Prepare an operand that broadcasts one way only, and so must not exceed `shape`."""
    x = stretch(x, shape=stretched_shapes([shape, x.shape], rigid=[0])[1])
    require_broadcasts(x, shape, role)
    return x


def _common(extents: Sequence[Extent]) -> Extent:
    """Return the extent that is not 1, if there is one. It may be 0."""
    made_from = current_builder().broadcast_members
    members = {part for extent in extents for part in made_from.get(extent, [extent])}
    needed: list[Extent] = []
    for member in sorted(members, key=lambda extent: (len(repr(extent)), repr(extent))):
        if not any(_go_together(member, other) for other in needed):
            needed.append(member)
    if len(needed) == 1:
        return needed[0]
    common = _combined(maximum, needed) * _combined(minimum, [1, *needed])
    made_from[common] = frozenset(needed)
    return common


def _combined(combine: Callable[[Extent, Extent], Extent], extents: Sequence[Extent]) -> Extent:
    """Take many extents by halves, so that the formula stays shallow."""
    if len(extents) <= _MAX_CHAIN:
        return reduce(combine, extents)
    half = len(extents) // 2
    return combine(_combined(combine, extents[:half]), _combined(combine, extents[half:]))


@lru_cache(maxsize=1 << 12)
def _go_together(a: Extent, b: Extent) -> bool:
    """Say whether two extents look like one that was spelled in two ways, or capped by a slice.

    Such a pair is tied, so a wrong guess can only have a shape refused.
    """
    unknowns = sorted(symbols(a), key=repr)
    if symbols(a) != symbols(b) or len(unknowns) > _MAX_PROBED:
        return a == b
    for point in itertools.product(_PROBES, repeat=len(unknowns)):
        values = {substitute(extent, dict(zip(unknowns, point, strict=True))) for extent in (a, b)}
        is_refused = any(at_most(value, -1) for value in values)
        if len(values) > 1 and not is_refused and (1 in values or 0 not in point):
            return _is_capped(a, b) or _is_capped(b, a)
    return True


def _is_capped(extent: Extent, other: Extent) -> bool:
    limit = substitute(extent, dict.fromkeys(symbols(extent), BEYOND_ANY_EXTENT))
    return isinstance(limit, int) and limit > 1 and extent == minimum(other, limit)
