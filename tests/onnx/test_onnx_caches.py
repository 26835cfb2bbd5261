"""Key-value caches that grow in place, held to ONNX Runtime, which is fed its own presents."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import nnkiln
from nnkiln.compiler.options import CompileOptions
from nnkiln.runtime.description import read_description
from nnkiln.runtime.drivers import accelerators
from nnkiln.targets.catalog import resolve
from targets.emulated import PROCESSORS, emulate, require_qemu

MS = {"domain": "com.microsoft"}
WIDTH, TABLE = 24, 400
# These cross tiles and chunks of keys in prompts and in steps.
RUNS = (37, 1, 1, 2, 86, 1, 1, 140, 1)


class Layers:
    """Attention layers side by side, which read `x` and `mask`, each with caches of its own."""

    def __init__(self, m, dtype=np.float32):
        self.m, self.dtype, self.outputs, self.state = m, dtype, [], {}
        m.input(np.zeros((1, 1, WIDTH), dtype), ["batch", "sequence", WIDTH], "x")
        m.input(np.ones((1, 1), np.int64), ["batch", "total"], "mask")
        self.empty = {}

    def projected(self, heads, depth):
        return self.m.MatMul("x", (self.m.normal(WIDTH, heads * depth) * 0.3).astype(self.dtype))

    def heads(self, heads, depth, order=(0, 2, 1, 3)):
        split = self.m.Reshape(self.projected(heads, depth), [0, 0, heads, depth])
        return self.m.Transpose(split, perm=order)

    def past(self, *shape, declared=None):
        empty = np.zeros([{"batch": 1, "past": 0}.get(n, n) for n in shape], self.dtype)
        name = self.m.input(empty, declared or shape)
        self.empty[name] = empty
        return name

    def add(self, result, pasts, presents):
        self.outputs.append(result)
        self.state.update(zip(pasts, presents, strict=True))

    def extent(self, name, axis):
        return self.m.Gather(self.m.Shape(name), np.array(axis))

    def allowed(self, past, axis=2, window=None):
        m, one = self.m, np.array(1)
        seen = self.extent(past, axis)
        total = m.Add(seen, self.extent("x", 1))
        ahead = m.Sub(m.Range(np.array(0), total, one), m.Unsqueeze(m.Range(seen, total, one), [1]))
        visible = m.LessOrEqual(ahead, np.array(0))
        if window:
            visible = m.And(visible, m.Greater(ahead, np.array(-window)))
        return m.And(visible, m.Unsqueeze(m.Cast("mask", to=TensorProto.BOOL), [1, 2]))

    def bias(self, *arguments, **options):
        values = np.array(0, self.dtype), np.array(np.finfo(self.dtype).min)
        return self.m.Where(self.allowed(*arguments, **options), *values)

    def group_query(self, heads, groups, depth, sinks=False, total=None, **attributes):
        m, shape = self.m, ("batch", groups, "past", depth)
        pasts = [self.past(*shape, declared=[*shape[:3], f"size{depth}"]) for _ in "kv"]
        lasts = m.Cast(m.Sub(m.ReduceSum("mask", [1], keepdims=0), [1]), to=TensorProto.INT32)
        total = total or m.Cast(self.extent("mask", 1), to=TensorProto.INT32)
        angles = m.normal(TABLE, depth // 2)
        tables = [f(angles).astype(self.dtype) for f in (np.cos, np.sin)]
        result, *presents = m.GroupQueryAttention(
            *(self.projected(n, depth) for n in (heads, groups, groups)),
            *(*pasts, lasts, total, *tables, None, None, m.normal(heads) if sinks else None),
            outputs=3,
            num_heads=heads,
            kv_num_heads=groups,
            do_rotary=1,
            **attributes,
            **MS,
        )
        self.add(result, pasts, presents)

    def exported(self, heads, groups, depth, features, window=None):
        """As PyTorch exports Llama: rotate_half, Concat, repeat_kv and a computed mask."""
        m = self.m
        cos, sin = (m.Unsqueeze(f(self.projected(1, depth)), [1]) for f in (m.Cos, m.Sin))

        def rotated(x):
            low, high = m.Split(x, axis=3, num_outputs=2, outputs=2)
            return m.Add(m.Mul(x, cos), m.Mul(m.Concat(m.Neg(high), low, axis=3), sin))

        def repeated(x, size):
            wide = m.Expand(m.Unsqueeze(x, [2]), [1, 1, heads // groups, 1, 1])
            return m.Reshape(wide, [0, heads, -1, size])

        pasts = [self.past("batch", groups, "past", n) for n in (depth, features)]
        key = m.Concat(pasts[0], rotated(self.heads(groups, depth)), axis=2)
        value = m.Concat(pasts[1], self.heads(groups, features), axis=2)
        keys = m.Transpose(repeated(key, depth), perm=[0, 1, 3, 2])
        scores = m.Mul(m.MatMul(rotated(self.heads(heads, depth)), keys), np.array(0.2, self.dtype))
        weights = m.Softmax(m.Add(scores, self.bias(pasts[0], window=window)))
        self.add(m.MatMul(weights, repeated(value, features)), pasts, [key, value])

    def by_position(self, heads, depth):
        """The positions come before the heads, and the mask selects."""
        m, order = self.m, (0, 1, 2, 3)
        pasts = [self.past("batch", "past", heads, depth) for _ in "kv"]
        key, value = (m.Concat(x, self.heads(heads, depth, order), axis=1) for x in pasts)
        scores = m.MatMul(self.heads(heads, depth), m.Transpose(key, perm=[0, 2, 3, 1]))
        weights = m.Softmax(m.Where(self.allowed(pasts[0], 1), scores, -1e30))
        self.add(m.MatMul(weights, m.Transpose(value, perm=[0, 2, 1, 3])), pasts, [key, value])

    def standard(self, heads, groups, depth):
        pasts = [self.past("batch", groups, "past", depth) for _ in "kv"]
        operands = [self.heads(n, depth) for n in (heads, groups, groups)]
        result, *presents = self.m.Attention(*operands, self.bias(pasts[0]), *pasts, outputs=3)
        self.add(result, pasts, presents)

    def multi_head(self, heads, depth):
        pasts = [self.past("batch", heads, "past", depth) for _ in "kv"]
        operands = [*(self.projected(heads, depth) for _ in "qkv"), None, None, None, *pasts]
        options = {"outputs": 3, "num_heads": heads, "unidirectional": 1, **MS}
        result, *presents = self.m.MultiHeadAttention(*operands, **options)
        self.add(result, pasts, presents)

    def feeds(self, runs, batch=1, hidden=np.s_[:0]):
        mask = np.ones((batch, sum(runs)), np.int64)
        mask[hidden] = 0
        xs = [self.m.normal(batch, n, WIDTH).astype(self.dtype) for n in runs]
        ends = np.cumsum(runs)
        return [{"x": x, "mask": mask[:, :end].copy()} for x, end in zip(xs, ends, strict=True)]

    def compile(self, **options):
        self.model = self.m.model([*self.outputs, *self.state.values()])
        return nnkiln.compile(self.model, self.m.folder / "model.so", state=self.state, **options)

    def check(self, path, feeds, tolerance=2e-5, before_reset=None):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        oracle = onnxruntime.InferenceSession(self.model.SerializeToString(), options)
        pasts = {name: x.repeat(len(feeds[0]["x"]), 0) for name, x in self.empty.items()}
        with nnkiln.load(path) as net, net.session() as session:
            if before_reset:
                session.run(before_reset)
                session.reset()
            for run, feed in enumerate(feeds):
                expected = oracle.run(None, feed | pasts)
                pasts = dict(zip(self.state, expected[len(self.outputs) :], strict=True))
                for name, found, wanted in zip(self.outputs, session.run(feed), expected):  # noqa: B905
                    message = f"{name} in run {run}"
                    np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=message)


def count(path, schedule):
    return sum(step.schedule.startswith(schedule) for step in read_description(path).steps)


def test_group_query_attention(sketch):
    layers = Layers(sketch(21))
    layers.group_query(6, 2, 16, sinks=True, local_window_size=150, softcap=3.0)
    path = layers.compile()
    assert count(path, "cache append") == 1
    products = [x for x in read_description(path).steps if "(MatMul)" in str(x.sources)]
    assert len({tuple(x.sources) for x in products}) == 1  # Q, K and V are one
    feeds = layers.feeds(RUNS)
    layers.check(path, feeds)
    layers.check(path, layers.feeds((35, 1, 1), batch=2, hidden=np.s_[1, 30:35]))

    def results(threads):
        with nnkiln.load(path, threads=threads) as net, net.session() as session:
            return [session.run(feed)[0].tobytes() for feed in feeds]

    assert results(1) == results(3)

    with nnkiln.load(path) as net, net.session() as session:
        session.run(feeds[0])
        with pytest.raises(nnkiln.Error, match="a position is out of range"):
            session.run(layers.feeds((RUNS[0], TABLE))[1])
        assert session.run(feeds[1])[0].tobytes() == results(1)[1]


def test_a_plain_export_with_rows_that_are_all_masked(sketch):
    layers = Layers(sketch(21))
    layers.exported(4, 2, 12, 21, window=140)
    path = layers.compile()
    assert count(path, "cache append") == 1
    layers.check(path, layers.feeds(RUNS, batch=2, hidden=np.s_[0, :3]))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "x86-64-v2"])
def test_other_spellings_and_sizes(sketch, target):
    layers = Layers(sketch(23))
    layers.standard(7, 1, 8)
    layers.multi_head(3, 40)
    layers.by_position(2, 5)
    layers.group_query(16, 1, 32, rotary_interleaved=1)
    path = layers.compile(target=target)
    assert count(path, "cache append") == 4
    layers.check(path, layers.feeds(RUNS), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_float16_caches(sketch, dtype):
    layers = Layers(sketch(21), dtype)
    layers.group_query(3, 1, 64)
    layers.exported(2, 2, 16, 16)
    path = layers.compile(state_dtype="float16" if dtype is np.float32 else None)
    assert count(path, "cache append") == 2
    layers.check(path, layers.feeds(RUNS), 2e-2)


@pytest.mark.slow
def test_a_cache_that_something_else_reads_is_copied(sketch):
    layers = Layers(sketch(21))
    layers.exported(2, 1, 8, 8)
    layers.outputs.append(layers.m.ReduceMax(next(iter(layers.state.values())), [2]))
    layers.exported(2, 2, 4, 4)
    path = layers.compile()
    assert count(path, "cache append") == 1
    layers.check(path, layers.feeds((3, 1, 2)))


@pytest.mark.slow
def test_a_fixed_total_that_is_data_with_positions_skipped_and_taken_back(sketch):
    m = sketch(21)
    layers = Layers(m)
    layers.group_query(2, 1, 16, total=m.input(np.array(1, np.int32), name="total"))
    path = layers.compile()
    assert count(path, "cache append") == 1
    layers.empty = {name: np.zeros((1, 1, 64, 16), np.float32) for name in layers.empty}

    def feed(queries, length):
        mask = (np.arange(64) < length).astype(np.int64)[None]
        return {"x": m.normal(1, queries, WIDTH), "mask": mask, "total": np.array(64, np.int32)}

    feeds = [feed(30, 30), feed(1, 31), feed(1, 40), feed(2, 20), feed(1, 21)]
    layers.check(path, feeds, before_reset=feed(64, 64))


@pytest.mark.slow
def test_fixed_steps_and_two_attentions_on_one_cache(sketch):
    m = sketch(23)
    layers = Layers(m)
    layers.standard(4, 2, 16)
    key, value = layers.state.values()
    layers.outputs.append(m.Attention(layers.heads(6, 16), key, value))
    path = layers.compile(shapes={"x": [1, 1, WIDTH]})
    assert (count(path, "cache append"), count(path, "decoder step")) == (1, 2)
    assert count(path, "decoder attention") == 0
    layers.check(path, layers.feeds((1,) * 35))


def mixed_layers(m):
    layers = Layers(m)
    layers.group_query(6, 2, 16, sinks=True, local_window_size=150)
    layers.exported(5, 1, 12, 21)
    return layers


@pytest.mark.slow
def test_sixteen_lanes(sketch, monkeypatch):
    cpu = replace(resolve("host"), name="sixteen lanes", vector_bytes=64, vector_registers=32)
    monkeypatch.setattr(CompileOptions, "find_target", lambda _: cpu)
    layers = mixed_layers(sketch(21))
    layers.check(layers.compile(), layers.feeds(RUNS), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["aarch64", "riscv64-v"])
def test_a_first_run_on_an_emulated_processor(sketch, monkeypatch, target):
    require_qemu(target, monkeypatch)
    layers = mixed_layers(sketch(21))
    path = layers.compile(target=target, state_dtype="float16")
    oracle = onnxruntime.InferenceSession(layers.model.SerializeToString())
    for (feed,) in layers.feeds([1]), layers.feeds([270]):
        expected = oracle.run(layers.outputs, feed | layers.empty)
        for found, wanted in zip(emulate(path, feed, PROCESSORS[target][0]), expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-2, 1e-2)


@pytest.mark.slow
def test_a_gpu_keeps_plain_state(sketch):
    if not any(device.api == "opencl" for device in accelerators()):
        pytest.skip("no OpenCL device: apt install pocl-opencl-icd")
    layers = Layers(sketch(21))
    layers.group_query(4, 2, 16, local_window_size=5)
    layers.group_query(2, 1, 16, sinks=True)
    layers.check(layers.compile(target="opencl"), layers.feeds((7, 1, 2)), 1e-4)


def test_a_run_that_fails_after_overwriting_positions_asks_for_a_reset(sketch):
    m = sketch(21)
    layers = Layers(m)
    layers.group_query(2, 1, 16)
    scaled = m.Mul(m.ReduceMax(m.Abs(layers.outputs[0]), keepdims=0), m.input(np.float32(0)))
    layers.outputs.append(m.Gather(m.normal(3), m.Cast(scaled, to=TensorProto.INT64)))
    factor = list(m.feeds)[-1]
    with nnkiln.load(layers.compile()) as net, net.session() as session:
        session.run(layers.feeds([5])[0] | {factor: np.float32(0)})
        with pytest.raises(nnkiln.Error, match="a position is out of range") as early:
            session.run(layers.feeds([5, TABLE])[1] | {factor: np.float32(0)})
        assert "reset" not in str(early.value)
        with pytest.raises(nnkiln.Error, match=r"an index is out of range.*needs a reset"):
            session.run(layers.feeds([2, 1])[1] | {factor: np.float32(1e6)})


@pytest.mark.slow
def test_narrowing_the_weights_leaves_rotary_tables_exact(sketch):
    layers = Layers(sketch(21))
    layers.projected = lambda *_: layers.m.Tile("x", [1, 1, 4])  # the tables are the only matrices
    layers.group_query(1, 1, 4 * WIDTH)
    layers.check(layers.compile(weights="int4"), layers.feeds((9, 1)))
