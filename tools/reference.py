"""What ONNX Runtime, with its optimisations off, computes for any value in a model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx

from ..compiler.frontends.onnx.class_labels import as_array, without_strings
from ..compiler.frontends.onnx.inputs import output_labels
from ..compiler.frontends.onnx.ordering import describe, needed_nodes, node_name, reads
from ..compiler.frontends.onnx.reading import initializers, inlined, read_model
from ..runtime.arrays import Array
from ..runtime.feeds import Feed
from .comparison import Step
from .peers import failures_of, onnxruntime_session


class Reference:
    def __init__(self, path: Path, feed: Feed) -> None:
        self.path = path
        self.feed = feed
        self._model = read_model(path)
        self._flat = inlined(self._model)

    def nodes(self, names: Sequence[str]) -> list[onnx.NodeProto]:
        """Return the nodes that these values need, each after those that it reads."""
        graph = self._model.graph
        given = {*(v.name for v in graph.input), *initializers(graph)}
        return needed_nodes(self._flat.graph.node, given, names)

    def steps(self, names: Sequence[str]) -> list[Step]:
        return [
            Step(node_name(n), describe(n), reads(n), n.output, n.op_type == "Constant")
            for n in self.nodes(names)
        ]

    def slack(self, name: str, expected: Array) -> float:
        return 0.0

    def values(self, names: Sequence[str]) -> list[Array]:
        own = output_labels([value.name for value in self._model.graph.output])
        whole, names = list(names) == list(own), [own.get(name, name) for name in names]
        model = self.path if whole else self._ending_at(names).SerializeToString()
        folder = None if whole else self.path.absolute().parent
        with failures_of("onnxruntime", self.path):
            session = onnxruntime_session(model, 1, optimise=False, weights_folder=folder)
            answers = session.run(list(names), self.feed)
        labels = without_strings(self.nodes(names), self._model.graph)[1]
        return [as_array(x, labels.get(name)) for name, x in zip(names, answers, strict=True)]

    def _ending_at(self, names: Sequence[str]) -> onnx.ModelProto:
        graph = self._model.graph
        outputs = [onnx.ValueInfoProto(name=name) for name in names]
        part = onnx.helper.make_graph(
            self.nodes(names), "part", graph.input, outputs, graph.initializer
        )
        part.sparse_initializer.extend(graph.sparse_initializer)
        return onnx.helper.make_model(
            part,
            ir_version=self._model.ir_version,
            opset_imports=self._flat.opset_import,
        )
