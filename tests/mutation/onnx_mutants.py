"""Damaged ONNX models, from the node cases of `onnx.backend.test` and a few whole networks."""

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import AttributeProto, TensorProto, defs, helper, numpy_helper

import small_models
from conformance.cases import load_cases
from nnkiln.compiler.frontends.onnx.support import supported_operators

from .damage import TEXTS, changed_array, changed_bytes, changed_list, changed_shape, integer, real

_MAX_BYTES, _MAX_NODES = 100_000, 60
_WEIGHTS_FILE = "weights.bin"
_TYPES = [1, 1, 2, 3, 5, 6, 7, 7, 9, 10, 11, 13, 16]


class OnnxMutants:
    suffix = ".onnx"

    def __init__(self, modules):
        groups = [[_seed(case) for case in load_cases([m]) if _is_small(case)] for m in modules]
        networks = [small_models.mlp, small_models.cnn, small_models.transformer_layer, _mixed]
        self._groups = [*filter(None, groups), *([(make(), {})] for make in networks)]
        nodes = [node for group in self._groups for model, _ in group for node in model.graph.node]
        texts = {a.s for node in nodes for a in node.attribute if a.type == AttributeProto.STRING}
        self._words = sorted(texts | {text.encode() for text in TEXTS})

    def make(self, rng, folder):
        """Return a mutant's bytes. Its external data goes into `folder`."""
        seed, arrays = rng.choice(rng.choice(self._groups))
        mutant = _Mutant(rng, seed, self._words, folder)
        mutant.settle_inputs(arrays)
        if rng.random() < 0.3:
            rng.choice([mutant.wrap_in_function, mutant.store_apart, mutant.store_sparse])()
        if rng.random() < 0.12:
            return changed_bytes(rng, mutant.model.SerializeToString())
        for _ in range(rng.choice([1, 1, 1, 2, 2, 3])):
            rng.choice(mutant.changes)()
        return mutant.model.SerializeToString()


def _is_small(case):
    arrays = case.data_sets[0][0]
    size = case.model.ByteSize() + sum(getattr(array, "nbytes", 0) for array in arrays)
    return case.is_plain and size < _MAX_BYTES and len(case.model.graph.node) < _MAX_NODES


def _seed(case):
    names = (value.name for value in case.model.graph.input)
    return case.model, dict(zip(names, map(np.asarray, case.data_sets[0][0]), strict=False))


def _mixed():
    """What the passes look for: padding, a resize, and quantised weights and data."""
    text = """mixed (float[n, 4, 6, 6] x) => (float[n, 8, 12, 12] y)
    <int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}, float[4] twice = {1, 1, 2, 2}, float step = {0.1},
     uint8 middle = {128}, int8 zero = {0}> {
        q = QuantizeLinear(x, step, middle)  d = DequantizeLinear(q, step, middle)
        w = DequantizeLinear(levels, step, zero)  a = Conv<pads = [1, 1, 1, 1]>(d, w)
        p = Pad(a, pads)  b = Conv(p, dense)  s = Sigmoid(b)  c = Mul(b, s)
        r = Resize(c, , twice)  e = Conv(r, pointwise)  y = Concat<axis = 1>(e, r)
    }"""
    levels = np.ones((4, 4, 3, 3), np.int8)
    return small_models.model(text, levels=levels, dense=(4, 4, 3, 3), pointwise=(4, 4, 1, 1))


def _parts(message):
    """Yield a message and all those inside it."""
    yield message
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for part in [value] if isinstance(value, Message) else value:
                yield from _parts(part)


