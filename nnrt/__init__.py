"""The API of OpenHarmony's Neural Network Runtime (NNRt), in Python's idiom.

A `Model` describes a network by index, as NNRt does, and a `Builder` by name. A `Compilation`
prepares either for a device, and an `Executor` runs it.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ..compiler.frontends.nnrt.devices import Device, devices
from ..compiler.frontends.nnrt.enums import (
    CoordinateTransformMode,
    DataType,
    DepthToSpaceMode,
    DeviceType,
    EltwiseMode,
    Format,
    FuseType,
    NormRegion,
    Op,
    PaddingMode,
    PadMode,
    PerformanceMode,
    Priority,
    RoundMode,
    TensorType,
)
from ..compiler.frontends.nnrt.values import QuantParam, Value
from ..runtime.errors import ReturnCode
from .compilation import Compilation
from .executor import Executor
from .tensors import TensorDesc

if TYPE_CHECKING:
    from ..compiler.frontends.nnrt.builder import Builder
    from ..compiler.frontends.nnrt.model import Model

__all__ = [
    "Builder",
    "Compilation",
    "CoordinateTransformMode",
    "DataType",
    "DepthToSpaceMode",
    "Device",
    "DeviceType",
    "EltwiseMode",
    "Executor",
    "Format",
    "FuseType",
    "Model",
    "NormRegion",
    "Op",
    "PadMode",
    "PaddingMode",
    "PerformanceMode",
    "Priority",
    "QuantParam",
    "ReturnCode",
    "RoundMode",
    "TensorDesc",
    "TensorType",
    "Value",
    "devices",
]

# These import TVM, which a program that only loads a cache does without.
_LAZY = {"Builder": "..compiler.frontends.nnrt.builder", "Model": "..compiler.frontends.nnrt.model"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __package__), name)


def __dir__() -> list[str]:
    return __all__
