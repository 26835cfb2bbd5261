"""nnkiln compiles a neural network into one standalone shared library.

Names are imported on first use, so that `nnkiln.load` never pays for the compiler.
"""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import nnrt as nnrt
    from . import onnx_backend as onnx_backend
    from .compiler.driver import compile as compile
    from .compiler.frontends.common.custom import operator as operator
    from .compiler.frontends.nnrt.builder import Builder as Builder
    from .compiler.relax import to_relax as to_relax
    from .nnrt.c_api.building import ndk as ndk
    from .ort.public import onnxruntime as onnxruntime
    from .ort.session import InferenceSession as InferenceSession
    from .runtime.errors import Error as Error
    from .runtime.loader import Network as Network
    from .runtime.loader import load as load
    from .runtime.session import Session as Session
    from .toolchain.cache import cache as cache
    from .tools.benchmarking import bench as bench
    from .tools.generation import generate as generate
    from .tools.inspection import inspect as inspect
    from .tools.profiling import profile as profile
    from .tools.verification import verify as verify
    from .tuning.tuner import tune as tune

__version__ = "0.1.0"
__path__.append(str(Path(__file__).parent / "ort" / "public"))  # for nnkiln.onnxruntime

_ATTRIBUTES = {
    "Builder": ".compiler.frontends.nnrt.builder",
    "Error": ".runtime.errors",
    "InferenceSession": ".ort.session",
    "Network": ".runtime.loader",
    "Session": ".runtime.session",
    "bench": ".tools.benchmarking",
    "cache": ".toolchain.cache",
    "compile": ".compiler.driver",
    "generate": ".tools.generation",
    "inspect": ".tools.inspection",
    "load": ".runtime.loader",
    "ndk": ".nnrt.c_api.building",
    "operator": ".compiler.frontends.common.custom",
    "profile": ".tools.profiling",
    "to_relax": ".compiler.relax",
    "tune": ".tuning.tuner",
    "verify": ".tools.verification",
}
_MODULES = {"nnrt": ".nnrt", "onnx_backend": ".onnx_backend", "onnxruntime": ".onnxruntime"}

__all__ = [*_ATTRIBUTES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in __all__ and name != "Error":  # before an import fails on what only Linux has
        import_module(".runtime.errors", __name__).require_linux()
    if name in _MODULES:
        value = import_module(_MODULES[name], __name__)
    elif name in _ATTRIBUTES:
        with import_module(".runtime.garbage", __name__).collecting_rarely():
            value = getattr(import_module(_ATTRIBUTES[name], __name__), name)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
