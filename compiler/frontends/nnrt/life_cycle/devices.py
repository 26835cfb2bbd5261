"""The devices that a model can be compiled for and run on."""

from __future__ import annotations

from dataclasses import dataclass

from .....runtime.errors import Error, ReturnCode
from ..arrays import is_integer
from ..enums import DeviceType


@dataclass(frozen=True)
class Device:
    """`id` is stored in caches, so it is the same in every process. `target` is `compile`'s."""

    id: int
    name: str
    type: DeviceType
    target: str


def devices() -> tuple[Device, ...]:
    """Return this machine's devices. Wherever one is asked for, the id 0 means the first."""
    return (Device(1, "cpu", DeviceType.CPU, "host"),)


def find_device(device: Device | int) -> Device:
    if not isinstance(device, Device) and not is_integer(device):
        raise Error(f"device is {device!r}; it must be an nnrt.Device or its id")
    for known in devices():
        if device in (0, known.id, known):
            return known
    listed = ", ".join(f"{known.id} ({known.name})" for known in devices())
    raise Error(f"there is no device {device!r}; choose one of {listed}", ReturnCode.FAILED)
