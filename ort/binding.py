"""`OrtValue` and `IOBinding`, for tensors in the CPU's memory."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..runtime.arrays import Array
from ..runtime.errors import Error
from .options import refuse
from .signature import type_name


class OrtValue:
    """A NumPy array, whose memory it shares."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.asarray(numpy_obj))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def data_ptr(self) -> int:
        return self._array.ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def update_inplace(self, data: Array | OrtValue) -> None:
        _fill(self._array, np.asarray(data), "the data")


class IOBinding:
    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Array] = {}
        self._outputs: dict[str, Array | None] = {}  # None for one that each run allocates
        self._results: list[Array] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue.numpy()

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_cpu(device_type)
        self._inputs[name] = _array_at(buffer_ptr, shape, element_type)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue.numpy()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is None:
            self._outputs[name] = None
        elif shape is None or element_type is None:
            raise Error(f'output "{name}" has a buffer_ptr; give its element_type and shape too')
        else:
            self._outputs[name] = _array_at(buffer_ptr, shape, element_type)

    def get_outputs(self) -> list[OrtValue]:
        return list(map(OrtValue, self._results))

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [result.copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        """The CPU's memory needs no wait."""

    def synchronize_outputs(self) -> None:
        """The CPU's memory needs no wait."""

    def _run(self, run: Callable[[list[str], dict[str, Array]], list[Array]]) -> None:
        if not self._outputs:
            raise Error("no output is bound; call bind_output first")
        # Results are copied, since a program may bind one buffer as an input and an output.
        results = run(list(self._outputs), self._inputs)
        self._results = [
            result if bound is None else _fill(bound, result, f'output "{name}"')
            for (name, bound), result in zip(self._outputs.items(), results, strict=True)
        ]


def _fill(bound: Array, values: Array, role: str) -> Array:
    if (bound.dtype, bound.shape) != (values.dtype, values.shape):
        forms = [f"{array.dtype} {list(array.shape)}" for array in (values, bound)]
        raise Error(f"{role} is {forms[0]}, but its buffer is {forms[1]}; bind one that fits")
    bound[...] = values
    return bound


def _array_at(address: int, shape: Sequence[int], element_type: Any) -> Array:
    dtype = _dtype(element_type)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def _dtype(element_type: Any) -> np.dtype[Any]:
    if isinstance(element_type, int):
        from onnx.helper import tensor_dtype_to_np_dtype

        return tensor_dtype_to_np_dtype(element_type)
    dtype: np.dtype[Any] = np.dtype(element_type)
    return dtype


def _require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        refuse(f"tensors on the device {device_type!r}", "give them in the CPU's memory")
