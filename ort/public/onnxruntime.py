"""ONNX Runtime's names, so that `import nnkiln.onnxruntime as ort` is a program's whole change.

At the top of a clone this file would hide the real onnxruntime, so it is on nnkiln's `__path__`.
"""

from __future__ import annotations

from nnkiln.ort.binding import IOBinding, OrtValue
from nnkiln.ort.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from nnkiln.ort.providers import get_all_providers, get_available_providers, get_device
from nnkiln.ort.session import InferenceSession
from nnkiln.ort.signature import ModelMetadata, NodeArg

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]

# The release whose API this follows. Programs compare it, to learn which calls there are.
__version__ = "1.32.0"


def disable_telemetry_events() -> None:
    """nnkiln has no telemetry."""


def enable_telemetry_events() -> None:
    """nnkiln has no telemetry."""


def set_default_logger_severity(severity: int) -> None:
    """nnkiln writes no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """nnkiln writes no log."""


def preload_dlls(*arguments: object, **options: object) -> None:
    """A library needs none but the driver."""
