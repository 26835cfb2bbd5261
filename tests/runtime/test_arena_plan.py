import itertools
import math
import random

import pytest

from nnkiln.compiler.program.arena import plan_arena
from nnkiln.compiler.program.formulas import Formulas
from nnkiln.compiler.program.program import Failure, Step
from nnkiln.ir.symbolic import as_atom, substitute, symbol
from nnkiln.runtime.description import FUNCTIONS

from .programs import temporary

A, B = symbol("a"), symbol("b")
SYMBOLS = (as_atom(A), as_atom(B))


def steps_on(buffer_lists):
    return [Step("kernel", tuple(buffers), 1, 1) for buffers in buffer_lists]


def evaluator(formulas, symbol_values):
    known = list(symbol_values)

    def value(item):
        return item if isinstance(item, int) else known[item.number]

    for function, left, right in formulas.rows:
        known.append(FUNCTIONS[function](value(left), value(right)))
    return value


@pytest.mark.parametrize("seed", range(25))
def test_live_tensors_never_overlap_at_any_size(seed):
    rng = random.Random(seed)
    ranges = {}
    for _ in range(40):
        shape = tuple(rng.choices([0, 1, 3, 100, 777, A, B, A + 5, B // 3], k=rng.randint(0, 2)))
        first = rng.randrange(30)
        ranges[temporary(shape)] = (first, first + rng.choice([0, 1, 1, 2, 5, 20]))
    steps = steps_on([b for b, ends in ranges.items() if time in ends] for time in range(50))
    formulas = Formulas(SYMBOLS)
    arena = plan_arena(steps, formulas)

    for sizes in itertools.product([0, 1, 128, 5000], repeat=2):
        value, known = evaluator(formulas, sizes), dict(zip(SYMBOLS, sizes, strict=True))
        spans = {}
        for buffer in ranges:
            start = value(arena.offsets[buffer])
            end = start + 4 * math.prod(substitute(extent, known) for extent in buffer.shape)
            assert start % 64 == 0 and 0 <= start <= end <= value(arena.bytes)
            spans[buffer] = (start, end)
        for time in range(50):
            live = sorted(spans[b] for b, (first, last) in ranges.items() if first <= time <= last)
            assert all(low[1] <= high[0] for low, high in itertools.pairwise(live))


def test_a_long_chain_alternates_between_two_places():
    chain = [temporary((A, 16)) for _ in range(10_000)]
    formulas = Formulas(SYMBOLS)
    arena = plan_arena(steps_on(itertools.pairwise(chain)), formulas)
    assert len(set(arena.offsets.values())) == 2
    assert evaluator(formulas, (10, 0))(arena.bytes) == 2 * 10 * 16 * 4


def test_small_tensors_share_the_place_of_a_large_one():
    large, first, second, third = (temporary((size,), "uint8") for size in (4096, 64, 2048, 2048))
    arena = plan_arena(steps_on([(large, first), (first, second, third)]), Formulas(()))
    assert arena.bytes == 4096 + 64


def test_evidence_lives_until_its_failure_is_checked():
    evidence, flag = temporary((4,)), temporary((), "bool")
    check = Step("kernel", (flag,), 1, 1, failure=Failure(flag, ("bad",), evidence))
    arena = plan_arena([*steps_on([(evidence,)]), check], Formulas(()))
    assert arena.offsets[evidence] != arena.offsets[flag]
