"""For tests that compile while something goes wrong."""

import contextlib
import errno
import functools
import itertools
import os
import pickle
import select
import shutil
import signal
import tempfile
import traceback
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.toolchain import linker
from nnkiln.toolchain.cache import cache_directory, load
from small_models import model

WAIT = 120  # seconds, so that a fault fails a test and does not hang it
_factors = itertools.count(1001)


def scaling(factor=3, name="y"):
    """One kernel, in whose code the factor is."""
    text = f"scaling (float[4] x) => (float[4] {name}) {{ {name} = Mul(x, factor) }}"
    return model(text, factor=np.float32(factor))


def unseen():
    """Return a factor whose kernel no cache holds."""
    return next(_factors) + os.getpid() % 1000 / 1024


def assert_scales(library, factor):
    x = np.float32([1, 2, 3, 4])
    with nnkiln.load(library, threads=1) as net:
        np.testing.assert_array_equal(net.run([x])[0], x * np.float32(factor))


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@functools.cache
def _first_build():
    with tempfile.TemporaryDirectory() as folder:
        return contents(nnkiln.compile(scaling(), Path(folder, "model.so")).parent)


class Site:
    """A test's own folders for output, temporary files and the cache, which has the runtime."""

    def __init__(self, root, monkeypatch):
        self.out, self.tmp, self.cache = root / "out", root / "tmp", root / "cache"
        self.out.mkdir(parents=True)
        self.tmp.mkdir()
        self.library, self.before = self.out / "model.so", _first_build()
        for name, content in self.before.items():
            (self.out / name).write_bytes(content)
        shutil.copytree(cache_directory() / "runtime", self.cache / "runtime")
        monkeypatch.setenv("NNKILN_CACHE_DIR", str(self.cache))
        monkeypatch.setenv("TMPDIR", str(self.tmp))
        monkeypatch.setattr(tempfile, "tempdir", str(self.tmp))

    def assert_untouched(self):
        assert contents(self.out) == self.before
        assert contents(self.tmp) == {}

    def assert_compiles(self, factor):
        assert_scales(nnkiln.compile(scaling(factor), self.library), factor)
        assert contents(self.out).keys() == {"model.so", "model.h"}
        assert contents(self.tmp) == {}


@pytest.fixture
def site(tmp_path, monkeypatch):
    return Site(tmp_path, monkeypatch)


def remember_runtime(monkeypatch):
    """Spare a test that spoils its cache the seconds that building the runtime again takes."""
    keys = [path.stem for path in cache_directory().glob("runtime/*")]
    monkeypatch.setattr(linker, "_unsaved", {key: load("runtime", key) for key in keys})


class Child:
    """Calls a function in a fork that leads a process group. It need not import TVM again."""

    def __init__(self, function):
        self._reader, writer = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                signal.signal(signal.SIGINT, signal.default_int_handler)
                try:
                    outcome = function()
                except (nnkiln.Error, KeyboardInterrupt) as error:
                    outcome = error
                os.write(writer, pickle.dumps(outcome))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(writer)
        self.pid = pid

    def outcome(self):
        """Return its result or its error, or the signal that ended it."""
        with os.fdopen(self._reader, "rb") as pipe:
            if not select.select([pipe], [], [], WAIT)[0]:
                os.killpg(self.pid, signal.SIGKILL)
            sent = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return signal.Signals(-status) if status < 0 else pickle.loads(sent)


def processes(field, value):
    """List the living processes with this parent (field 1) or in this group (field 2)."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = path.read_bytes().rpartition(b")")[2].split()
            if int(fields[field]) == value and (field == 1 or fields[0] != b"Z"):
                found.append(int(path.parent.name))
    return sorted(found)


def no_space(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path
