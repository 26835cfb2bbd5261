"""Seeded random ONNX graphs agree with ONNX Runtime. `make test-random` tries hundreds."""

import math
import os

import numpy as np
import onnx
import onnxruntime
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st

EXAMPLES = int(os.environ.get("NNKILN_RANDOM_GRAPHS", "3"))
STEPS = 10
# Each graph runs three times. An extent is a number, or a tuple with one for each run.
RUNS = range(3)
FIXED = 4, 8, 3, 2, 1, 6, 16, 17
DYNAMIC = (3, 1, 9), (5, 18, 2)
MAX_ELEMENTS = 20_000
# With nothing larger on the way, rounding stays well within the tolerance.
LARGEST, TOLERANCE = 50, 1e-4
LAST = np.iinfo(np.int64).max


def in_run(extent, run):
    return extent if isinstance(extent, int) else extent[run]


def is_fixed(*extents):
    return all(isinstance(extent, int) for extent in extents)


class Grower:
    """Adds steps to a sketch. ONNX Runtime gives each one's shape, or turns it down."""

    def __init__(self, m, rng):
        self.m, self.rng = m, rng
        self.dtype = self.pick(["float32"] * 7 + ["float64", "int32", "int64"])
        self.feeds, self.shapes = [{} for _ in RUNS], {}
        rank = self.pick([4, 3, 4, 2])
        first = self.input([self.pick(FIXED + DYNAMIC) for _ in range(rank)], 0.3)
        self.values = [first]

    def pick(self, options):
        return self.rng.choice(list(options))

    def flip(self):
        return self.pick([False, True])

    def shuffled(self, items):
        return self.rng.sample(items, len(items))

    def array(self, shape, scale=1.0):
        values = self.m.normal(*shape) * (2 if "int" in self.dtype else scale)
        return np.asarray(values, self.dtype)

    def number(self, value):
        return np.array(value, self.dtype)

    def input(self, shape, scale=1.0, make=None):
        make = make or (lambda shape: self.array(shape, scale))
        arrays = [np.asarray(make([in_run(n, run) for n in shape])) for run in RUNS]
        name = self.m.input(arrays[0], [n if is_fixed(n) else f"n{n}" for n in shape])
        for feed, array in zip(self.feeds, arrays, strict=True):
            feed[name] = array
        self.shapes[name] = list(shape)
        return name

    def leaf(self, shape, fan_in=1):
        """Return a constant or an input."""
        scale = in_run(fan_in, 0) ** -0.5
        if is_fixed(*shape) and self.pick([True, True, False]):
            return self.array(shape, scale)
        return self.input(shape, scale)

    def broadcastable(self, shape):
        return [self.pick([n, n, 1]) for n in shape[self.pick(range(len(shape) + 1)) :]]

    def grow(self):
        for _ in range(2 * STEPS):
            if len(self.values) > STEPS:
                break
            x = self.pick([self.values[-1]] * 3 * len(self.values) + self.values)
            shape, kept = self.shapes[x], len(self.m.graph.node)
            y = self.pick(MOVES)(self, self.m, x, shape, self.pick(range(len(shape))))
            if y and self.accepts(y):
                self.values.append(y)
            else:
                del self.m.graph.node[kept:]

    def accepts(self, y):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(self.m.model([y]).SerializeToString(), options)
            results = [session.run(None, feed)[0] for feed in self.feeds]
        except Exception:  # what it raises has no common base
            return False
        extents = zip(*(result.shape for result in results), strict=True)
        self.shapes[y] = [n[0] if len(set(n)) == 1 else n for n in extents]
        return all(
            0 < r.ndim <= 5 and 0 < r.size <= MAX_ELEMENTS and np.abs(r).max() <= LARGEST
            for r in results
        )


MOVES = []


def move(weight=1):
    return lambda function: MOVES.extend([function] * weight)


def extent_of(m, x, axis):
    return m.Shape(x, start=axis, end=axis + 1)


@move(3)
def binary(g, m, x, shape, axis):
    def fits(other):
        pairs = zip(reversed(other), reversed(shape), strict=False)
        return all(a == b or 1 in (a, b) for a, b in pairs)

    shared = g.pick(y for y in g.values if fits(g.shapes[y]))
    y = shared if g.flip() else g.leaf(g.broadcastable(shape))
    return g.pick([m.Add, m.Mul, m.Sub, m.Max, m.Min, m.Sum, m.Mean])(*g.shuffled([x, y]))


@move(2)
def unary(g, m, x, shape, axis):
    plain = [m.Relu, m.Tanh, m.Neg, m.Abs, m.Sigmoid, m.Gelu, m.HardSwish, m.Elu, m.Identity]
    return g.pick(plain)(x)


