"""Prepares a model for one device, as NNRt's `OH_NNCompilation` does."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from ..compiler.frontends.nnrt.arrays import is_integer
from ..compiler.frontends.nnrt.descriptions import read_member
from ..compiler.frontends.nnrt.devices import Device, find_device
from ..compiler.frontends.nnrt.enums import DeviceType, PerformanceMode, Priority
from ..runtime.errors import Error, ReturnCode
from ..runtime.loader import Network
from ..targets.catalog import resolve_cpu
from ..toolchain.folders import work_folder
from . import cache
from .image import Image

if TYPE_CHECKING:
    from ..compiler.driver import AnyModel

_NOT_THE_FILES_FAULT = (
    ReturnCode.MEMORY_ERROR,
    ReturnCode.UNAVAILABLE_DEVICE,
    ReturnCode.OPERATION_FORBIDDEN,
)


class Compilation:
    """A model and its settings. They are only recorded here; `build` checks and applies them.

    Args:
        model: A finished `Model`, or anything else that `nnkiln.compile` takes. Leave it out to
            load what is in `cache_dir`.
        device: One of `devices()`, or its id. 0 is the first.
        target: A CPU from `nnkiln targets`, to make a cache or bytes for another machine. A
            processor and features may follow its name: "aarch64-ohos cortex-a76 -dotprod".
        cache_dir: An existing directory for this model alone. Nothing checks that a cache that
            was made in Python came from the same model.
        cache_version: Raise it whenever the model changes.
        float16: Lets float32 be computed in half precision. Only CUDA's tensor cores use it.
        performance_mode: A hint, which changes nothing on the CPU.
        priority: A hint, which changes nothing on the CPU.
    """

    def __init__(
        self,
        model: AnyModel | None = None,
        *,
        device: Device | int = 0,
        target: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_version: int = 0,
        float16: bool = False,
        performance_mode: PerformanceMode = PerformanceMode.NONE,
        priority: Priority = Priority.NONE,
    ) -> None:
        self._model, self._device, self._target = model, device, target
        self._cache_dir, self._version = cache_dir, cache_version
        self._float16, self._performance_mode, self._priority = float16, performance_mode, priority
        self._image: Image | None = None
        self._from_cache = False
        self._digest = b""

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview, *, device: Device | int = 0) -> Self:
        """Return the built compilation that `to_bytes` exported. It is code: trust its source."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise Error(f"data is a {type(data).__name__}; it must be the bytes from to_bytes")
        chosen, entry = find_device(device), cache.decode(bytes(data), "the data")
        compilation = cls(device=chosen, cache_version=entry.version)
        compilation._image, compilation._from_cache = _open(entry, chosen, "the data"), True
        compilation._digest = entry.digest
        return compilation

    @classmethod
    def from_library(cls, path: str | os.PathLike[str], *, device: Device | int = 0) -> Self:
        """Return a built compilation of a library that `nnkiln.compile` wrote."""
        chosen = find_device(device)
        compilation = cls(device=chosen)
        try:
            library = Path(path).read_bytes()
        except (OSError, TypeError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise Error(f"cannot read {path}: {reason}", ReturnCode.INVALID_PATH) from None
        try:
            compilation._image = Image(library, chosen)
        except Error as error:
            raise Error(f"{path}: {error}", error.code) from None
        return compilation

    @property
    def built(self) -> bool:
        return self._image is not None

    @property
    def from_cache(self) -> bool:
        """Whether a cache or exported bytes were loaded, so that nothing was compiled."""
        return self._from_cache

    def build(self) -> Self:
        """Compile the model or load its cache, once, and return this compilation."""
        if self.built:
            message = "the compilation is already built; that is done once"
            raise Error(message, ReturnCode.OPERATION_FORBIDDEN)
        self._check_settings()
        device = find_device(self._device)
        target = _full_target(self._target, device)
        file = None if self._cache_dir is None else cache.file_in(self._cache_dir)
        if file and (image := self._cached(file, device, target)):
            self._from_cache = True
        else:
            library = self._compile(device, target)
            image = Image(library, device, target)
            if file:
                cache.write(file, cache.Entry(self._version, device.id, library))
        self._image, self._model = image, None
        return self

    def to_bytes(self) -> bytes:
        """Export a built compilation, as the bytes of its cache file."""
        library, device = self._built_image().read(), find_device(self._device)
        return cache.Entry(self._version, device.id, library, self._digest).encode()

    def load(self, threads: int | None = None) -> Network:
        """Return a built compilation as `nnkiln.load` would. `Executor` runs one of these."""
        return self._built_image().load(threads)

    def _built_image(self) -> Image:
        if self._image is None:
            message = "the compilation is not built; call build first"
            raise Error(message, ReturnCode.OPERATION_FORBIDDEN)
        return self._image

    def _check_settings(self) -> None:
        if not getattr(self._model, "finished", True):
            raise Error("the model is not finished; call finish first")
        if not is_integer(self._version) or not 0 <= self._version <= cache.MAX_VERSION:
            found = f"cache_version is {self._version!r}"
            raise Error(f"{found}; it must be an int from 0 to {cache.MAX_VERSION}")
        if not isinstance(self._float16, bool | np.bool):
            raise Error(f"float16 is {self._float16!r}; it must be True or False")
        read_member(PerformanceMode, self._performance_mode, "performance_mode")
        read_member(Priority, self._priority, "priority")

    def _cached(self, file: Path, device: Device, target: str | None) -> Image | None:
        """Return the cached library, or None if the model is to be compiled."""
        try:
            entry = cache.read(file)
            if entry is None:
                return None
            # The version of another device's cache says nothing about this one's.
            if entry.version == self._version or entry.device != device.id:
                if entry.digest and self._model is not None:
                    return None  # it is bound to a C program's model, which this one need not be
                image = _open(entry, device, str(file), target)
                self._digest = entry.digest
                return image
        except Error as error:
            if error.code != ReturnCode.INVALID_FILE or self._model is None:
                raise
            return None
        found = f"cache_version is {self._version}, but {file} has version {entry.version}"
        if entry.version > self._version:
            raise Error(f"{found}, which is newer; give at least that, or delete the file")
        if self._model is None:
            raise Error(f"{found}; give that version, or the model to compile")
        return None

    def _compile(self, device: Device, target: str | None) -> bytes:
        if self._model is None:
            where = "no cache_dir" if self._cache_dir is None else f"no cache in {self._cache_dir}"
            raise Error(f"there is no model and {where}; give one of them")
        from ..compiler.driver import compile  # which imports TVM
        from ..compiler.options import split_target

        precision = "float16" if self._float16 and device.has_tensor_cores else "float32"
        with work_folder() as folder:
            path = folder / "model.so"
            compile(self._model, path, **split_target(target or device.target), precision=precision)
            return path.read_bytes()


def _full_target(target: object, device: Device) -> str | None:
    """Return a target as a library's description names it, or None for this machine."""
    if target is None or (isinstance(target, str) and target == "host"):
        return None
    if not isinstance(target, str):
        raise Error(f"target is {target!r}; it must be a name from `nnkiln targets`, or None")
    if device.type != DeviceType.CPU:
        raise Error(f"there is a target, but the device is {device.name!r}; only the CPU takes one")
    from ..compiler.options import CompileOptions, split_target  # which imports TVM

    options = split_target(target)
    resolve_cpu(options["target"])
    return CompileOptions(**options).find_target().name


def _open(entry: cache.Entry, device: Device, origin: str, target: str | None = None) -> Image:
    if entry.device != device.id:
        raise cache.unusable(origin, f"it is for device {entry.device}, not {device.id}")
    try:
        return Image(entry.library, device, target)
    except Error as error:
        if error.code in _NOT_THE_FILES_FAULT:
            raise
        # It is for another processor, or from an nnkiln with another ABI.
        raise Error(f"{origin}: {error}", ReturnCode.INVALID_FILE) from None
