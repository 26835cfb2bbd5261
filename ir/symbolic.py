"""Integer expressions for extents and indices.

An expression is a polynomial in canonical form, so equal extents compare equal. TVM's analyzer
has no such form, and cannot divide `batch * seq * 384` by `batch * seq`, as a reshape must.
Whatever is constant is a plain `int`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from numbers import Integral
from operator import mul
from types import MappingProxyType
from typing import Final, Literal, NamedTuple, TypeAlias, TypeVar

from ..runtime.errors import Error, ReturnCode

# A product of k sums has 2**k terms. The size of a padded volume, the longest in use, has 8.
MAX_TERMS = 4096
_INTEGERS = (int, Integral)  # the first is much quicker to test for


class TooManyTermsError(Error):
    """A product is past `MAX_TERMS`."""


# Atoms are tuples, which hash and compare in C. Dataclasses add a sixth to the time to emit TIR.
class Symbol(NamedTuple):
    """An unknown: an input's extent, a loop index (which has a `last` value) or a loaded index."""

    name: str
    last: Extent | None = None
    signed: bool = False

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        # Exporters name extents "n + 1", which must not read as the expression.
        return self.name if self.name.isidentifier() else repr(self.name)


class Apply(NamedTuple):
    """A function that a polynomial cannot express. Division rounds down."""

    function: Literal["div", "mod", "min", "max"]
    left: Extent
    right: Extent

    def __repr__(self) -> str:
        if self.function in ("min", "max"):
            return f"{self.function}({self.left!r}, {self.right!r})"
        sign = "//" if self.function == "div" else "%"
        return f"({_bracket(self.left)} {sign} {_bracket(self.right)})"


Atom: TypeAlias = Symbol | Apply
Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A sum of integer multiples of monomials, of which at least one is not constant.

    It never changes. A frozen dataclass would add a tenth to the time to emit a kernel.
    """

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms: Final = terms
        self._hash: int | None = None

    def __add__(self, other: Extent) -> Extent:
        if isinstance(other, Expr):
            return _sum(self, other)
        if not isinstance(other, _INTEGERS):
            return NotImplemented
        if not other:
            return self
        # The constant term is last, so the order stands.
        *rest, (monomial, last) = self.terms
        if monomial:
            return Expr((*self.terms, ((), int(other))))
        return Expr((*rest, *terms(last + int(other))))

    def __mul__(self, other: Extent) -> Extent:
        if not isinstance(other, Expr):
            if not isinstance(other, _INTEGERS):
                return NotImplemented
            if other in (0, 1):
                return self if other else 0
            return _scaled(self, int(other))
        if len(self.terms) * len(other.terms) > MAX_TERMS:
            raise TooManyTermsError(
                f"a product of dynamic extents has too many terms; the limit is {MAX_TERMS:,}, "
                "so fix some of the inputs' extents with --shape",
                ReturnCode.UNSUPPORTED,
            )
        return _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Extent:
        return self * -1

    def __sub__(self, other: Extent) -> Extent:
        return self + -other

    def __rsub__(self, other: Extent) -> Extent:
        return -self + other

    def __floordiv__(self, other: Extent) -> Extent:
        return _divmod(self, other)[0]

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _divmod(other, self)[0]

    def __mod__(self, other: Extent) -> Extent:
        return _divmod(self, other)[1]

    def __rmod__(self, other: Extent) -> Extent:
        return _divmod(other, self)[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self.terms)
        return self._hash

    def __reduce__(self) -> tuple[type[Expr], tuple[object]]:
        """Leave out what is memoised: a hash holds only in the process that took it."""
        return Expr, (self.terms,)

    def __repr__(self) -> str:
        return self._text

    def __str__(self) -> str:
        atom = as_atom(self)
        return atom.name if isinstance(atom, Symbol) else self._text

    @cached_property
    def _text(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = [repr(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else "-" + text[3:]

    @cached_property
    def length(self) -> int:
        """How many terms, symbols and functions it has when it is written out."""
        atoms = [atom for monomial, _ in self.terms for atom in monomial]
        inner = (length(x.left) + length(x.right) for x in atoms if isinstance(x, Apply))
        return len(self.terms) + len(atoms) + sum(inner)

    @cached_property
    def depth(self) -> int:
        """How deep its functions are nested."""
        calls = (x for monomial, _ in self.terms for x in monomial if isinstance(x, Apply))
        return max((1 + max(depth(x.left), depth(x.right)) for x in calls), default=0)

    @cached_property
    def degree(self) -> int:
        """The most symbols that it multiplies together."""

        def of(x: Atom) -> int:
            return 1 if isinstance(x, Symbol) else max(degree(x.left), degree(x.right))

        return max(sum(map(of, monomial)) for monomial, _ in self.terms)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        found: set[Symbol] = set()
        for monomial, _ in self.terms:
            for atom in monomial:
                found |= {atom} if isinstance(atom, Symbol) else symbols(atom.left, atom.right)
        return frozenset(found)


Extent: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Extent, ...]
_Index = TypeVar("_Index")  # an extent, or an index of a tensor expression


def symbol(name: str, last: Extent | None = None, signed: bool = False) -> Expr:
    """Return an unknown that is at least 0 unless `signed`, and at most `last` if that is given."""
    return lift(Symbol(name, last, signed))


def index_symbols(shape: Shape) -> list[Expr]:
    """Return the indices of any element, by names that no model's extent can have."""
    return [symbol(f"\0axis{i}", extent - 1) for i, extent in enumerate(shape)]


