"""State that sessions carry between runs, against ONNX Runtime with the state fed back by hand."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import nnkiln
from nnkiln.compiler.passes.states import usual_pairs
from nnkiln.runtime.errors import ReturnCode
from small_models import model

POSITIONS = 40
# A cache that grows, whose width only a check decides, and a recurrence with an unnamed batch.
STREAM = """g (int64[batch, seq] ids, float[batch, total] mask, float[batch, past, width] past_0,
              float[?, 8] state)
    => (float[batch, 8] y, float[batch, total, 8] present_0, float[batch, 8] stateN,
        float[batch, total, 8] history)
    <int64[1] time = {1}, int64[1] last = {2}, int64 one = {1}> {
    rows = Gather(table, ids)
    old = Shape(past_0)  new = Shape(ids)  first = Gather(old, one)  count = Gather(new, one)
    end = Add(first, count)  at = Range(first, end, one)  where = Gather(positions, at)
    x = Add(rows, where)
    present_0 = Concat<axis = 1>(past_0, x)
    weights = Unsqueeze(mask, last)  history = Mul(present_0, weights)
    pooled = ReduceSum<keepdims = 0>(history, time)
    turned = MatMul(state, w)  mixed = Add(turned, pooled)  stateN = Tanh(mixed)  y = Neg(stateN)
}"""


def stream_model():
    return model(STREAM, table=(20, 8), positions=(POSITIONS, 8), w=(8, 8))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nnkiln.compile(stream_model(), tmp_path_factory.mktemp("state") / "s.so", state="auto")


@pytest.fixture
def net(library):
    with nnkiln.load(library) as loaded:
        yield loaded


def feeds(lengths, batch=2, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"ids": rng.integers(0, 20, (batch, n)), "mask": rng.random((batch, total), "f")}
        for n, total in zip(lengths, np.cumsum(lengths), strict=True)
    ]


def by_hand(source, steps, state, pairs):
    peer = onnxruntime.InferenceSession(source.SerializeToString())
    names = [output.name for output in peer.get_outputs()]
    for feed in steps:
        results = dict(zip(names, peer.run(None, feed | state), strict=True))
        state = {name: results.pop(output) for name, output in pairs.items()}
        yield list(results.values())


def expected(steps):
    batch = len(steps[0]["ids"])
    state = {"past_0": np.zeros((batch, 0, 8), "f"), "state": np.zeros((batch, 8), "f")}
    return list(by_hand(stream_model(), steps, state, {"past_0": "present_0", "state": "stateN"}))


def assert_close(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def test_the_state_is_hidden_and_described(net):
    assert [x.name for x in net.inputs] == ["ids", "mask"]
    assert [x.name for x in net.outputs] == ["y", "history"]
    described = [(x.name, x.output, x.start) for x in net.description.states]
    assert described == [
        ("past_0", "present_0", ("batch", 0, 8)),
        ("state", "stateN", ("batch", 8)),
    ]
    assert net.description.document["options"]["state"] == "auto"
    assert net.extents(feeds([3])[0])["past"] == 0


def test_a_session_continues_and_a_network_does_not(net):
    with net.session() as session:
        for batch in 2, 3, 1:
            steps = feeds([5, 1, 1, 7, 1], batch)
            wanted = expected(steps)
            for feed, results in zip(steps, wanted, strict=True):
                assert_close(session.run(feed), results)
                assert_close(net.run(steps[0]), wanted[0])
            session.reset()
    with pytest.raises(nnkiln.Error, match="the session is closed"):
        session.run(steps[0])


def test_a_session_survives_each_refusal(net):
    steps = feeds([4, 1, 1, 1, 1, 1])
    ids, mask = steps[1]["ids"], np.ones((2, 100), "f")
    session = net.session()
    for feed, results in zip(steps, expected(steps), strict=True):
        assert_close(session.run(feed), results)
        past = feed["mask"].shape[1]
        refused = {
            "out of range.*25": {"ids": ids * 0 + 25, "mask": mask[:, : past + 1]},
            f"out of range.*{POSITIONS}": {"ids": ids.repeat(100 - past, 1), "mask": mask},
            f"has grown to past = {past}": {"ids": ids, "mask": mask[:, : past + 2]},
            f'"past_0" has shape .2, {past}, 8. .* axis 0 is now 1 by "ids"; .* reset': {
                "ids": ids[:1],
                "mask": mask[:1, : past + 1],
            },
            'there is no input "state"': {**feed, "state": mask},
        }
        for message, wrong in refused.items():
            with pytest.raises(nnkiln.Error, match=message):
                session.run(wrong)


def test_sessions_run_at_once_and_outlive_their_network(library):
    streams = [feeds([1 + seed, *[1] * 30], 1 + seed % 2, seed) for seed in range(4)]
    with nnkiln.load(library, threads=2) as net:
        sessions = [net.session() for _ in streams]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda session, steps: list(map(session.run, steps)), sessions, streams)
    for steps, results in zip(streams, found, strict=True):
        for ours, theirs in zip(results, expected(steps), strict=True):
            assert_close(ours, theirs)


def test_a_second_thread_is_refused(net):
    session = net.session()

    class Intruding(dict):
        def keys(self):
            return session.run(feeds([1])[0])

    with pytest.raises(nnkiln.Error, match="another thread") as caught:
        session.run(Intruding())
    assert caught.value.code == ReturnCode.OPERATION_FORBIDDEN


def test_only_a_library_with_state_is_new_to_older_loaders(library):
    script = """if True:
        import sys, nnkiln.runtime.description as d
        d.FORMAT_VERSION = 2
        d.read_description(sys.argv[1])"""
    done = subprocess.run([sys.executable, "-c", script, library], capture_output=True, text=True)
    assert "format version 3, but this nnkiln reads version 2; upgrade" in done.stderr


def test_shapes_that_data_or_the_state_decides(tmp_path):
    """As in Optimum's merged decoders, the encoder's cache comes once, and is empty after that."""
    text = """g (float[n] x, bool use_cache, float[kept] "past_key_values.0.decoder.key",
                 float[frames] "past_key_values.0.encoder.key")
        => (float[?] y, float[?] "present.0.decoder.key", float[?] "present.0.encoder.key",
            float[kept] before) <float zero = {0}> {
        positive = Greater(x, zero)  chosen = Compress(x, positive)
        "present.0.decoder.key" = Concat<axis = 0>("past_key_values.0.decoder.key", chosen)
        before = Neg("past_key_values.0.decoder.key")
        y, "present.0.encoder.key" = If(use_cache) <
            then_branch = a () => (float[?] p, float[?] q) {
                p = Neg("past_key_values.0.encoder.key")  q = Identity(nothing) },
            else_branch = b () => (float[?] r, float[?] s) { r = Neg(x)  s = Identity(x) }>
    }"""
    source = model(text, nothing=np.zeros(0, "f"))
    session = nnkiln.load(nnkiln.compile(source, tmp_path / "m.so", state="auto")).session()
    xs = np.random.default_rng(0).standard_normal((5, 7)).astype("f")
    for step, x in enumerate(xs):
        y, before = session.run([x, np.array(step > 0)])
        np.testing.assert_array_equal(y, -xs[0])
        np.testing.assert_array_equal(before, -xs[:step][xs[:step] > 0])
    with pytest.raises(nnkiln.Error, match="the session needs a reset"):
        session.run([xs[0], np.array(True)], [np.empty(7, "f"), np.empty(1, "f")])


@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("past_key_values.11.key", "present.11.key"),
        ("past_key_values.0.encoder.value", "present.0.encoder.value"),
        ("past_key_values.0.key", "present_key_values.0.key"),
        ("past_0", "present_0"),
        ("past_key_self_3", "present_key_self_3"),
        ("past.0.key", "present.0.key"),
        ("past_conv.2", "present_conv.2"),
        ("state", "stateN"),
        ("in_cache_0", "out_cache_0"),
        ("cached_key_0", "new_cached_key_0"),
        ("cache_last_time", "cache_last_time_next"),
    ],
)
def test_the_usual_names(name, output):
    inputs = ["input_ids", "in_image", "hidden_states", "past_sequence_length", name]
    outputs = ["logits", "out_image", "output_hidden_states", output]
    assert usual_pairs(inputs, outputs) == {name: output}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": "auto"}, 'no input and output have the usual names.*"x", "h", "free"'),
        ({"state": "yes"}, "state is 'yes'; give 'auto'"),
        ({"state": ["h"]}, "give 'auto', or by input the output"),
        ({"state": {"g": "y"}}, 'there is no input "g"; they are "x"'),
        ({"state": {"h": "z"}}, 'there is no output "z"; they are "y"'),
        ({"state": {"h": "y", "x": "y"}}, "give each its own output"),
        ({"state": {"h": "whole"}}, r"float32 \[n, 4\].*int32 \[n, 4\]"),
        ({"state": {"h": "wide"}}, r"\[n, 4\].*\[n, 8\]"),
        ({"state": {"h": "same"}}, r"\[n, 4\].*\[m\]"),
        ({"state": {"free": "same"}}, "extent m on axis 0, which neither grows nor follows"),
        ({"state_dtype": "float16"}, "there is no state"),
        ({"state": {"h": "y"}, "state_dtype": "int8"}, "state_dtype is 'int8'"),
    ],
)
def test_pairs_that_do_not_fit(options, message, tmp_path):
    text = """g (float[n, 4] x, float[n, 4] h, float[m] free)
        => (float[n, 4] y, int32[n, 4] whole, float[n, 8] wide, float[m] same) {
        y = Add(x, h)  whole = Cast<to = 6>(y)  wide = Concat<axis = 1>(x, h)  same = Neg(free)
    }"""
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.compile(model(text), tmp_path / "m.so", **options)
