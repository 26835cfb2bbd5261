"""The compiler as `OH_NNCompilation_Build` runs it. csrc/core/compiler.c is the other side."""

from __future__ import annotations

import os
import struct
import sys
import warnings

from ...compiler.driver import compile
from ...compiler.options import split_target
from ...runtime.errors import Error, InternalError, ReturnCode
from ...targets.catalog import resolve_cpu
from ...toolchain.folders import work_folder
from .record import read_model

# The return code and a length. The library follows, or else the text of the refusal.
_REPLY = struct.Struct("<QQ")


def serve(target: str) -> None:
    """Compile the record on standard input, and write the reply to standard output."""
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # so that nothing that a tool prints gets into the reply
        with warnings.catch_warnings(record=True) as caught:
            code, content = _answer(sys.stdin.buffer.read(), target)
        for warning in caught:
            print(f"nnkiln: warning: {warning.message}", file=sys.stderr)
        reply.write(_REPLY.pack(code, len(content)))
        reply.write(content)


def _answer(record: bytes, target: str) -> tuple[ReturnCode, bytes]:
    try:
        options = split_target(target)
        resolve_cpu(options["target"])
        with work_folder() as folder:
            library = compile(read_model(record), folder / "model.so", **options)
            return ReturnCode.SUCCESS, library.read_bytes()
    except MemoryError:
        return ReturnCode.MEMORY_ERROR, b"the compiler ran out of memory"
    except Exception as error:
        refusal = error if isinstance(error, Error) else InternalError(repr(error))
        return refusal.code, str(refusal).encode(errors="replace")
