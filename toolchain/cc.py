"""A C compiler of the user's, in place of zig: an SDK's clang, or a cross gcc."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..runtime.errors import Error, ReturnCode
from ..targets.cpu import Cpu
from . import android
from .process import ending, raise_shortage, run_tool


def find_driver(text: object, cpu: Cpu) -> tuple[str, ...]:
    """Return the words of a command that compiles C for `cpu`, or none for zig."""
    if not cpu.is_android:
        return () if text is None else _aimed(text, cpu, cpu.triple)
    driver = _aimed(android.ndk_clang() if text is None else text, cpu, cpu.linker_triple)
    macros = ["-dM", "-E", "-include", "limits.h", "-include", "stdlib.h", "-xc", os.devnull]
    if "#define __BIONIC__ " not in run_driver(driver, macros):
        found = f"the C compiler `{shlex.join(driver)}` does not have Android's C library"
        raise Error(f"{found}; {android.ADVICE}", ReturnCode.UNSUPPORTED)
    return driver


def _builds_for(machine: str, cpu: Cpu) -> bool:
    architecture = re.sub(r"^arm(v7\w*)?$", "armv7", machine.partition("-")[0])
    return architecture == cpu.architecture and ("android" in machine) == cpu.is_android


def _aimed(text: object, cpu: Cpu, triple: str) -> tuple[str, ...]:
    """A clang that builds for another machine is told the triple."""
    words = _words(text)
    if not words:
        raise Error(f"cc is {text!r}; give a C compiler's command, such as 'clang --sysroot=DIR'")
    program = shutil.which(words[0])
    if program is None:
        message = f"cannot find the C compiler {words[0]!r}; give its path, or leave cc out for zig"
        raise Error(message, ReturnCode.INVALID_PATH)
    plain = (str(Path(program).absolute()), *words[1:])
    machine = run_driver(plain, ["-dumpmachine"]).strip()
    # An OpenHarmony SDK's clang builds for its own host until it is told otherwise.
    if _builds_for(machine, cpu):
        return plain
    if not any(word.startswith(("-target", "--target")) for word in words):
        aimed = (*plain, f"--target={triple}")
        try:
            if _builds_for(run_driver(aimed, ["-dumpmachine"]), cpu):
                return aimed
        except Error:
            pass  # only clang has the option
    advice = android.ADVICE if cpu.is_android else "name a cross-compiler, or leave cc out for zig"
    raise Error(
        f"the C compiler {words[0]!r} builds for {machine or 'an unknown machine'}, but the target "
        f"{cpu.name!r} is {cpu.architecture}; {advice}"
    )


def _words(text: object) -> list[str]:
    """Split a command as a shell would, unless all of it is the path of a program."""
    if not isinstance(text, str | os.PathLike) or "\0" in (whole := os.fsdecode(text)):
        return []
    if not isinstance(text, str) or shutil.which(whole):
        return [whole]
    try:
        return shlex.split(whole)
    except ValueError as error:
        raise Error(f"cc is {text!r}, which a shell could not split: {error}") from None


def run_driver(
    command: Sequence[str], arguments: Sequence[str | Path], work: Path | None = None
) -> str:
    """Return what it prints. It keeps the user's folder and environment, as an SDK may need.

    Its temporary files go in `work`, so that it leaves none if it is killed.
    """
    environment = None if work is None else {**os.environ, "TMPDIR": str(work)}
    try:
        done = run_tool([*command, *arguments], environment=environment)
    except OSError as error:
        message = f"cannot run the C compiler {command[0]}: {error.strerror}"
        raise Error(message, ReturnCode.INVALID_PATH) from None
    if work:
        raise_shortage(done, work)
    if done.returncode:
        raise Error(
            f"the C compiler `{shlex.join(command)}` ended with {ending(done.returncode)}; it "
            f"must take gcc's options and have the target's C library:\n{done.stderr}",
            ReturnCode.FAILED,
        )
    return done.stdout
