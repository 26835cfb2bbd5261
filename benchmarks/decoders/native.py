"""Runs the host's build tools, for llama.cpp and for the C files of this package."""

from __future__ import annotations

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import nnkiln


def run_tool(*arguments: object) -> None:
    command = list(map(str, arguments))
    try:
        subprocess.run(command, stdout=sys.stderr, check=True)
    except FileNotFoundError:
        raise nnkiln.Error(f"this benchmark needs {command[0]}; install it") from None
    except subprocess.CalledProcessError:
        raise nnkiln.Error(f"{' '.join(command)} failed") from None


def load_c_file(name: str, *flags: str) -> ctypes.CDLL:
    source = Path(__file__).with_name(name)
    with tempfile.TemporaryDirectory(prefix="nnkiln-") as scratch:
        library = Path(scratch, f"{source.stem}.so")
        run_tool("cc", "-O2", "-march=native", "-shared", "-fPIC", source, "-o", library, *flags)
        return ctypes.CDLL(str(library))
