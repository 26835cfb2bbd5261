"""Reading a model's file, and the tensors stored in it."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, inliner, numpy_helper
from onnx.checker import ValidationError
from onnx.external_data_helper import uses_external_data

from ....runtime.errors import Error, ReturnCode
from ...graph import DTYPES, Tensor, constant

_DTYPES: dict[int, str] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)): dtype for dtype in DTYPES
}
_EXPORT_AGAIN = "export or download the model again"


def damaged(problem: str, remedy: str = _EXPORT_AGAIN) -> Error:
    return Error(f"{problem}; {remedy}", ReturnCode.INVALID_FILE)


def read_model(path: Path) -> onnx.ModelProto:
    """Parse a file. External data stays on disk until `read_tensor` asks for it."""
    try:
        return onnx.load_model(path, format="protobuf", load_external_data=False)
    except OSError as error:
        message = f"cannot read {path}: {error.strerror}; give the path of an .onnx file"
        raise Error(message, ReturnCode.INVALID_PATH) from None
    except DecodeError:
        if path.suffix == ".tflite":
            message = f"{path} is a TFLite model, which is not supported; convert it to ONNX"
            raise Error(message, ReturnCode.UNSUPPORTED) from None
        size = path.stat().st_size
        raise damaged(f"{path} ({size} bytes) is cut short or is not an ONNX model") from None


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model whose nodes call no local functions. It may lack the initializers."""
    if not model.functions:
        return model
    # The inliner copies its model several times, so it gets the weights' names only.
    weights = [onnx.ValueInfoProto(name=tensor.name) for tensor in model.graph.initializer]
    graph = onnx.GraphProto(
        node=model.graph.node, input=[*model.graph.input, *weights], output=model.graph.output
    )
    skeleton = onnx.ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=graph,
    )
    try:
        return inliner.inline_local_functions(skeleton)
    except (RuntimeError, ValidationError, ValueError) as error:
        raise damaged(f"the model's functions cannot be inlined: {error}") from None


def read_dtype(code: int, role: str) -> str:
    """Return the dtype of one of ONNX's element types."""
    if code in _DTYPES:
        return _DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise damaged(f"{role} has the unknown element type {code}")
    found = TensorProto.DataType.Name(code).lower()
    message = f"{role} is {found}; the supported dtypes are {', '.join(DTYPES)}"
    raise Error(message, ReturnCode.UNSUPPORTED)


def read_tensor(stored: TensorProto, folder: Path | None, role: str) -> Tensor:
    """Return a stored tensor as a constant. External data must lie inside `folder`."""
    dtype = read_dtype(stored.data_type, role)
    if folder is None and uses_external_data(stored):
        raise Error(f"{role} has its data in another file; give the model's path, not a ModelProto")
    if any(extent < 0 for extent in stored.dims):
        raise damaged(f"{role} has the negative shape {list(stored.dims)}")
    try:
        return constant(numpy_helper.to_array(stored, str(folder or "")))
    except (OSError, ValidationError, ValueError) as error:
        problem = f"{role} ({dtype}{list(stored.dims)}) cannot be read: {error}"
        if uses_external_data(stored):
            raise damaged(problem, "its data file must be whole, in the model's folder") from None
        raise damaged(problem) from None
