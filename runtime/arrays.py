"""Turns what a caller passes into the dense arrays that a library reads and writes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from .description import TensorInfo
from .dlpack import from_dlpack, is_dlpack
from .errors import Error
from .memory import Array as Array
from .memory import aligned_empty

Arrays: TypeAlias = Mapping[str, Any] | Sequence[Any]

# NumPy's C_CONTIGUOUS and ALIGNED bits of `array.flags.num`.
DENSE = 0x101


def in_order(given: Arrays, tensors: Sequence[TensorInfo], kind: str) -> list[Any]:
    """Return one value for each of `tensors`, which are a model's inputs or its outputs."""
    names = [tensor.name for tensor in tensors]
    if isinstance(given, Mapping):
        if given.keys() == set(names):
            return [given[name] for name in names]
        problems = [f'{kind} "{name}" is missing' for name in names if name not in given]
        problems += [f'there is no {kind} "{name}"' for name in given if name not in names]
    elif given is None and kind == "input":
        raise Error(
            "the inputs are None, as in ONNX Runtime's run(None, feed); call net.run(feed), "
            "or use nnkiln.InferenceSession, which takes ONNX Runtime's arguments"
        )
    elif not isinstance(given, Sequence) or isinstance(given, str | bytes):
        problems = [f"the {kind}s are of type {type(given).__name__}, not a dict or a list"]
    elif kind == "input" and given and all(isinstance(name, str) for name in given):
        raise Error(
            "the inputs are names, as in ONNX Runtime's run(output_names, feed); call "
            "net.run(feed), or use nnkiln.InferenceSession, which takes ONNX Runtime's arguments"
        )
    elif len(given) == len(names):
        return list(given)
    else:
        problems = [
            f"1 {kind} was given" if len(given) == 1 else f"{len(given)} {kind}s were given"
        ]
    expected = ", ".join(
        f'"{tensor.name}" ({tensor.dtype} [{", ".join(map(str, tensor.shape))}])'
        for tensor in tensors
    )
    raise Error(f"{'; '.join(problems)}; the model's {kind}s are: {expected or 'none'}")


def dense_input(value: Any, tensor: TensorInfo) -> Array:
    """Return `value` as the library needs it, copying only if it must. No number is changed."""
    try:
        array = from_dlpack(value) if is_dlpack(value) else np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError, OverflowError) as error:
        raise Error(f'input "{tensor.name}" is not an array in CPU memory: {error}') from None
    if array.dtype.name == "void16" and tensor.dtype.name == "bfloat16":  # as an .npz holds it
        array = array.view(tensor.dtype)
    if array.dtype != tensor.dtype and array.dtype.name != tensor.dtype.name:
        raise Error(
            f'input "{tensor.name}" has dtype {array.dtype}, but the model takes {tensor.dtype}; '
            f'convert it with numpy.asarray(value, "{tensor.dtype}")'
        )
    if array.dtype.isnative and array.flags.num & DENSE == DENSE:
        return array
    copy = aligned_empty(array.shape, tensor.dtype, array.nbytes)
    copy[...] = array
    return copy


def front_of(value: Any, tensor: TensorInfo, shape: tuple[int, ...]) -> Array:
    """Return the start of an array, in the shape that a run has found for an output."""
    size = math.prod(shape)
    if not isinstance(value, np.ndarray) or value.size < size or not value.flags.c_contiguous:
        return checked_output(value, tensor, shape)
    return checked_output(value.reshape(-1)[:size].reshape(shape), tensor, shape)


def checked_output(value: Any, tensor: TensorInfo, shape: tuple[int, ...]) -> Array:
    if not isinstance(value, np.ndarray):
        found = f"is of type {type(value).__name__}"
    elif value.dtype != tensor.dtype or value.shape != shape:
        found = f"is {value.dtype} {list(value.shape)}"
    elif not value.flags.writeable:
        found = "is read-only"
    elif value.flags.num & DENSE != DENSE:
        found = "is strided or unaligned"
    else:
        return value
    raise Error(
        f'the array for output "{tensor.name}" {found}, but it must be a writable, C-contiguous '
        f"NumPy array of {tensor.dtype} {list(shape)}"
    )
