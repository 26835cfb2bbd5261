"""Compiles C and links libraries, with the clang and lld inside the `ziglang` package.

A target may name a C compiler to use in their place. zig trusts whatever is in its cache, so it
gets a new one each time, and what is worth keeping goes into ours.
"""

from __future__ import annotations

import functools
import hashlib
import io
import os
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ..runtime.elf import WEIGHTS_SECTION
from ..runtime.errors import Error, InternalError, ReturnCode
from ..targets.cpu import Cpu
from . import cache
from .cc import run_driver
from .folders import work_folder
from .process import ending, raise_shortage, run_tool

RUNTIME_SOURCES = Path(__file__).resolve().parent.parent / "runtime" / "csrc"

# No -march: the runtime must get as far as naming the feature that a CPU lacks.
_RUNTIME_FLAGS = ("-std=gnu11", "-O2", "-g0", "-fPIC", "-fno-stack-protector")

# Weights come after everything else, so that gigabytes of them do not part code from its data.
_LAYOUT = f"SECTIONS {{ {WEIGHTS_SECTION} : {{ *({WEIGHTS_SECTION}) }} }} INSERT AFTER .bss;\n"
_EXPORTS = "{ global: nnkiln_get_model; nnkiln_model_*; local: *; };\n"

# What `zig cc -shared -O2 -s` gives lld, and its stand-ins for glibc or musl, in its order.
_LINKER_FLAGS = (
    *("-shared", "-O3", "-s", "--build-id=none", "--image-base=0", "--gc-sections"),
    *("--eh-frame-hdr", "-zdefs", "-znow", "--no-undefined-version"),
)
_LIBC = (
    "libm.so.*",
    "libc.so*",
    "libld.so.*",
    "libpthread.so.*",
    "libdl.so.*",
    "librt.so.*",
    "libc_nonshared.a",
)

# By key, what the cache could not take. Each takes a second or more to build.
_unsaved: dict[str, bytes] = {}
# By process and key. A fork must not wait for a thread that it lacks.
_building: dict[tuple[int, str], threading.Lock] = {}


@contextmanager
def building_ahead(target: Cpu) -> Iterator[None]:
    """Build what any link needs on the cores that importing a model leaves idle.

    A failure is dropped, since the link will meet it again.
    """
    with ThreadPoolExecutor() as threads:
        if not target.cc:
            threads.submit(runtime_object, target)
            threads.submit(_libc, target)
        yield


def runtime_object(target: Cpu, api: str = "") -> bytes:
    """Return the compiled C runtime.

    With the `api` of an accelerator, return the launcher for it, which is linked as well.
    """

    def build(work: Path) -> bytes:
        core = sorted(source.name for source in RUNTIME_SOURCES.glob("*.c"))
        sources = ["gpu/launcher.c", f"gpu/{api}.c"] if api else core
        (work / "all.c").write_text("".join(f"#include <{source}>\n" for source in sources))
        return compile_source(work / "all.c", target).read_bytes()

    driver = target.cc and (target.cc, run_driver(target.cc, ["--version"]), Path.cwd())
    return _cached(build, "runtime", target.linker_triple, api, driver, _runtime_digest())


def compile_source(source: Path, target: Cpu, includes: Sequence[Path] = ()) -> Path:
    """Compile C that uses libc, in a private folder, to an object beside it."""
    output, work = source.with_suffix(".o"), source.parent
    options = [*_RUNTIME_FLAGS, *(f"-I{folder}" for folder in (*includes, RUNTIME_SOURCES)), "-c"]
    if target.cc:
        run_driver(target.cc, [*options, source, "-o", output], work)
    else:
        options += ["-target", target.linker_triple]
        options += ["-mcpu=baseline-neon-d32"] * (target.architecture == "armv7")
        _zig(["cc", *options, source.name, "-o", output.name], work)
    return output


def compile_entry(source: Path, target: Cpu) -> Path:
    """Compile generated C, which needs no libc, to an object beside it."""
    output, work = source.with_suffix(".o"), source.parent
    if target.cc:
        run_driver(target.cc, ["-fPIC", "-I", RUNTIME_SOURCES, "-c", source, "-o", output], work)
        return output
    options = ["-target", target.triple, "-fPIC", "-ffreestanding", "-nostdinc"]
    includes = ["-isystem", str(_zig_folder() / "lib" / "include"), "-I", str(RUNTIME_SOURCES)]
    _zig(["clang", *options, *includes, "-c", source.name, "-o", output.name], work)
    return output


def link(objects: Sequence[Path], output: Path, target: Cpu, soname: str | None = None) -> None:
    """Link a shared library. `output` is in a private folder, which also gets the scripts."""
    work = output.parent
    (work / "layout.ld").write_text(_LAYOUT)
    (work / "exports.map").write_text(_EXPORTS)
    scripts = {"--script": "layout.ld", "--version-script": "exports.map"}
    _link_shared(objects, output, target, scripts, [f"--soname={soname}"] if soname else [])


def link_partially(objects: Sequence[Path], output: Path) -> None:
    """Join objects into one, in a private folder."""
    work = output.parent
    _zig(["ld.lld", "-r", "--strip-debug", "-o", output.name, *_named_from(work, objects)], work)


def archive(members: Sequence[Path], output: Path) -> None:
    work = output.parent
    _zig(["ar", "--format=gnu", "rcsD", output.name, *_named_from(work, members)], work)


def _named_from(work: Path, files: Sequence[Path]) -> list[str | Path]:
    """Short names where possible, as ten thousand whole paths may not fit on a command line."""
    return [f"./{path.name}" if path.parent == work else path.absolute() for path in files]


