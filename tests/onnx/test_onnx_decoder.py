"""A decoder with a key-value cache: one library reads the prompt and makes each later token."""

import gc
from itertools import islice

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

import nnkiln
from nnkiln.runtime.description import read_description

VOCABULARY, HEADS, DEPTH, LAYERS, TOKENS = 50, 2, 12, 2, 20
WIDTH = HEADS * DEPTH


def add_decoder(m, prompt):
    """Spell GPT-2 as PyTorch's exporter does, and return its outputs."""

    def linear(x, columns=WIDTH):
        return m.MatMul(x, m.normal(WIDTH, columns) * 0.3)

    def heads(x):
        return m.Transpose(m.Reshape(linear(x), [0, 0, HEADS, DEPTH]), perm=[0, 2, 1, 3])

    ids = m.input(prompt, ["batch", "sequence"])
    mask = m.input(np.ones_like(prompt), ["batch", "total"])
    empty, shape = m.normal(len(prompt), HEADS, 0, DEPTH), ["batch", HEADS, "past", DEPTH]
    pasts = [m.input(empty, shape) for _ in range(2 * LAYERS)]
    seen, one = m.Gather(m.Shape(pasts[0]), np.array(2)), np.array(1)
    total = m.Add(seen, m.Gather(m.Shape(ids), one))
    positions = m.Range(seen, total, one)
    causal = m.LessOrEqual(m.Range(np.array(0), total, one), m.Unsqueeze(positions, [1]))
    allowed = m.And(causal, m.Unsqueeze(m.Cast(mask, to=TensorProto.BOOL), [1, 2]))
    bias = m.Where(allowed, 0.0, np.finfo(np.float32).min)
    x = m.Add(m.Gather(m.normal(VOCABULARY, WIDTH), ids), m.Gather(m.normal(64, WIDTH), positions))
    presents = []
    for layer in range(LAYERS):
        normal = m.LayerNormalization(x, m.normal(WIDTH))
        key, value = (m.Concat(past, heads(normal), axis=2) for past in pasts[2 * layer :][:2])
        scores = m.Mul(m.MatMul(heads(normal), m.Transpose(key, perm=[0, 1, 3, 2])), DEPTH**-0.5)
        mixed = m.Transpose(m.MatMul(m.Softmax(m.Add(scores, bias)), value), perm=[0, 2, 1, 3])
        x = m.Add(x, linear(m.Reshape(mixed, [0, 0, WIDTH])))
        presents += [key, value]
    return [linear(x, VOCABULARY), *presents]


def greedy(run, feed):
    while True:
        logits, *cache = results = run(feed)
        yield results
        mask = np.pad(list(feed.values())[1], ((0, 0), (0, 1)), constant_values=1)
        feed = dict(zip(feed, [logits[:, -1:].argmax(-1), mask, *cache], strict=True))


def test_twenty_tokens_from_an_empty_cache(sketch, tmp_path):
    m = sketch(18)
    model = m.model(add_decoder(m, m.rng.integers(0, VOCABULARY, (2, 5))))
    m.feeds["input1"][0, :2] = 0  # the first prompt is padded on the left
    session = onnxruntime.InferenceSession(model.SerializeToString())
    with nnkiln.load(nnkiln.compile(model, tmp_path / "model.so")) as net:
        ours = list(islice(greedy(net.run, m.feeds), TOKENS))
    theirs = list(islice(greedy(lambda feed: session.run(None, feed), m.feeds), TOKENS))
    tokens = [[step[0][:, -1].argmax(-1).tolist() for step in steps] for steps in (ours, theirs)]
    assert tokens[0] == tokens[1]
    assert len(np.unique(tokens)) > 5
    for step, expected in zip(ours, theirs, strict=True):
        for found, wanted in zip(step, expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4, strict=True)

    steps = read_description(tmp_path / "model.so").steps
    assert sum(step.schedule.startswith("attention") for step in steps) == LAYERS
    copies = [
        step for step in steps if "past" in str(step.shape) and "(Concat)" in str(step.sources)
    ]
    assert len(copies) == 2 * LAYERS


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: y[1:][::2], memoryview], ids=range(3))
def test_a_large_results_memory_is_reused_only_when_nothing_sees_it(sketch, tmp_path, keep):
    m = sketch()
    m.Neg(m.input(m.normal(1), ["n"]))
    with nnkiln.load(nnkiln.compile(m.model(), tmp_path / "model.so")) as net:

        def run(value, length=100_000):
            return net.run([np.full(length, -value, np.float32)])[0]

        first = run(1)
        address, kept = first.ctypes.data, keep(first)
        del first
        gc.collect()
        second = run(2)
        assert (np.asarray(kept) == 1).all()
        del kept
        third = run(3, 100_001)
        assert third.ctypes.data == address
    assert (second == 2).all()
    assert (third == 3).all()
