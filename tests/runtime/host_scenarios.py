"""What a host program may do to a model. Each runs in a process of its own: NAME FOLDER.

The folder has mlp.so with its weights in mlp.npz, and meeting.so.
"""

import gc
import itertools
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

import nnkiln
from nnkiln.runtime.errors import InternalError

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def check(net, rows, seed=0):
    x = np.random.default_rng(seed).standard_normal((rows, 64), np.float32)
    hidden = np.maximum(x @ WEIGHTS["w1"] + WEIGHTS["b1"], 0) * WEIGHTS["factor"]
    expected = np.tanh(hidden @ WEIGHTS["w2"] + WEIGHTS["b2"])
    np.testing.assert_allclose(net.run([x])[0], expected, rtol=1e-4, atol=1e-5)


def refusal(call):
    try:
        call()
    except InternalError:
        raise
    except nnkiln.Error as error:
        return error
    raise AssertionError("it was not refused")


def workers():
    """Return the state and the context switches of each of the pool's threads."""
    found = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            status = dict(line.split(":", 1) for line in (task / "status").read_text().splitlines())
            if status["Name"].strip() == "nnkiln":
                found.append((status["State"].split()[0], status.get("voluntary_ctxt_switches")))
    return found


def wait_until(condition):
    while not condition():
        time.sleep(0.005)


def holdings():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "threads": len(list(Path("/proc/self/task").iterdir())),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "objects": sys.getallocatedblocks(),
        "bytes": pages * resource.getpagesize(),
    }


def assert_no_leak(before, after, max_bytes):
    # Allocators keep a little. One object, or the smallest block, per iteration would be far more.
    allowed = {"threads": 0, "descriptors": 0, "mappings": 8, "objects": 300, "bytes": max_bytes}
    assert all(after[kind] - before[kind] <= allowed[kind] for kind in allowed), (before, after)


