"""Extents that data decides, and dynamic extents that broadcast."""

import itertools

import numpy as np
import pytest

import nnkiln
from nnkiln.compiler.frontends.common.operands import RankFromInputError
from nnkiln.nnrt import ReturnCode

LOW, HIGH = np.iinfo(np.int64).min, np.iinfo(np.int64).max


def ints(*values):
    return np.array(values, np.int64)


def each(name, *options):
    return [{name: np.asarray(option)} for option in options]


def test_shape_operands_may_come_from_data(sketch):
    m = sketch()
    x, column = m.input(m.normal(2, 3, 4), ["n", 3, 4]), m.random(3, 1)
    shape, repeats = m.input(ints(4, 2, 3)), m.input(ints(1, 2, 1))
    wide, pads, k = m.input(ints(2, 1, 5)), m.input(ints(0, 1, 2, 1)), m.input(ints(2))
    sizes, free = m.input(ints(1, 3)), m.input(ints(-1))
    m.Relu(m.Reshape(x, shape))
    m.MatMul(m.Reshape(x, m.Concat(free, ints(4), axis=0)), m.normal(4, 5))
    m.Expand(column, wide)
    m.ConstantOfShape(wide)
    m.Tile(x, repeats)
    m.Pad(x, pads, None, ints(1, 2))
    m.TopK(x, k, outputs=2)
    m.OneHot(m.input(ints(0, -1, 2, 9, -9)), m.Add(k, ints(1)), m.normal(2), axis=0)
    m.Split(x, sizes, axis=2, outputs=2)
    m.check(
        *each(shape, ints(0, -1, 2), ints(-1, 0, 1), ints(0, 0, 0), ints(1, 1, -1)),
        {x: m.normal(700, 3, 4), shape: ints(0, 2, -1), wide: ints(900, 3, 70)},
        {wide: ints(0, 3, 1), repeats: ints(2, 0, 3), pads: ints(-1, 3, 0, -2), free: ints(6)},
        {k: ints(4), sizes: ints(4, 0)},
        {k: ints(0), sizes: ints(0, 4)},
    )
    for changed, message in [
        ({shape: ints(5, 2, 3)}, "cannot reshape [2, 3, 4] to [5, 2, 3]"),
        ({shape: ints(-1, -1, 3)}, "it may hold one -1"),
        ({shape: ints(-2, -4, 3)}, "it may hold one -1"),
        ({shape: ints(2**40, 2**40, 2**40)}, "overflows"),
        ({wide: ints(2, 2, 5)}, "do not broadcast"),
        ({wide: ints(2**25, 3, 2**25)}, "cannot allocate"),
        ({repeats: ints(1, -2, 1)}, "repeats is [1, -2, 1]; none may be negative"),
        ({pads: ints(-2, 0, -2, 0)}, "pads removes 4 elements"),
        ({k: ints(5)}, "k is 5; it must be from 0"),
        ({sizes: ints(9, 1)}, "they must add up"),
    ]:
        m.check_fails(changed, message)


def test_slices_and_ranges_take_any_bounds(sketch):
    m = sketch()
    x = m.input(m.normal(3, 7), [3, "n"])
    start, end, step = (m.input(ints(1)) for _ in range(3))
    m.Slice(x, start, end, ints(1), step)
    m.Slice(x, start, end, ints(1))
    m.Slice(x, start, end, ints(-1), ints(-2))
    whole = [m.input(np.int32(n)) for n in (1, 9, 2)]
    real = [m.input(np.float32(n)) for n in (0.5, 3, 0.25)]
    m.Range(*whole)
    m.Range(*real)
    halved = m.Div(m.Cast(m.Gather(m.Shape(x), 1), to=1), 2.0)
    m.Range(0.0, halved, 0.5)
    m.ConstantOfShape(m.Unsqueeze(m.Cast(m.Ceil(halved), to=7), ints(0)))
    bounds = [LOW, -9, -7, -2, 0, 3, 6, 7, HIGH - 1]
    m.check(
        *(
            {start: ints(a), end: ints(b), step: ints(c)}
            for a, b, c in itertools.product(bounds, bounds, [-100, -3, -1, 1, 2, 2**40])
        ),
        {x: m.normal(3, 0), step: ints(-1), end: ints(LOW)},
        *(
            dict(zip(whole + real, map(np.array, [*np.int32(n), *np.float32(n) / 4]), strict=True))
            for n in [(9, 1, -3), (9, 1, 3), (-5, 5, 5), (2, 2, -1), (0, 100000, 1)]
        ),
    )
    m.check_fails({step: ints(0)}, "the step on axis 1 is 0")
    m.check_fails({whole[2]: np.int32(0)}, "delta is 0")
    for bad in 0, np.nan:
        m.check_fails({real[2]: np.float32(bad)}, "the range has no end")


