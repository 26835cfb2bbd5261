"""What ONNX Runtime, with its optimisations off, computes for any value in a model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx

from ...compiler.frontends.onnx.ordering import needed_nodes
from ...compiler.frontends.onnx.reading import inlined, read_model
from ...runtime.arrays import Array
from .inputs import Feed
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
        given = {*(v.name for v in graph.input), *(t.name for t in graph.initializer)}
        return needed_nodes(self._flat.graph.node, given, names)

    def values(self, names: Sequence[str]) -> list[Array]:
        whole = list(names) == [value.name for value in self._model.graph.output]
        model = self.path if whole else self._ending_at(names).SerializeToString()
        folder = None if whole else self.path.absolute().parent
        with failures_of("onnxruntime", self.path):
            session = onnxruntime_session(model, 1, optimise=False, weights_folder=folder)
            return list(session.run(list(names), self.feed))

    def _ending_at(self, names: Sequence[str]) -> onnx.ModelProto:
        graph = self._model.graph
        outputs = [onnx.ValueInfoProto(name=name) for name in names]
        return onnx.helper.make_model(
            onnx.helper.make_graph(
                self.nodes(names), "part", graph.input, outputs, graph.initializer
            ),
            ir_version=self._model.ir_version,
            opset_imports=self._flat.opset_import,
        )
