"""Runs a library for another architecture, through qemu-user and the small program runner.c."""

from __future__ import annotations

import os
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from ..runtime.arrays import Array, Arrays, dense_input, in_order
from ..runtime.description import TensorInfo, description_of, read_description
from ..runtime.elf import needs_musl, require_shared
from ..runtime.errors import Error, ReturnCode
from ..runtime.loader import Network, check_threads, load
from ..runtime.opening import open_library
from ..runtime.resource_limits import usable_cores
from ..runtime.seal import check_seal
from ..toolchain import linker
from ..toolchain.folders import work_folder
from ..toolchain.process import ending, run_tool
from .qemu import Qemu, find_qemu

_RUNNER = Path(__file__).with_name("runner.c")
_FAILURE = 64  # as in runner.c


def load_or_emulate(
    path: str | os.PathLike[str], threads: int | None = None
) -> Network | EmulatedNetwork:
    description = read_description(path)
    if description.architecture == os.uname().machine and "-ohos" not in description.target:
        return load(path, threads)
    return EmulatedNetwork(path, threads)


class EmulatedNetwork:
    """Stands in for a `Network`. Each run is a process of its own, and says nothing about speed."""

    def __init__(self, path: str | os.PathLike[str], threads: int | None = None) -> None:
        check_threads(threads)
        with open_library(path) as elf:
            self.description = description_of(elf)
            require_shared(elf)
            check_seal(elf)
        if "-android" in self.description.target:
            message = f"cannot run {path}: it needs Android's C library; run it on a device"
            raise Error(message, ReturnCode.UNSUPPORTED)
        self.inputs, self.outputs = self.description.inputs, self.description.outputs
        self.threads = int(threads or usable_cores())
        self._path = Path(path).absolute()
        bits = max(
            n for n in (128, 256, 512) if n == 128 or f"zvl{n}b" in self.description.features
        )
        try:
            self.qemu: Qemu = find_qemu(self.description.architecture, needs_musl(self._path), bits)
        except Error as error:
            raise Error(f"cannot run {path}: {error}", error.code) from None

    def run(self, inputs: Arrays) -> list[Array]:
        arrays = list(map(dense_input, in_order(inputs, self.inputs, "input"), self.inputs))
        with work_folder() as folder:
            request, reply = Path(folder, "request"), Path(folder, "reply")
            with request.open("wb") as file:
                for array in arrays:
                    file.write(np.array([array.ndim, *array.shape, array.nbytes], "<i8").tobytes())
                    file.write(array.tobytes())
            runner = linker.build_program(_RUNNER, self.qemu.linker_triple, folder)
            # By a plain name, since dlopen would expand $ORIGIN in a path.
            (folder / "library.so").symlink_to(self._path)
            arguments = [str(runner), "./library.so", str(self.threads), request.name, reply.name]
            # These name libraries of the host's, which the guest's loader would try to use.
            environment = {k: v for k, v in os.environ.items() if not k.startswith("LD_")}
            done = run_tool([*self.qemu.command, *arguments], folder, environment)
            if done.returncode:
                raise self._failure(done.returncode, done.stderr, reply)
            with reply.open("rb") as result:
                return [_receive(result, tensor) for tensor in self.outputs]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Nothing outlives a run."""

    def _failure(self, status: int, report: str, reply: Path) -> Error:
        if status - _FAILURE in list(ReturnCode) and reply.exists():
            return Error(reply.read_text(errors="replace"), ReturnCode(status - _FAILURE))
        return Error(
            f"running {self._path} with `{' '.join(self.qemu.command)}` failed "
            f"({ending(status)}): {report}",
            ReturnCode.FAILED,
        )


def _receive(file: BinaryIO, tensor: TensorInfo) -> Array:
    _, *shape, size = np.frombuffer(file.read(8 * (len(tensor.shape) + 2)), "<i8").tolist()
    return np.frombuffer(file.read(size), tensor.dtype).reshape(shape).copy()
