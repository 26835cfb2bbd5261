"""What ONNX Runtime, with its optimisations off, computes for any value in a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import helper, inliner, numpy_helper

from ..compiler.frontends.onnx.class_labels import as_array, without_strings
from ..compiler.frontends.onnx.inputs import output_labels
from ..compiler.frontends.onnx.ordering import describe, needed_nodes, node_name, reads
from ..compiler.frontends.onnx.reading import initializers, read_model
from ..runtime.arrays import Array
from ..runtime.errors import Error
from ..runtime.feeds import Feed
from .comparison import Step
from .nudging import Nudge, nudges
from .peers import failures_of, onnxruntime_session
from .saturation import INTEGER_PRODUCTS, make_unsigned, saturates, signed_values
from .spectra import nudge_spectra

_QUANTISING = {"QuantizeLinear", "DynamicQuantizeLinear", *INTEGER_PRODUCTS}
_INT8_ACCURACY = ("accuracy_level", 4)
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE)


class Reference:
    def __init__(self, path: Path, feed: Feed) -> None:
        self.path = path
        self.feed = feed
        self._model = read_model(path)
        self._labels = output_labels([value.name for value in self._model.graph.output])
        self._kinds = {node.op_type for node in _all_nodes(self._model)}
        self._rounds_activations = bool(_int8_accuracy_levels(self._model))
        self.nudges_coarsely = self._rounds_activations or not self._kinds.isdisjoint(_QUANTISING)
        self._saturates = bool(signed_values(self._model.graph)) and saturates()

    def steps(self, names: Sequence[str]) -> list[Step]:
        return [
            Step(node_name(n), describe(n), reads(n), n.output, n.op_type == "Constant")
            for n in self._nodes(names)
        ]

    def values(self, names: Sequence[str]) -> list[Array]:
        return self._run(names)

    def other_values(self, names: Sequence[str]) -> Iterator[list[Array]]:
        # Optimising makes products that may saturate, and seeds the random nodes anew.
        if not self._saturates and not any(kind.startswith(_RANDOM) for kind in self._kinds):
            with suppress(Error):
                yield self._run(names, optimise=True)
        for nudge in nudges(self.nudges_coarsely):
            with suppress(Error):
                yield self._run(names, nudge=nudge)

    def slack(self, names: Sequence[str], expected: Sequence[Array]) -> list[float]:
        return [0.0] * len(names)

    def float_values(self, names: Sequence[str]) -> list[Array] | None:
        return self._run(names, in_floats=True) if self._rounds_activations else None

    def _run(
        self,
        names: Sequence[str],
        optimise: bool = False,
        nudge: Nudge | None = None,
        in_floats: bool = False,
    ) -> list[Array]:
        is_whole = list(names) == list(self._labels)
        names = [self._labels.get(name, name) for name in names]
        source: Path | bytes = self.path
        unsign = self._saturates and not self._kinds.isdisjoint(INTEGER_PRODUCTS)
        if nudge or unsign or in_floats or not is_whole:
            model = onnx.ModelProto()
            model.CopyFrom(self._model if is_whole else self._ending_at(names))
            if nudge:  # the weights too, since the inputs may be integers
                _nudge_weights(model, nudge)
                if "Atan" in self._kinds:
                    nudge_spectra(model, nudge)
            if in_floats:
                for level in _int8_accuracy_levels(model):
                    level.i = 0
            if unsign:
                make_unsigned(model.graph, _all_nodes(model))
            source = model.SerializeToString()
        folder = None if source is self.path else self.path.absolute().parent
        with failures_of("onnxruntime", self.path):
            session = onnxruntime_session(source, 1, optimise=optimise, weights_folder=folder)
            answers = session.run(list(names), nudge.feed(self.feed) if nudge else self.feed)
        labels = without_strings(self._nodes(names), self._model.graph)[1]
        pairs = zip(names, answers, strict=True)
        return [as_array(x, labels[name]) if name in labels else x for name, x in pairs]

    def _nodes(self, names: Sequence[str]) -> list[onnx.NodeProto]:
        """Return the nodes that these values need, each after those that it reads."""
        names, graph = [self._labels.get(name, name) for name in names], self._model.graph
        given = {*(value.name for value in graph.input), *initializers(graph)}
        known = given.union(*(node.output for node in graph.node))
        if self._model.functions and not known.issuperset(names):  # one is inside a function
            with failures_of("onnxruntime", self.path):
                self._model = inliner.inline_local_functions(self._model)
        return needed_nodes(self._model.graph.node, given, names)

    def _ending_at(self, names: Sequence[str]) -> onnx.ModelProto:
        nodes, graph = self._nodes(names), self._model.graph
        outputs = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names)]
        part = helper.make_graph(nodes, "part", graph.input, outputs, graph.initializer)
        part.sparse_initializer.extend(graph.sparse_initializer)
        return helper.make_model(
            part,
            ir_version=self._model.ir_version,
            opset_imports=self._model.opset_import,
            functions=self._model.functions,
        )


def _all_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    for node in nodes:  # which grows by those of branches and loops
        nodes.extend(inner for attribute in node.attribute for inner in attribute.g.node)
    return nodes


def _int8_accuracy_levels(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
    """Return the attributes that let each engine round a matmul's activations in its own way."""
    products = (node for node in _all_nodes(model) if node.op_type == "MatMulNBits")
    return [x for node in products for x in node.attribute if (x.name, x.i) == _INT8_ACCURACY]


def _stored(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto]]:
    yield from ((tensor.name, tensor) for tensor in model.graph.initializer)
    for node in _all_nodes(model):
        for attribute in node.attribute:
            yield from ((tensor.name, tensor) for tensor in attribute.g.initializer)
            if attribute.HasField("t"):
                yield node.output[0], attribute.t


def _nudge_weights(model: onnx.ModelProto, nudge: Nudge) -> None:
    # A scale of 1/300, say, would give another extent.
    sizing = (node for node in _all_nodes(model) if node.op_type in ("Resize", "Upsample"))
    exact = {name for node in sizing for name in node.input[1:]}
    for tensor in (tensor for name, tensor in _stored(model) if name not in exact):
        if tensor.data_type in _FLOATS and tensor.data_location != onnx.TensorProto.EXTERNAL:
            moved = nudge.array(numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
