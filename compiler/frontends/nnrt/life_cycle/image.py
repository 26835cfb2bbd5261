"""A library that is held privately, so that nothing can change it after it has been checked."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref

from .....runtime.errors import Error, ReturnCode
from .....runtime.loader import Network, load
from .....targets.cache import cache_directory


class Image:
    """The file has no name, so it goes when the process does, however that ends."""

    def __init__(self, library: bytes | memoryview) -> None:
        try:
            # Code often may not be run from the system's folder for temporary files.
            with tempfile.TemporaryFile(dir=cache_directory()) as file:
                file.write(library)
                self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
        except OSError as error:
            message = f"cannot hold the library in {cache_directory()}: {error.strerror}"
            raise Error(message, ReturnCode.MEMORY_ERROR) from None
        self.load(1).close()  # which shows that it runs on this processor

    def load(self, threads: int | None) -> Network:
        path = f"/proc/self/fd/{self._descriptor}"
        try:
            return load(path, threads)
        except Error as error:
            raise Error(str(error).replace(path, "the library"), error.code) from None

    def read(self) -> bytes:
        with mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as mapped:
            return mapped.read()