def terms(value: Extent) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(value, Expr):
        return value.terms
    return (((), int(value)),) if value else ()


def symbols(*values: Extent) -> frozenset[Symbol]:
    return frozenset().union(*(value.symbols for value in values if isinstance(value, Expr)))


def length(value: Extent) -> int:
    return value.length if isinstance(value, Expr) else 0


def depth(value: Extent) -> int:
    return value.depth if isinstance(value, Expr) else 0


def degree(value: Extent) -> int:
    return value.degree if isinstance(value, Expr) else 0


def as_atom(value: Extent) -> Atom | None:
    """Return the atom if `value` is nothing more than one."""
    match terms(value):
        case (((atom,), 1),):
            return atom
    return None


def product(values: Iterable[Extent]) -> Extent:
    result: Extent = 1
    for value in values:
        result = result * value
    return result


def ceil_div(numerator: Extent, denominator: Extent) -> Extent:
    return (numerator + denominator - 1) // denominator


def round_up(value: Extent, multiple: int) -> Extent:
    return ceil_div(value, multiple) * multiple


def minimum(a: Extent, b: Extent) -> Extent:
    if at_most(a, b):
        return a
    return b if at_most(b, a) else lift(Apply("min", *sorted((a, b), key=repr)))


def maximum(a: Extent, b: Extent) -> Extent:
    if at_most(a, b):
        return b
    return a if at_most(b, a) else lift(Apply("max", *sorted((a, b), key=repr)))


def is_negative(value: Extent) -> Extent:
    """Return 1 or 0."""
    return minimum(maximum(-value, 0), 1)


def is_at_most(a: Extent, b: Extent) -> Extent:
    """Return 1 or 0."""
    return minimum(maximum(b - a + 1, 0), 1)


def at_most(a: Extent, b: Extent) -> bool:
    """Say whether `a <= b` is proven. False means that it is untrue or unknown."""
    return _non_negative(b - a)


def substitute(value: Extent, replacements: Mapping[Symbol, Extent]) -> Extent:
    if not isinstance(value, Expr) or value.symbols.isdisjoint(replacements):
        return value
    return _substitute(value, *((x, replacements[x]) for x in value.symbols if x in replacements))


@lru_cache(maxsize=1 << 14)
def _substitute(value: Expr, *pairs: tuple[Symbol, Extent]) -> Extent:
    replacements = dict(pairs)

    def replace(atom: Atom) -> Extent:
        if isinstance(atom, Symbol):
            return replacements.get(atom, lift(atom))
        left, right = substitute(atom.left, replacements), substitute(atom.right, replacements)
        if atom.function in ("min", "max"):
            return (minimum if atom.function == "min" else maximum)(left, right)
        return _divmod(left, right)[atom.function == "mod"]

    total = sum(product(map(replace, monomial)) * factor for monomial, factor in value.terms)
    return total if isinstance(total, Expr) else int(total)