@scenario
def eight_threads_get_right_answers():
    def call(seed):
        for iteration in range(40):
            check(net, (seed * 131 + iteration // 2 * 37) % 600, seed + iteration)

    with nnkiln.load("mlp.so", 3) as net, ThreadPoolExecutor(8) as callers:
        list(callers.map(call, range(8)))


@scenario
def a_run_releases_the_gil():
    """The kernel returns only once a second thread is in it too."""
    arrived = np.array(0)
    with nnkiln.load("meeting.so", 1) as net, ThreadPoolExecutor(2) as callers:
        list(callers.map(lambda _: net.run([], outputs=[arrived]), range(2)))
    assert arrived == 2


@scenario
def models_loaded_at_once_share_workers_that_never_wake_when_idle():
    start = threading.Barrier(6)

    def load(_):
        start.wait()
        return nnkiln.load("mlp.so", 3)

    with ThreadPoolExecutor(6) as loaders:
        nets = list(loaders.map(load, range(6)))
    for net in nets:
        check(net, 500)
    wait_until(lambda: [state for state, _ in workers()] == ["S", "S"])
    time.sleep(0.05)
    asleep = workers()
    time.sleep(0.2)
    assert workers() == asleep and len(asleep) == 2


@scenario
def a_child_forked_in_the_midst_of_runs_can_run_and_load():
    net, stop = nnkiln.load("mlp.so", 2), threading.Event()
    x = np.ones((2000, 64), "f")

    def keep_busy():
        while not stop.is_set():
            net.run([x])

    busy = threading.Thread(target=keep_busy)
    busy.start()
    for _ in range(10):
        if (child := os.fork()) == 0:
            signal.alarm(30)
            check(net, 500)
            net.close()
            check(nnkiln.load("mlp.so", 2), 500)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    stop.set()
    busy.join()
    check(net, 500)


@scenario
def a_hundred_thousand_runs_leak_nothing():
    def runs(count):
        for iteration in range(count):
            net.run(forms[iteration // 8 % len(forms)])
            if iteration % 50 == 0:
                net.run([large])
                refusal(lambda: net.run([large[:, :3]]))

    large = np.ones((400, 64), "f")
    forms = [[large[:1]], {"x": large[:3]}, [large[:4:2]], [large[:0]]]
    with nnkiln.load("mlp.so", 2) as net:
        runs(2000)
        before = holdings()
        runs(100_000)
        assert_no_leak(before, holdings(), max_bytes=400_000)
        check(net, 7)


@scenario
def a_thousand_loads_leak_nothing():
    def cycles(count):
        for _ in range(count):
            with nnkiln.load("mlp.so", 2) as net:
                net.run([x])
        wait_until(lambda: not workers())  # a joined thread stays listed for a moment

    x = np.ones((300, 64), "f")
    cycles(200)
    marks = [holdings()]
    for _ in range(4):
        cycles(250)
        marks.append(holdings())
    # One of Python's tables doubles once, at no fixed time. A leak grows in every quarter.
    growths = sorted(b["bytes"] - a["bytes"] for a, b in itertools.pairwise(marks))
    assert_no_leak(marks[0], marks[-1], max_bytes=150_000 + growths[-1])
    maps = Path("/proc/self/maps").read_text()
    assert "mlp.so" not in maps and "memfd:nnkiln" not in maps
    assert not {"tvm", "onnx", "nnkiln.compiler"} & set(sys.modules)


@scenario
def a_closed_models_file_may_be_written_over():
    path = Path(f"{os.getpid()}.so")
    shutil.copy("mlp.so", path)
    first, second = nnkiln.load(path, 2), nnkiln.load("mlp.so", 2)
    check(first, 500)
    kept = refusal(lambda: first.run([np.ones(3, "f")]))
    first.close()
    path.write_bytes(b"")
    check(second, 500)
    path.write_bytes(Path("meeting.so").read_bytes())
    assert nnkiln.load(path).run([], outputs=[np.array(1)]) == [2] and kept.__traceback__


@scenario
def without_memory_or_threads_a_run_fails_or_goes_on_alone():
    net, x = nnkiln.load("mlp.so", 4), np.zeros((100_000, 64), "f")
    check(net, 1)
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (6 << 20), limits[1]))
    assert refusal(lambda: net.run([x])).code.name == "MEMORY_ERROR"
    alone = net.run([x[:500]])
    assert not workers()
    resource.setrlimit(resource.RLIMIT_AS, limits)
    np.testing.assert_array_equal(net.run([x[:500]]), alone)
    check(net, 500)
    wait_until(workers)


@scenario
def signals_reach_the_hosts_threads_and_a_small_stack_will_do():
    ticks = []
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(0))
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    net, x = nnkiln.load("mlp.so", 2), np.ones((500, 64), "f")
    while len(ticks) < 50:
        check(net, 500)
    signal.setitimer(signal.ITIMER_REAL, 0)
    threading.stack_size(max(64 << 10, os.sysconf("SC_THREAD_STACK_MIN")))
    with ThreadPoolExecutor(1) as small:
        np.testing.assert_array_equal(small.submit(net.run, [x]).result(), net.run([x]))


@scenario
def the_process_may_end_during_a_run():
    net, running = nnkiln.load("mlp.so", 2), threading.Event()

    def forever():
        while net.run([np.ones((5000, 64), "f")]):
            running.set()

    threading.Thread(target=forever, daemon=True).start()
    running.wait()


@scenario
def a_damaged_library_is_refused_or_runs():
    """Only damage to the weights, or to the seal alone, gets as far as dlopen."""
    original, rng, outcomes = Path("mlp.so").read_bytes(), random.Random(8), set()
    path, x = Path(f"{os.getpid()}.so"), np.ones((300, 64), "f")
    for _ in range(int(os.environ.get("NNKILN_MUTANTS", 1500))):
        data = bytearray(original)
        at = rng.choice([rng.randrange(700), rng.randrange(len(data)), -rng.randrange(9, 1800)])
        match rng.randrange(5):
            case 0:
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at : at + 8] = rng.choice([bytes(8), b"\xff" * 8, rng.randbytes(8)])
            case 2:
                data[at:at] = rng.randbytes(rng.choice([1, 8, 64, 4096]))
            case 3:
                del data[at : at + rng.choice([1, 8, 64, 4096])]
            case 4:
                del data[at:]
        path.write_bytes(data)
        try:
            with nnkiln.load(path, 1) as net:
                outcomes.add(net.run([x])[0].shape)
        except nnkiln.Error as error:
            outcomes.add(error.code.name)
    assert {(300, 5), "INVALID_FILE"} <= outcomes <= {(300, 5), "INVALID_FILE", "UNSUPPORTED"}


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    WEIGHTS = dict(np.load("mlp.npz"))
    SCENARIOS[sys.argv[1]]()
