"""A failure in TVM or a tool is called our bug, and the process around the compiler is unharmed."""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import tvm

import nnkiln
from nnkiln.compiler import build, driver
from nnkiln.compiler.codegen import kernels
from nnkiln.compiler.link import library
from nnkiln.compiler.program import builder
from nnkiln.ir.symbolic import Expr
from nnkiln.nnrt import ReturnCode
from nnkiln.runtime.errors import InternalError
from nnkiln.toolchain import forking, linker, workers
from nnkiln.toolchain.process import run_tool
from small_models import model

from .building import WAIT, Child, assert_scales, processes, scaling, script, site, unseen

__all__ = ["site"]

BROKEN_CC = "case $1 in -[d-]*) uname -m;; *) echo broken >&2; exit 3;; esac"


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


def dying(number):
    def die(*arguments):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.write(2, b"LLVM ERROR: Cannot select\n")
        os.kill(os.getpid(), number)

    return die


FAULTS = {
    "ZeroDivisionError": ("schedule", lambda builder: 1 / 0),
    "no such kind": ("generate", lambda *_: tvm.target.Target({"kind": "no such kind"})),
    "(Aborted)\nLLVM ERROR: Cannot select": ("generate", dying(signal.SIGABRT)),
    "Segmentation fault": ("generate", dying(signal.SIGSEGV)),
    "Killed": ("generate", dying(signal.SIGKILL)),
}


@pytest.mark.parametrize("text", FAULTS)
def test_a_kernel_that_cannot_be_built(site, monkeypatch, text):
    folded = model(
        "g (float[4] x) => (float[4] y) { folded = Mul(w, factor)  y = Add(x, folded) }",
        w=(4,),
        factor=np.float32(unseen()),
    )
    monkeypatch.setattr(kernels, *FAULTS[text])
    monkeypatch.setattr(workers, "_FORK_TIMEOUT_SECONDS", WAIT)  # never in this process
    for source, node in (scaling(name="scaled"), "scaled"), (folded, "folded"):
        with pytest.raises(InternalError, match=f"the kernel [0-9a-f]+ .*{node}.*Mul") as caught:
            nnkiln.compile(source, site.library)
        assert text in str(caught.value) and "a bug in nnkiln" in str(caught.value)
        assert text.split("\n")[-1] in str(caught.value.__cause__) or "died" in str(caught.value)
    site.assert_untouched()


def test_a_kernel_that_cannot_be_linked(site, monkeypatch):
    generate, libraries = kernels.generate, linker._libraries
    monkeypatch.setattr(
        kernels, "generate", lambda f, *a: generate({"other": next(iter(f.values()))}, *a)
    )
    # Without compiler-rt, which takes long to build.
    empty_zip = b"PK\x05\x06" + bytes(18)
    monkeypatch.setattr(linker, "_libraries", lambda *a: libraries(*a) if a[2] else empty_zip)
    with pytest.raises(InternalError, match=r"(?s)undefined.*The kernel \w+ is for .*scaled"):
        nnkiln.compile(scaling(name="scaled"), site.library)
    site.assert_untouched()


def test_a_kernel_that_cuda_refuses(site, monkeypatch):
    if not shutil.which("nvcc"):
        pytest.importorskip("nvidia")
    generate = kernels.gpu_source.generate
    monkeypatch.setattr(
        kernels.gpu_source, "generate", lambda *a: generate(*a).replace(") {\n", ") {\n oops;", 1)
    )
    with pytest.raises(InternalError, match=r"(?s)oops.*The kernel \w+ is for .*scaled"):
        nnkiln.compile(scaling(name="scaled"), site.library, target="cuda")


@pytest.mark.parametrize(
    ("owner", "name", "stage"),
    [
        (driver, "read_graph", "import the model"),
        (driver, "simplify", "simplify the graph"),
        (build, "lower", "fuse the graph"),
        (builder.Lowered, "programs", "pack the weights"),
        (library, "entry_source", "link the library"),
        (kernels, "schedule", "build the kernel"),
    ],
)
def test_a_fault_in_any_stage(site, monkeypatch, owner, name, stage):
    monkeypatch.setattr(owner, name, raising(KeyError("oops")))
    with pytest.raises(InternalError, match=f"failed to {stage}.*: KeyError: 'oops'") as caught:
        nnkiln.compile(scaling(), site.library)
    assert "oops" in str(caught.value.__cause__)
    monkeypatch.setattr(owner, name, raising(MemoryError()))
    with pytest.raises(nnkiln.Error, match=f"cannot {stage}.*not enough memory") as caught:
        nnkiln.compile(scaling(), site.library)
    assert caught.value.code == ReturnCode.MEMORY_ERROR and "bug" not in str(caught.value)
    site.assert_untouched()


