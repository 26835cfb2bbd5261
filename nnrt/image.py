"""A library that is held privately, so that nothing can change it after it has been checked."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref

from ..compiler.frontends.nnrt.devices import Device
from ..runtime.description import read_description
from ..runtime.errors import Error, ReturnCode
from ..runtime.loader import Network, load
from ..toolchain.cache import cache_directory
from ..toolchain.folders import temporary_root


class Image:
    """The file has no name, so it goes when the process does, however that ends.

    With a `target`, the library must be for that, and need not run on this machine.
    """

    def __init__(
        self, library: bytes | memoryview, device: Device, target: str | None = None
    ) -> None:
        self._device = device
        self._descriptor = _hold(library)
        weakref.finalize(self, os.close, self._descriptor)
        if target is None:
            self.load(1).close()  # which shows that it runs on this device
        elif (found := read_description(self._path).target) != target:
            message = f"the library is for the target {found!r}, not {target!r}"
            raise Error(message, ReturnCode.INVALID_FILE)

    @property
    def _path(self) -> str:
        return f"/proc/self/fd/{self._descriptor}"

    def load(self, threads: int | None) -> Network:
        path = self._path
        try:
            _check_kind(path, self._device)
            return load(path, threads, device=self._device.number)
        except Error as error:
            raise Error(str(error).replace(path, "the library"), error.code) from None

    def read(self) -> bytes:
        with mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as mapped:
            return mapped.read()


def _hold(library: bytes | memoryview) -> int:
    problems = []
    # The cache comes first, as code often may not be run from the folder for temporary files.
    for folder in dict.fromkeys([cache_directory(), temporary_root()]):
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(library)
                file.flush()
                return os.dup(file.fileno())
        except OSError as error:
            problems.append(f"{folder}: {error.strerror}")
    raise Error(f"cannot hold the library in {', or in '.join(problems)}", ReturnCode.MEMORY_ERROR)


def _check_kind(path: str, device: Device) -> None:
    description = read_description(path)
    if (description.device.api if description.device else "host") != device.target:
        raise Error(
            f"{path} is for the target {description.target!r}, but the device is {device.name!r}; "
            "give one of its kind from nnrt.devices()",
            ReturnCode.INVALID_FILE,
        )
