"""The devices that a model can be compiled for and run on."""

from __future__ import annotations

from dataclasses import dataclass

from ....runtime.drivers import Accelerator, accelerators
from ....runtime.errors import Error, ReturnCode
from ....targets.catalog import resolve
from ....targets.gpu import Gpu
from .arrays import is_integer
from .enums import DeviceType

_FIRST_IDS = {"cuda": 1000, "opencl": 2000}
# OpenCL on a processor is not NNRt's CPU, which callers expect to be the first device alone.
_TYPES = {"gpu": DeviceType.GPU, "cpu": DeviceType.OTHERS, "other": DeviceType.ACCELERATOR}


@dataclass(frozen=True)
class Device:
    """`id` is stored in caches, so it is the same in every process. `target` is `compile`'s."""

    id: int
    name: str
    type: DeviceType
    target: str
    number: int | None = None  # an accelerator's, which is `load`'s `device`

    @property
    def has_tensor_cores(self) -> bool:
        target = None if self.number is None else resolve(self.target)
        return isinstance(target, Gpu) and target.has_tensor_cores


_CPU = Device(1, "cpu", DeviceType.CPU, "host")


def devices() -> tuple[Device, ...]:
    """Return this machine's devices. Wherever one is asked for, the id 0 means the first."""
    return (_CPU, *map(_device, filter(_is_usable, accelerators())))


def _is_usable(found: Accelerator) -> bool:
    target = resolve(found.api)
    assert isinstance(target, Gpu)
    return found.capability >= min(target.capabilities, default=0)


def _device(found: Accelerator) -> Device:
    name = f"{found.api}:{found.number} {found.name}"
    identity = _FIRST_IDS[found.api] + found.number
    return Device(identity, name, _TYPES[found.kind], found.api, found.number)


def find_device(device: Device | int) -> Device:
    if not isinstance(device, Device) and not is_integer(device):
        raise Error(f"device is {device!r}; it must be an nnrt.Device or its id")
    if device in (0, _CPU.id, _CPU):  # without waking any driver
        return _CPU
    for known in devices():
        if device in (known.id, known):
            return known
    listed = ", ".join(f"{known.id} ({known.name})" for known in devices())
    raise Error(f"there is no device {device!r}; choose one of {listed}", ReturnCode.FAILED)