class _Mutant:
    def __init__(self, rng, seed, words, folder):
        self.rng, self.words, self.folder = rng, words, folder
        self.model = onnx.ModelProto()
        self.model.CopyFrom(seed)
        self.graph = self.model.graph
        self.changes = [
            *[self.set_attribute, self.change_constant] * 4,
            *[self.change_any_field, self.change_shape, self.change_equal_extents] * 2,
            *[self.rewire, self.change_dtype, self.change_opset, self.change_operator],
        ]

    def any(self, kind, wanted=lambda part: True):
        found = [part for part in _parts(self.model) if isinstance(part, kind) and wanted(part)]
        return self.rng.choice(found) if found else kind()

    def names(self):
        nodes = (part for part in _parts(self.model) if isinstance(part, onnx.NodeProto))
        return ["", *(name for node in nodes for name in (*node.input, *node.output))]

    def settle_inputs(self, arrays):
        """Node cases have only inputs of fixed shapes. Make some constant, and some dynamic."""
        share, is_dynamic = self.rng.choice([0, 0.7, 1, 1]), self.rng.random() < 0.3
        for position, value in reversed(list(enumerate(self.graph.input))):
            # With no input left, a case costs a build.
            if value.name in arrays and self.rng.random() < (share if position else 0.02):
                array = arrays[value.name]
                self.graph.initializer.append(numpy_helper.from_array(array, value.name))
                del self.graph.input[position]
            for dim in value.type.tensor_type.shape.dim if is_dynamic else ():
                if self.rng.random() < 0.5:
                    dim.dim_param = self.rng.choice(["", f"n{dim.dim_value}"])

    def wrap_in_function(self):
        if not self.graph.node:
            return
        node = self.rng.choice(self.graph.node)
        inputs, outputs = ([*dict.fromkeys(filter(None, x))] for x in (node.input, node.output))
        imports = self.model.opset_import
        function = helper.make_function("local", "F", inputs, outputs, [node], imports)
        call = helper.make_node("F", inputs, outputs, domain="local")
        for attribute in function.node[0].attribute[:1]:
            call.attribute.append(attribute)
            function.attribute.append(attribute.name)
            attribute.CopyFrom(helper.make_attribute_ref(attribute.name, attribute.type))
            attribute.ref_attr_name = attribute.name
        self.model.functions.append(function)
        imports.append(helper.make_opsetid("local", 1))
        node.CopyFrom(call)

    def store_apart(self):
        stored = self.any(TensorProto, lambda tensor: tensor.raw_data)
        (self.folder / _WEIGHTS_FILE).write_bytes(bytes(8) + stored.raw_data)
        entries = {"location": _WEIGHTS_FILE, "offset": 8, "length": len(stored.raw_data)}
        for key, value in entries.items():
            stored.external_data.add(key=key, value=str(value))
        stored.data_location = TensorProto.EXTERNAL
        stored.ClearField("raw_data")

    def store_sparse(self):
        if self.graph.initializer:
            stored = self.graph.initializer.pop()
            array = numpy_helper.to_array(stored)
            places = self.rng.choice([np.flatnonzero, np.argwhere])(array)
            values = numpy_helper.from_array(array[array != 0], stored.name)
            sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(places), array.shape)
            self.graph.sparse_initializer.append(sparse)

    def set_attribute(self):
        """Give a node any attribute of its schema, with the right type and a doubtful value."""
        node, rng = self.any(onnx.NodeProto), self.rng
        if not defs.has(node.op_type, node.domain):
            return
        known = defs.get_schema(node.op_type, node.domain).attributes
        if not known:
            self.change_shape()
            return
        name = rng.choice([*sorted(known), *(a.name for a in node.attribute if a.name in known)])
        attribute = next((a for a in node.attribute if a.name == name), None)
        attribute = attribute or node.attribute.add(name=name, type=int(known[name].type))
        kind = AttributeProto.AttributeType.Name(attribute.type).lower()
        field = {"int": "i", "float": "f", "string": "s", "tensor": "t"}.get(kind, kind)
        if field in AttributeProto.DESCRIPTOR.fields_by_name:
            self.change_field(attribute, AttributeProto.DESCRIPTOR.fields_by_name[field])

    def change_constant(self):
        stored = self.any(TensorProto)
        if (array := _array(stored)) is None:
            self.change_shape()
        else:
            stored.CopyFrom(numpy_helper.from_array(changed_array(self.rng, array), stored.name))

    def change_shape(self):
        inputs = [x for part in _parts(self.model) if hasattr(part, "node") for x in part.input]
        values = [x for x in inputs if isinstance(x, onnx.ValueInfoProto)]
        dims = self.rng.choice(values or [onnx.ValueInfoProto()]).type.tensor_type.shape.dim
        old = [dim.dim_param or dim.dim_value for dim in dims]
        del dims[:]
        for extent in changed_list(self.rng, old, self.extent):
            dims.add(**{"dim_param" if isinstance(extent, str) else "dim_value": extent})

    def extent(self, old):
        if self.rng.random() < 0.15:
            return self.rng.choice(["n", "m", *TEXTS])
        return integer(self.rng, old if isinstance(old, int) else 0)

    def change_equal_extents(self):
        """Extents that agreed still do, so the mutant gets past the first checks."""
        old = self.any(onnx.TensorShapeProto.Dimension).dim_value
        new = self.rng.choice([0, 1, abs(integer(self.rng, old)) % 2**63])
        for part in list(_parts(self.model)):
            if isinstance(part, onnx.TensorShapeProto.Dimension) and part.dim_value == old:
                part.dim_value = new
            elif isinstance(part, TensorProto) and (array := _array(part)) is not None and new < 20:
                shape = [new if n == old else n for n in array.shape]
                if array.ndim < 6:
                    part.CopyFrom(numpy_helper.from_array(np.resize(array, shape), part.name))

    def change_dtype(self):
        old, new = self.any(onnx.TypeProto.Tensor).elem_type, self.rng.choice(_TYPES)
        share = self.rng.choice([0.5, 1, 1])
        for part in list(_parts(self.model)):
            if self.rng.random() >= share:
                continue
            if isinstance(part, onnx.TypeProto.Tensor) and part.elem_type == old:
                part.elem_type = new
            elif getattr(part, "data_type", None) == old and (array := _array(part)) is not None:
                cast = array.astype(helper.tensor_dtype_to_np_dtype(new))
                part.CopyFrom(numpy_helper.from_array(cast, part.name))

    def rewire(self):
        node, names = self.any(onnx.NodeProto), self.names()
        if self.rng.random() < 0.3:
            shape = changed_shape(self.rng, [2])
            array = np.ones(shape, self.rng.choice(["float32", "int64", "bool"]))
            names = [f"extra{len(self.graph.initializer)}"]
            self.graph.initializer.append(numpy_helper.from_array(array, names[0]))
        if self.rng.random() < 0.8:
            node.input[:] = changed_list(self.rng, node.input, lambda _: self.rng.choice(names))
        else:
            node.output[:] = changed_list(self.rng, node.output, lambda _: self.rng.choice(TEXTS))
            self.graph.output.add(name=self.rng.choice([*node.output, ""]))

    def change_opset(self):
        self.any(onnx.OperatorSetIdProto).version = self.rng.randint(6, 30)

    def change_operator(self):
        node = self.any(onnx.NodeProto)
        node.domain, node.op_type = self.rng.choice(_OPERATORS)
        known = defs.get_schema(node.op_type, node.domain).attributes
        for position in reversed(range(len(node.attribute))):
            if node.attribute[position].name not in known:
                del node.attribute[position]

    def change_any_field(self):
        kinds = sorted({type(part) for part in _parts(self.model)}, key=lambda kind: kind.__name__)
        part = self.any(self.rng.choice(kinds))
        given = [field for field, _ in part.ListFields()]
        self.change_field(part, self.rng.choice([*part.DESCRIPTOR.fields, *given * 4]))

    def change_field(self, part, field):
        old = getattr(part, field.name)
        if field.type == field.TYPE_MESSAGE and isinstance(old, Message):
            part.ClearField(field.name) if part.HasField(field.name) else old.SetInParent()
        elif field.type == field.TYPE_MESSAGE:
            empty = type(old.add())
            items = [empty.FromString(item.SerializeToString()) for item in old[:-1]]
            del old[:]
            old.extend(changed_list(self.rng, items, lambda _: empty()))
        elif isinstance(old, int | float | str | bytes):
            setattr(part, field.name, self.value(field, old))
        else:
            old[:] = changed_list(self.rng, old, lambda item: self.value(field, item))

    def value(self, field, old):
        rng = self.rng
        if field.enum_type:
            return rng.choice(field.enum_type.values).number
        if field.type == field.TYPE_STRING:
            return rng.choice([*TEXTS, *self.names(), str(integer(rng))])
        if field.type == field.TYPE_BYTES:
            return changed_bytes(rng, old) if old and rng.random() < 0.4 else rng.choice(self.words)
        if field.type in (field.TYPE_FLOAT, field.TYPE_DOUBLE):
            return real(rng)
        dtype = {field.TYPE_INT32: "int32", field.TYPE_UINT64: "uint64"}.get(field.type, "int64")
        return integer(rng, old or 0, dtype)


def _array(stored):
    """Return None for a tensor that an earlier change has spoilt."""
    if stored.data_location or stored.data_type not in (*_TYPES, 4, 12):
        return None
    try:
        return numpy_helper.to_array(stored)
    except ValueError:
        return None


_OPERATORS = supported_operators()
