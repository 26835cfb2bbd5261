"""`nnkiln.tune`. Libraries are really built and checked, but their timings are made up."""

import os
import signal
import time
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import nnkiln
from nnkiln.compiler.codegen.records import read_records
from nnkiln.runtime.description import read_description
from nnkiln.runtime.trial import Comparison, Executable, Outcome, Trial, run_trial
from nnkiln.toolchain.workers import WorkerFailure, Workers
from nnkiln.tuning.devices import ThisMachine
from nnkiln.tuning.strategy import Strategy

WEIGHT = np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8


def model(rows=48):
    b = nnkiln.Builder()
    b.output(b.matmul(b.matmul(b.input("x", "float32", (rows, 64)), WEIGHT), WEIGHT.T), name="y")
    return b


class Simulated(ThisMachine):
    """The default kernel takes 1 ms, and any other `alone` ms in a trial and `inside` a model."""

    def __init__(self, folder, alone, inside):
        super().__init__()
        self.path, self.alone, self.inside, self.default = folder / "seen.so", alone, inside, None

    def submit(self, trial):
        real = super().submit(replace(trial, seconds=0.001)).result()
        assert real.failure is None
        future = Future()
        future.set_result(
            Outcome(*map(self.samples, (trial.default, trial.incumbent, trial.candidate)))
        )
        return future

    def samples(self, executable):
        self.path.write_bytes(executable.library)
        kernels = [
            step.kernel for step in read_description(self.path).steps[slice(*executable.timed)]
        ]
        self.default = self.default or kernels[0]
        other = self.inside if len(kernels) > 1 else self.alone
        return [[1 if kernel == self.default else other for kernel in kernels]] * 5


@pytest.fixture
def three_trials(monkeypatch):
    """End each search by a count of candidates, not by the clock."""
    propose, left = Strategy.propose, {}

    def few(self, count):
        batch = propose(self, min(count, left.setdefault(self, 3)))
        left[self] -= len(batch)
        return batch

    monkeypatch.setattr(Strategy, "propose", few)


def tuned(folder, alone, inside, rows=48, **options):
    with closing(Simulated(folder, alone, inside)) as devices:
        return nnkiln.tune(model(rows), folder / "r.jsonl", 3000, devices=devices, **options)


def followers(folder, rows=48):
    stages, x = {}, np.random.default_rng(1).standard_normal((48, 64), np.float32)
    options = {"records": folder / "r.jsonl", "progress": lambda s, *n: stages.update({s: n})}
    with nnkiln.load(nnkiln.compile(model(rows), folder / "m.so", **options)) as net:
        expected = x.astype(np.float64) @ WEIGHT @ WEIGHT.T
        np.testing.assert_allclose(net.run([x])[0], expected, atol=2e-5)
    return stages["records"][0]


def test_a_gain_is_kept_and_the_next_run_resumes(tmp_path, three_trials):
    reports = []
    report = tuned(tmp_path, 0.5, 0.8, progress=reports.append)
    (kernel,) = report.kernels
    assert (kernel.count, kernel.trials, kernel.speedup) == (2, 3, pytest.approx(2))
    assert report.race.is_gain and report.race.speedup == pytest.approx(1.25)
    assert [report.history[i].latency_ms for i in (0, -1)] == pytest.approx([2, 1])
    stages = list(dict.fromkeys(report.stage for report in reports))
    assert stages == ["compiling", "profiling", "searching", "racing", "done"]
    assert followers(tmp_path) == followers(tmp_path, "n") == 2

    again = tuned(tmp_path, 0.5, 0.8)
    assert again.resumed_trials == 3 and again.kernels[0].choices == kernel.choices
    tried = [frozenset(record.choices.items()) for record in read_records(tmp_path / "r.jsonl")]
    assert len(set(tried)) == len(tried) > 3