def test_selections_match(sketch):
    m = sketch()

    def digits(*shape):
        return m.rng.integers(0, 3, shape).astype(np.float32)

    x, keep = m.input(digits(9, 2, 2), ["n", 2, 2]), m.input(digits(5) > 0, ["m"])
    m.GatherND(x, m.Transpose(m.NonZero(x)))
    m.NonZero(m.Cast(x, to=9))
    m.Compress(x, keep)
    m.Concat(m.Compress(x, keep, axis=0), x, axis=0)
    m.Unique(x, outputs=4)
    m.Unique(x, sorted=0, outputs=4)
    m.Unique(x, axis=0, outputs=4)
    m.Add(m.NonZero(ints(0, 4, 5)), ints(1, 2))
    m.check(
        {x: digits(3000, 2, 2), keep: digits(3000) > 0},
        {x: np.zeros((4, 2, 2), np.float32), keep: np.zeros(4, bool)},
        {keep: np.ones(0, bool)},
    )


def test_suppression_matches(sketch):
    m = sketch()

    def scene(count):
        scores = m.rng.permutation(6 * count).reshape(2, 3, count) / max(6 * count, 1)
        return m.rng.uniform(0, 1, (2, count, 4)).astype(np.float32), scores.astype(np.float32)

    boxes, scores = map(m.input, scene(20), ([2, "n", 4], [2, 3, "n"]))
    most, overlap, least = m.input(ints(5)), m.input(np.float32([0.3])), m.input(np.float32([0.4]))
    m.NonMaxSuppression(boxes, scores, most, overlap, least)
    m.NonMaxSuppression(boxes, scores, ints(HIGH), np.float32([0.5]), center_point_box=1)
    m.check(
        dict(zip((boxes, scores, most), (*scene(300), ints(HIGH)), strict=True)),
        *each(most, ints(0), ints(-3)),
        *each(least, np.float32([2]), m.feeds[scores].max(keepdims=True)[0, 0]),
    )


def test_a_dynamic_extent_of_one_broadcasts(sketch):
    m = sketch()
    a, b = m.input(m.normal(3, 9), ["a0", "a1"]), m.input(m.normal(3, 9), ["b0", "b1"])
    total = m.Add(a, b)
    m.Where(m.Less(total, a), b, m.Mul(total, a))
    m.Expand(a, m.Shape(b))
    m.MatMul(m.Unsqueeze(a, ints(2)), m.Unsqueeze(m.Slice(b, ints(0), ints(1), ints(1)), ints(1)))
    c = m.input(m.normal(5), ["c"])
    m.Sub(m.normal(2, 5), c)
    m.Gemm(m.random(2, 3), m.normal(3, 5), c)
    m.PRelu(m.random(2, 5), c)
    shapes = [(3, 9), (1, 9), (3, 1), (1, 1)]
    m.check(
        *({a: m.normal(*p), b: m.normal(*q)} for p, q in itertools.product(shapes, shapes)),
        {a: m.normal(0, 9), b: m.normal(1, 1), c: m.normal(1)},
    )
    m.check_fails({b: m.normal(2, 9)}, "the shapes [3, 9] and [2, 9] do not broadcast")
    m.check_fails({c: m.normal(0)}, "do not broadcast")


def test_attention_stays_one_kernel_under_a_mask_of_other_extents(sketch):
    m = sketch()
    q, k, v = (m.input(m.normal(2, 2, 5, 8), ["batch", 2, "seq", 8]) for _ in range(3))
    mask = m.input(m.normal(2, 1, 1, 5), ["masks", 1, 1, "total"])
    weights = m.Softmax(m.Add(m.MatMul(q, m.Transpose(k, perm=[0, 1, 3, 2])), mask))
    m.MatMul(weights, v)
    m.check({mask: m.normal(1, 1, 1, 5)}, {mask: m.normal(2, 1, 1, 1)})
    assert [name.split()[0] for name in m.kernels(weights)][-1] == "attention"


@pytest.mark.parametrize("operator", ["Unsqueeze", "ReduceSum", "Reshape"])
def test_an_input_that_decides_a_rank_is_named(sketch, tmp_path, operator):
    m = sketch()
    axes = m.input(ints(1), ["rank"] if operator == "Reshape" else None, name="axes")
    getattr(m, operator)(m.random(1, 1), m.Abs(axes))
    with pytest.raises(RankFromInputError, match='store "axes"') as caught:
        nnkiln.compile(m.model(), tmp_path / "model.so")
    assert (caught.value.inputs, caught.value.code) == (("axes",), ReturnCode.UNSUPPORTED)
