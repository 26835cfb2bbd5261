"""life_cycle.c, with the two libraries under AddressSanitizer, UBSan and ThreadSanitizer."""

import os
import re
import shlex
from pathlib import Path

import pytest

import nnkiln

from .calls import prototypes
from .programs import link, run

SOURCE = Path(__file__).with_name("life_cycle.c")


@pytest.fixture(scope="module")
def slow_library(tmp_path_factory):
    b = nnkiln.Builder()
    y = x = b.input("x", "float32", (1024, 1024))
    for _ in range(4):
        y = b.matmul(y, x)
    b.output(y)
    return nnkiln.compile(b, tmp_path_factory.mktemp("slow") / "model.so")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def test_the_program_calls_every_function(ndk):
    declared = {name for header in ndk.include.rglob("*.h") for name in prototypes(header)}
    assert set(re.findall(r"(OH_NN[A-Z]\w+)\(", SOURCE.read_text())) == declared


@pytest.mark.parametrize(
    "sanitizers", ["address,undefined", pytest.param("thread", marks=pytest.mark.slow)]
)
def test_every_call_and_refusal(sanitizers, cache, slow_library, tmp_path):
    options = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    strict = ["-Wall", "-Wextra", "-Werror"]
    checked = nnkiln.ndk(tmp_path / "ndk", cc=shlex.join(["cc", *options, *strict]))
    program = link(SOURCE, checked, tmp_path / "main", *options, "-g", "-pthread")
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    done = run("setarch", os.uname().machine, "-R", program, cache, slow_library)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stdout + done.stderr
    assert all(line.startswith("nnkiln: ") for line in done.stderr.splitlines()), done.stderr
