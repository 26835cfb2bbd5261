"""The target x86-64, which chooses a level when it is loaded."""

import os

import numpy as np
import onnxruntime
import pytest

import nnkiln
from nnkiln.targets.catalog import resolve
from nnkiln.targets.host import host_features
from small_models import cnn, decoder, model

from .emulated import emulate, require_qemu
from .test_emulated_answers import feed, merged, quantized_cnn

pytestmark = pytest.mark.skipif(
    os.uname().machine != "x86_64", reason="it runs a library for x86-64"
)
LEVELS = [f"x86-64-v{n}" for n in (2, 3, 4)]


def at_each_level(path, monkeypatch):
    """A copy is another library to `dlopen`, and so chooses anew."""
    present = host_features(resolve("host"))
    for level in ["", *(x for x in LEVELS if present.issuperset(resolve(x).features))]:
        monkeypatch.setenv("NNKILN_MAX_LEVEL", level)
        (copy := path.with_name(f"{level}-copy.so")).write_bytes(path.read_bytes())
        with nnkiln.load(copy, check=True) as net:
            best = next(x for x in resolve("x86-64").levels if present.issuperset(x.features))
            assert net.description.level in ([level] if level else [best.name, best.name[:9]])
            yield net


def wide():
    text = """wide (float[n, 200] x) => (float[n, 70] y) {
        a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, v)
    }"""
    return model(text, w=(200, 150), v=(150, 70))


@pytest.mark.slow
def test_every_level_is_right_on_one_copy_of_the_weights(tmp_path, monkeypatch):
    source = merged([cnn(), quantized_cnn(), wide()])
    arrays = feed(9) | {"wide/x": np.random.default_rng(0).standard_normal((21, 200), "f")}
    inputs = {x.name: arrays[x.name] for x in source.graph.input}
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    wanted = onnxruntime.InferenceSession(source.SerializeToString(), options).run(None, inputs)
    path = nnkiln.compile(source, tmp_path / "m.so", target="x86-64")
    one = nnkiln.compile(source, tmp_path / "one.so", target="x86-64-v3")
    facts = nnkiln.inspect(path)
    assert facts.weight_bytes < 1.1 * nnkiln.inspect(one).weight_bytes
    assert len(facts.levels) == 5 and "avx" not in facts.features

    results = []
    for net in at_each_level(path, monkeypatch):
        assert len(net.profile(inputs)) == len(net.description.steps)
        results.append(net.run(inputs))
    require_qemu("x86-64", monkeypatch)
    monkeypatch.delenv("NNKILN_MAX_LEVEL")
    for outputs in [*results, emulate(path, inputs, "Nehalem")]:
        for found, expected in zip(outputs, wanted, strict=True):
            limit = 1e-5 * np.abs(expected).max() * (expected.dtype.kind == "f")
            np.testing.assert_allclose(found, expected, 0, limit)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "int4", "float16"])
def test_narrow_weights_and_caches_at_every_level(weights, tmp_path, monkeypatch):
    options = {"state": "auto", "weights": weights}
    source = decoder(vocabulary=256, width=128)
    path = nnkiln.compile(source, tmp_path / "m.so", target="x86-64", **options)
    one = nnkiln.compile(source, tmp_path / "one.so", target="x86-64-v3", **options)
    assert nnkiln.inspect(path).weight_bytes < 1.1 * nnkiln.inspect(one).weight_bytes

    def logits(net):
        with net.session() as session:
            steps = [np.arange(*ends)[None] for ends in ((0, 19), (19, 20), (20, 21))]
            feeds = [[at * 7, np.ones((1, at.max() + 1), np.int64), at] for at in steps]
            return np.concatenate([session.run(feed)[0] for feed in feeds], 1)

    monkeypatch.setenv("NNKILN_MAX_LEVEL", "")
    wanted = logits(nnkiln.load(nnkiln.compile(source, tmp_path / "host.so", **options)))
    for net in at_each_level(path, monkeypatch):
        # With integer weights, the rounding of activations magnifies the last digits.
        limit = (2e-2 if weights == "int4" else 1e-4) * np.abs(wanted).max()
        np.testing.assert_allclose(logits(net), wanted, 0, limit)


def test_float16_needs_no_avx_at_the_least_level(tmp_path, monkeypatch):
    require_qemu("x86-64", monkeypatch)
    text = """g (float16[n] x, double[n] d) => (float16[n] y) {
        h = Cast<to = 10>(d)  y = Add(x, h)
    }"""
    path = nnkiln.compile(model(text), tmp_path / "m.so", target="x86-64")
    x, d = np.linspace(-9, 9, 37, dtype="e"), np.arange(37) / 4
    (y,) = emulate(path, {"x": x, "d": d}, "Nehalem")
    np.testing.assert_array_equal(y, x + d.astype("e"))


def test_what_names_no_level_is_refused(tmp_path, monkeypatch):
    source = model("m (float[4] x) => (float[4] y) { y = Relu(x) }")
    with pytest.raises(nnkiln.Error, match="start from one level, such as 'x86-64-v2'"):
        nnkiln.compile(source, tmp_path / "m.so", target="x86-64", mcpu="haswell")
    monkeypatch.setenv("NNKILN_MAX_LEVEL", "avx2")
    with pytest.raises(nnkiln.Error, match="NNKILN_MAX_LEVEL names no level"):
        nnkiln.load(nnkiln.compile(source, tmp_path / "m.so", target="x86-64"))
