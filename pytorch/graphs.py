"""Runs one graph of `torch.compile`, in libraries that are built as its calls need them.

The graph takes its weights as arguments. It is exported with them as inputs, and they are then
compiled in as constants, so new weights cost a compile and no export.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from ..compiler.driver import compile
from ..runtime.arrays import Array
from ..runtime.dlpack import from_dlpack
from ..runtime.loader import Network, load
from ..toolchain.cache import cache_directory
from ..toolchain.folders import work_folder
from .fingerprints import fingerprint
from .traces import Trace, scalar_positions

# A checkpoint that is loaded gets a library, and a weight that goes on changing becomes an input.
_MAX_CHANGES = 2
# The layers of a deep model may share one graph, each with weights of its own.
_MAX_LIBRARIES = 64


class CompiledGraph:
    def __init__(self, graph: Any, weights: Sequence[int], options: Mapping[str, Any]) -> None:
        self._graph, self._options = graph, dict(options)
        self._weights = list(weights)  # the positions of those that are compiled in
        self._scalars = scalar_positions(graph)  # likewise
        self._traces: list[Trace] = []
        self._libraries: dict[Hashable, _Library] = {}
        self._seen: dict[tuple[int, int], Hashable] = {}  # by a weight's position and identity
        self._changes: Counter[tuple[int, int]] = Counter()

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        scalars = [arguments[position].item() for position in self._scalars]
        trace = next((x for x in self._traces if x.accepts(arguments, scalars)), None)
        trace = trace or self._new_trace(arguments, scalars)
        prints = tuple([fingerprint(arguments[position]) for position in self._weights])
        library = self._libraries.get((trace, prints)) or self._new_library(trace, arguments)
        return trace.results(library.run(arguments))

    def _new_trace(self, arguments: Sequence[Any], scalars: Sequence[float]) -> Trace:
        """A scalar that has changed becomes an input, unless an operator needs it constant."""
        constants = dict(zip(self._scalars, scalars, strict=True))
        earlier = self._traces[-1].constants if self._traces else constants
        steady = {i: value for i, value in constants.items() if earlier.get(i) == value}
        trace = Trace.first_of(self._graph, arguments, self._scalars, [steady, constants])
        self._traces.append(trace)
        return trace

    def _new_library(self, trace: Trace, arguments: Sequence[Any]) -> _Library:
        prints = {}
        for position in self._weights:
            found, weight = fingerprint(arguments[position]), (position, id(arguments[position]))
            self._changes[weight] += self._seen.get(weight, found) != found
            self._seen[weight] = found
            if found is not None and self._changes[weight] < _MAX_CHANGES:
                prints[position] = found
        if len(self._libraries) >= _MAX_LIBRARIES:
            prints = {}
        owners = tuple(id(arguments[position]) for position in prints)
        is_same_set = len(prints) == len(self._weights)
        # A library whose weights have since changed or become inputs would only hold memory.
        self._libraries = {
            key: other
            for key, other in self._libraries.items()
            if is_same_set and (other.trace, other.owners) != (trace, owners)
        }
        self._weights = list(prints)
        library = _Library(trace, arguments, self._weights, owners, self._options)
        self._libraries[trace, tuple(prints.values())] = library
        return library


class _Library:
    def __init__(
        self,
        trace: Trace,
        arguments: Sequence[Any],
        weights: Sequence[int],
        owners: tuple[int, ...],
        options: Mapping[str, Any],
    ) -> None:
        self.trace, self.owners = trace, owners
        self._fed = [position for position in trace.inputs if position not in weights]
        model = onnx.ModelProto()
        model.CopyFrom(trace.model)
        for position, value in zip(trace.inputs, model.graph.input, strict=True):
            if position in weights:  # a copy, since reading one for NumPy counts as a write
                array = from_dlpack(arguments[position].detach().clone())
                model.graph.initializer.append(numpy_helper.from_array(array, value.name))
        with work_folder(cache_directory()) as folder:
            path = compile(model, folder / "model.so", **options)
            self._network: Network = load(path, options.get("threads") or torch.get_num_threads())

    def run(self, arguments: Sequence[Any]) -> list[Array]:
        return self._network.run([_as_array(arguments[position]) for position in self._fed])


def _as_array(value: Any) -> Array:
    """Share a tensor's memory. Its own `numpy` would forbid resizing it ever after."""
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    return from_dlpack(value.detach())
