import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.compiler.codegen.records import target_key
from nnkiln.runtime.description import read_description
from nnkiln.targets.catalog import resolve
from nnkiln.tuning.plot import draw
from nnkiln.tuning.report import Point, Race, Report

from .networks import perceptron_answer

ONE_REGISTER = f"1x{resolve('host').vector_bytes // 4}"


def write_record():
    """Ask for a tile that no default would be, for the perceptron's three layers."""
    record = {
        "version": 1,
        "problem": "dot(float32[~1,8], constant float32[8,8]) relu -> float32[~1,8]",
        "target": target_key(resolve("host")),
        "threads": 1,
        "choices": {"tile": ONE_REGISTER},
        "changed": ["tile"],
        "verdict": "won",
        "speedup": 1.5,
        "time": 1,
    }
    Path("records.jsonl").write_text(json.dumps(record) + '\n{"torn\n')


def test_tune_reports_and_plots(command, model):
    options = ["--seconds", "0.1", "--threads", "1", "--at", "x=24x8", "--plot", "run.svg"]
    report = json.loads(command("tune", model, "--records", "r.jsonl", *options, "--json").stdout)
    assert (report["stage"], report["threads"]) == ("done", 1) and report["race"]["tuned_ms"] > 0
    assert report["input_shapes"] == {"x": [24, 8]}
    assert [(k["count"], k["shape"]) for k in report["kernels"]] == [(3, [24, 8])]
    assert "<svg" in Path("run.svg").read_text()
    assert "0 of 3 kernels" in command("compile", model, "--records", "r.jsonl").stdout


@pytest.mark.slow
def test_a_terminal_gets_a_live_table_and_ctrl_c_keeps_the_records(model, tmp_path):
    screen, terminal = pty.openpty()
    records = tmp_path / "r.jsonl"
    command = [sys.executable, "-m", "nnkiln.cli", "tune", model, "--records", records]
    process = subprocess.Popen(
        [*command, "--at", "x=24x8", "--threads", "1", "--seconds", "100"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        text=True,
    )
    os.close(terminal)
    shown = b""
    with os.fdopen(screen, "rb", buffering=0) as display:
        while b": 2 trials" not in shown:
            shown += display.read(4096)
        os.killpg(process.pid, signal.SIGINT)
        with pytest.raises(OSError):  # once every process has let go of the terminal
            while True:
                shown += display.read(4096)
    printed = process.communicate(timeout=120)[0]
    assert process.returncode == 130 and "Stopped early" in printed
    assert re.search(rb"searching, \d+ of 100 s", shown) and b"Traceback" not in shown
    assert b"[24, 8]" in shown and "[24, 8]" in printed
    assert len([json.loads(line) for line in records.read_text().splitlines()]) >= 2


def test_compile_says_how_many_kernels_used_a_record_and_warns(command, model):
    write_record()
    result = command("compile", model, "-o", "m.so", "--records", "records.jsonl")
    assert "3 of 3 kernels used a tuning record" in result.stdout
    assert result.stderr.startswith("warning: records.jsonl: skipped line 2: torn, or not JSON;")
    assert all(f" {ONE_REGISTER}" in step.schedule for step in read_description("m.so").steps)
    x = np.ones((5, 8), np.float32)
    np.testing.assert_allclose(nnkiln.load("m.so").run([x])[0], perceptron_answer(x), atol=1e-4)
    result = command("compile", model, "--records", "records.jsonl", "--threads", "7", "--json")
    assert json.loads(result.stdout)["tuned_kernels"] == 0 and "threads=1, not 7" in result.stderr


def test_the_other_commands_compile_with_records(command, model, library):
    write_record()
    records = ["--records", "records.jsonl"]
    profile = json.loads(command("profile", model, *records, "--seconds", "0.01", "--json").stdout)
    assert all(f" {ONE_REGISTER}" in kernel["schedule"] for kernel in profile["kernels"])
    assert "skipped line 2" in command("verify", model, *records).stderr
    assert "skipped line 2" in command("bench", model, *records, "--seconds", "0.01").stderr
    assert "is already compiled" in command("bench", library, *records, status=1).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--plot run.txt", "end its name with .png"),
        ("--plot missing/run.png", "cannot write missing/run.png"),
        ("--plot r.jsonl", "one of the files to read"),
        ("--seconds inf", "give a finite number"),
        ("--target abacus", "there is no target"),
    ],
)
def test_tune_refuses_before_it_spends_its_budget(command, model, options, message):
    result = command("tune", model, "--records", "r.jsonl", *options.split(), status=1)
    assert message in result.stderr and not Path("r.jsonl").exists()


def test_the_plot_shows_the_history_and_the_race_on_one_scale():
    history = (Point(2, 0, 10.0), Point(5, 9, 9.0))
    race = Race(untuned_ms=20.0, tuned_ms=16.0, speedup=1.25, noise=0.01, is_gain=True)
    report = Report("done", "$r^$", "host", 1, {}, 9, 8, 12, 0, 0, 10.0, 9.0, (), history, race, 0)
    figure = draw(report)
    figure.draw_without_rendering()
    untuned, estimate, raced = figure.axes[0].lines[:3]
    assert set(untuned.get_ydata()) == {10}
    assert estimate.get_xydata().tolist() == [[2, 10], [5, 9], [8, 9]]
    assert raced.get_xydata().tolist() == [[8, 8]]
