"""Calls the C API through ctypes, in the manner of `nnrt.Model` and `nnrt.Executor`."""

import ctypes
import re
from ctypes import POINTER, byref, c_int32, c_size_t, c_uint32, c_void_p

import numpy as np

import nnkiln
from nnkiln import nnrt

PROTOTYPE = re.compile(r"^(\w[\w ]*[ *])(OH_NN\w+)\(([^)]*)\);", re.MULTILINE)


def prototypes(header):
    """Return each function's result and parameters, by its name."""
    return {
        name: (result.strip(), [" ".join(x.split()) for x in listed.split(",") if x != "void"])
        for result, name, listed in PROTOTYPE.findall(header.read_text())
    }


def c_type(text):
    if re.search(r"\*|\[|NN_On", text):
        return c_void_p
    return c_size_t if "size_t" in text else None if text == "void" else c_int32


class Indices(ctypes.Structure):
    _fields_ = (("data", POINTER(c_uint32)), ("size", c_uint32))


def indices(listed):
    return byref(Indices((c_uint32 * len(listed))(*listed) if listed else None, len(listed)))


class Library:
    """Has each function as an attribute, without the OH_NN of its name."""

    def __init__(self, ndk):
        loaded = ctypes.CDLL(ndk.lib / "libneural_network_runtime.so")
        for header in ndk.include.rglob("*.h"):
            for name, (result, parameters) in prototypes(header).items():
                function = getattr(loaded, name)
                function.restype, function.argtypes = c_type(result), [*map(c_type, parameters)]
                setattr(self, name.removeprefix("OH_NN"), function)


def check(code):
    if code:
        raise nnkiln.Error("the C API refused", nnrt.ReturnCode(code))


def describe(c, dtype, shape):
    desc = c_void_p(c.TensorDesc_Create())
    check(c.TensorDesc_SetDataType(desc, nnrt.DataType[str(dtype).upper()]))
    if len(shape):
        check(c.TensorDesc_SetShape(desc, (c_int32 * len(shape))(*shape), len(shape)))
    return desc


class Model:
    def __init__(self, library):
        self.c, self.handle, self.dtypes = library, c_void_p(library.Model_Construct()), []

    def __del__(self):
        self.c.Model_Destroy(byref(self.handle))

    def add_tensor(self, dtype, shape=(), *, data=None, kind=0, quant=None):
        index, desc = len(self.dtypes), describe(self.c, dtype, shape)
        code = self.c.Model_AddTensorToModel(self.handle, desc)
        check(self.c.TensorDesc_Destroy(byref(desc)) or code)
        self.dtypes.append(dtype)
        if quant:
            self.set_tensor_quant_params(index, quant)
        self.set_tensor_type(index, kind)
        if data is not None:
            self.set_tensor_data(index, data)
        return index

    def set_tensor_data(self, index, data):
        if not isinstance(data, bytes | None):
            data = np.asarray(data, self.dtypes[index]).tobytes()
        check(self.c.Model_SetTensorData(self.handle, index, data, len(data or b"")))

    def set_tensor_type(self, index, kind):
        check(self.c.Model_SetTensorType(self.handle, index, kind))

    def set_tensor_quant_params(self, index, quant):
        c, count = self.c, len(quant.scales)
        lists = c_void_p(c.QuantParam_Create())
        check(c.QuantParam_SetScales(lists, np.float64(quant.scales).tobytes(), count))
        check(c.QuantParam_SetZeroPoints(lists, np.int32(quant.zero_points).tobytes(), count))
        check(c.QuantParam_SetNumBits(lists, np.uint32(quant.num_bits).tobytes(), count))
        code = c.Model_SetTensorQuantParams(self.handle, index, lists)
        check(c.QuantParam_Destroy(byref(lists)) or code)

    def add_operation(self, op, params, inputs, outputs):
        check(self.c.Model_AddOperation(self.handle, op, *map(indices, (params, inputs, outputs))))

    def specify_inputs_and_outputs(self, inputs, outputs):
        check(self.c.Model_SpecifyInputsAndOutputs(self.handle, *map(indices, (inputs, outputs))))

    def finish(self):
        check(self.c.Model_Finish(self.handle))


class Compilation:
    def __init__(self, library, model=None, cache=None, version=0, offline=None):
        self.c = c = library
        if offline:
            handle = c.Compilation_ConstructWithOfflineModelFile(bytes(offline))
        elif model:
            handle = c.Compilation_Construct(model.handle)
        else:
            handle = c.Compilation_ConstructForCache()
        self.handle = c_void_p(handle)
        if cache:
            check(c.Compilation_SetCache(self.handle, bytes(cache), version))

    def __del__(self):
        self.c.Compilation_Destroy(byref(self.handle))

    def code(self):
        return nnrt.ReturnCode(self.c.Compilation_Build(self.handle))

    def run(self, arrays):
        """Build, and return the outputs of one run."""
        check(self.code())
        c, count = self.c, c_size_t()
        executor = c_void_p(c.Executor_Construct(self.handle))
        check(c.Executor_GetOutputCount(executor, byref(count)))
        descs = [describe(c, array.dtype, array.shape) for array in arrays]
        inputs = [c.Tensor_Create(0, desc) for desc in descs]
        for tensor, array in zip(inputs, arrays, strict=True):
            ctypes.memmove(c.Tensor_GetDataBuffer(tensor), array.tobytes(), array.nbytes)
        descs += [c.Executor_CreateOutputTensorDesc(executor, i) for i in range(count.value)]
        outputs = [c.Tensor_CreateWithSize(0, desc, 1 << 16) for desc in descs[len(inputs) :]]
        sides = [((c_void_p * len(side))(*side), len(side)) for side in (inputs, outputs)]
        check(c.Executor_RunSync(executor, *sides[0], *sides[1]))
        results = list(map(self._read, outputs))
        for tensor, desc in zip(inputs + outputs, descs, strict=True):
            check(c.Tensor_Destroy(byref(c_void_p(tensor))))
            check(c.TensorDesc_Destroy(byref(ctypes.cast(desc, c_void_p))))
        c.Executor_Destroy(byref(executor))
        return results

    def _read(self, tensor):
        c, desc = self.c, self.c.Tensor_GetTensorDesc(tensor)
        dtype, shape, rank, size = c_int32(), POINTER(c_int32)(), c_size_t(), c_size_t()
        check(c.TensorDesc_GetDataType(desc, byref(dtype)))
        check(c.TensorDesc_GetShape(desc, byref(shape), byref(rank)))
        check(c.TensorDesc_GetByteSize(desc, byref(size)))
        data = ctypes.string_at(c.Tensor_GetDataBuffer(tensor), size.value)
        flat = np.frombuffer(data, nnrt.DataType(dtype.value).name.lower())
        return flat.reshape(shape[: rank.value] if shape else ())