def slope(value: Extent, index: Expr) -> Extent | None:
    """Return how much `value` grows with each step of the symbol `index`, if that is constant."""
    (atom,) = index.symbols
    start = substitute(value, {atom: 0})
    step = substitute(value, {atom: 1}) - start
    return step if value == start + step * index else None


# Long enough for full tiles and for threads to pay, as most sequences and image sides are.
TYPICAL_EXTENT = 128
_typical: ContextVar[Mapping[str, int]] = ContextVar(
    "typical extents", default=MappingProxyType({})
)


@contextmanager
def expecting(typical: Mapping[str, int]) -> Iterator[None]:
    """Have `estimate` take these values for the symbols of these names."""
    token = _typical.set({**_typical.get(), **typical})
    try:
        yield
    finally:
        _typical.reset(token)


def estimate(value: Extent) -> int:
    """Return a plausible size for a dynamic extent, for choices that affect only speed."""
    if isinstance(value, int):
        return value
    typical = _typical.get()
    guesses = {s: typical.get(s.name, TYPICAL_EXTENT * (s.last is None)) for s in symbols(value)}
    result = substitute(value, guesses)
    assert isinstance(result, int)
    return result


def ravel(indices: Sequence[Extent], shape: Sequence[Extent]) -> Extent:
    """Return the row-major position of an element. Undoes `unravel` exactly."""
    flat: Extent = 0
    for index, extent in zip(indices, shape, strict=True):
        flat = flat * extent + index
    return _recombine(flat)


def unravel(flat: Extent, shape: Sequence[Extent]) -> Shape:
    """Return the indices of the element at a row-major position."""
    indices: list[Extent] = []
    for axis in reversed(range(len(shape))):
        if all(extent == 1 for extent in shape[:axis]):
            return (0,) * axis + (flat if shape[axis] != 1 else 0, *reversed(indices))
        flat, index = _divmod(flat, shape[axis])
        indices.append(index)
    return ()


