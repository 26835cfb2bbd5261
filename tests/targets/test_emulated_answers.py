"""Other processors' libraries give the right answers under qemu.

`make test-emulated` sets NNKILN_TEST_ALL_CASES, for every case on every target.
"""

import os
from functools import partial
from itertools import product

import numpy as np
import onnx.compose
import onnxruntime
import pytest

import nnkiln
from nnrt import harness
from small_models import cnn, model, transformer_layer

from .emulated import PROCESSORS, emulate, require_qemu

EVERYTHING = bool(os.environ.get("NNKILN_TEST_ALL_CASES"))
CASES = [harness.to_case(record) for record in harness.read_records("cases.json")]
SAMPLED = ["aarch64", "riscv64-v", "armv7"]
SAMPLE_STEP = 24
# Of the largest output, since sums may be taken in another order. Other outputs are exact.
TOLERANCES = {"cnn/y": 1e-5, "layer/y": 1e-5, "halves/y": 2e-3}


@pytest.mark.slow
@pytest.mark.parametrize("target", PROCESSORS if EVERYTHING else SAMPLED)
def test_nnrt_cases(target, tmp_path, monkeypatch):
    require_qemu(target, monkeypatch)
    cases = CASES if EVERYTHING else CASES[SAMPLED.index(target) :: SAMPLE_STEP]
    for batch in harness.batches(cases):
        built, arrays = harness.as_model(batch)
        path = nnkiln.compile(built, tmp_path / "cases.so", target=target)
        for processor in PROCESSORS[target]:
            outputs = emulate(path, arrays, processor)
            for case in batch:
                harness.assert_matches(case, [outputs.pop(0) for _ in case.outputs])
            assert not outputs


def quantized_cnn():
    text = """quantized (float[1, 3, 12, 12] x) => (int8[36, 19] y)
    <float s = {0.02}, float ws = {0.002}, float t = {0.03}, int8 z = {-7}, int8 none = {0},
     int64[2] rows = {36, 48}> {
        a = QuantizeLinear(x, s, z)
        b = QLinearConv<strides = [2, 2], pads = [1, 1, 1, 1]>(a, s, z, stem, ws, none, t, z)
        c = QLinearConv<pads = [1, 1, 1, 1]>(b, s, z, dense, ws, none, t, z)
        d = Reshape(c, rows)
        y = QLinearMatMul(d, s, z, head, ws, none, t, z)
    }"""
    rng = np.random.default_rng(0)
    shapes = {"stem": (48, 3, 3, 3), "dense": (48, 48, 3, 3), "head": (48, 19)}
    return model(text, **{n: rng.integers(-128, 128, s, np.int8) for n, s in shapes.items()})


def halves():
    text = """halves (float16[n] h, float[m] f, double[m] d, float16[5, 32] x)
    => (float[n] wide, float16[m] narrow, float16[m] narrower, float16[5, 9] y) {
        wide = Cast<to = 1>(h)  narrow = Cast<to = 10>(f)  narrower = Cast<to = 10>(d)
        a = MatMul(x, w)  b = Mul(a, a)  y = Tanh(b)
    }"""
    return model(text, w=np.random.default_rng(0).uniform(-0.3, 0.3, (32, 9)).astype("e"))


def casts():
    text = """casts (float[k] x) => (int32[k] small, uint32[k] large, uint64[k] largest) {
        small = Cast<to = 6>(x)  a = Mul(x, x)  large = Cast<to = 12>(a)
        b = Mul(a, a)  largest = Cast<to = 13>(b)
    }"""
    return model(text)


def feed(length):
    rng = np.random.default_rng(length)
    ids = rng.integers(0, 50, (2, length))
    every_half = np.arange(2**16, dtype=np.uint16).view("e")
    ordered = np.append(every_half[:0x7C00].astype("d"), 2**16)
    ties = (ordered[1:] + ordered[:-1]) / 2
    ends = [0, 1e-30, 1e30, np.inf, np.nan]

    def around_ties(dtype):
        near = [np.nextafter(ties.astype(dtype), np.dtype(dtype).type(to)) for to in (0, np.inf)]
        values = np.concatenate([ties, *near, ends]).astype(dtype)
        return np.concatenate([values, -values])

    return {
        "cnn/x": rng.standard_normal((2, 3, 48, 48), "f"),
        "layer/ids": ids,
        "layer/mask": (ids % 4 > 0).astype(np.int64),
        "quantized/x": rng.standard_normal((1, 3, 12, 12), "f"),
        "casts/x": np.float32([0, 0.5, -0.5, 1.5, -1.5, 2.999, -2.999, 127.9, 6e4, -6e4, 65535.5]),
        "halves/h": every_half,
        "halves/f": around_ties("f"),
        "halves/d": around_ties("d"),
        "halves/x": rng.standard_normal((5, 32)).astype("e"),
    }


NETWORKS = cnn, transformer_layer, quantized_cnn, halves, casts
SAMPLES = {
    "aarch64-dotprod": (transformer_layer, quantized_cnn),
    "riscv64-v": (cnn, halves, casts),
    "armv7-ohos": (cnn, quantized_cnn, halves),
    "x86-64": (cnn, quantized_cnn),
}


def merged(parts):
    """All in one model, so that each target needs one library."""
    whole, *others = (onnx.compose.add_prefix(part, f"{part.graph.name}/") for part in parts)
    for other in others:
        whole.graph.MergeFrom(other.graph)
    return whole


@pytest.mark.slow
@pytest.mark.parametrize("target", PROCESSORS if EVERYTHING else SAMPLES)
def test_networks(target, tmp_path, monkeypatch):
    require_qemu(target, monkeypatch)
    source = merged(make() for make in (NETWORKS if EVERYTHING else SAMPLES[target]))
    path = nnkiln.compile(source, tmp_path / "m.so", target=target)
    references = (
        [nnkiln.load(nnkiln.compile(source, tmp_path / "host.so")).run] if EVERYTHING else []
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(source.SerializeToString(), options)
    references.append(partial(session.run, None))
    names = [output.name for output in source.graph.output]
    for processor, length in product(PROCESSORS[target], (1, 21, 64) if EVERYTHING else (21,)):
        arrays = feed(length)
        inputs = {tensor.name: arrays[tensor.name] for tensor in source.graph.input}
        outputs = emulate(path, inputs, processor)
        for reference in references:
            for name, found, wanted in zip(names, outputs, reference(inputs), strict=True):
                if name == "halves/narrower":  # ONNX Runtime may round twice, through float32
                    with np.errstate(over="ignore"):
                        wanted = inputs["halves/d"].astype("e")
                assert name != "quantized/y" or len(np.unique(wanted)) > 100, "it saturates"
                limit = TOLERANCES[name] * np.abs(wanted).max() if name in TOLERANCES else 0
                np.testing.assert_allclose(found, wanted, 0, limit, err_msg=name, strict=True)