@pytest.mark.parametrize(("inside", "verdict"), [(1.2, "withdrawn"), (0.999, "unproven")])
def test_what_wins_only_alone_is_not_compiled_in(tmp_path, three_trials, inside, verdict):
    report = tuned(tmp_path, 0.5, inside)
    assert (report.withdrawn, report.race.is_gain, report.kernels[0].speedup) == (1, False, 1)
    assert report.verdict.startswith("Nothing was gained")
    assert read_records(tmp_path / "r.jsonl")[-1].verdict == verdict
    assert followers(tmp_path) == 0


def test_dynamic_extents_are_tuned_at_the_named_shapes(tmp_path, three_trials):
    report = tuned(tmp_path, 0.5, 0.5, "n", at={"x": (20, 64)}, threads=3)
    assert (report.input_shapes, report.kernels[0].shape) == ({"x": (20, 64)}, (20, 64))
    assert {record.threads for record in read_records(tmp_path / "r.jsonl")} == {3}
    assert followers(tmp_path, "n") == 2


def test_a_bad_start_is_left_and_never_compiled_in(tmp_path, three_trials):
    report = tuned(tmp_path, 4, 4, start={"unroll": 1})
    assert max(point.latency_ms for point in report.history) == pytest.approx(8)
    assert (report.estimated_ms, report.kernels[0].choices) == (pytest.approx(2), {})
    assert followers(tmp_path) == 0


def test_an_interrupted_run_has_written_each_trial(tmp_path):
    def interrupt(report):
        if report.trials == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tuned(tmp_path, 2, 2, progress=interrupt)
    assert len(read_records(tmp_path / "r.jsonl")) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": 0}, "seconds is 0"),
        ({"seconds": float("nan")}, "seconds is nan"),
        ({"threads": 0}, "threads is 0"),
        ({"at": {"z": (1, 64)}}, 'no input "z"'),
        ({"records": "model.onnx"}, "not a file of records"),
        ({"records": "no/folder.jsonl"}, "cannot write the records"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(b"\x08\x09\x12\x00")
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.tune(model(), **{"records": "r.jsonl", **options})
    assert (tmp_path / "model.onnx").read_bytes() == b"\x08\x09\x12\x00"


def test_a_trial_refuses_a_wrong_candidate_and_times_a_right_one(tmp_path):
    b = nnkiln.Builder()
    b.output(
        b.matmul(b.input("x", "float32", (8, 64)), b.input("w", "float32", (64, 64))), name="y"
    )
    default = Executable(nnkiln.compile(b, tmp_path / "m.so").read_bytes(), {"w": WEIGHT})

    def outcome(weight):
        candidate = replace(default, weights={"w": weight})
        inputs = {"x": np.ones((8, 64), np.float32)}
        return run_trial(Trial(default, default, candidate, inputs, 1, 0.001, 60, 1 << 20))

    for error in 0.01, np.nan:
        wrong = WEIGHT.copy()
        wrong[5, 7] += error
        assert outcome(wrong).failure == "its output differs from the default's"
    right = outcome(WEIGHT)
    assert right.failure is None and len(right.incumbent) == len(right.candidate) > 0


def test_a_lead_counts_only_beyond_the_noise():
    generator = np.random.default_rng(0)
    drift = generator.uniform(1, 2, (20, 1))
    steady, noisy = (drift / 1.05 * generator.lognormal(0, s, (20, 1)) for s in (0.01, 0.5))
    assert Comparison.of(drift, steady).is_gain and Comparison.of(steady, drift).is_loss
    assert not Comparison.of(drift, noisy).is_gain
    assert not Comparison.of(drift, drift / 1.005).is_gain


def test_a_crash_or_a_hang_costs_one_call():
    def work(request):
        if request == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if request == "hang":
            time.sleep(600)
        return 1 / request

    with closing(Workers(work, 2)) as workers:
        results = dict(workers.each(["crash", 0, 2], 60))
        results |= workers.each(["hang"], 0.1)
        results |= workers.each([4, 8], 60)
    assert results == {
        "crash": WorkerFailure("its process died (Killed)"),
        "hang": WorkerFailure("it did not end within 0.1 s"),
        0: WorkerFailure("division by zero"),
        2: 0.5,
        4: 0.25,
        8: 0.125,
    }
