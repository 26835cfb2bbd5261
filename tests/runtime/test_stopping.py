"""A run that would never end is stopped, and its context still works."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.runtime.errors import ReturnCode
from small_models import endless

FOREVER = [np.array(2**62), np.array(0, "f")]
FIVE = [np.array(5), np.array(0, "f")]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nnkiln.compile(endless(), tmp_path_factory.mktemp("endless") / "endless.so")


@pytest.mark.parametrize("seconds", [0, 0.02, np.float32(0.02)])
def test_a_timeout(library, seconds):
    with nnkiln.load(library) as net, net.session() as session:
        for runner in net, session:
            with pytest.raises(nnkiln.Error, match="did not end within") as caught:
                runner.run(FOREVER, timeout=seconds)
            assert caught.value.code == ReturnCode.TIMEOUT
            assert runner.run([np.array(10**6), FIVE[1]]) == [10**6]
            assert runner.run(FIVE, timeout=float("inf")) == [5]


@pytest.mark.parametrize("seconds", [-1, float("nan"), "1"])
def test_a_bad_timeout(library, seconds):
    with pytest.raises(nnkiln.Error, match="give seconds from 0 up"):
        nnkiln.load(library).run(FIVE, timeout=seconds)


def test_from_c(library, cc, tmp_path):
    source = Path(__file__).with_name("stopping.c")
    cc("-pthread", "-I", library.parent, source, library, "-o", tmp_path / "main")
    subprocess.run([tmp_path / "main"], check=True, timeout=60)


def test_an_asynchronous_run_of_nnrt_frees_its_executor(library):
    executor = nnkiln.nnrt.Executor(nnkiln.nnrt.Compilation.from_library(library))
    with pytest.raises(nnkiln.Error, match="within 20 ms"):
        executor.run_async(FOREVER, timeout_ms=20).result(60)
    assert executor.run_async(FIVE).result(60) == [5]


SIGNALS = """
import signal, sys, threading, nnkiln, numpy as np
net, calls = nnkiln.load(sys.argv[1]), []

def third_time(*_):
    calls.append(1)
    if len(calls) >= 3:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGALRM, third_time)
for _ in range(2):
    calls.clear()
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        net.run([np.array(2**62), np.array(0, "f")])
    except KeyboardInterrupt:
        print(len(calls), *net.run([np.array(5), np.array(0, "f")]))
"""


def test_only_a_signal_whose_handler_raises_ends_a_run(library):
    printed = subprocess.check_output([sys.executable, "-c", SIGNALS, library], timeout=60)
    assert printed.split() == [b"3", b"5.0"] * 2


def test_ctrl_c_on_the_command_line(library, tmp_path):
    np.savez(tmp_path / "in.npz", *FOREVER)
    command = [sys.executable, "-m", "nnkiln.cli", "run", library, "--inputs", tmp_path / "in.npz"]
    listening = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=listening) as process:
        maps, pause = Path(f"/proc/{process.pid}/maps"), threading.Event()
        while process.poll() is None and library.name not in maps.read_text():
            pause.wait(0.02)
        pause.wait(0.2)
        process.send_signal(signal.SIGINT)
        try:
            assert (process.wait(60), process.stderr.read().strip()) == (130, b"")
        finally:
            process.kill()
