"""Compiles C and links libraries, with the clang and lld inside the `ziglang` package.

A target may name a C compiler to use in their place.
"""

from __future__ import annotations

import hashlib
import os
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..runtime.errors import Error, InternalError, ReturnCode
from .cache import cache_directory
from .cpu import Cpu
from .toolchain import run_driver

RUNTIME_SOURCES = Path(__file__).resolve().parent.parent / "runtime" / "csrc"

# No -march: the runtime must get as far as naming the feature that a CPU lacks.
_RUNTIME_FLAGS = ("-std=gnu11", "-O2", "-g0", "-fPIC", "-fno-stack-protector")

# Weights come after everything else, so that gigabytes of them do not part code from its data.
WEIGHTS_SECTION = ".nnkiln.weights"
_LAYOUT = f"SECTIONS {{ {WEIGHTS_SECTION} : {{ *({WEIGHTS_SECTION}) }} }} INSERT AFTER .bss;\n"
_EXPORTS = "{ global: nnkiln_get_model; nnkiln_model_*; local: *; };\n"


def runtime_object(target: Cpu, api: str = "") -> Path:
    """Return the compiled C runtime, from the cache if a whole copy is there.

    With the `api` of an accelerator, return the launcher for it, which is linked as well.
    """
    directory = cache_directory() / "runtime"
    digests = _runtime_digest() + _driver_digest(target.cc)
    path = directory / f"{target.linker_triple}{api and '-'}{api}-{digests}.o"
    if _is_sealed(path):
        return path
    directory.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as name:
        work = Path(name)
        core = sorted(source.name for source in RUNTIME_SOURCES.glob("*.c"))
        sources = ["gpu/launcher.c", f"gpu/{api}.c"] if api else core
        (work / "all.c").write_text("".join(f"#include <{source}>\n" for source in sources))
        options = [*_RUNTIME_FLAGS, "-I", str(RUNTIME_SOURCES), "-c"]
        if target.cc:
            run_driver(target.cc, [*options, work / "all.c", "-o", work / "all.o"])
        else:
            _zig(["cc", "-target", target.linker_triple, *options, "all.c", "-o", "all.o"], work)
        code = (work / "all.o").read_bytes()
        (work / "sealed.o").write_bytes(code + hashlib.sha256(code).digest())
        (work / "sealed.o").replace(path)
    return path


def compile_entry(source: Path, target: Cpu) -> Path:
    """Compile generated C, which needs no libc, to an object beside it."""
    output = source.with_suffix(".o")
    if target.cc:
        run_driver(target.cc, ["-fPIC", "-I", RUNTIME_SOURCES, "-c", source, "-o", output])
        return output
    # Plain clang, as `zig cc` would keep a copy of every model's tables in its cache.
    options = ["-target", target.triple, "-fPIC", "-ffreestanding", "-nostdinc"]
    includes = ["-isystem", str(_zig_folder() / "lib" / "include"), "-I", str(RUNTIME_SOURCES)]
    _zig(["clang", *options, *includes, "-c", source.name, "-o", output.name], source.parent)
    return output


def link(objects: Sequence[Path], output: Path, target: Cpu, opens_driver: bool = False) -> None:
    """Link a shared library. `output` is in a private folder, which also gets the scripts."""
    work = output.parent
    (work / "layout.ld").write_text(_LAYOUT)
    (work / "exports.map").write_text(_EXPORTS)
    if target.cc:
        _link_with_driver(objects, output, target.cc)
        return
    options = ["-target", target.linker_triple, "-shared", "-O2", "-s", "-Wl,-z,defs"]
    scripts = ["-Wl,-T,layout.ld", "-Wl,--version-script=exports.map"]
    files = [path.absolute() for path in objects]
    command: list[str | Path] = ["cc", *options, *scripts, *files, "-lm", "-lpthread"]
    command += ["-ldl"] * opens_driver
    try:
        # Few kernels need compiler-rt, and zig takes 7 s to build it for a new cache.
        _zig([*command, "-rtlib=none", "-o", output.name], work)
    except InternalError as error:
        if "undefined symbol" not in str(error):
            raise
        _zig([*command, "-o", output.name], work)


def build_program(source: Path, linker_triple: str, work: Path) -> Path:
    """Build a C program that loads libraries, in a private folder. zig caches the work."""
    options = ["-target", linker_triple, "-O2", "-s", "-dynamic", "-rtlib=none"]
    _zig(["cc", *options, "-I", RUNTIME_SOURCES, source, "-ldl", "-o", source.stem], work)
    return work / source.stem


def _link_with_driver(objects: Sequence[Path], output: Path, cc: Sequence[str]) -> None:
    work = output.parent
    scripts = [f"--script={work / 'layout.ld'}", f"--version-script={work / 'exports.map'}"]
    # Not with -Wl, which would split a path at its commas.
    options = [word for option in ("-zdefs", *scripts) for word in ("-Xlinker", option)]
    run_driver(cc, ["-shared", "-s", *options, *objects, "-lm", "-ldl", "-pthread", "-o", output])


def _driver_digest(cc: Sequence[str]) -> str:
    if not cc:
        return ""
    identity = repr((cc, run_driver(cc, ["--version"]), Path.cwd()))
    return "-" + hashlib.sha256(identity.encode()).hexdigest()[:16]


def _is_sealed(path: Path) -> bool:
    """Say whether a file ends in the digest of the rest. Linkers ignore such a tail."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    size = hashlib.sha256().digest_size
    return hashlib.sha256(content[:-size]).digest() == content[-size:]


@cache
def _runtime_digest() -> str:
    compiler_bytes = (_zig_folder() / "zig").stat().st_size  # stands for its version
    digest = hashlib.sha256(repr((_RUNTIME_FLAGS, compiler_bytes)).encode())
    for source in sorted(RUNTIME_SOURCES.rglob("*.[ch]")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


@cache
def _zig_folder() -> Path:
    spec = find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise Error("linking needs the package ziglang: pip install ziglang", ReturnCode.FAILED)
    return Path(spec.origin).parent


def _zig(arguments: Sequence[str | Path], work: Path) -> None:
    zig_cache = str(cache_directory() / "zig")
    # CPATH, LIBRARY_PATH and their like would make the library depend on the user's shell.
    environment = {
        "PATH": os.environ.get("PATH", os.defpath),
        "ZIG_GLOBAL_CACHE_DIR": zig_cache,
        "ZIG_LOCAL_CACHE_DIR": zig_cache,
    }
    result = subprocess.run(
        [_zig_folder() / "zig", *arguments],
        cwd=work,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode == 0:
        return
    report = result.stderr.strip()
    if "No space left" in report or "NoSpaceLeft" in report:
        raise Error(f"the disk of {work.parent} or {zig_cache} is full", ReturnCode.FAILED)
    raise InternalError(f"zig {arguments[0]} ended with status {result.returncode}:\n{report}")
