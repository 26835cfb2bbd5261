"""The model API of OpenHarmony's Neural Network Runtime (NNRt), in Python's idiom.

`Model` describes a network by index, as NNRt does, and `Builder` by name. Both record a `Recipe`
of calls to the builders in `families`. `declaration` says how a builder is written.
"""

from ....runtime.errors import ReturnCode
from .builder import Builder
from .enums import (
    CoordinateTransformMode,
    DataType,
    DepthToSpaceMode,
    EltwiseMode,
    Format,
    FuseType,
    NormRegion,
    Op,
    PaddingMode,
    PadMode,
    RoundMode,
    TensorType,
)
from .model import Model
from .values import QuantParam, Value

__all__ = [
    "Builder",
    "CoordinateTransformMode",
    "DataType",
    "DepthToSpaceMode",
    "EltwiseMode",
    "Format",
    "FuseType",
    "Model",
    "NormRegion",
    "Op",
    "PadMode",
    "PaddingMode",
    "QuantParam",
    "ReturnCode",
    "RoundMode",
    "TensorType",
    "Value",
]
