"""Damaged MindSpore Lite models, from one seed for each node in the primitives' own tests."""

import copy
import struct
from functools import partial

import numpy as np

from mindspore_families import FAMILIES
from mindspore_files import DTYPES, File, rows
from nnkiln.compiler.frontends.mindspore import schema

from .damage import TEXTS, changed_array, changed_bytes, changed_list, integer, real


class MindsporeMutants:
    suffix = ".ms"

    def __init__(self):
        self._by_tag = {}
        for family in FAMILIES:
            family(f := File())
            for last, node in enumerate(f.graph["nodes"]):
                seeds = self._by_tag.setdefault(node["primitive"]["type"], [])
                seeds.append(ending_at(f.graph, last))
        # Those with attributes have the most to check.
        rich = [tag for tag in self._by_tag if schema.PRIMITIVES[tag] in schema.ATTRIBUTES]
        self._tags = [*self._by_tag, *rich, *rich]

    def make(self, rng, folder):
        f = File()
        f.graph = copy.deepcopy(rng.choice(self._by_tag[rng.choice(self._tags)]))
        if rng.random() < 0.2:
            return changed_bytes(rng, f.content())
        mutant = _Mutant(rng, f.graph, self._tags)
        for _ in range(rng.choice([1, 1, 2, 2, 3])):
            rng.choice(mutant.changes)()
        try:
            return f.content()
        except (struct.error, TypeError, OverflowError):  # a value does not suit its field
            return self.make(rng, folder)


def ending_at(graph, last):
    """Return a graph with only what one node needs."""
    outputs = graph["nodes"][last]["outputIndex"]
    wanted, nodes = set(outputs), []
    for node in reversed(graph["nodes"][: last + 1]):
        if wanted & set(node["outputIndex"]):
            nodes.insert(0, node)
            wanted.update(node["inputIndex"], node["outputIndex"])
    kept = sorted(wanted)

    def renumbered(table):
        sides = "inputIndex", "outputIndex"
        return table | {x: [kept.index(i) for i in table[x] if i in wanted] for x in sides}

    parts = {
        "nodes": list(map(renumbered, nodes)),
        "allTensors": [graph["allTensors"][i] for i in kept],
    }
    return renumbered(graph | {"outputIndex": outputs}) | parts


class _Mutant:
    def __init__(self, rng, graph, tags):
        self.rng, self.graph, self.tags = rng, graph, tags
        self.tensors, self.node = graph["allTensors"], graph["nodes"][-1]
        self.inputs = [self.tensors[i] for i in graph["inputIndex"]]
        self.changes = [
            *[self.change_attribute, self.change_constant, self.change_shape] * 3,
            *[self.change_attribute, self.change_equal_extents, self.quantise, self.rewire],
            *[self.change_dtype, self.change_primitive, self.make_dynamic, self.free, self.mark],
        ]

    def number(self, old, dtype="int32"):
        return integer(self.rng, int(old or 0), dtype)

    def array(self, tensor):
        """Return None unless the tensor is a constant that no earlier change has spoilt."""
        try:
            data = np.asarray(tensor["data"], np.uint8)
            return data.view(schema.DTYPES[tensor["dataType"]]).reshape(tensor["dims"])
        except (KeyError, ValueError):
            return None

    def store(self, tensor, array):
        tensor |= {"dims": list(array.shape), "data": np.frombuffer(array.tobytes(), np.uint8)}

    def change_attribute(self):
        primitive = self.node["primitive"]
        if fields := schema.ATTRIBUTES.get(schema.PRIMITIVES.get(primitive["type"])):
            self.change_field(primitive["value"], fields)
        else:
            self.change_constant()

    def change_field(self, table, fields):
        name = self.rng.choice(list(fields))
        field, old = fields[name], table.get(name)

        def new(old):
            if field.kind == "bool":
                return not old
            return real(self.rng) if "float" in field.kind else self.number(old, field.kind)

        if field.kind == "text":
            table[name] = self.rng.choice(TEXTS)
        elif field.kind == "table":
            pair = partial(changed_list, self.rng, [1, 1], self.number)
            table[name] = [{}] if field.is_vector else rows(pair(), pair())
        elif field.is_vector:
            table[name] = changed_list(self.rng, () if old is None else old, new)
        else:
            table[name] = new(old)

    def change_constant(self):
        if constants := [x for x in self.tensors if self.array(x) is not None]:
            tensor = self.rng.choice(constants)
            self.store(tensor, changed_array(self.rng, self.array(tensor)))
        else:
            self.change_shape()

    def change_shape(self):
        tensor = self.rng.choice(self.inputs or self.tensors)
        tensor["dims"] = changed_list(self.rng, tensor["dims"], self.number)

    def change_equal_extents(self):
        old = self.rng.choice([1, *(n for tensor in self.tensors for n in tensor["dims"])])
        new = self.rng.choice([0, 1, abs(self.number(old))])
        for tensor in self.tensors:
            array, shape = self.array(tensor), [new if n == old else n for n in tensor["dims"]]
            if array is None:
                tensor["dims"] = shape
            elif new < 20 and array.ndim < 6 and min(shape, default=0) >= 0:
                self.store(tensor, np.resize(array, shape))

    def make_dynamic(self):
        for tensor in self.inputs:
            tensor["dims"] = [self.rng.choice([n, -1]) for n in tensor["dims"]]

    def free(self):
        """Make a constant an input."""
        if constants := [i for i, tensor in enumerate(self.tensors) if "data" in tensor]:
            index = self.rng.choice(constants)
            del self.tensors[index]["data"]
            self.graph["inputIndex"].append(index)

    def change_dtype(self):
        old, new = self.rng.choice(self.tensors)["dataType"], self.rng.choice(list(DTYPES))
        share = self.rng.choice([0.5, 1])
        for tensor in self.tensors:
            if tensor["dataType"] == old and self.rng.random() < share:
                array, tensor["dataType"] = self.array(tensor), DTYPES[new]
                if array is not None:
                    self.store(tensor, array.astype(new))

    def quantise(self):
        tensor = self.rng.choice(self.tensors)
        count = self.rng.choice([1, *tensor["dims"]]) % 65
        tensor["quantParams"] = channels = [{"scale": 0.1} for _ in range(count)]
        if channels:
            fields = schema.META_GRAPH["allTensors"].fields["quantParams"].fields
            self.change_field(self.rng.choice(channels), fields)

    def mark(self):
        self.change_field(self.rng.choice(self.tensors), schema.META_GRAPH["allTensors"].fields)

    def rewire(self):
        side = self.rng.choice(["inputIndex", "inputIndex", "outputIndex"])
        indices = range(len(self.tensors) + 1)
        self.node[side] = changed_list(
            self.rng, self.node[side], lambda _: self.rng.choice(indices)
        )

    def change_primitive(self):
        self.node["primitive"] = {"type": self.rng.choice(self.tags), "value": {}}
