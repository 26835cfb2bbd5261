"""Symbolic extents and indices must mean what plain integers do."""

import itertools
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nnkiln.ir import symbolic
from nnkiln.ir.symbolic import Symbol, at_most, ravel, substitute, symbol, unravel

N, M = symbol("n"), symbol("m")
UNKNOWNS = {
    "n": N,
    "m": M,
    "i": symbol("i", N - 1),
    "lane": symbol("lane", 3),
    "s": symbol("s", signed=True),
}
POINTS = [
    {"n": n, "m": m, "i": i, "lane": lane, "s": s}
    for n, m, lane, s in itertools.product((0, 1, 2, 9), (0, 1, 5), (0, 3), (-7, 2))
    for i in ({0, n // 2, n - 1} if n else [None])  # a loop over nothing has no index
]
PLAIN = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
SYMBOLIC = {**PLAIN, "min": symbolic.minimum, "max": symbolic.maximum}

trees = st.recursive(
    st.sampled_from(list(UNKNOWNS)) | st.sampled_from([-3, -1, 0, 1, 2, 3, 4, 6, 8]),
    lambda inner: st.tuples(st.sampled_from(list(PLAIN)), inner, inner),
    max_leaves=8,
)
extents = st.sampled_from([1, 2, 3, 4, N, M, N + 1, 2 * M, N * M, N + M, (N + 1) // 2])
repeatable = settings(max_examples=200, deadline=None, derandomize=True, database=None)


def evaluate(tree, functions, values):
    if isinstance(tree, tuple):
        return functions[tree[0]](*(evaluate(side, functions, values) for side in tree[1:]))
    return +values[tree] if functions is PLAIN and tree in values else values.get(tree, tree)


def defined(*trees):
    """Yield each point at which no tree divides by zero or uses a missing index, and the values."""
    for point in POINTS:
        try:
            yield point, *(evaluate(tree, PLAIN, point) for tree in trees)
        except (ZeroDivisionError, TypeError):
            continue


def value_at(extent, point):
    """Evaluate without the simplifications under test. As in a library, `x // 0` is 0."""
    total = 0
    for monomial, term in symbolic.terms(extent):
        for atom in monomial:
            if isinstance(atom, Symbol):
                term *= point[atom.name]
                continue
            left, right = value_at(atom.left, point), value_at(atom.right, point)
            name = {"div": "//", "mod": "%"}.get(atom.function, atom.function)
            term *= PLAIN[name](left, right) if right or name == atom.function else 0
        total += term
    return total


@repeatable
@given(trees)
def test_arithmetic_and_substitution(tree):
    points = list(defined(tree))
    extent = points and evaluate(tree, SYMBOLIC, UNKNOWNS)
    for point, expected in points:
        assert value_at(extent, point) == expected
        assert substitute(extent, {s: point[s.name] for s in symbolic.symbols(extent)}) == expected


@repeatable
@given(trees, trees)
def test_what_is_proven_is_true(left, right):
    if gaps := [y - x for _, x, y in defined(left, right)]:
        a, b = (evaluate(tree, SYMBOLIC, UNKNOWNS) for tree in (left, right))
        assert not at_most(a + min(gaps) + 1, b)


@repeatable
@given(st.lists(extents, min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_reshaped_indices(shape, random):
    other = random.sample(shape, len(shape))
    other[:2] = [symbolic.product(other[:2])]
    indices = [symbol(f"i{axis}", extent - 1) for axis, extent in enumerate(shape)]
    moved = unravel(ravel(indices, shape), other)
    back = ravel(moved, other)
    for n, m in (1, 1), (2, 5), (7, 3):
        point = {"n": n, "m": m}
        before, after = ([value_at(extent, point) for extent in s] for s in (shape, other))
        at = [random.choice([0, random.randrange(extent), extent - 1]) for extent in before]
        point |= {f"i{axis}": index for axis, index in enumerate(at)}
        flat = np.ravel_multi_index(at, before)
        assert tuple(value_at(index, point) for index in moved) == np.unravel_index(flat, after)
        assert value_at(back, point) == flat


def test_the_proofs_that_schedules_rely_on():
    i, lane = UNKNOWNS["i"], UNKNOWNS["lane"]
    assert N * M * 384 // (N * M) == 384
    assert (i * 4 + lane) // 4 == i
    assert (i * 4 + lane) % 8 == i % 2 * 4 + lane
    assert at_most(N // 4 * 4, N)
    assert ravel(unravel(i, (M, 3, 5)), (M, 3, 5)) == i
