"""The limits on a model, which `docs/limits.md` states. Each is checked before the work is done.

A small file can ask for any amount of time or memory, so whatever a number in it multiplies has a
limit here. `MAX_TERMS` is in `symbolic.py`, where polynomials are multiplied.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING
from weakref import WeakSet

from ..runtime.errors import Error, ReturnCode
from .symbolic import MAX_TERMS as MAX_TERMS
from .symbolic import Expr, Extent, Shape, degree, depth, format_shape, length, terms

if TYPE_CHECKING:
    from .graph import Tensor

# The largest language models export some 30,000.
MAX_NODES = 200_000
# Each node becomes a few core operations; a recurrent layer or an attention, some dozens.
MAX_OPERATIONS = 1_000_000
# Of a split, or of any node whose attribute says how many pieces it is made from.
MAX_PARTS = 65_536
# No ONNX file can be deeper: protobuf parses 100 levels of messages, and a graph takes three.
MAX_NESTING = 32
# As deep as ONNX's inliner goes.
MAX_CALL_DEPTH = 100
# A loop is traced again when a carried shape changes, so each such loop in another doubles that.
MAX_RESHAPING_LOOPS = 8
# The nodes after a rank that a run decides are traced for both ranks, and again for each in those.
MAX_OPEN_RANKS = 3
# Of the table that an ensemble's leaves or an SVM's pairs of classes are spread into.
MAX_TABLE_ELEMENTS = 2**28
# NumPy's own.
MAX_RANK = 64
# Leaves room in 64 bits for a tensor's bytes, and for the cycles that it takes.
MAX_ELEMENTS = 2**56
# With more, a size overflows as soon as each is 2.
MAX_DYNAMIC_FACTORS = 64
# Of a list of extents that is not a constant, such as a shape. Pads have two for each axis.
MAX_RUN_TIME_EXTENTS = 4 * MAX_RANK
# Of the formula of a dynamic extent. The longest in a real model, Piper's, is 33 long and 5 deep.
MAX_EXTENT_LENGTH = 16_384
MAX_EXTENT_DEPTH = 32
# Past these, a formula is worked out in the run and given a name, which leaves room to go on.
_SHORT_EXTENT_LENGTH = 256
_SHORT_EXTENT_DEPTH = 16
# Far beyond any memory, and a minute's work even where it is never stored.
MAX_CONSTANT_ELEMENTS = 2**36
# What folding may make out of nothing, and out of each byte of weights: 2 bits become a float32.
FOLDED_BYTES = 2**28
FOLDED_BYTES_PER_BYTE = 32
# Shapes and axes must be folded whatever else has been.
_ALWAYS_FOLDED_BYTES = 1024
# Some seconds of multiply-adds, for one product or window.
MAX_FOLDED_WORK = 2**38

_FIX_SHAPES = "fix some of the inputs' extents with --shape"


def past_limit(found: str, limit: int, remedy: str) -> Error:
    return Error(f"{found}; the limit is {limit:,}, so {remedy}", ReturnCode.UNSUPPORTED)


def check_nodes(count: int, counted: str = "") -> None:
    """`counted` says how, as in " once its functions are inlined"."""
    if count > MAX_NODES:
        found = f"the model has {count:,} nodes{counted}"
        raise past_limit(found, MAX_NODES, "compile it in parts, or write repeats as a loop")


def check_parts(count: int, role: str) -> None:
    """Call this before a loop or a list whose length is a number in the model."""
    if count > MAX_PARTS:
        raise past_limit(f"{role} is {count:,}", MAX_PARTS, "use fewer")


def check_rank(rank: int, role: str) -> None:
    if rank > MAX_RANK:
        raise past_limit(f"{role} has a rank of {rank:,}", MAX_RANK, "merge some of its axes")


def check_inner_rank(rank: int) -> None:
    """An operator may work with more axes than it is given, such as two for each in a tile."""
    if rank > 3 * MAX_RANK:
        check_rank(rank, "the result")


def is_short(extent: Extent) -> bool:
    """Say whether an extent is one to keep as a formula."""
    is_small = length(extent) <= _SHORT_EXTENT_LENGTH and depth(extent) <= _SHORT_EXTENT_DEPTH
    return is_small and degree(extent) <= MAX_DYNAMIC_FACTORS and not _overflows(extent)


def _overflows(extent: Extent) -> bool:
    return any(not -(2**63) <= coefficient < 2**63 for _, coefficient in terms(extent))


def check_size(shape: Shape, role: str) -> None:
    """Check the number of elements, with each dynamic or empty extent as 1, and the formulas."""
    size = 1
    for extent in shape:
        if isinstance(extent, Expr):
            _check_formula(extent)
        size *= max((abs(n) for _, n in terms(extent)), default=1)
    if (factors := sum(map(degree, shape))) > MAX_DYNAMIC_FACTORS:
        found = f"the size of {role} is a product of {factors} dynamic extents"
        raise past_limit(found, MAX_DYNAMIC_FACTORS, _FIX_SHAPES)
    if size > MAX_ELEMENTS:
        found = f"{role} has the shape {format_shape(shape)}, whose size overflows"
        raise past_limit(found, MAX_ELEMENTS, "make it smaller")


def _check_formula(extent: Expr) -> None:
    if length(extent) > MAX_EXTENT_LENGTH:
        found = f"the formula of a dynamic extent has a length of {length(extent):,}"
        raise past_limit(found, MAX_EXTENT_LENGTH, _FIX_SHAPES)
    if depth(extent) > MAX_EXTENT_DEPTH:
        found = f"the formula of a dynamic extent nests {depth(extent)} functions"
        raise past_limit(found, MAX_EXTENT_DEPTH, _FIX_SHAPES)


def has_too_many_elements(shape: Iterable[int]) -> bool:
    """An extent of 0 counts as 1, since not even NumPy has an empty array of any size."""
    return math.prod(max(extent, 1) for extent in shape) > MAX_CONSTANT_ELEMENTS


class Budget:
    """What the work on one model has used."""

    def __init__(self) -> None:
        self._nodes = 0
        self._operations_left: float = MAX_OPERATIONS
        self._room = FOLDED_BYTES
        self._counted: WeakSet[Tensor] = WeakSet()

    def for_passes(self) -> Budget:
        """Return a copy that counts no operations, since each pass makes them all again."""
        other = Budget()
        other._operations_left = math.inf
        other._room, other._counted = self._room, self._counted.copy()
        return other

    def spend_nodes(self, count: int) -> None:
        self._nodes += count
        check_nodes(self._nodes, " or more, with a loop's body counted for each change of shapes")

    def spend_operation(self) -> None:
        self._operations_left -= 1
        if self._operations_left < 0:
            found = "the model's nodes expand to too many core operations"
            raise past_limit(found, MAX_OPERATIONS, "compile it in parts")

    def room(self, operands: Iterable[Tensor]) -> int:
        """Return how many bytes may still be folded. Each of the model's own weights adds some."""
        for x in operands:
            if x.data is not None and x not in self._counted:
                self._counted.add(x)
                self._room += FOLDED_BYTES_PER_BYTE * x.data.nbytes
        return max(self._room, _ALWAYS_FOLDED_BYTES)

    def spend_bytes(self, size: int) -> None:
        self._room -= size

    def folded(self, result: Tensor) -> Tensor:
        """Return a constant, noting that it is not a weight of the model's own."""
        self._counted.add(result)
        return result