@move(2)
def activation(g, m, x, shape, axis):
    n = g.number
    forms = [
        lambda: m.Mul(x, m.Sigmoid(x)),
        lambda: m.Mul(m.Mul(x, m.Add(m.Erf(m.Div(x, n(2**0.5))), n(1))), n(0.5)),
        lambda: m.Div(m.Mul(x, m.Clip(m.Add(x, n(3)), n(0), n(6))), n(6)),
        lambda: m.Where(m.Greater(x, n(0)), x, m.Mul(x, n(0.25))),
        lambda: m.Where(g.input(g.broadcastable(shape), make=lambda s: m.normal(*s) > 0), x, n(2)),
        lambda: m.PRelu(x, g.leaf(g.broadcastable(shape))),
        lambda: m.Pow(x, n(g.pick([2, 3, 1]))),
        lambda: g.pick([m.Add, m.Mul, m.Sub, m.Div])(x, n(g.pick([1, -1, 2, 3]))),
    ]
    return g.pick(forms)()


@move(3)
def transpose(g, m, x, shape, axis):
    rest = range(2, len(shape))
    layouts = [[0, *rest, 1], [0, len(shape) - 1, *range(1, len(shape) - 1)]]
    return m.Transpose(x, perm=g.pick([g.shuffled(range(len(shape))), *layouts]))


@move(3)
def reshape(g, m, x, shape, axis):
    def spelled(axes):
        return [[shape[i]] if is_fixed(shape[i]) else extent_of(m, x, i) for i in axes]

    before, after = range(axis), range(axis + 1, len(shape))
    factor = g.pick([2, 4, 3, 1])
    forms = [
        lambda: m.Reshape(x, m.Concat(*spelled(before), [-1, factor], *spelled(after), axis=0)),
        lambda: m.Reshape(x, m.Concat([0] * axis + [-1], *spelled(after[1:]), axis=0)),
        lambda: m.Reshape(x, m.Concat(*g.shuffled(spelled(range(len(shape)))), axis=0)),
        lambda: m.Flatten(x, axis=axis),
        lambda: m.Unsqueeze(x, [g.pick([axis, -1])]),
        lambda: m.Squeeze(x, [axis]),
        lambda: m.DepthToSpace(x, blocksize=2, mode=g.pick(["DCR", "CRD"])),
        lambda: m.SpaceToDepth(x, blocksize=2),
    ]
    return g.pick(forms)()


@move(2)
def cut(g, m, x, shape, axis):
    if g.flip():
        return g.pick([m.Add, m.Mul])(*m.Split(x, axis=axis, num_outputs=2, outputs=2))
    bounds = [(1, LAST, 1), (0, -1, 1), (0, LAST, 2), (-1, -LAST, -1), (-2, 99, 1), (5, 0, -2)]
    start, end, step = g.pick(bounds)
    return m.Slice(x, [start], [end], [axis], [step])


@move(2)
def concat(g, m, x, shape, axis):
    def rest(other):
        return len(other), other[:axis], other[axis + 1 :]

    shared = g.pick(y for y in g.values if rest(g.shapes[y]) == rest(shape))
    length = g.pick([1, 8, 0, (0, 4, 1)])
    others = [shared, g.leaf([*shape[:axis], length, *shape[axis + 1 :]])][: g.pick([1, 2])]
    return m.Concat(*g.shuffled([x, *others]), axis=axis)


@move(2)
def enlarge(g, m, x, shape, axis):
    axes = sorted({axis, g.pick(range(len(shape)))})
    forms = [
        lambda: m.Pad(
            *(x, [g.pick([1, 0, 2]) for _ in axes * 2], g.pick([None, g.number(2)]), axes),
            mode=g.pick(["constant", "edge", "reflect", "constant"]),
        ),
        lambda: m.Tile(x, [2 if i in axes else 1 for i in range(len(shape))]),
        lambda: m.Expand(x, [2] * g.flip() + [3 if n == 1 else 1 for n in shape]),
        lambda: m.Expand(x, m.Shape(g.pick(g.values))),
        lambda: m.Resize(
            *(x, None, np.float32([1, 1] + [g.pick([2, 1.5, 0.5])] * (len(shape) - 2))),
            mode="nearest" if "int" in g.dtype else g.pick(["nearest", "linear"]),
        ),
    ]
    return g.pick(forms)()


@move()
def gather(g, m, x, shape, axis):
    least = min(in_run(shape[axis], run) for run in RUNS)

    def make(extents):
        return np.asarray(m.rng.integers(-least, least, extents))

    if g.flip():
        return m.GatherElements(x, g.input(shape, make=make), axis=axis)
    extents = g.pick([[3], [], [2, 4], [8]])
    return m.Gather(x, make(extents) if g.flip() else g.input(extents, make=make), axis=axis)


@move(3)
def reduce(g, m, x, shape, axis):
    axes = sorted({axis, g.pick([axis, len(shape) - 1])})
    reducer = g.pick([m.ReduceMean, m.ReduceMax, m.ReduceSum, m.ReduceMin, m.ReduceL2])
    forms = [
        lambda: reducer(x, axes, keepdims=g.pick([0, 1])),
        lambda: g.pick([m.Sub, m.Mul])(x, reducer(x, axes)),
        lambda: g.pick([m.Softmax, m.LogSoftmax])(x, axis=axis),
        lambda: m.CumSum(x, np.array(axis), reverse=g.pick([0, 1])),
        lambda: m.TopK(x, [g.pick([1, 2])], axis=axis, outputs=2)[0],
    ]
    return g.pick(forms)()


