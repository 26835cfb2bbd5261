"""The cache stays within its size, and nothing that happens to it changes a library."""

import json
import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import nnkiln
from nnkiln.cli.app import app
from nnkiln.compiler.codegen import build_cache
from nnkiln.ir.symbolic import symbol
from nnkiln.toolchain import cache, linker
from nnkiln.toolchain.sources import SOURCE_DIGEST, source_digest
from small_models import model

from .building import WAIT, contents, no_space, remember_runtime, scaling, site

__all__ = ["site"]


def key(number):
    return f"{number:064x}"


def disk_bytes(folder):
    return sum(-(-path.stat().st_size // 4096) * 4096 for path in folder.glob("*/*"))


def test_damage_to_every_file_is_repaired(site, monkeypatch):
    remember_runtime(monkeypatch)
    nnkiln.compile(scaling(), site.library)
    for path in [*site.cache.glob("*/*"), site.cache / "usage.nnkiln"]:
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"x"))
    nnkiln.compile(scaling(), site.library)
    site.assert_untouched()


@pytest.mark.parametrize("damage", ["empty", "folder", "pipe", "another key's", "no pickle"])
def test_what_is_not_an_entry_is_missing(site, damage):
    for number in 1, 2:
        build_cache.save(key(number), (number, b"code"))
    assert build_cache.load(key(1)) == (1, b"code")
    path, other = sorted(site.cache.glob("kernels/*"))
    path.unlink()
    {
        "empty": path.touch,
        "folder": path.mkdir,
        "pipe": lambda: os.mkfifo(path),
        "another key's": lambda: shutil.copy(other, path),
        "no pickle": lambda: cache.save("kernels", key(1), b'{"class": []}'),
    }[damage]()
    assert build_cache.load(key(1)) is None


def test_an_entry_whose_class_has_moved_is_missing(site):
    for name in b"absent\nPlan", b"nnkiln.toolchain.cache\nAbsent":
        cache.save("kernels", key(1), b"c" + name + b"\n.")  # pickle's GLOBAL, then STOP
        assert build_cache.load(key(1)) is None


def test_an_entry_does_not_keep_the_hashes_of_its_writer(site):
    extent = symbol("n") + 1
    vars(extent)["_hash"] = 7  # as with another PYTHONHASHSEED
    build_cache.save(key(1), extent)
    assert build_cache.load(key(1)) in {symbol("n") + 1}


@pytest.mark.parametrize("trouble", ["a file", "files inside", "no home", "full", "no size"])
def test_a_cache_that_cannot_be_written_only_costs_time(site, monkeypatch, trouble):
    remember_runtime(monkeypatch)
    shutil.rmtree(site.cache)
    if trouble == "a file":
        site.cache.write_text("mine")
    elif trouble == "files inside":
        site.cache.mkdir()
        for name in "kernels", "runtime", "zig":
            (site.cache / name).write_text("mine")
    elif trouble == "no home":
        for name in "NNKILN_CACHE_DIR", "XDG_CACHE_HOME", "HOME":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    elif trouble == "full":
        write = Path.write_bytes
        monkeypatch.setattr(
            Path,
            "write_bytes",
            lambda p, b: write(p, b[:9]) and no_space() if site.cache in p.parents else write(p, b),
        )
    else:
        monkeypatch.setenv("NNKILN_CACHE_SIZE", "0")
    nnkiln.compile(scaling(), site.library)
    site.assert_untouched()
    assert nnkiln.cache().entries == 0


def test_a_read_only_cache_still_serves(site, monkeypatch):
    nnkiln.compile(scaling(), site.library)
    (site.cache / "usage.nnkiln").unlink()
    (site.cache / "usage.nnkiln").mkdir()  # this stops all writing, even by root
    monkeypatch.setattr(os, "utime", no_space)
    reports, before = [], contents(site.cache / "kernels")
    nnkiln.compile(scaling(), site.library, progress=lambda *report: reports.append(report))
    assert ("kernels", 0, 1) not in reports and ("kernels", 1, 1) in reports
    site.assert_compiles(5)
    assert contents(site.cache / "kernels") == before


