"""Writes MindSpore Lite files, and keeps beside each output the answer that it should have."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
import onnxruntime
from onnx import helper

import nnkiln
from nnkiln.compiler.frontends.mindspore import schema
from nnkiln.compiler.frontends.mindspore.flatbuffer import Field

DTYPES = {name: number for number, name in schema.DTYPES.items()}
TAGS = {name: tag for tag, name in schema.PRIMITIVES.items()}
PAD, SAME, VALID = range(3)
RELU, SIGMOID, RELU6 = 1, 2, 3


def onnx_answer(kind, *inputs, count=1, **attributes):
    """Return what ONNX Runtime makes of one node. An input of None is left out."""
    feed = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    names = [f"x{i}" if x is not None else "" for i, x in enumerate(inputs)]
    node = helper.make_node(kind, names, [f"y{i}" for i in range(count)], **attributes)
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feed.items()
    ]
    outputs = map(helper.make_empty_tensor_value_info, node.output)
    graph = helper.make_graph([node], "one", ports, list(outputs))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)
    return results[0] if count == 1 else results


def on_image(kind, x, *others, **attributes):
    """As `onnx_answer`, for a feature map with its channels last."""
    return onnx_answer(kind, x.transpose(0, 3, 1, 2), *others, **attributes).transpose(0, 2, 3, 1)


@dataclass(frozen=True)
class Ref:
    """A tensor of a `File`, with the real numbers that it holds."""

    index: int
    value: np.ndarray | None = field(default=None, compare=False)


class File:
    """A model under construction. `graph` is the root table, as dicts with the schema's names."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.graph = {"inputIndex": [], "outputIndex": []}
        self.graph |= {"nodes": [], "allTensors": []}
        self.feed, self.answers = {}, {}

    def tensor(self, dtype, shape=(), quant=None, name=None, **fields):
        """`quant` has the scales and the zero points, and perhaps the two corrections."""
        tensors = self.graph["allTensors"]
        fields |= {"name": f"t{len(tensors)}" if name is None else name, "dims": list(shape)}
        if quant:
            columns = np.broadcast_arrays(*map(np.atleast_1d, quant))
            names = "scale", "zeroPoint", "varCorr", "meanCorr"
            rows = zip(*(column.tolist() for column in columns), strict=True)
            fields["quantParams"] = [dict(zip(names, row, strict=False)) for row in rows]
        tensors.append({"dataType": DTYPES[dtype], "format": schema.NHWC} | fields)
        return len(tensors) - 1

    def draw(self, data, dtype):
        """`data` is an array, or the shape of a random one."""
        if not isinstance(data, tuple):
            return np.asarray(data, dtype)
        if dtype.startswith("float"):
            return self.random.standard_normal(data).astype(dtype)
        if dtype == "bool":
            return self.random.random(data) < 0.5
        return self.random.integers(0 if dtype == "uint8" else -127, 128, data, dtype)

    def input(self, data, dtype="float32", quant=None, dynamic=(), **fields):
        data = self.draw(data, dtype)
        shape = [-1 if axis in dynamic else n for axis, n in enumerate(data.shape)]
        index = self.tensor(dtype, shape, quant, **fields)
        self.graph["inputIndex"].append(index)
        self.feed[index] = data
        return Ref(index, (data - np.float32(quant[1])) * np.float32(quant[0]) if quant else data)

    def constant(self, data, dtype="float32", quant=None, **fields):
        data = self.draw(data, dtype)
        content = np.frombuffer(data.tobytes(), np.uint8)
        return Ref(self.tensor(dtype, data.shape, quant, data=content, **fields), data)

    def op(self, kind, inputs, dtypes="float32", quant=None, **attributes):
        """Add a node. A list or an int among `inputs` is an int32 constant."""
        inputs = [x if isinstance(x, Ref) else self.constant(x, "int32") for x in inputs]
        name = f"{kind}#{len(self.graph['nodes'])}"
        outputs = [
            self.tensor(dtype, (), quant, f"{name}:{i}") for i, dtype in enumerate(dtypes.split())
        ]
        assert attributes.keys() <= schema.ATTRIBUTES.get(kind, {}).keys()
        node = {"name": name, "primitive": {"type": TAGS[kind], "value": attributes}}
        node |= {"inputIndex": [x.index for x in inputs], "outputIndex": outputs}
        self.graph["nodes"].append(node)
        return Ref(outputs[0]) if len(outputs) == 1 else list(map(Ref, outputs))

    def output(self, tensor, answer=None):
        self.graph["outputIndex"].append(tensor.index)
        self.answers[tensor.index] = answer

    def case(self, kind, inputs, answers, quant=None, **attributes):
        """Add a node whose results are outputs of the model. A list has several answers."""
        answers = list(map(_narrowed, answers if isinstance(answers, list) else [answers]))
        results = self.op(
            kind, inputs, " ".join(y.dtype.name for y in answers), quant, **attributes
        )
        results = results if isinstance(results, list) else [results]
        for result, answer in zip(results, answers, strict=True):
            self.output(result, answer)
        return Ref(results[0].index, answers[0])

    def content(self):
        builder = flatbuffers.Builder()
        whole = {
            "name": "main",
            "inputIndices": self.graph["inputIndex"],
            "outputIndices": self.graph["outputIndex"],
            "nodeIndices": list(range(len(self.graph["nodes"]))),
            "tensorIndices": list(range(len(self.graph["allTensors"]))),
        }
        root = {"subGraph": [whole]} | self.graph
        fields = schema.META_GRAPH | {"nodes": Field("table", is_vector=True, fields=schema.NODE)}
        builder.Finish(_table(builder, root, fields), b"MSL2")
        return bytes(builder.Output())

    def save(self, path):
        path.write_bytes(self.content())
        return path

    def compile(self, folder, **settings):
        return nnkiln.compile(self.save(folder / "model.ms"), folder / "model.so", **settings)

    def differences(self, library):
        """Name the outputs that are wrong. A quantised one may be a step off where it has a tie."""
        with nnkiln.load(library) as net:
            names, results = [y.name for y in net.outputs], net.run(list(self.feed.values()))
        wrong = []
        for name, index, found in zip(names, self.graph["outputIndex"], results, strict=True):
            expected = self.answers[index]
            if (found.dtype, found.shape) != (expected.dtype, expected.shape):
                wrong.append(f"{name} is {found.dtype}{found.shape}, not {expected.shape}")
                continue
            gaps = np.abs(found.astype(np.float64) - expected)
            limit = 1e-5 * np.abs(expected).max(initial=0) if found.dtype.kind == "f" else 0
            if "quantParams" in self.graph["allTensors"][index] and np.mean(gaps > 0) < 0.02:
                limit = 1
            if not gaps.max(initial=0) <= limit:
                wrong.append(f"{name} is off by {gaps.max()}")
        return wrong


