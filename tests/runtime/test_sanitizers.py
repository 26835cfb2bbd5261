"""The C runtime under AddressSanitizer, UBSan and ThreadSanitizer. Kernels are not instrumented."""

import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import nnkiln
from gpu.cuda_scenarios import SCALE
from gpu.mock_library import write
from nnkiln.compiler import driver
from nnkiln.compiler.link.library import write_model_files
from nnkiln.ir.symbolic import symbol
from nnkiln.runtime.description import read_description
from nnkiln.runtime.drivers import accelerators
from nnkiln.toolchain.linker import RUNTIME_SOURCES
from small_models import decoder, model

from .programs import layer

HERE = Path(__file__).parent
SIZES = (3, 0, 700, 1, 41)


@pytest.fixture(params=["address,undefined", "thread"])
def options(request):
    return [f"-fsanitize={request.param}", "-fno-sanitize-recover=all", "-g", "-I", RUNTIME_SOURCES]


def run(program):
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    command = ["setarch", os.uname().machine, "-R", program]
    environment = {**os.environ, "LD_LIBRARY_PATH": str(program.parent)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert not (done.returncode or done.stderr), done.stderr
    return done.stdout


@pytest.fixture
def with_faults(cc, options, tmp_path):
    """Takes what writes a library with a given C compiler, and returns what a program prints."""

    def call(write_with, *program):
        faults, library = tmp_path / "faults.so", tmp_path / "model.so"
        cc(*options, "-shared", "-fPIC", HERE / "faults.c", "-o", faults)
        wrapped = [f"-Wl,--wrap={name}" for name in ("calloc", "posix_memalign", "mmap")]
        wrapped += ["-Wl,--wrap=pthread_create,--no-as-needed", faults]
        write_with(library, shlex.join(map(str, ["cc", *options, *wrapped])))
        cc(*options, *program, library, faults, "-pthread", "-o", tmp_path / "main")
        return run(tmp_path / "main")

    return call


@pytest.fixture
def strain(with_faults):
    """The same for strain.c, whose outputs it returns."""

    def call(write_with, sizes=SIZES):
        listed = f"-DSIZE_LIST={','.join(map(str, sizes))}"
        printed = with_faults(write_with, listed, HERE / "strain.c")
        return [bytes.fromhex(line) for line in printed.splitlines()]

    return call


def counting(*shape, dtype="float32"):
    return (np.arange(np.prod(shape)) % 5).astype(dtype).reshape(shape)


def test_every_call_and_refusal(cc, options, baseline, tmp_path):
    generated = write_model_files(layer(), baseline, "nnkiln_model_layer", tmp_path)
    sources = [*RUNTIME_SOURCES.glob("*.c"), HERE / "kernels.c", HERE / "life_cycle.c"]
    cc(*options, *sources, *generated, "-lm", "-pthread", "-o", tmp_path / "main")
    run(tmp_path / "main")


@pytest.mark.slow
def test_loops_guards_and_shapes_from_data(strain):
    text = """g (float[n, 16] x, int64[n] ids) => (float[n, 16] y, int64[1, k] at, float[3, n] all)
    <int64 iterations = {3}, bool go = {1}, float zero = {0}, int64[1] last = {1}> {
        rows = Gather(table, ids)
        y, all = Loop(iterations, go, rows) <body = b (int64 i, bool c, float[n, 16] v)
                                        => (bool d, float[n, 16] u, float[n] top) {
            d = Identity(c)  p = MatMul(x, w)  u = Add(v, p)  top = ReduceSum<keepdims = 0>(u, last)
        }>
        at = NonZero(ids)
    }"""
    table, w = counting(5, 16) - 1, counting(16, 16)
    source = model(text, table=table, w=w)
    found = strain(lambda path, cc: nnkiln.compile(source, path, cc=cc))
    expected = []
    for n in SIZES:
        ids = counting(n, dtype="int64")
        rows = np.stack([table[ids] + i * (counting(n, 16) @ w) for i in (1, 2, 3)])
        expected += [rows[-1], np.flatnonzero(ids), rows.sum(2)]
    assert found == [array.tobytes() for array in expected]


@pytest.mark.parametrize(
    ("options", "in_place"),
    [
        ("address,undefined", True),
        pytest.param("address,undefined", False, marks=pytest.mark.slow),
        pytest.param("thread", True, marks=pytest.mark.slow),
        pytest.param("thread", False, marks=pytest.mark.slow),
    ],
    indirect=["options"],
)
@pytest.mark.slow
def test_sessions_of_4096_steps(with_faults, in_place, monkeypatch, tmp_path):
    source, count = decoder(positions=4096, width=136), 4096
    if not in_place:
        monkeypatch.setattr(driver, "grow_caches_in_place", lambda graph, *_: graph)
    printed = with_faults(
        lambda path, cc: nnkiln.compile(source, path, state="auto", cc=cc), HERE / "sessions.c"
    )
    assert {x.in_place for x in read_description(tmp_path / "model.so").states} == {in_place}
    allocations, failures, *logits = printed.split()
    # A cache of 2.1 MiB is mapped at 1, 2 and 4 MiB, and a plain one has two buffers.
    caches = 2 * 3 * (1 if in_place else 2)
    arena = 4  # at most: at 256 KiB, and at 2, 4 and 8 MiB
    assert caches < int(allocations) == int(failures) <= caches + arena

    at, empty = np.arange(count)[None], np.zeros((1, 1, 0, 136), "f")
    peer = onnxruntime.InferenceSession(source.SerializeToString())
    feed = [at * 7 % 128, np.ones_like(at), at, empty, empty]
    names = [x.name for x in peer.get_inputs()]
    (expected,) = peer.run(["logits"], dict(zip(names, feed, strict=True)))
    np.testing.assert_allclose(list(map(float, logits)), expected[0, -1], atol=1e-4)


@pytest.mark.slow
def test_the_cuda_launcher(strain, cc, options, tmp_path, monkeypatch):
    monkeypatch.setenv("MOCK_DEVICES", "90")
    mock = HERE.parent / "gpu" / "mock_cuda.c"
    cc(*options, "-shared", "-fPIC", "-w", mock, "-o", tmp_path / "libcuda.so.1")
    sizes = [n or 2 for n in SIZES]  # the mock's guard has a block for each row
    found = strain(lambda path, cc: write(path, symbol("rows"), cc), sizes)
    for n, result in zip(sizes, found, strict=True):
        x = counting(n, 4)
        np.testing.assert_array_equal(np.frombuffer(result, "f"), (x * SCALE + x).ravel())


@pytest.mark.skipif(not os.environ.get("NNKILN_TEST_ALL_CASES"), reason="in `make test-opencl`")
def test_the_opencl_launcher(strain, tmp_path, monkeypatch):
    (tmp_path / "theirs").write_text("leak:libpocl\nleak:libLLVM\nleak:libclang\n")
    monkeypatch.setenv("LSAN_OPTIONS", f"suppressions={tmp_path / 'theirs'}:print_suppressions=0")
    # The leak check crashes on the thread-local storage of a driver that is loaded late.
    monkeypatch.setenv("ASAN_OPTIONS", "intercept_tls_get_addr=0")
    if not any(device.api == "opencl" for device in accelerators()):
        pytest.skip("no OpenCL device: apt install pocl-opencl-icd")
    text = """g (float[n, 4] x, int64[n] ids) => (float[n, 4] y) {
        rows = Gather(table, ids)  p = MatMul(x, w)  y = Add(rows, p)
    }"""
    table, w = counting(5, 4) - 1, counting(4, 4)
    source = model(text, table=table, w=w)
    found = strain(lambda path, cc: nnkiln.compile(source, path, target="opencl", cc=cc))
    expected = [table[counting(n, dtype="int64")] + counting(n, 4) @ w for n in SIZES]
    assert found == [array.tobytes() for array in expected]
