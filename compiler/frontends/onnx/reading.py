"""Reading a model's file, and the tensors stored in it."""

from __future__ import annotations

import math
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from numpy.typing import NDArray
from onnx import SparseTensorProto, TensorProto, numpy_helper
from onnx.checker import MAXIMUM_PROTOBUF
from onnx.external_data_helper import uses_external_data

from ....ir import limits
from ....ir.graph import DTYPES, Tensor, constant
from ....runtime.errors import Error, ReturnCode
from ..common.external import Folder
from ..common.file_types import HEAD_BYTES, impostor
from ..common.sparse import zeros_for
from .expansion import check_expansion
from .external import read_external
from .four_bits import HELD_AS, from_pairs, mark
from .inlining import inline_calls
from .names import escape_names
from .raw_data import LeftToProtobufError, without_raw_data

Stored: TypeAlias = TensorProto | SparseTensorProto
Bytes: TypeAlias = NDArray[np.uint8]

_DTYPES: dict[int, str] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)): dtype for dtype in DTYPES
}
_EXPORT_AGAIN = "export or download the model again"


def damaged(problem: str, remedy: str = _EXPORT_AGAIN) -> Error:
    return Error(f"{problem}; {remedy}", ReturnCode.INVALID_FILE)


def read_model(path: Path) -> onnx.ModelProto:
    """Parse a file. External data stays on disk until `read_tensor` asks for it."""
    try:
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
            _check_start(head, path.stat().st_size, str(path))
            content = path.read_bytes() if file.seekable() else head + file.read()
    except OSError as error:
        message = f"cannot read {path}: {error.strerror}; give the path of an .onnx file"
        raise Error(message, ReturnCode.INVALID_PATH) from None
    return parse_model(content, str(path))


def read_model_and_data(path: Path) -> tuple[onnx.ModelProto, dict[str, Bytes | None]]:
    """As `read_model`, but each initializer's `raw_data` is apart, under its name."""
    # Whatever is wrong with a file, `read_model` says what.
    with suppress(OSError, LeftToProtobufError, Error):
        if path.is_file() and (size := path.stat().st_size) <= MAXIMUM_PROTOBUF:
            with path.open("rb") as file:
                rest, places = without_raw_data(file, size)
                model = parse_model(rest, str(path))
                pairs = zip(model.graph.initializer, places, strict=True)
                return model, {x.name: _read(file, at) if at else None for x, at in pairs}
    return read_model(path), {}


def _read(file: BufferedReader, place: range) -> Bytes:
    data = np.empty(len(place), np.uint8)
    file.seek(place.start)
    if file.readinto(data.data) < len(place):
        raise LeftToProtobufError
    return data


def parse_model(content: bytes, label: str) -> onnx.ModelProto:
    _check_start(content[:HEAD_BYTES], len(content), label)
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise damaged(
            f"{label} ({len(content)} bytes) is cut short or is not an ONNX model, or it nests "
            f"graphs over {limits.MAX_NESTING} deep"
        ) from None
    if not model.HasField("graph"):
        raise damaged(f"{label} ({len(content)} bytes) holds no ONNX graph")
    escape_names(model)
    return model


def _check_start(head: bytes, size: int, label: str) -> None:
    if what := impostor(head):
        raise Error(f"{label} is not an ONNX model: it is {what}", ReturnCode.INVALID_FILE)
    if size > MAXIMUM_PROTOBUF:
        problem = f"{label} has {size} bytes, and no ONNX file can have over 2 GB"
        raise damaged(problem, "save the model with its weights as external data")


