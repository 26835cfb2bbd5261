"""A C compiler of the user's, in place of zig: an SDK's clang, or a cross gcc."""

from __future__ import annotations

import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ..runtime.errors import Error, ReturnCode
from .cpu import Cpu


def find_driver(text: object, cpu: Cpu) -> tuple[str, ...]:
    """Return the words of a command that compiles C for `cpu`. A clang is told the triple."""
    try:
        words = shlex.split(text) if isinstance(text, str) else []
    except ValueError as error:
        raise Error(f"cc is {text!r}, which a shell could not split: {error}") from None
    if isinstance(text, Path):
        words = [str(text)]
    if not words:
        raise Error(f"cc is {text!r}; give a C compiler's command, such as 'clang --sysroot=DIR'")
    program = shutil.which(words[0])
    if program is None:
        message = f"cannot find the C compiler {words[0]!r}; give its path, or leave cc out for zig"
        raise Error(message, ReturnCode.INVALID_PATH)
    plain = (str(Path(program).absolute()), *words[1:])
    machine = run_driver(plain, ["-dumpmachine"]).strip()
    # An OpenHarmony SDK's clang builds for its own host until it is told otherwise.
    if machine.partition("-")[0] == cpu.architecture:
        return plain
    if not any(word.startswith(("-target", "--target")) for word in words):
        aimed = (*plain, f"--target={cpu.triple}")
        try:
            if run_driver(aimed, ["-dumpmachine"]).startswith(cpu.architecture):
                return aimed
        except Error:
            pass  # only clang has the option
    raise Error(
        f"the C compiler {words[0]!r} builds for {machine or 'an unknown machine'}, but the target "
        f"{cpu.name!r} is {cpu.architecture}; name a cross-compiler, or leave cc out for zig"
    )


def run_driver(command: Sequence[str], arguments: Sequence[str | Path]) -> str:
    """Return what it prints. It keeps the user's folder and environment, as an SDK may need."""
    try:
        result = subprocess.run(
            [*command, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except OSError as error:
        message = f"cannot run the C compiler {command[0]}: {error.strerror}"
        raise Error(message, ReturnCode.INVALID_PATH) from None
    if result.returncode:
        raise Error(
            f"the C compiler `{shlex.join(command)}` ended with status {result.returncode}; it "
            f"must take gcc's options and have the target's C library:\n{result.stderr.strip()}",
            ReturnCode.FAILED,
        )
    return result.stdout
