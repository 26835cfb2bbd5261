"""Each pass has a time, a dump, and its name in an error."""

import gc
import json

import onnx
import pytest
from typer.testing import CliRunner

import nnkiln
from nnkiln.cli.app import app
from nnkiln.compiler.ops import elementwise
from nnkiln.compiler.passes.pipeline import PASSES
from nnkiln.ir.graph import Tensor
from nnkiln.runtime.errors import InternalError
from nnkiln.runtime.garbage import YOUNG_OBJECTS
from small_models import mlp, model

STAGES = ["import", "simplify", "formats", "fuse", "kernels", "weights", "link"]


def test_timings_cover_every_stage_and_pass(tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx")
    words = ["compile", str(tmp_path / "m.onnx"), "-o", str(tmp_path / "m.so"), "--timings"]
    result = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)
    timings, passes = result["timings"], [f"simplify/{name}" for name in PASSES]
    assert list(timings) == ["start-up", *STAGES[:2], *passes, *STAGES[2:]]
    assert 0 < sum(timings[name] for name in passes) <= timings["simplify"]
    assert sum(timings[name] for name in STAGES) <= result["seconds"]
    printed = CliRunner().invoke(app, words).stdout
    assert all(name in printed for name in timings)


def test_a_dump_shows_what_each_pass_did(tmp_path):
    source = model("g (float[4] x) => (float[4] y) { s = Exp(w)  y = Add(x, s) }", w=(4,))
    nnkiln.compile(source, tmp_path / "m.so", dump=tmp_path)
    dumps = {path.stem[5:]: path.read_text() for path in sorted(tmp_path.glob("2-[0-9]*"))}
    assert list(dumps) == list(PASSES)
    assert "exp(" in dumps["simplify-bodies"] and "exp(" not in dumps["fold-constants"]


def test_a_failure_names_its_pass(tmp_path, monkeypatch):
    monkeypatch.setitem(PASSES, "merge-qkv", lambda graph: 1 / 0)
    with pytest.raises(InternalError, match="failed to run the pass merge-qkv: ZeroDivisionError"):
        nnkiln.compile(mlp(), tmp_path / "m.so")


def test_a_node_needs_a_builder():
    with pytest.raises(LookupError, match="graph builder"):
        elementwise.relu(Tensor("float32", (4,)))


@pytest.mark.parametrize("own", [0, 900])
def test_a_compile_leaves_the_collector_as_it_was(tmp_path, own):
    before, seen = gc.get_threshold(), set()
    gc.set_threshold(own, 7, 8)
    try:
        nnkiln.compile(mlp(), tmp_path / "m.so", progress=lambda *_: seen.add(gc.get_threshold()))
        assert gc.get_threshold() == (own, 7, 8)
    finally:
        gc.set_threshold(*before)
    assert seen == {(own and YOUNG_OBJECTS, 7, 8)}
