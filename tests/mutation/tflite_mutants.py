"""Damaged TFLite models, from one seed for each node in the operators' own tests."""

import copy
import pickle
import struct
from functools import partial

import numpy as np
from ai_edge_litert import schema_py_generated as schema

import tflite_families as families
import tflite_stateful as stateful
from nnkiln.ir.graph import NUMPY_DTYPES
from tflite_files import File, options

from .damage import TEXTS, changed_array, changed_bytes, changed_list, changed_shape, integer, real

_MAX_NODES = 4
_DTYPES = {getattr(schema.TensorType, name.upper()): name for name in NUMPY_DTYPES}


def _sparse_weights(f):
    for block in 1, 4:
        dense = f.op("DENSIFY", [families.sparse(f, np.eye(5, 8, dtype="f"), block)])
        f.case("FULLY_CONNECTED", [f.input((3, 8)), dense, None], options("FullyConnected"))


_FAMILIES = [
    *families.FLOAT_FAMILIES,
    families.layers,  # twice, since these have the most to check
    partial(families.movement, dtype="int8", quant=(0.1, -3)),
    *(partial(families.quantised_products, dtype=dtype) for dtype in ("int8", "uint8")),
    *(partial(families.other_quantised, dtype=dtype) for dtype in ("int8", "uint8")),
    _sparse_weights,
    *(family for family in stateful.FAMILIES if family is not stateful.control_flow),
]


class TfliteMutants:
    suffix = ".tflite"

    def __init__(self):
        self._by_kind = {}
        for family in _FAMILIES:
            family(f := File())
            for last, node in enumerate(f.graph.operators):
                if model := _ending_at(f, last):
                    kind = f.model.operatorCodes[node.opcodeIndex].builtinCode
                    self._by_kind.setdefault(kind, []).append(pickle.dumps(model))
        stateful.control_flow(f := File())
        for kind in "WHILE", "IF", "ASSIGN_VARIABLE":
            self._by_kind[getattr(schema.BuiltinOperator, kind)] = [pickle.dumps(f.model)]
        # Half of the cases go to kinds with operands or options beyond the plain data.
        self._kinds = [*self._by_kind, *(k for k, x in self._by_kind.items() if _is_rich(x[0]))] * 2

    def make(self, rng, folder):
        f = File()
        f.model = pickle.loads(rng.choice(self._by_kind[rng.choice(self._kinds)]))
        if rng.random() < 0.2:
            return changed_bytes(rng, f.content())
        mutant = _Mutant(rng, f.model, self._kinds)
        for _ in range(rng.choice([1, 1, 2, 2, 3])):
            rng.choice(mutant.changes)()
        try:
            return f.content()
        except (struct.error, TypeError, OverflowError):  # a number is too wide for its field
            return self.make(rng, folder)


def _is_rich(seed):
    node = pickle.loads(seed).subgraphs[0].operators[-1]
    return node.builtinOptions is not None or len(node.inputs) > 2


def _ending_at(f, last):
    """Return a model with only what one node needs, or None if that is many nodes."""
    wanted, nodes = set(f.graph.operators[last].outputs), []
    for node in reversed(f.graph.operators[: last + 1]):
        if wanted & set(node.outputs):
            nodes.insert(0, node)
            wanted.update(node.inputs, node.outputs, node.intermediates or ())
    if len(nodes) > _MAX_NODES:
        return None
    part, kept = File(), sorted(wanted - {-1})
    places = {-1: -1} | {index: place for place, index in enumerate(kept)}
    for tensor in (copy.copy(f.graph.tensors[index]) for index in kept):
        if tensor.buffer:
            part.model.buffers.append(f.model.buffers[tensor.buffer])
            tensor.buffer = len(part.model.buffers) - 1
        part.graph.tensors.append(tensor)
    for node in map(copy.copy, nodes):
        part.model.operatorCodes.append(f.model.operatorCodes[node.opcodeIndex])
        node.opcodeIndex = len(part.graph.operators)
        node.inputs, node.outputs = ([places[i] for i in x] for x in (node.inputs, node.outputs))
        node.intermediates = [places[i] for i in node.intermediates or ()]
        part.graph.operators.append(node)
    part.graph.inputs = [places[index] for index in f.graph.inputs if index in places]
    part.graph.outputs = list(part.graph.operators[-1].outputs)
    return part.model


def _tables(table):
    yield table
    for value in vars(table).values():
        for item in value if isinstance(value, list) else [value]:
            if hasattr(item, "Pack"):
                yield from _tables(item)


