"""The compiler as `OH_NNCompilation_Build` runs it. csrc/core/compiler.c is the other side.

A program without a cache asks for the same library at each start, so nnkiln's own cache keeps it.
"""

from __future__ import annotations

import hashlib
import os
import struct
import sys
import warnings
from contextlib import suppress

from ...runtime.errors import Error, InternalError, ReturnCode
from ...targets.catalog import resolve_cpu
from ...targets.host import host_identity
from ...toolchain import cache, library_cache
from ...toolchain.folders import work_folder
from ...toolchain.sources import SOURCE_DIGEST

# The return code and a length. The library follows, or else the text of the refusal.
_REPLY = struct.Struct("<QQ")


def serve(target: str) -> None:
    """Compile the record on standard input, and write the reply to standard output."""
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # so that nothing that a tool prints gets into the reply
        code, content = _answer(sys.stdin.buffer.read(), target)
        reply.write(_REPLY.pack(code, len(content)))
        reply.write(content)


def _answer(record: bytes, target: str) -> tuple[ReturnCode, bytes]:
    try:
        digest = hashlib.sha256(record).hexdigest()
        key = library_cache.key_of(__name__, digest, target, host_identity(), SOURCE_DIGEST)
        with suppress(OSError):
            if kept := library_cache.find(key):
                return ReturnCode.SUCCESS, kept.read_bytes()
        return ReturnCode.SUCCESS, _compile(record, target, key)
    except MemoryError:
        return ReturnCode.MEMORY_ERROR, b"the compiler ran out of memory"
    except Exception as error:
        refusal = error if isinstance(error, Error) else InternalError(repr(error))
        return refusal.code, str(refusal).encode(errors="replace")


def _compile(record: bytes, target: str, key: str) -> bytes:
    # These import TVM, which takes most of a small model's time.
    from ...compiler.driver import compile
    from ...compiler.options import split_target
    from .record import read_model

    options = split_target(target)
    resolve_cpu(options["target"])
    with work_folder(cache.cache_directory()) as folder:
        with warnings.catch_warnings(record=True) as caught:
            path = compile(read_model(record), folder / "model.so", **options)
        for warning in caught:
            print(f"nnkiln: warning: {warning.message}", file=sys.stderr)
        library = path.read_bytes()
        if not caught:  # or the next build would not repeat the warnings
            library_cache.keep(key, path)
        return library