def initializers(graph: onnx.GraphProto) -> dict[str, Stored]:
    """Return a graph's weights by name, dense and sparse."""
    sparse = {stored.values.name: stored for stored in graph.sparse_initializer}
    return {**{stored.name: stored for stored in graph.initializer}, **sparse}


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model whose nodes call no local functions. It may lack the initializers."""
    check_expansion(model)
    if not model.functions:
        return model
    # The inliner copies its model several times, so it gets the weights' names only.
    weights = [onnx.ValueInfoProto(name=name) for name in initializers(model.graph)]
    graph = onnx.GraphProto(
        node=model.graph.node, input=[*model.graph.input, *weights], output=model.graph.output
    )
    return inline_calls(model, graph)


def read_dtype(code: int, role: str) -> str:
    """Return the dtype of one of ONNX's element types."""
    if code in _DTYPES:
        return _DTYPES[code]
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise damaged(f"{role} has the unknown element type {code}")
    found = TensorProto.DataType.Name(code).lower()
    message = f"{role} is {found}; the supported dtypes are {', '.join(DTYPES)}"
    raise Error(message, ReturnCode.UNSUPPORTED)


def read_tensor(
    stored: Stored, folder: Folder | None, role: str, raw: Bytes | None = None
) -> Tensor:
    """Return a stored tensor as a constant. External data must lie inside `folder`.

    `raw` is its `raw_data`, if that was read apart.
    """
    tensor = constant(_array(stored, folder, role, raw))
    values = stored.values if isinstance(stored, SparseTensorProto) else stored
    return mark(tensor) if values.data_type in HELD_AS else tensor


def _array(
    stored: Stored, folder: Folder | None, role: str, raw: Bytes | None = None
) -> NDArray[Any]:
    limits.check_rank(len(stored.dims), role)
    if any(extent < 0 for extent in stored.dims):
        raise damaged(f"{role} has the negative shape {list(stored.dims)}")
    if isinstance(stored, SparseTensorProto):
        return _dense(stored, folder, role)
    if stored.HasField("segment"):
        raise damaged(f"{role} is only a segment of a tensor", "save the tensor whole")
    dtype = HELD_AS.get(stored.data_type) or read_dtype(stored.data_type, role)
    is_external, count = uses_external_data(stored), math.prod(stored.dims)
    if is_external and folder is None:
        remedy = "give the model's path, not a ModelProto or its bytes"
        raise Error(f"{role} has its data in another file; {remedy}")
    problem = f"{role} ({dtype}{list(stored.dims)}) cannot be read"
    try:
        if stored.data_type in HELD_AS:
            pairs = _pairs(stored, count, folder) if raw is None or is_external else raw
            array = from_pairs(pairs, count, dtype).reshape(stored.dims)
        elif is_external and folder:
            array = read_external(stored, dtype, count, folder).reshape(stored.dims)
        elif raw is not None:
            array = raw.view(dtype).reshape(stored.dims)
        else:
            array = numpy_helper.to_array(stored)
    except Error as error:
        raise Error(f"{problem}: {error}", error.code) from None
    except (OSError, ValueError) as error:
        raise damaged(f"{problem}: {error}") from None
    # Kernels take a true value to be the byte 1.
    return np.asarray(array.view(np.uint8) != 0) if dtype == "bool" else array


def _pairs(stored: TensorProto, count: int, folder: Folder | None) -> NDArray[Any]:
    """Return the bytes of `count` elements of 4 bits."""
    if folder and uses_external_data(stored):
        return read_external(stored, "uint8", -(-count // 2), folder)
    if stored.HasField("raw_data"):
        return np.frombuffer(stored.raw_data, np.uint8)
    return np.array(stored.int32_data, np.int32).astype(np.uint8)


def _dense(stored: SparseTensorProto, folder: Folder | None, role: str) -> NDArray[Any]:
    values, shape = _array(stored.values, folder, role), tuple(stored.dims)
    dense = zeros_for(values, shape, role)
    if not values.size:
        return dense
    # Each index is a position in the flattened tensor, or a row of coordinates.
    indices = _array(stored.indices, folder, role)
    target = dense.reshape(-1) if indices.ndim == 1 else dense
    rows = indices[:, None] if indices.ndim == 1 else indices
    if (
        rows.dtype.kind != "i"
        or rows.ndim != 2
        or target.ndim == 0
        or rows.shape != (*values.shape, target.ndim)
        or not ((rows >= 0) & (rows < target.shape)).all()
    ):
        raise damaged(f"{role} is sparse, and its indices do not fit its values or {list(shape)}")
    target[tuple(rows.T)] = values
    return dense
