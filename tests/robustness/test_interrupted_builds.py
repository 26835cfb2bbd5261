"""Rivals, kills and full disks never leave a broken file, nor spoil a later build."""

import os
import resource
import shutil
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln import nnrt
from nnkiln.compiler.codegen import kernels
from nnkiln.compiler.codegen.records import Record, RecordWarning, append_records, read_records
from nnkiln.nnrt import ReturnCode
from nnkiln.runtime.errors import InternalError
from nnkiln.toolchain import folders, linker, publishing
from nnkiln.toolchain.errors import ResourceError
from nnkiln.toolchain.workers import Workers
from small_models import model

from .building import (
    WAIT,
    Child,
    assert_scales,
    contents,
    no_space,
    processes,
    scaling,
    site,
    unseen,
)

__all__ = ["site"]


def assert_a_pair(library, factors):
    with nnkiln.load(library, threads=1) as net:
        name = net.outputs[0].name
    assert f'"{name}"' in library.with_suffix(".h").read_text()
    assert_scales(library, factors[name])


def test_processes_and_threads_compile_to_one_path_at_once(site):
    factors = {"first": unseen(), "second": unseen()}

    def work(name):
        return nnkiln.compile(scaling(factors[name], name), site.library)

    children = [Child(lambda name=name: work(name)) for name in [*factors, "first"]]
    assert [child.outcome() for child in children] == [site.library] * 3
    assert_a_pair(site.library, factors)
    factors = {name: unseen() for name in "abc"}
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, factors, timeout=WAIT)) == [site.library] * 3
    assert_a_pair(site.library, factors)
    site.assert_compiles(factors["a"])


def test_a_rival_cannot_come_between_a_header_and_its_library(tmp_path, monkeypatch):
    paths, replace, try_lock = [tmp_path / "m.h", tmp_path / "m.so"], Path.replace, folders.try_lock
    rival = threading.Thread(target=publishing.publish, args=[dict.fromkeys(paths, b"rival")])
    has_tried = threading.Event()

    def replace_and_wait(self, path):
        replace(self, path)
        if rival.ident is None:
            rival.start()
            assert has_tried.wait(WAIT)

    def noted(descriptor):
        is_held = try_lock(descriptor)
        if is_held is False:
            has_tried.set()
        return is_held

    monkeypatch.setattr(Path, "replace", replace_and_wait)
    monkeypatch.setattr(publishing, "try_lock", noted)
    monkeypatch.setattr(publishing, "_LOCK_TIMEOUT_SECONDS", WAIT)
    publishing.publish(dict.fromkeys(paths, b"first"))
    rival.join(WAIT)
    assert contents(tmp_path) == {"m.h": b"rival", "m.so": b"rival"}


@pytest.mark.parametrize("before", [{}, {"m.h": b"old", "m.so": b"old"}])
def test_a_header_goes_back_if_its_library_cannot_follow(tmp_path, monkeypatch, before):
    for name, content in before.items():
        (tmp_path / name).write_bytes(content)
    files, replace = {tmp_path / "m.h": b"new", tmp_path / "m.so": b"new"}, Path.replace
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(
            Path, "replace", lambda a, b: no_space() if b.name == "m.so" else replace(a, b)
        )
        publishing.publish(files)
    assert contents(tmp_path) == before
    publishing.publish(files)
    assert contents(tmp_path) == {"m.h": b"new", "m.so": b"new"}


def test_publishing_in_a_work_folder_does_not_wait_for_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", no_space)
    with folders.work_folder(tmp_path) as folder:
        publishing.publish({folder / "m.so": b"new"})
        assert contents(folder) == {"m.so": b"new"}


def test_a_library_has_the_users_permissions(site):
    usual = os.umask(0o027)
    try:
        nnkiln.compile(scaling(), site.library)
    finally:
        os.umask(usual)
    site.assert_untouched()
    modes = {path.name: path.stat().st_mode & 0o777 for path in site.out.iterdir()}
    assert modes == {"model.so": 0o750, "model.h": 0o640}


