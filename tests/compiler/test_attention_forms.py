"""The ways in which exporters write attention, each of which must become one kernel."""

import mmap
from pathlib import Path

import numpy as np

import nnkiln
from core_cases import Cases, np_softmax
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.linear import dot
from nnkiln.compiler.ops.movement import broadcast_to, reshape, transpose
from nnkiln.compiler.ops.reduction import softmax
from nnkiln.ir.operator import number
from nnkiln.runtime.description import read_description


def f32(value):
    return number(value, "float32")


def operands(c, key_heads=4):
    return c.input(2, 4, "s", 10), *(c.input(2, key_heads, "s", 10) for _ in range(2))


def swapped(x):
    return transpose(x, order=(*range(x.rank - 2), x.rank - 1, x.rank - 2))


def masks_with_an_empty_row(shape):
    keep = np.tril(np.ones(shape, bool))
    keep[..., -1, :] = False
    return keep


def test_every_form_is_one_kernel(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("masked by where, after a soft cap", "attention"):
        (q, k, v), keep = operands(c), c.input("s", "s", dtype="bool", make=masks_with_an_empty_row)
        capped = e.multiply(f32(3), e.tanh(e.quotient(dot(q, swapped(k)), f32(7))))
        result = dot(softmax(e.where(keep, capped, f32(-np.inf)), axis=3), v)

        def oracle(q, k, v, keep):
            return np_softmax(np.where(keep, 3 * np.tanh(q @ k.mT / 7), -np.inf)) @ v

        c.expect(result, oracle, q, k, v, keep)
    with c.case("two biases, one of them subtracted from", "attention"):
        (q, k, v), first, second = operands(c), c.input(4, "s", "s"), c.input(2, 1, 1, "s")
        scores = e.subtract(second, e.add(first, dot(q, swapped(k))))

        def oracle(q, k, v, first, second):
            return np_softmax(second - (first + q @ k.mT)) @ v

        c.expect(dot(softmax(scores, axis=3), v), oracle, q, k, v, first, second)
    with c.case("scaled_dot_product_attention with shared keys", "attention"):
        q, k, v = operands(c, key_heads=2)
        mask = c.input("s", "s", make=lambda n: np.where(masks_with_an_empty_row(n), 0, -np.inf))
        s = q.shape[2]
        keys, values = (
            broadcast_to(reshape(x, shape=(2, 2, 1, s, 10)), shape=(2, 2, 2, s, 10)) for x in (k, v)
        )
        keys = reshape(swapped(reshape(keys, shape=(8, s, 10))), shape=(2, 4, 10, s))
        scores = e.add(dot(e.multiply(q, f32(0.6)), e.multiply(keys, f32(0.6))), mask)
        weights = softmax(scores, axis=3)
        weights = e.where(e.is_nan(weights), f32(0), weights)

        def oracle(q, k, v, mask):
            weights = np_softmax(q @ k.repeat(2, 1).mT * np.float32(0.6) ** 2 + mask)
            return np.nan_to_num(weights) @ v.repeat(2, 1)

        c.expect(dot(weights, reshape(values, shape=(2, 4, s, 10))), oracle, q, k, v, mask)
    c.check({"s": 1}, {"s": 7}, {"s": 37})
    assert len(read_description(c.path).steps) == 3


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_memory_is_linear_in_the_sequence(tmp_path):
    c, length = Cases(tmp_path / "m.so"), 16384  # all the scores would take a gigabyte
    with c.case("long", "attention"):
        q, k, v = (c.input("s", 8) for _ in range(3))
        c.expect(dot(softmax(dot(q, swapped(k)), axis=1), v), None)
    q, k, v = (c.random((length, 8)) for _ in range(3))
    with nnkiln.load(c.build(), threads=2) as network:
        before = resident_bytes()
        (result,) = network.run([q, k, v])
        assert resident_bytes() - before < 1000 * length
    expected = np_softmax(q[-5:].astype(np.float64) @ k.T) @ v
    np.testing.assert_allclose(result[-5:], expected, atol=1e-5)
