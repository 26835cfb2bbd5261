"""The exceptions that nnkiln raises, and the NNRt return codes that they carry."""

from __future__ import annotations

import sys
from enum import IntEnum


class ReturnCode(IntEnum):
    """NNRt's `OH_NN_ReturnCode`."""

    SUCCESS = 0
    FAILED = 1
    INVALID_PARAMETER = 2
    MEMORY_ERROR = 3
    OPERATION_FORBIDDEN = 4
    NULL_PTR = 5
    INVALID_FILE = 6
    UNAVALIDABLE_DEVICE = 7  # NNRt's deprecated misspelling of 14
    INVALID_PATH = 8
    TIMEOUT = 9
    UNSUPPORTED = 10
    CONNECTION_EXCEPTION = 11
    SAVE_CACHE_EXCEPTION = 12
    DYNAMIC_SHAPE = 13
    UNAVAILABLE_DEVICE = 14


class Error(Exception):
    """The base of all that nnkiln raises. `code` is the NNRt return code."""

    def __init__(self, message: str, code: ReturnCode = ReturnCode.INVALID_PARAMETER) -> None:
        super().__init__(message)
        self.code = code


class InternalError(Error):
    """A fault in nnkiln or a tool below it, not in the user's model."""

    def __init__(self, message: str, code: ReturnCode = ReturnCode.FAILED) -> None:
        super().__init__(message, code)

    def __str__(self) -> str:
        return f"{self.args[0]}\nThis is a bug in nnkiln, not in your model. Please report it."


def require_linux() -> None:
    if not sys.platform.startswith(("linux", "android")):
        raise Error(
            f"nnkiln needs Linux, but this is {sys.platform}; use a container, a virtual machine "
            "or WSL",
            ReturnCode.UNSUPPORTED,
        )