def signalled_after(monkeypatch, owner, name, number, work):
    """Do `work` in a child that gets a signal once the function so named has returned."""

    def run():
        victim, original = os.getpid(), getattr(owner, name)

        def then_signal(*arguments):
            original(*arguments)
            os.kill(victim, number)
            while True:  # so that a worker which outlives its parent shows
                sum(range(1000))

        monkeypatch.setattr(owner, name, then_signal)
        work()

    child = Child(run)
    outcome, deadline = child.outcome(), time.monotonic() + WAIT
    while (left := processes(2, child.pid)) and time.monotonic() < deadline:
        time.sleep(0.01)
    if left:
        os.killpg(child.pid, signal.SIGKILL)
    assert left == []
    return outcome


POINTS = {
    "a kernel": (kernels, "generate"),
    "a cache entry": (Path, "write_bytes"),
    "linking": (linker, "link"),
    "copying": (publishing, "_write"),
    "locking": (publishing, "try_lock"),
}


@pytest.mark.parametrize("point", POINTS)
def test_a_killed_compile(site, monkeypatch, point):
    factor = unseen()

    def work():
        nnkiln.compile(scaling(factor), site.library)

    assert signalled_after(monkeypatch, *POINTS[point], signal.SIGKILL, work) == signal.SIGKILL
    left = contents(site.out)
    assert left.items() >= site.before.items()
    litter = left.keys() - site.before.keys()
    assert len(litter) == (1 if point in ("copying", "locking") else 0)
    assert all(name.startswith(".nnkiln-work-") for name in litter)
    site.assert_compiles(factor)


@pytest.mark.parametrize("point", POINTS)
def test_ctrl_c_leaves_nothing(site, monkeypatch, point):
    def work():
        nnkiln.compile(scaling(unseen()), site.library)

    outcome = signalled_after(monkeypatch, *POINTS[point], signal.SIGINT, work)
    assert isinstance(outcome, KeyboardInterrupt)
    site.assert_untouched()
    assert list(site.cache.glob("*/*.*.nnkiln")) == []


def test_only_a_dead_build_is_swept(tmp_path):
    theirs = tmp_path / ".nnkiln-work-00000000-0123456789ab"  # of another machine
    for folder in theirs, tmp_path / "nnkiln-notes":
        folder.mkdir()
    with folders.work_folder(tmp_path) as living, folders.work_folder(tmp_path):
        assert living.exists() and theirs.exists()
    os.utime(theirs, (0, 0))
    with folders.work_folder(tmp_path):
        pass
    assert contents(tmp_path) == {"nnkiln-notes": False}


def within(max_bytes, work):
    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
        return work()

    return Child(limited).outcome()


def assert_is_clear(error, text):
    assert isinstance(error, nnkiln.Error) and not isinstance(error, InternalError), error
    assert text in str(error)


# What does not fit: a kernel's object, the tables, the weights, and what the linker writes.
@pytest.mark.parametrize("max_bytes", [100, 2500, 200_000, 410_000])
def test_no_room_for_temporary_files(site, max_bytes):
    text = "large (float[100000] x) => (float[100000] y) { a = Add(x, w)  y = Mul(a, factor) }"
    large = model(text, w=(100_000,), factor=np.float32(unseen()))
    error = within(max_bytes, lambda: nnkiln.compile(large, site.library))
    assert_is_clear(error, "File too large")
    site.assert_untouched()
    site.assert_compiles(3)


def test_no_room_for_zig(site):
    shutil.rmtree(site.cache / "runtime")
    error = within(20_000, lambda: nnkiln.compile(scaling(), site.library))
    assert_is_clear(error, f"{site.tmp} (TMPDIR): File too large")
    site.assert_untouched()
    assert not (site.cache / "runtime").exists()