def link_named(inputs: Sequence[Path], output: Path, target: Cpu, exports: Sequence[str]) -> None:
    """Link a shared library that programs link by its name, and that finds others beside itself."""
    patterns = "".join(f"{pattern}; " for pattern in exports)
    (output.parent / "exports.map").write_text(f"{{ global: {patterns}local: *; }};\n")
    options = [f"--soname={output.name}", "--rpath=$ORIGIN", "--enable-new-dtags"]
    _link_shared(inputs, output, target, {"--version-script": "exports.map"}, options)


def _link_shared(
    objects: Sequence[Path],
    output: Path,
    target: Cpu,
    scripts: Mapping[str, str],
    options: Sequence[str] = (),
) -> None:
    """`scripts` names, by the linker's option, files that are beside `output`."""
    work = output.parent
    if target.is_android:  # Android 15 may have pages of 16 KB, which an older NDK does not expect
        options = [*options, "-z", "max-page-size=16384"]
    if target.cc:
        whole_paths = [f"{option}={work / name}" for option, name in scripts.items()]
        _link_with_driver(objects, output, target.cc, [*whole_paths, *options])
        return
    command: list[str | Path] = ["ld.lld", *_LINKER_FLAGS, "-o", output.name, *options]
    command += [f"{option}={name}" for option, name in scripts.items()]
    command += _named_from(work, objects)
    command += ["--as-needed", *_unpacked(_libc(target), work)]
    try:
        _zig(command, work)
    except InternalError as error:
        if "undefined symbol" not in str(error):
            raise
        # Few kernels need compiler-rt, and zig takes 7 s to build it.
        _zig([*command, *_unpacked(_libraries(target, ["libcompiler_rt.a"], []), work)], work)


def build_program(source: Path, linker_triple: str, folder: Path) -> Path:
    """Build a C program that loads libraries, and put it in a private folder."""

    def build(work: Path) -> bytes:
        options = ["-target", linker_triple, "-O2", "-s", "-dynamic", "-rtlib=none"]
        _zig(["cc", *options, "-I", RUNTIME_SOURCES, source, "-ldl", "-o", "program"], work)
        return (work / "program").read_bytes()

    path = folder / source.stem
    path.write_bytes(_cached(build, source.read_bytes(), linker_triple, _runtime_digest()))
    path.chmod(0o700)
    return path


def _libc(target: Cpu) -> bytes:
    return _libraries(target, _LIBC, ["-rtlib=none"])


def _libraries(target: Cpu, patterns: Sequence[str], options: Sequence[str]) -> bytes:
    """Return a zip file of the libraries that zig builds for a link, if they match."""

    def build(work: Path) -> bytes:
        (work / "empty.c").write_text("int empty;\n")
        flags = ["-target", target.linker_triple, "-shared", "-O2", "-s", *options]
        _zig(["cc", *flags, "empty.c", "-lm", "-lpthread", "-ldl", "-o", "empty.so"], work)
        found = [path for pattern in patterns for path in sorted(work.glob(f"zig/o/*/{pattern}"))]
        if not found:
            raise InternalError(f"zig built none of {', '.join(patterns)}")
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for path in found:
                archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes())
        return packed.getvalue()

    return _cached(build, target.linker_triple, patterns)


def _unpacked(packed: bytes, folder: Path) -> list[str]:
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(folder)
        return archive.namelist()


def _cached(build: Callable[[Path], bytes], *recipe: object) -> bytes:
    """Return what `build` makes in a private folder. `recipe` has all else that it depends on."""
    key = hashlib.sha256(ascii((_toolchain_digest(), recipe)).encode()).hexdigest()
    with _building.setdefault((os.getpid(), key), threading.Lock()):
        content = cache.load("runtime", key)
        if content is None:
            content = _unsaved.pop(key, None)
            if content is None:
                with work_folder() as work:
                    content = build(work)
            if not cache.save("runtime", key, content):
                _unsaved[key] = content
    return content


def _link_with_driver(
    objects: Sequence[Path], output: Path, cc: Sequence[str], for_linker: Sequence[str]
) -> None:
    work = output.parent
    # Not with -Wl, which would split a path at its commas.
    options = [word for option in ("-zdefs", *for_linker) for word in ("-Xlinker", option)]
    libraries = ["-lm", "-ldl", "-pthread"]
    run_driver(cc, ["-shared", "-s", *options, *objects, *libraries, "-o", output], work)


def _runtime_digest() -> str:
    """Read anew each time, since an upgrade may change the sources under a running process."""
    digest = hashlib.sha256()
    for source in sorted(RUNTIME_SOURCES.rglob("*.[ch]")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


@functools.cache
def _toolchain_digest() -> str:
    compiler_bytes = (_zig_folder() / "zig").stat().st_size  # stands for its version
    return f"{compiler_bytes} {hashlib.sha256(Path(__file__).read_bytes()).hexdigest()}"


@functools.cache
def _zig_folder() -> Path:
    spec = find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise Error("linking needs the package ziglang: pip install ziglang", ReturnCode.FAILED)
    return Path(spec.origin).parent


def _zig(arguments: Sequence[str | Path], work: Path) -> None:
    # CPATH, LIBRARY_PATH and their like would make the library depend on the user's shell.
    environment = {
        "PATH": os.environ.get("PATH", os.defpath),
        "TMPDIR": ".",
        "ZIG_GLOBAL_CACHE_DIR": "zig",
        "ZIG_LOCAL_CACHE_DIR": "zig",
    }
    done = run_tool([_zig_folder() / "zig", *arguments], work, environment)
    raise_shortage(done, work)
    if done.returncode:
        raise InternalError(
            f"zig {arguments[0]} failed ({ending(done.returncode)}):\n{done.stderr}"
        )
