"""Seeded random graphs of core operators, which simplification and fusion must leave right."""

import math
import os
import random
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from core_cases import Cases, np_convolve, np_softmax, taps, window
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops import movement as m
from nnkiln.compiler.ops.convolution import convolve, max_pool
from nnkiln.compiler.ops.guards import gather
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.ops.reduction import mean, reduce, softmax
from nnkiln.ir.graph import Tensor, constant
from nnkiln.ir.symbolic import estimate, substitute, symbols

# For a longer search: NNKILN_RANDOM_SEEDS=100:150
SEEDS = range(*map(int, os.environ.get("NNKILN_RANDOM_SEEDS", "0:3").split(":")))
GRAPHS, STEPS = 4, 10
EXTENTS = 1, 2, 3, 4, 8, 9, 17
LARGEST = 4000


@dataclass
class Value:
    tensor: Tensor
    oracle: object  # from the values of the inputs, by tensor


class RandomGraph:
    def __init__(self, cases, rng):
        self.c, self.rng, self.inputs = cases, rng, []
        shape = [rng.choice(EXTENTS[:-1]) for _ in range(rng.randint(2, 4))]
        if rng.random() < 0.4:
            shape[rng.randrange(len(shape))] = "n"
        self.values = [self.input(shape)]

    def grow(self):
        steps = [self.unary, self.binary, self.binary, self.binary, self.transpose, self.transpose]
        steps += [self.reshape, self.reshape, self.slice, self.concat, self.pad, self.broadcast]
        steps += [self.gather, self.reduce, self.reduce, self.matmul, self.matmul, self.window]
        while len(self.values) <= STEPS:
            x = self.rng.choice(self.values[-1:] * 3 * len(self.values) + self.values)
            y = self.rng.choice(steps)(x, x.tensor.shape, self.rng.randrange(x.tensor.rank))
            if y and y.tensor.rank <= 5 and math.prod(_sizes(y.tensor.shape, 5)) <= LARGEST:
                self.values.append(y)
        for y in self.values[-1], self.rng.choice(self.values[1:]):
            self.c.expect(
                y.tensor,
                lambda *arrays, y=y: y.oracle(_Feed(zip(self.inputs, arrays, strict=True))),
                *self.inputs,
                tolerance=5e-5,
            )

    def input(self, shape):
        tensor = self.c.input(*shape)
        self.inputs.append(tensor)
        return Value(tensor, lambda feed: feed[tensor])

    def leaf(self, shape):
        """An input or a constant."""
        if not symbols(*shape) and self.rng.random() < 0.6:
            tensor = self.c.constant(*shape)
            return Value(tensor, lambda _: tensor.data.astype(np.float64))
        return self.input([n if isinstance(n, int) else "n" if str(n) == "n" else 1 for n in shape])

    def apply(self, operator, oracle, *xs):
        tensor = operator(*(x.tensor for x in xs))
        return Value(tensor, cache(lambda feed: oracle(*(x.oracle(feed) for x in xs))))

    def unary(self, x, shape, axis):
        pairs = [(e.relu, lambda x: x.clip(0)), (e.tanh, np.tanh), (e.negative, np.negative)]
        return self.apply(*self.rng.choice(pairs), x)

    def binary(self, x, shape, axis):
        others = [y for y in self.values if _fits(y.tensor.shape, shape)]
        if self.rng.random() < 0.5:
            y = self.rng.choice(others)
        else:
            y = self.leaf([self.rng.choice([n, n, 1]) for n in shape[axis:]])
        names = "add", "add", "multiply", "subtract", "maximum"
        name = self.rng.choice(names)
        return self.apply(getattr(e, name), getattr(np, name), *self.rng.sample([x, y], 2))

    def transpose(self, x, shape, axis):
        moved = len(shape) - self.rng.randint(0, 1)
        order = (*self.rng.sample(range(moved), moved), *range(moved, len(shape)))
        return self.apply(lambda x: m.transpose(x, order=order), lambda x: x.transpose(order), x)

    def reshape(self, x, shape, axis):
        factor = self.rng.choice([k for k in (1, 2, 3, 4, 8) if shape[axis] % k == 0])
        new = self.rng.choice(
            [
                (*shape[:axis], shape[axis] // factor, factor, *shape[axis + 1 :]),
                (*shape[:axis], math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]),
                tuple(self.rng.sample(shape, len(shape))),
            ]
        )
        tensor = m.reshape(x.tensor, shape=new)
        return Value(tensor, lambda feed: x.oracle(feed).reshape(_sizes(new, self.n(feed))))

    def n(self, feed):
        lengths = [a.shape[t.shape.index(n)] for t, a in feed.items() for n in _dynamic(t)]
        return lengths[0] if lengths else 0

    def slice(self, x, shape, axis):
        step = self.rng.choice([1, 2, -1, -3])
        start = None if estimate(shape[axis]) < 2 or symbols(shape[axis]) else 1
        index = (slice(None),) * axis + (slice(start, None, step),)
        return self.apply(lambda x: m.slice_axis(x, axis, start, None, step), lambda x: x[index], x)

    def concat(self, x, shape, axis):
        def rest(shape):
            return m.replaced(shape, axis, len(shape))

        others = [y for y in self.values if rest(y.tensor.shape) == rest(shape)]
        parts = self.rng.sample([x, self.rng.choice(others)], 2)
        return self.apply(
            lambda *xs: m.concat(*xs, axis=axis), lambda *xs: np.concatenate(xs, axis), *parts
        )

    def pad(self, x, shape, axis):
        mode = self.rng.choice(["constant", "edge", "wrap"])
        lo, hi = (m.replaced((0,) * len(shape), axis, self.rng.randint(0, 3)) for _ in range(2))
        return self.apply(
            lambda x: m.pad(x, before=lo, after=hi, mode=mode, value=0),
            lambda x: np.pad(x, list(zip(lo, hi, strict=True)), mode),
            x,
        )

    def broadcast(self, x, shape, axis):
        new = (*(2,) * (axis == 0), *(3 if n == 1 else n for n in shape))
        tensor = m.broadcast_to(x.tensor, shape=new)
        return Value(tensor, lambda f: np.broadcast_to(x.oracle(f), _sizes(new, self.n(f))))

    def gather(self, x, shape, axis):
        (least,) = _sizes([shape[axis]], 1)
        at = np.array([self.rng.randrange(-least, least) for _ in range(self.rng.choice(EXTENTS))])
        indices = self.rng.choice([constant, self.c.given])(at)
        return self.apply(lambda x: gather(x, indices, axis), lambda x: x.take(at, axis), x)

    def reduce(self, x, shape, axis):
        axes = tuple(sorted({axis, self.rng.choice([axis, len(shape) - 1])}))
        pairs = [
            (lambda x: softmax(x, axis=axis), lambda x: np_softmax(x, axis)),
            (lambda x: mean(x, axes), lambda x: x.mean(axes, keepdims=True)),
            (lambda x: reduce(x, axes=axes, reducer="max"), lambda x: x.max(axes, keepdims=True)),
        ]
        y = self.apply(*self.rng.choice(pairs), x)
        return self.rng.choice([y, self.apply(e.subtract, np.subtract, x, y)])

    def matmul(self, x, shape, axis):
        if len(shape) < 2 or (symbols(*shape[-2:]) and "n" not in map(str, shape[-2:])):
            return None
        batch, size = shape[axis:-2], self.rng.choice(EXTENTS)
        if self.rng.random() < 0.7:
            a, b = x, self.leaf([*batch, shape[-1], size])
        else:
            a, b = self.leaf([*batch, size, shape[-2]]), x
        return (
            self.apply(matmul, np.matmul, a, b)
            if a.tensor.shape[-1] == b.tensor.shape[-2]
            else None
        )

    def window(self, x, shape, axis):
        if len(shape) not in (3, 4) or symbols(shape[-1]):
            return None
        side = self.rng.choice([1, 3])
        w = window((side,) * (len(shape) - 2), self.rng.randint(1, 2), before=side // 2)
        if self.rng.random() < 0.3:
            return self.apply(
                lambda x: max_pool(x, window=w),
                lambda x: np.max([elements for _, elements in taps(x, w, -np.inf)], 0),
                x,
            )
        groups, filters = self.rng.choice([(1, self.rng.choice(EXTENTS)), (shape[-1],) * 2])
        return self.apply(
            lambda x, weight: convolve(x, weight, w, groups),
            lambda x, weight: np_convolve(x, weight, w, groups),
            *(x, self.leaf([filters, *w.size, shape[-1] // groups])),
        )


class _Feed(dict):
    """The values of the inputs in one run."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


def _dynamic(tensor):
    return [n for n in tensor.shape if not isinstance(n, int)]


def _sizes(shape, n):
    return [substitute(extent, dict.fromkeys(symbols(extent), n)) for extent in shape]


def _fits(shape, into):
    pairs = zip(reversed(shape), reversed(into), strict=False)
    return len(shape) <= len(into) and all(a in (1, b) for a, b in pairs)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(tmp_path, seed):
    c, rng = Cases(tmp_path / "m.so"), random.Random(seed)
    for graph in range(GRAPHS):
        with c.case(f"graph {graph}"):
            RandomGraph(c, rng).grow()
    c.check({"n": 1}, {"n": 5}, {"n": 19})
