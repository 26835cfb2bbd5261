"""32-bit addresses, Android's toolchain, and cores of two sizes."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import ziglang

import nnkiln
from nnkiln.runtime.errors import ReturnCode
from nnkiln.targets.catalog import resolve
from nnkiln.targets.host import biggest_core
from nnkiln.toolchain.linker import RUNTIME_SOURCES
from small_models import model

from .emulated import emulate, require_qemu

RELU = model("m (float[4] x) => (float[4] y) { y = Relu(x) }")


def test_any_processor_pairs_with_a_platform():
    phone, board = resolve("aarch64-dotprod-android"), resolve("aarch64-dotprod")
    assert phone.features == board.features and phone.triple == "aarch64-linux-android"
    with pytest.raises(nnkiln.Error, match="no target 'riscv64-v-ohos'"):
        resolve("riscv64-v-ohos")


@pytest.mark.slow
def test_what_is_too_large_for_32_bits_is_an_error(tmp_path, monkeypatch):
    require_qemu("armv7", monkeypatch)
    text = """m (float[n, 0] empty, float[m] x, int64[1] size)
    => (float[m, m] y, float[k] z, int64[2] s) {
        axes = Constant<value = int64[1] {1}>()  column = Unsqueeze(x, axes)  y = Mul(column, x)
        z = ConstantOfShape(size)  s = Shape(empty)
    }"""
    path = nnkiln.compile(model(text), tmp_path / "m.so", target="armv7")

    def run(n=1, m=2, size=3):
        return emulate(path, [np.ones((n, 0), "f"), np.ones(m, "f"), np.array([size])], "cortex-a7")

    assert [x.shape for x in run()] == [(2, 2), (3,), (2,)]
    # Each of these sizes is small once it is cut to 32 bits.
    for sizes, message in [
        ({"n": 2**32 + 1}, "too large for this processor's 32-bit addresses"),
        ({"m": 2**15}, "cannot allocate 4294967296 bytes"),
        ({"size": 2**32 + 1}, "cannot allocate 171798691"),
    ]:
        with pytest.raises(nnkiln.Error, match=message):
            run(**sizes)
    with pytest.raises(nnkiln.Error, match="too large for the 32-bit addresses of 'armv7'"):
        huge = model("m (float[1073741825] x) => (float[1073741825] y) { y = Relu(x) }")
        nnkiln.compile(huge, tmp_path / "m.so", target="armv7")


@pytest.mark.parametrize(
    ("home", "cc", "message"),
    [
        ("", None, "ANDROID_NDK_HOME is not set"),
        ("/nowhere", None, "/nowhere has no toolchains/llvm"),
        ("", "gcc", "'gcc' builds for .*ANDROID_NDK_HOME"),
    ],
)
def test_android_needs_the_ndk(home, cc, message, tmp_path, monkeypatch):
    monkeypatch.setenv("ANDROID_NDK_HOME", home)
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.compile(RELU, tmp_path / "m.so", target="aarch64-android", cc=cc)


@pytest.mark.slow
def test_the_ndks_clang_is_asked_for_an_android_library(tmp_path, monkeypatch):
    """A script stands in for it. It builds with musl, and claims bionic only if told to."""
    zig, log = Path(ziglang.__file__).with_name("zig"), tmp_path / "log"
    (clang := tmp_path / "toolchains/llvm/prebuilt/linux-x86_64/bin/clang").parent.mkdir(
        parents=True
    )
    clang.write_text(f"""#!{sys.executable}
import os, sys
words = [word for word in sys.argv[1:] if not word.startswith("--target=")]
print(*sys.argv[1:], file=open({str(log)!r}, "a"))
if "-dumpmachine" in words:
    print("aarch64-unknown-linux-android24" if len(sys.argv) > 2 else "x86_64-unknown-linux-gnu")
elif "-dM" in words:
    print(os.environ.get("MACROS"))
else:
    os.execv({str(zig)!r}, ["zig", "cc", "-target", "aarch64-linux-musl", "-rtlib=none", *words])
""")
    clang.chmod(0o755)
    monkeypatch.setenv("ANDROID_NDK_HOME", str(tmp_path))
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(tmp_path / "zig"))
    with pytest.raises(nnkiln.Error, match="does not have Android's C library") as caught:
        nnkiln.compile(RELU, tmp_path / "m.so", target="aarch64-android")
    assert caught.value.code == ReturnCode.UNSUPPORTED
    monkeypatch.setenv("MACROS", "#define __BIONIC__ 1")
    path = nnkiln.compile(RELU, tmp_path / "m.so", target="aarch64-android")
    assert nnkiln.inspect(path, check=True).target == "aarch64-android"
    link = shlex.split(log.read_text().splitlines()[-1])
    assert {"--target=aarch64-linux-android24", "--soname=m.so", "max-page-size=16384"} < {*link}


CLAIMS = """
#include "errors.c"
#include "pool.c"
#include "resource_limits.c"
const kiln_program *kiln_chosen;
static _Atomic int64_t longest, total;
static void work(void *job, int32_t worker, int64_t begin, int64_t end) {
  for (int64_t seen = longest; end - begin > seen; seen = longest)
    atomic_compare_exchange_weak(&longest, &seen, end - begin);
  total += end - begin;
}
int main(void) {
  nnkiln_executor pool;
  kiln_create_pool(2, &pool);
  pool.parallel_for(pool.state, work, NULL, 1600, 1, 2);
  printf("%d %d", (int)longest, (int)total);
}
"""


@pytest.mark.parametrize(("capacities", "longest"), [((1024, 1024), 400), ((300, 1024), 100)])
def test_a_little_core_claims_little_and_is_not_described(capacities, longest, tmp_path):
    cores = [tmp_path / f"cpu{i}" for i in range(2)]
    for core, capacity in zip(cores, capacities, strict=True):
        core.mkdir()
        (core / "cpu_capacity").write_text(f"{capacity}\n")
    assert biggest_core(cores) == cores[capacities.index(1024)]
    command = ["cc", f'-DKILN_CPUS="{tmp_path}"', "-I", RUNTIME_SOURCES, "-pthread", "-xc", "-"]
    subprocess.run([*command, "-o", tmp_path / "main"], input=CLAIMS.encode(), check=True)
    assert subprocess.check_output([tmp_path / "main"], text=True) == f"{longest} 1600"
