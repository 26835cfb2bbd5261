"""The search for a mix of precisions. Times are made up, so that no test depends on the clock."""

import json

import numpy as np
import onnxruntime
import pytest

import nnkiln
from nnkiln.compiler.codegen.records import read_records
from nnkiln.tuning import mix, tuner
from nnkiln.tuning.plot import save_plot
from precision_models import error
from small_models import model

pytestmark = pytest.mark.filterwarnings("error")


def two_layers(seed=0):
    """The second layer takes a difference of nearly equal terms, which magnifies its rounding."""
    text = """g (float[n, 96] x) => (float[n, 64] y) {
        a = MatMul(x, w1)  b = Relu(a)  c = Concat<axis = 1>(b, b)  y = MatMul(c, w2)
    }"""
    large, small = np.random.default_rng(seed).standard_normal((2, 80, 64), "f")
    return model(text, w1=(96, 80), w2=np.concatenate([100 * large + small, -100 * large]))


def feeds(count, seed=0):
    return [{"x": x} for x in np.random.default_rng(seed).standard_normal((count, 30, 96), "f")]


@pytest.fixture(autouse=True)
def made_up_times(monkeypatch):
    def times(net, feed, warm=False):
        names = [step.schedule for step in net.description.steps]
        return [0.01 if "matmul" not in x else 0.3 if "int8" in x else 1.0 for x in names]

    monkeypatch.setattr(mix, "_step_times", times)
    monkeypatch.setattr(mix, "PRECISIONS", ["int8"])
    monkeypatch.setattr(tuner.Search, "run", lambda *arguments: None)


def test_the_layer_that_needs_its_bits_keeps_them(tmp_path):
    records, library = tmp_path / "records.jsonl", tmp_path / "m.so"
    report = nnkiln.tune(two_layers(), records, 5, calibration=iter(feeds(6)), tolerance=0.05)
    assert [layer.precision for layer in report.mix.layers] == ["int8", "float32"]
    assert report.mix.layers[1].trials["int8"].error > 0.2
    assert (report.mix.searched_feeds, report.mix.held_out_feeds) == (4, 2)
    assert "With 1 of 2 layers narrowed" in report.verdict
    save_plot(report, tmp_path / "mix.svg")
    assert "(chosen)" in (tmp_path / "mix.svg").read_text()

    nnkiln.compile(two_layers(), library, precision="mixed", records=records, shapes=(30, 96))
    session, (feed,) = onnxruntime.InferenceSession(two_layers().SerializeToString()), feeds(1, 7)
    assert 1e-3 < error(nnkiln.load(library).run(feed), session.run(None, feed)) < 0.05
    assert read_records(records) == []  # the mix is no kernel's record, and no bad line
    nnkiln.compile(two_layers(), library, records=records)
    assert error(nnkiln.load(library).run(feed), session.run(None, feed)) < 1e-3

    with pytest.raises(nnkiln.Error, match="only the mix of another model"):
        nnkiln.compile(two_layers(seed=1), library, precision="mixed", records=records)
    with pytest.raises(nnkiln.Error, match="not 'aarch64'"):
        nnkiln.compile(two_layers(), library, precision="mixed", records=records, target="aarch64")
    entry = json.loads(records.read_text())
    next(iter(entry["layers"].values()))["limit"] = 300
    records.write_text(json.dumps(entry))
    with pytest.raises(nnkiln.Error, match=r'precision of node "a" .* is damaged'):
        nnkiln.compile(two_layers(), library, precision="mixed", records=records)


def test_a_tolerance_that_nothing_meets_gives_float32(tmp_path):
    records = tmp_path / "records.jsonl"
    report = nnkiln.tune(two_layers(), records, 5, calibration=feeds(2), tolerance=1e-7)
    assert "the model stays in float32" in report.verdict
    path = nnkiln.compile(two_layers(), tmp_path / "m.so", precision="mixed", records=records)
    assert not any("int" in step.schedule for step in nnkiln.load(path).description.steps)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 0.1}, "a tolerance needs calibration"),
        ({"calibration": feeds(2)}, "also give a tolerance"),
        ({"calibration": feeds(2), "tolerance": -1}, "finite number from 0 up"),
        ({"calibration": feeds(1), "tolerance": 0.1}, "one feed; give more"),
        ({"calibration": [], "tolerance": 0.1}, "is empty"),
        ({"calibration": feeds(2), "tolerance": 0.1, "target": "riscv64-v"}, "cannot run"),
    ],
)
def test_bad_options(options, message, tmp_path):
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.tune(two_layers(), tmp_path / "records.jsonl", **options)
