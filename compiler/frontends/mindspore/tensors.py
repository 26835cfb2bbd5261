"""Decoding a stored tensor: its type, its quantisation and its elements."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....ir.graph import NUMPY_DTYPES
from ....ir.limits import check_rank, check_size
from ..common.model_files import damaged
from .model import Entry, Quantization
from .schema import DTYPES

_QUANTIZED = ("int8", "uint8", "int16", "int32")
_COMPRESSIONS = ("NONE", "INDEXING", "SPARSE", "FSE", "BITPACKING", "FSE_INT", "FSE_INFER")
_PLAIN_WEIGHTS = "convert the model with bit_num=8 or 16 and enable_encode=false, or unquantised"
# MindSpore Lite takes any other correction of the variance for 1.
_MAX_CORRECTION = 10


def read_entry(stored: Mapping[str, Any], name: str) -> Entry:
    role, dims, content = f'tensor "{name}"', stored["dims"], stored["data"]
    check_rank(len(dims), role)
    dtype = DTYPES.get(stored["dataType"], f"type {stored['dataType']}")
    shape = tuple(None if n < 0 else n for n in dims)
    if obstacle := _obstacle(stored, dtype):
        return Entry(name, dtype, shape, stored["format"], obstacle=f"{role} {obstacle}")
    quant = _quantization(stored["quantParams"], role) if dtype in _QUANTIZED else None
    data = _elements(content, dtype, dims, role) if content.size else None
    return Entry(name, dtype, shape, stored["format"], quant, data)


def _obstacle(stored: Mapping[str, Any], dtype: str) -> str | None:
    if stored["externalData"]:
        return "has its data in an external file; convert the model into a single file"
    if number := stored["weightQuantCompressType"]:
        method = _COMPRESSIONS[number] if 0 < number < len(_COMPRESSIONS) else f"method {number}"
        return f"is compressed ({method}); {_PLAIN_WEIGHTS}"
    if stored["enableHuffmanCode"]:
        return f"is compressed (Huffman coding); {_PLAIN_WEIGHTS}"
    if stored["quantClusters"]:
        return f"is compressed (k-means clusters); {_PLAIN_WEIGHTS}"
    if dtype not in NUMPY_DTYPES:
        return f"is of {dtype}; the supported dtypes are {', '.join(NUMPY_DTYPES)}"
    bits = stored["quantParams"][0]["numBits"] if stored["quantParams"] else 8
    if stored["data"].size and dtype in _QUANTIZED and 0 < bits < 16 and bits != 8:
        return f"is compressed (packed into {bits} bits); {_PLAIN_WEIGHTS}"
    return None


def _quantization(channels: Sequence[Mapping[str, Any]], role: str) -> Quantization | None:
    # The converter leaves `inited` false in quantised weights, and blanks on plain integers.
    if not any(x["inited"] or (x["scale"], x["zeroPoint"]) != (1, 0) for x in channels):
        return None
    scale, zero, factor, shift = (
        np.array([x[name] for x in channels])
        for name in ("scale", "zeroPoint", "varCorr", "meanCorr")
    )
    with np.errstate(all="ignore"):
        if len(channels) == 1:  # MindSpore Lite corrects only by channel
            shift = np.zeros(1)
        else:
            scale = scale * np.where((factor < 0) | (factor > _MAX_CORRECTION), 1, factor)
        scale, shift = scale.astype(np.float32), shift.astype(np.float32)
    if not np.all((scale >= 0) & np.isfinite(scale) & np.isfinite(shift)):
        raise damaged(f"{role} has a scale that is negative or not finite")
    return Quantization(scale, zero, shift)


def _elements(
    content: NDArray[np.uint8], dtype: str, dims: Sequence[int], role: str
) -> NDArray[Any]:
    if min(dims, default=0) < 0:
        raise damaged(f"{role} is a constant of the shape {list(dims)}")
    check_size(tuple(dims), role)
    needed = math.prod(dims) * np.dtype(dtype).itemsize
    if content.size != needed:
        raise damaged(f"{role} ({dtype}{list(dims)}) has {content.size} bytes and needs {needed}")
    values = content != 0 if dtype == "bool" else np.require(content.view(dtype), None, "A")
    return np.asarray(values.reshape(dims))