def test_the_least_recently_used_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NNKILN_CACHE_SIZE", "200k")
    listings, entries = [], cache._entries
    monkeypatch.setattr(cache, "_entries", lambda folder: listings.append(1) or entries(folder))
    for number in range(100):
        assert cache.save("kernels", key(number), bytes(4000))
        os.utime(tmp_path / "kernels" / f"{key(number)}.nnkiln", (number, number))
        assert cache.load("kernels", key(0)) and disk_bytes(tmp_path) <= 200_000
    kept = sorted(int(path.stem, 16) for path in tmp_path.glob("kernels/*"))
    assert kept == [0, *range(kept[1], 100)] and len(kept) > 35
    assert len(listings) < 10


def test_a_compile_obeys_a_lowered_limit_and_outlives_a_clearing(site, monkeypatch):
    for number in range(3):
        cache.save("kernels", key(number), bytes(3_000_000))
        os.utime(site.cache / "kernels" / f"{key(number)}.nnkiln", (0, 0))
    monkeypatch.setenv("NNKILN_CACHE_SIZE", "5M")
    link, sizes = linker.link, []

    def clear_and_link(*arguments):
        sizes.append(disk_bytes(site.cache))
        shutil.rmtree(site.cache / "kernels")
        link(*arguments)
        assert nnkiln.cache(clear=True).removed_entries

    monkeypatch.setattr(linker, "link", clear_and_link)
    nnkiln.compile(scaling(), site.library)
    site.assert_untouched()
    assert 0 < sizes[0] <= 5_000_000
    monkeypatch.setenv("NNKILN_CACHE_SIZE", "lots")
    with pytest.raises(nnkiln.Error, match="NNKILN_CACHE_SIZE is 'lots'; give a size such as"):
        nnkiln.compile(scaling(), site.library)


def test_the_command_clears_only_what_is_ours(tmp_path, monkeypatch):
    folder = tmp_path / "nnkiln"
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(folder))
    theirs = {"notes", "kernels/conv.cu", f"kernels/{key(7)}", "runtime/a.o", "zig/o/1/all.o"}
    for path in theirs:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(b"mine")
    cache.save("runtime", key(1), b"code")
    cache.save("kernels", key(2), b"code")

    def command(*arguments):
        result = CliRunner().invoke(app, ["cache", *arguments], catch_exceptions=False)
        assert result.exit_code == 0
        return result.output

    shown = json.loads(command("--json"))
    assert (shown["folder"], shown["entries"]) == (str(folder), 2)
    assert shown["limit_bytes"] == 5 * 10**9 and str(folder) in command()
    cleared = json.loads(command("--clear", "--json"))
    assert (cleared["bytes"], cleared["removed_bytes"]) == (0, shown["bytes"])
    assert {str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()} == theirs


def test_a_library_depends_only_on_the_model_and_the_options(site, tmp_path, monkeypatch):
    """This process has compiled much. The other has its own hashes, one core and another cache."""
    text = """looping (float[n, 4] x, int64 count) => (float[?, 4] y) <bool go = {1}> {
        y = Loop(count, go, x)
        <body = body (int64 i, bool c, float[?, 4] a) => (bool d, float[?, 4] b) {
            d = Identity(c)  folded = Exp(w)  e = Mul(a, folded)  b = Concat<axis = 0>(e, x)
        }>
    }"""
    source = model(text, w=(4,))
    (tmp_path / "loop.onnx").write_bytes(source.SerializeToString())
    shutil.copytree(site.cache, tmp_path / "other cache")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    program = """
import os, nnkiln
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
nnkiln.compile("../loop.onnx", "loop.so")
"""
    environment = os.environ | {"PYTHONHASHSEED": "7", "NNKILN_CACHE_DIR": "../other cache"}
    command = [sys.executable, "-c", program]
    subprocess.run(command, cwd=elsewhere, env=environment, check=True, timeout=WAIT)
    for folder in site.cache, tmp_path / "other cache":  # cold, and then warm
        monkeypatch.setenv("NNKILN_CACHE_DIR", str(folder))
        nnkiln.compile(source, site.out / "loop.so")
        assert contents(site.out) == site.before | contents(elsewhere)


def test_a_kernels_key_covers_every_source_file(tmp_path):
    package = Path(nnkiln.__file__).parent
    shutil.copytree(package, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    assert source_digest(tmp_path / "copy") == SOURCE_DIGEST
    digests = {SOURCE_DIGEST}
    sources = [path for path in (tmp_path / "copy").rglob("*.*") if path.name != "py.typed"]
    changed = {(path.parent, path.suffix): path for path in sources}.values()
    for path in changed:
        path.write_text(f"{path.read_text()}\n")
        digests.add(source_digest(tmp_path / "copy"))
    assert len(digests) == len(changed) + 1 > 20
