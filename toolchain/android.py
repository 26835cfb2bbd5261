"""Finds the C compiler for Android, whose C library only the NDK has."""

from __future__ import annotations

import os
from pathlib import Path

from ..runtime.errors import Error, ReturnCode

_VARIABLE = "ANDROID_NDK_HOME"
_CLANG = "toolchains/llvm/prebuilt/*/bin/clang"
ADVICE = f"set {_VARIABLE} to the NDK's folder, or give its clang as cc"


def ndk_clang() -> Path:
    home = os.environ.get(_VARIABLE)
    found = sorted(Path(home).glob(_CLANG)) if home else []
    if not found:
        lacking = f"{home} has no {_CLANG}" if home else f"{_VARIABLE} is not set"
        message = f"a library for Android needs Android's NDK, but {lacking}; {ADVICE}"
        raise Error(message, ReturnCode.UNSUPPORTED)
    return found[0]