class _Mutant:
    def __init__(self, rng, model, kinds):
        self.rng, self.model, self.kinds = rng, model, kinds
        graph = model.subgraphs[0]
        self.graph, self.tensors, self.node = graph, list(graph.tensors), graph.operators[-1]
        if len(model.subgraphs) > 1:
            self.graph = graph = rng.choice(model.subgraphs)
            self.tensors, self.node = list(graph.tensors), rng.choice(graph.operators)
        self.code = model.operatorCodes[self.node.opcodeIndex]
        self.inputs = [graph.tensors[i] for i in graph.inputs]
        self.buffers = {id(x): model.buffers[x.buffer] for x in self.tensors if x.buffer}
        self.changes = [
            *[self.change_option, self.change_constant, self.change_shape] * 3,
            *[self.change_any_field, self.change_equal_extents, self.quantise] * 2,
            *[self.rewire, self.change_dtype, self.change_operator, self.make_dynamic, self.free],
        ]

    def array(self, tensor):
        """Return None unless the tensor is a constant that no earlier change has spoilt."""
        data = getattr(self.buffers.get(id(tensor)), "data", None)
        if data is None or tensor.type not in _DTYPES:
            return None
        try:
            return np.asarray(data, np.uint8).view(_DTYPES[tensor.type]).reshape(tensor.shape)
        except ValueError:
            return None

    def store(self, tensor, array):
        tensor.shape = list(array.shape)
        self.buffers[id(tensor)].data = np.frombuffer(array.tobytes(), np.uint8)

    def change_option(self):
        if self.node.builtinOptions and vars(self.node.builtinOptions):
            self.change_field(self.node.builtinOptions)
        else:
            self.change_constant()

    def change_constant(self):
        if constants := [x for x in self.tensors if self.array(x) is not None]:
            tensor = self.rng.choice(constants)
            self.store(tensor, changed_array(self.rng, self.array(tensor)))
        else:
            self.change_shape()

    def change_shape(self):
        tensor = self.rng.choice(self.inputs or self.tensors)
        tensor.shape = changed_list(self.rng, tensor.shape, partial(self.number, kind=int))

    def change_equal_extents(self):
        old = self.rng.choice([1, *(n for tensor in self.tensors for n in tensor.shape)])
        new = self.rng.choice([0, 1, abs(self.number(old, int))])
        for tensor in self.tensors:
            array, shape = self.array(tensor), [new if n == old else n for n in tensor.shape]
            if array is None:
                tensor.shape = shape
            elif new < 20 and array.ndim < 6:
                self.store(tensor, np.resize(array, shape))

    def make_dynamic(self):
        for tensor in self.inputs:
            tensor.shapeSignature = [self.rng.choice([n, -1]) for n in tensor.shape]

    def free(self):
        """Make a constant an input."""
        if constants := [i for i, tensor in enumerate(self.tensors) if tensor.buffer]:
            index = self.rng.choice(constants)
            self.tensors[index].buffer = 0
            self.graph.inputs.append(index)

    def change_dtype(self):
        old, new = self.rng.choice(self.tensors).type, self.rng.choice(list(_DTYPES))
        share = self.rng.choice([0.5, 1])
        for tensor in self.tensors:
            if tensor.type == old and self.rng.random() < share:
                array, tensor.type = self.array(tensor), new
                if array is not None:
                    self.store(tensor, array.astype(_DTYPES[new]))

    def quantise(self):
        tensor, rng = self.rng.choice(self.tensors), self.rng
        tensor.quantization = stored = schema.QuantizationParametersT()
        shape = tensor.shape or changed_shape(rng, [1]) or [1]
        stored.quantizedDimension = rng.randrange(len(shape))
        count = rng.choice([0, 1, shape[stored.quantizedDimension] % 64])
        stored.scale = changed_array(rng, np.full(count, 0.1, "f")).ravel()[:count]
        stored.zeroPoint = [rng.choice([0, 0, 3]) for _ in stored.scale]

    def rewire(self):
        side = self.rng.choice(["inputs", "inputs", "outputs"])
        indices = range(-1, len(self.tensors))
        changed = changed_list(
            self.rng, getattr(self.node, side), lambda _: self.rng.choice(indices)
        )
        setattr(self.node, side, changed)

    def change_operator(self):
        self.code.builtinCode = self.rng.choice(self.kinds)
        self.code.deprecatedBuiltinCode = min(self.code.builtinCode, 127)

    def change_any_field(self):
        self.change_field(self.rng.choice([table for table in _tables(self.model) if vars(table)]))

    def change_field(self, table):
        name = self.rng.choice(sorted(vars(table)))
        old = getattr(table, name)
        if isinstance(old, str):
            new = self.rng.choice(TEXTS)
        elif isinstance(old, int | float):
            new = self.number(old, type(old))
        elif isinstance(old, np.ndarray):
            new = changed_array(self.rng, old).ravel()
        elif isinstance(old, list) and old and hasattr(old[0], "Pack"):
            new = changed_list(self.rng, old, lambda item: item)
        elif isinstance(old, list):
            new = changed_list(self.rng, old, partial(self.number, kind=int))
        else:
            new = None
        setattr(table, name, new)

    def number(self, old, kind):
        if kind is int:
            return integer(self.rng, old or 0, "int32")
        return not old if kind is bool else real(self.rng)