def test_no_room_for_the_library_or_a_dump(site, monkeypatch, tmp_path):
    (tmp_path / "1-imported.txt").symlink_to("/dev/full")
    with pytest.raises(nnkiln.Error) as caught:
        nnkiln.compile(scaling(), site.library, dump=tmp_path)
    assert_is_clear(caught.value, "1-imported.txt: No space left")
    monkeypatch.setattr(publishing, "_write", no_space)
    with pytest.raises(nnkiln.Error) as caught:
        nnkiln.compile(scaling(name="other"), site.library)
    assert_is_clear(caught.value, f"cannot write {site.library}: No space left")
    site.assert_untouched()


def test_a_small_tmpdir_is_not_linked_in(site, monkeypatch):
    usage, link, places = shutil.disk_usage(site.tmp), linker.link, []
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=1000))
    monkeypatch.setattr(linker, "link", lambda *a: places.append(a[1].parents[1]) or link(*a))
    nnkiln.compile(
        model("g (float[99] x) => (float[99] y) { y = Add(x, w) }", w=(99,)), site.library
    )
    assert places == [site.out] and len(contents(site.out)) == 2


def test_an_nnrt_cache_outlives_a_kill_a_full_disk_and_a_rival(site, monkeypatch, tmp_path):
    (folder := tmp_path / "nnrt").mkdir()

    def build(version):
        nnrt.Compilation(scaling(version), cache_dir=folder, cache_version=version).build()

    def assert_holds(version):
        stored = nnrt.Compilation(cache_dir=folder, cache_version=version).build()
        assert nnrt.Executor(stored).run_sync([np.ones(4, "f")])[0].tolist() == [version] * 4
        assert len(contents(folder)) == 1

    build(3)
    assert signalled_after(monkeypatch, os, "fsync", signal.SIGKILL, lambda: build(4)) == 9
    with monkeypatch.context() as patch, pytest.raises(nnkiln.Error, match="No space") as caught:
        patch.setattr(os, "fsync", no_space)
        build(4)
    assert caught.value.code == ReturnCode.SAVE_CACHE_EXCEPTION
    assert_holds(3)
    assert [child.outcome() for child in [Child(lambda: build(4)) for _ in range(2)]] == [None] * 2
    assert_holds(4)


def test_records_outlive_a_full_disk_and_rivals(tmp_path):
    path = tmp_path / "r.jsonl"
    records = [Record(f"problem {i}", "host", 1, {}, (), "lost", 1.0, 1.0) for i in range(402)]
    append_records(path, records[:1])
    error = within(path.stat().st_size + 50, lambda: append_records(path, records[1:2]))
    assert_is_clear(error, f"cannot write the records {path}: File too large")
    halves = records[2::2], records[3::2]
    children = [Child(lambda h=h: [append_records(path, [r]) for r in h] and 0) for h in halves]
    assert [child.outcome() for child in children] == [0, 0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RecordWarning)
        found = read_records(path)
    assert sorted(found, key=records.index) == [records[0], *records[2:]]


def test_a_full_disk_is_not_held_against_a_tuners_candidate(tmp_path):
    def build(request):
        with folders.work_folder(tmp_path):
            no_space()

    with closing(Workers(build, 1)) as workers, pytest.raises(ResourceError, match="No space"):
        list(workers.each([0], WAIT))


@pytest.mark.parametrize("sizes", [(0, 5), (1 << 20, 0, 1 << 20), (3, 5 << 19, (1 << 19) - 3, 9)])
def test_parts_are_published_as_one_executable_file(sizes, tmp_path):
    parts = [os.urandom(size) for size in sizes]
    publishing.publish({tmp_path / "m.so": list(map(memoryview, parts))})
    assert (tmp_path / "m.so").read_bytes() == b"".join(parts)
    assert os.access(tmp_path / "m.so", os.X_OK)