def test_the_users_own_faults_are_not_our_bugs(site, tmp_path):
    def leftovers():
        return processes(1, os.getpid()), sorted(Path("/proc/self/fd").iterdir())

    before, theirs = leftovers(), OSError(5, "theirs")
    for at in ("import", 0, 1), ("kernels", 1, 1), ("link", 0, 1):
        with pytest.raises(OSError) as caught:
            nnkiln.compile(
                scaling(unseen()),
                site.library,
                progress=lambda *r, at=at: r == at and raising(theirs)(),
            )
        assert caught.value is theirs
    cc = script(tmp_path / "cc", BROKEN_CC)
    with pytest.raises(nnkiln.Error, match=r"(?s)ended with status 3.*broken") as caught:
        nnkiln.compile(scaling(), site.library, cc=str(cc))
    assert "bug" not in str(caught.value)
    site.assert_untouched()
    site.assert_compiles(unseen())
    assert all(set(now) <= set(then) for now, then in zip(leftovers(), before, strict=True))


def test_compiling_in_a_daemon_or_where_children_are_ignored(site):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_scales(pool.apply_async(nnkiln.compile, [scaling(5), site.library]).get(WAIT), 5)

    def careless():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.close(0)
        return nnkiln.compile(scaling(6), site.library)

    assert_scales(Child(careless).outcome(), 6)


def reap_all(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


@pytest.mark.parametrize("handler", [signal.SIG_IGN, reap_all])
@pytest.mark.slow
def test_tools_work_and_their_failures_are_seen_where_children_are_reaped(site, tmp_path, handler):
    cc = script(tmp_path / "cc", BROKEN_CC)
    shutil.rmtree(site.cache)  # zig starts helpers of its own to build the runtime

    def careless():
        signal.signal(signal.SIGCHLD, handler)
        with pytest.raises(nnkiln.Error, match=r"(?s)ended with status 3.*broken"):
            nnkiln.compile(scaling(), site.library, cc=str(cc))
        with pytest.raises(FileNotFoundError):
            run_tool([tmp_path / "missing"])
        assert run_tool([script(tmp_path / "dies", "kill -9 $$")]).returncode == -signal.SIGKILL
        return nnkiln.compile(scaling(6), site.library)

    assert_scales(Child(careless).outcome(), 6)


def test_compiling_beside_a_thread_that_multiplies_matrices(site):
    def work():
        is_done, square = threading.Event(), np.ones((400, 400), "f")

        def multiply():
            while not is_done.is_set():
                square @ square

        thread = threading.Thread(target=multiply)
        thread.start()
        seen = [forking.others_are_asleep() for _ in range(20)]
        path = nnkiln.compile(scaling(5), site.library)
        is_done.set()
        thread.join()
        return path, all(seen), forking.others_are_asleep()

    assert Child(work).outcome() == (site.library, False, True)
    assert_scales(site.library, 5)


def test_a_lock_that_another_thread_holds_does_not_stop_a_worker(site, monkeypatch):
    lock = getattr(Expr.symbols, "lock", threading.Lock())  # Python 3.12 has none
    is_held, may_go, fork = threading.Event(), threading.Event(), os.fork

    def hold():
        with lock:
            is_held.set()
            may_go.wait(WAIT)

    def fork_while_held():
        threading.Thread(target=hold).start()
        is_held.wait(WAIT)
        pid = fork()
        may_go.set()
        return pid

    with monkeypatch.context() as patch:
        patch.setattr(os, "fork", fork_while_held)
        patch.setattr(workers, "_is_working", raising(AssertionError("it is stuck")))
        patch.setattr(workers, "_STUCK_SECONDS", WAIT)
        site.assert_compiles(5)
    monkeypatch.setattr(workers, "_STUCK_SECONDS", 0.05)
    monkeypatch.setattr(workers, "_FORK_TIMEOUT_SECONDS", WAIT)
    monkeypatch.setattr(kernels, "schedule", lambda builder: threading.Event().wait())
    with pytest.raises(InternalError, match="its process got stuck"):
        nnkiln.compile(scaling(6), site.library)