def matching_axes(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Cut the shapes of a reshape into runs of axes with equal sizes, whose indices do not mix.

    To part them again would take divisions, or proofs that dynamic extents often lack.
    """
    old_ends, new_ends = (
        {size: end for end, size in enumerate(accumulate(shape, mul), 1)} for shape in (old, new)
    )
    cuts = [(end, new_ends[size]) for size, end in old_ends.items() if size in new_ends]
    pairs = pairwise([(0, 0), *cuts, (len(old), len(new))])
    return [(slice(a, b), slice(c, d)) for (a, c), (b, d) in pairs]


def reshaped(indices: Shape, old: Shape, new: Shape) -> Shape:
    """Return where an element goes in a reshape."""
    runs = (unravel(ravel(indices[a], old[a]), new[b]) for a, b in matching_axes(old, new))
    return tuple(index for run in runs for index in run)


def broadcast_indices(shape: Shape, at: Sequence[_Index]) -> tuple[_Index | int, ...]:
    """Return the indices into a tensor of `shape` that broadcasting pairs with `at`."""
    aligned = at[len(at) - len(shape) :]
    return tuple(0 if extent == 1 else i for extent, i in zip(shape, aligned, strict=True))


def format_shape(shape: Sequence[Extent]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def readable(value: Extent) -> int | str:
    """Return an extent for people."""
    value = _with_merged_divisions(value)
    atom = as_atom(value)
    if isinstance(atom, Apply) and atom.function in ("div", "mod"):
        return str(value)[1:-1]
    return str(value) if isinstance(value, Expr) else int(value)


def _with_merged_divisions(value: Extent) -> Extent:
    """Rewrite `(x // a + c) // b` as `(x + a*c) // (a*b)`, as a chain of strides makes them."""

    def merged(atom: Atom) -> Extent:
        if isinstance(atom, Symbol):
            return lift(atom)
        left, right = _with_merged_divisions(atom.left), _with_merged_divisions(atom.right)
        if atom.function in ("min", "max"):
            return (minimum if atom.function == "min" else maximum)(left, right)
        for term in terms(left) if atom.function == "div" and isinstance(right, int) else ():
            match term:
                case ((Apply("div", inner, int(divisor)) as part,), 1) if divisor > 0 and at_most(
                    1, right
                ):
                    return (inner + (left - lift(part)) * divisor) // (divisor * right)
        return _divmod(left, right)[atom.function == "mod"]

    return sum(product(map(merged, monomial)) * factor for monomial, factor in terms(value))


def _bracket(value: Extent) -> str:
    return repr(value) if isinstance(value, int) or as_atom(value) else f"({value})"


@lru_cache(maxsize=1 << 14)
def lift(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


@lru_cache(maxsize=1 << 16)
def _sum(a: Expr, b: Expr) -> Extent:
    return _collect(a.terms + b.terms)


@lru_cache(maxsize=1 << 14)
def _scaled(a: Expr, factor: int) -> Expr:
    return Expr(tuple([(monomial, n * factor) for monomial, n in a.terms]))


@lru_cache(maxsize=1 << 14)
def _product(a: Expr, b: Expr) -> Extent:
    return _collect((tuple(sorted(x + y, key=repr)), p * q) for x, p in a.terms for y, q in b.terms)


def _collect(parts: Iterable[tuple[Monomial, int]]) -> Extent:
    totals: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        totals[monomial] = totals.get(monomial, 0) + coefficient
    kept = [term for term in totals.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return totals.get((), 0)
    return Expr(tuple(sorted(kept, key=lambda term: _rank(term[0]))))


@lru_cache(maxsize=1 << 14)
def _rank(monomial: Monomial) -> tuple[int, str]:
    return -len(monomial), repr(monomial)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """Divide one monomial by another, or return None if something is left over."""
    counts = Counter(monomial)
    counts.subtract(factors)
    return tuple(counts.elements()) if min(counts.values(), default=0) >= 0 else None


def _atom_non_negative(atom: Atom) -> bool:
    if isinstance(atom, Symbol):
        return not atom.signed
    left, right = _non_negative(atom.left), _non_negative(atom.right)
    return {"div": left and right, "mod": right, "min": left and right, "max": left or right}[
        atom.function
    ]


def _bounds(atom: Atom, upper: bool) -> list[Extent]:
    """Return what is known to be above, or else below, an atom."""
    if isinstance(atom, Symbol):
        if upper:
            return [] if atom.last is None else [atom.last]
        return [] if atom.signed else [0]
    left, right = atom.left, atom.right
    if atom.function in ("min", "max") and upper == (atom.function == "min"):
        return [left, right]
    if not upper:
        return [0] if _atom_non_negative(atom) else []
    if atom.function == "mod" and _non_negative(right):
        return [right - 1]
    if atom.function == "div" and _atom_non_negative(atom):
        highest = _highest(left)
        return [highest // right] if highest != left else []
    return []


def _highest(value: Extent) -> Extent:
    """Return an upper bound in which each loop index that only adds is at its last value."""
    total: Extent = 0
    for monomial, coefficient in terms(value):
        factors: list[Extent] = [lift(atom) for atom in monomial]
        if coefficient > 0 and all(map(_atom_non_negative, monomial)):
            factors = [next(iter(_bounds(atom, True)), lift(atom)) for atom in monomial]
        total += product(factors) * coefficient
    return total


# The search for a proof branches at each min and max; real indices need only a few steps.
_PROOF_DEPTH = 8


@lru_cache(maxsize=1 << 16)
def _non_negative(value: Extent, depth: int = _PROOF_DEPTH) -> bool:
    """Prove `value >= 0` by replacing one atom at a time with its least favourable bound."""
    if not isinstance(value, Expr):
        return value >= 0
    doubtful = [
        (monomial, coefficient)
        for monomial, coefficient in value.terms
        if coefficient < 0 or not all(map(_atom_non_negative, monomial))
    ]
    if not doubtful:
        return True
    raised = [term for term in value.terms if any(isinstance(a, Apply) for a in term[0])]
    for monomial, coefficient in (doubtful + raised) if depth else ():
        for position, atom in enumerate(monomial):
            rest = monomial[:position] + monomial[position + 1 :]
            if not all(map(_atom_non_negative, rest)):
                continue
            if bounds := _scaled_bounds(atom, coefficient):
                factor = _collect([(rest, 1)])
                return any(
                    _non_negative(value + factor * (bound - lift(atom) * coefficient), depth - 1)
                    for bound in bounds
                )
    return False


def _scaled_bounds(atom: Atom, scale: int) -> list[Extent]:
    """Return what is known to be below `scale * atom`."""
    bounds = [bound * scale for bound in _bounds(atom, upper=scale < 0)]
    match atom:
        case Apply("div", left, int(right)) if scale < 0 < right and scale % right == 0:
            bounds.append(left * (scale // right))
    return bounds


def long_division(numerator: Extent, denominator: Extent) -> tuple[Extent, Extent]:
    """Return some q and r with `numerator == q * denominator + r`, where r is no more complex."""
    (leading, scale), *lower = terms(denominator)
    quotient: Extent = 0
    rest = numerator
    while True:
        for monomial, coefficient in terms(rest):
            cofactor = _without(monomial, leading)
            if cofactor is not None and (coefficient % scale == 0 or not monomial):
                step = _collect([(cofactor, coefficient // scale)])
                if step != 0:
                    quotient, rest = quotient + step, rest - step * denominator
                    break
        else:
            grew = lower and len(terms(rest)) >= len(terms(numerator))
            return (0, numerator) if grew else (quotient, rest)


@lru_cache(maxsize=1 << 16)
def _divmod(numerator: Extent, denominator: Extent) -> tuple[Extent, Extent]:
    if denominator == 0:
        return 0, 0  # only an empty tensor has such an extent, and nothing indexes it
    if not isinstance(numerator, Expr) and not isinstance(denominator, Expr):
        return divmod(int(numerator), int(denominator))
    whole, rest = long_division(numerator, denominator)
    if rest == 0 or (_non_negative(rest) and at_most(rest + 1, denominator)):
        return whole, rest
    if isinstance(denominator, int) and denominator > 0:
        # (g*a + b) // (g*d) is a // d when 0 <= b < g. This keeps a vector's lanes together.
        common = {math.gcd(coefficient, denominator) for _, coefficient in terms(rest)}
        for factor in sorted(common - {1, denominator}, reverse=True):
            coarse, fine = long_division(rest, factor)
            if _non_negative(fine) and at_most(fine + 1, factor):
                quotient, remainder = _divmod(coarse, denominator // factor)
                return whole + quotient, remainder * factor + fine
    remainder = lift(Apply("mod", rest, denominator))
    match terms(rest):
        case [((Apply("div", left, right),), 1)] if _non_negative(denominator):
            if _is_modest(right * denominator):
                return whole + _divmod(left, right * denominator)[0], remainder
        # A chain of strides makes `(x // a + c) // b`, which is `(x + a*c) // (a*b)`.
        case [((Apply("div", left, int(right)),), 1), ((), offset)] if at_most(1, denominator):
            if right > 0 and _is_modest(right * denominator):
                return whole + _divmod(left + right * offset, right * denominator)[0], remainder
    return whole + lift(Apply("div", rest, denominator)), remainder


def _is_modest(divisor: Extent) -> bool:
    """A slice's step may be near 2^63, and a multiple of it would overflow."""
    return all(abs(coefficient) < 2**62 for _, coefficient in terms(divisor))


@lru_cache(maxsize=1 << 14)
def _recombine(value: Extent) -> Extent:
    """Rewrite each `(x // d) * d + x % d` as `x`."""
    for monomial, coefficient in terms(value):
        for position, atom in enumerate(monomial):
            if isinstance(atom, Apply) and atom.function == "mod":
                factor = _collect([(monomial[:position] + monomial[position + 1 :], coefficient)])
                high = factor * atom.right * (atom.left // atom.right)
                if high != 0 and set(terms(high)) <= set(terms(value)):
                    return _recombine(value - high + factor * (atom.left - lift(atom)))
    return value
