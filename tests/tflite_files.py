"""Writes TFLite files with LiteRT's own schema classes, and runs them in LiteRT."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import nnkiln

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6 = 1, 2, 3


def options(kind, **fields):
    """Return the table `kind`Options. Its fields are in snake case."""
    table = getattr(schema, f"{kind}OptionsT")()
    for name, value in fields.items():
        first, *rest = name.split("_")
        field = first + "".join(word.title() for word in rest)
        assert hasattr(table, field), field
        setattr(table, field, value)
    return table


class File:
    """A model under construction. A tensor is its index, and `quant` is (scales, zeros[, axis])."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators = [], []
        self.graph.inputs, self.graph.outputs = [], []
        self.model = schema.ModelT()
        self.model.version, self.model.subgraphs = 3, [self.graph]
        self.model.buffers, self.model.operatorCodes = [schema.BufferT()], []
        self.forms, self.feed = [], {}

    def tensor(self, dtype, shape=(), quant=None, name=None):
        tensor = schema.TensorT()
        tensor.name = f"t{len(self.forms)}" if name is None else name
        tensor.type, tensor.shape = getattr(schema.TensorType, dtype.upper()), list(shape)
        if quant:
            tensor.quantization = stored = schema.QuantizationParametersT()
            stored.scale = np.float32(quant[0]).reshape(-1)
            stored.zeroPoint = np.broadcast_to(np.int64(quant[1]), stored.scale.shape).copy()
            stored.quantizedDimension = quant[2] if len(quant) > 2 else 0
        self.graph.tensors.append(tensor)
        self.forms.append((dtype, quant))
        return len(self.forms) - 1

    def draw(self, shape, dtype="float32"):
        if dtype.startswith("float"):
            return self.random.standard_normal(shape).astype(dtype)
        if dtype == "bool":
            return self.random.random(shape) < 0.5
        limits = np.iinfo(dtype if dtype in ("uint8", "int16") else "int8")
        return self.random.integers(limits.min + (dtype != "uint8"), limits.max + 1, shape, dtype)

    def input(self, data, dtype="float32", quant=None, name=None, dynamic=()):
        """`data` is the array to feed, or the shape of a random one."""
        data = self.draw(data, dtype) if isinstance(data, tuple) else np.asarray(data, dtype)
        shape = [1 if axis in dynamic else n for axis, n in enumerate(data.shape)]
        index = self.tensor(dtype, shape, quant, name)
        if dynamic:
            signature = [-1 if axis in dynamic else n for axis, n in enumerate(shape)]
            self.graph.tensors[index].shapeSignature = signature
        self.graph.inputs.append(index)
        self.feed[index] = np.asarray(data)
        return index

    def constant(self, data, dtype="float32", quant=None):
        data = self.draw(data, dtype) if isinstance(data, tuple) else data
        data = np.asarray(data, dtype)
        index, buffer = self.tensor(dtype, data.shape, quant), schema.BufferT()
        buffer.data = np.frombuffer(data.tobytes(), np.uint8)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return index

    def op(self, kind, inputs, table=None, *, like=0, dtype=None, quant=None, count=1, name=None):
        """Add a node. A list among `inputs` is an int32 constant; results are as input `like`."""
        inputs = [
            -1 if x is None else x if isinstance(x, int) else self.constant(x, "int32")
            for x in inputs
        ]
        if dtype is None:
            dtype, own = self.forms[inputs[like]]
            quant = quant or own
        dtypes = [dtype] * count if isinstance(dtype, str) else dtype
        node, code = schema.OperatorT(), schema.OperatorCodeT()
        code.builtinCode = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.version = 2 if kind == "BROADCAST_TO" else 1
        code.customCode = None if hasattr(schema.BuiltinOperator, kind) else kind
        node.opcodeIndex, node.inputs = len(self.model.operatorCodes), inputs
        node.outputs = [
            self.tensor(each, (), quant if each == dtypes[0] else None, name) for each in dtypes
        ]
        if table:
            node.builtinOptions = table
            node.builtinOptionsType = getattr(schema.BuiltinOptions, type(table).__name__[:-1])
        self.model.operatorCodes.append(code)
        self.graph.operators.append(node)
        return node.outputs[0] if len(dtypes) == 1 else node.outputs

    def output(self, *tensors):
        self.graph.outputs += tensors

    def case(self, kind, inputs, table=None, **keywords):
        """Add a node whose results are outputs of the model, named after it."""
        name = f"{kind}#{len(self.graph.operators)}"
        results = self.op(kind, inputs, table, name=name, **keywords)
        self.output(*([results] if isinstance(results, int) else results))
        return results

    def content(self):
        builder = flatbuffers.Builder()
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, path):
        path.write_bytes(self.content())
        return path

    def _interpreter(self, kernels, **settings):
        interpreter = Interpreter(
            model_content=self.content(),
            num_threads=1,
            experimental_op_resolver_type=OpResolverType[kernels],
            **settings,
        )
        for index, array in self.feed.items():
            interpreter.resize_tensor_input(index, array.shape, strict=True)
        interpreter.allocate_tensors()
        for index, array in self.feed.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return interpreter

    def declare_shapes(self):
        """Write each result's shape into the file, as XNNPACK needs."""
        interpreter = self._interpreter("BUILTIN_WITHOUT_DEFAULT_DELEGATES")
        for detail in interpreter.get_tensor_details():
            if detail["index"] < len(self.forms) and detail["index"] not in self.feed:
                self.graph.tensors[detail["index"]].shape = detail["shape"].tolist()
        return self

    def expected(self, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
        interpreter = self._interpreter(kernels)
        return [interpreter.get_tensor(index) for index in self.graph.outputs]

    def compile(self, folder, **settings):
        return nnkiln.compile(self.save(folder / "model.tflite"), folder / "model.so", **settings)

    def differences(self, library, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES", steps=0):
        """Name the outputs that are not LiteRT's. Quantised ones may be `steps` from it."""
        with nnkiln.load(library) as net:
            names, results = [y.name for y in net.outputs], net.run(list(self.feed.values()))
        wrong = []
        rows = zip(names, self.graph.outputs, results, self.expected(kernels), strict=True)
        for name, index, found, expected in rows:
            if (found.dtype, found.shape) != (expected.dtype, expected.shape):
                wrong.append(f"{name} is {found.dtype}{found.shape}, not {expected.shape}")
                continue
            gap = np.abs(found.astype(np.float64) - expected).max(initial=0)
            limit = steps if self.forms[index][1] else 0
            if found.dtype.kind == "f":
                limit = 1e-5 * np.abs(expected).max(initial=0)
            if not gap <= limit:
                wrong.append(f"{name} is off by {gap}")
        return wrong


def window(kind, padding=SAME, strides=(1, 1), **fields):
    return options(kind, padding=padding, stride_h=strides[0], stride_w=strides[1], **fields)


def pool(size, padding=VALID, strides=(2, 2), **fields):
    return window("Pool2D", padding, strides, filter_height=size[0], filter_width=size[1], **fields)