def _narrowed(answer):
    answer = np.asarray(answer)
    return answer.astype({"float64": "f", "int64": "i"}.get(answer.dtype.name, answer.dtype))


def _table(builder, values, fields):
    if "type" in fields and "value" in fields:  # a primitive, whose tag says what its table is
        own = schema.ATTRIBUTES.get(schema.PRIMITIVES.get(values.get("type")), {})
        fields = fields | {"value": Field("table", fields=own)}
    slots = [
        (i, field, values[name]) for i, (name, field) in enumerate(fields.items()) if name in values
    ]
    offsets = {i: _offset(builder, field, value) for i, field, value in slots}
    builder.StartObject(len(fields))
    for i, field_, value in slots:
        if offsets[i] is None:
            getattr(builder, f"Prepend{field_.kind.capitalize()}Slot")(i, value, None)
        else:
            builder.PrependUOffsetTRelativeSlot(i, offsets[i], 0)
    return builder.EndObject()


def _offset(builder, field, value):
    """Write what lies outside its table. A scalar does not."""
    if field.kind == "text":
        return builder.CreateString(value)
    if field.kind != "table":
        return builder.CreateNumpyVector(np.array(value, field.kind)) if field.is_vector else None
    if not field.is_vector:
        return _table(builder, value, field.fields)
    items = [_table(builder, item, field.fields or {}) for item in value]
    builder.StartVector(4, len(items), 4)
    for item in reversed(items):
        builder.PrependUOffsetTRelative(item)
    return builder.EndVector()


def rows(*lists):
    return {"data": [{"data": list(numbers)} for numbers in lists]}