@move(2)
def normalise(g, m, x, shape, axis):
    # A large epsilon, since a row of equal numbers would magnify their rounding.
    def by_hand():
        centred = m.Sub(x, m.ReduceMean(x, [axis])) if g.flip() else x
        variance = m.ReduceMean(m.Pow(centred, g.number(2)), [axis])
        return m.Div(centred, m.Sqrt(m.Add(variance, g.number(0.1))))

    def batch_norm():
        statistics = [g.array(shape[1:2]) for _ in range(3)]
        return m.BatchNormalization(x, *statistics, np.abs(statistics[0]), epsilon=0.1)

    forms = [
        by_hand,
        lambda: m.LayerNormalization(x, g.leaf(shape[axis:]), axis=axis, epsilon=0.1),
        lambda: m.InstanceNormalization(x, g.leaf(shape[1:2]), g.leaf(shape[1:2]), epsilon=0.1),
    ]
    return g.pick(forms + [batch_norm] * is_fixed(*shape[1:2]))()


@move(3)
def product(g, m, x, shape, axis):
    size, batch = g.pick(FIXED), [g.pick([n, 1]) for n in shape[axis:-2]]

    def linear():
        return m.MatMul(x, g.leaf([*batch, shape[-1], size], shape[-1]))

    forms = [
        lambda: m.Add(linear(), g.leaf([size])),
        lambda: m.Add(m.Mul(linear(), m.Tanh(linear())), linear()),
        lambda: m.MatMul(g.leaf([*batch, size, *shape[-2:-1]], 8), x),
        lambda: m.MatMul(x, g.leaf(shape[-1:], shape[-1])),
        lambda: m.MatMul(x, m.Transpose(x, perm=swapped(shape))),
        lambda: m.Gemm(x, g.leaf([size, shape[-1]], 8), g.leaf([size]), transB=1, alpha=0.5),
    ]
    return g.pick(forms)()


def swapped(shape):
    return [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]


@move()
def attention(g, m, x, shape, axis):
    keys = g.pick([*FIXED, *DYNAMIC])
    key, value = (g.leaf([*shape[:-2], keys, n]) for n in (shape[-1], g.pick(FIXED)))
    if g.flip():
        key, value, keys = x, x, shape[-2:][0]
    scores = m.Div(m.MatMul(x, m.Transpose(key, perm=swapped(shape))), g.number(4))
    if g.flip():
        scores = m.Add(scores, g.leaf(g.broadcastable([*shape[:-1], keys])))
    return m.MatMul(m.Softmax(scores), value)


def window(g, spatial):
    size = [g.pick([3, 1, 2]) for _ in range(spatial)] if g.flip() else [g.pick([3, 1])] * spatial
    pads = [n // 2 for n in size] * 2 if g.flip() else [g.pick(range(n)) for n in size * 2]
    return {"kernel_shape": size, "pads": pads, "strides": [g.pick([1, 1, 2])] * spatial}


@move(4)
def convolve(g, m, x, shape, axis):
    if len(shape) < 3 or not is_fixed(shape[1]):
        return None
    channels, options = shape[1], window(g, len(shape) - 2)
    group = g.pick([1, 1, channels, math.gcd(channels, 2)])
    filters = group * g.pick(FIXED if group == 1 else [1, 2])
    size, bias = options["kernel_shape"], g.leaf([filters]) if g.flip() else None
    options |= {"group": group, "dilations": [g.pick([1, 1, 2])] * len(size)}
    fan_in = channels // group * math.prod(size)
    if g.pick([False, False, False, True]):
        weight = g.leaf([channels, filters // group, *size], fan_in)
        return m.ConvTranspose(x, weight, bias, **options)
    return m.Conv(x, g.leaf([filters, channels // group, *size], fan_in), bias, **options)


@move(2)
def pool(g, m, x, shape, axis):
    if len(shape) < 3 or g.pick([False, False, True]):
        return m.Mul(x, m.Sigmoid(g.pick([m.GlobalAveragePool, m.GlobalMaxPool])(x)))
    options = window(g, len(shape) - 2)
    if any(
        min(np.atleast_1d(n)) < k for n, k in zip(shape[2:], options["kernel_shape"], strict=True)
    ):
        return None  # where no window fits, ONNX Runtime makes one up
    if g.flip():
        return m.MaxPool(x, ceil_mode=g.pick([0, 1]), **options)
    return m.AveragePool(x, count_include_pad=g.pick([0, 1]), **options)


@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # each try at a smaller failing graph would be a compilation
)
# Hypothesis's own choices lean to the first options, which wastes the few graphs that there are.
@given(st.randoms(use_true_random=True))
def test_random_onnx_graphs(sketch, rng):
    m = sketch()
    g = Grower(m, rng)
    g.grow()
    outputs = list(dict.fromkeys([g.values[-1], g.pick(g.values), g.pick(g.values)]))
    onnx.save(m.model(outputs), m.folder / "model.onnx")
    note(f"the graph is {m.folder / 'model.onnx'}")
    m.check(*g.feeds[1:], outputs=outputs, rtol=TOLERANCE, atol=TOLERANCE)
