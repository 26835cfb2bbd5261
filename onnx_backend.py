"""nnkiln as an ONNX backend: `onnx.backend.test.BackendTest(nnkiln.onnx_backend)` takes this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.base import BackendRep, namedtupledict

from .compiler.driver import compile
from .compiler.frontends.common.operands import RankFromInputError
from .compiler.frontends.onnx.names import with_text_names
from .compiler.frontends.onnx.reading import initializers
from .compiler.frontends.onnx.registry import NEWEST_OPSET
from .runtime.arrays import Array
from .runtime.errors import Error, ReturnCode
from .runtime.loader import Network, load
from .toolchain.folders import work_folder

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Any] | Array
_Shapes: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]
_Values: TypeAlias = tuple[bytes, ...]  # serialised initializers

_TARGETS = {"CPU": "host", "CPU:0": "host"}
_LIBRARIES_KEPT = 32


class PreparedModel(BackendRep):
    """A model that is compiled once, unless only its inputs can tell a rank or an axis.

    Then it is compiled at the first run with each value of `decisive_inputs`, and with each shape
    of the inputs that the model gives no rank. `compilations` counts the libraries built.
    """

    def __init__(self, model: onnx.ModelProto, target: str, threads: int | None) -> None:
        self._model, self._target, self._threads = model, target, threads
        weights = initializers(model.graph)
        self._inputs = {v.name: v.type for v in model.graph.input if v.name not in weights}
        self._rankless = [
            name
            for name, kind in self._inputs.items()
            if kind.HasField("tensor_type") and not kind.tensor_type.HasField("shape")
        ]
        self._outputs = namedtupledict("Outputs", [value.name for value in model.graph.output])
        self._network = lru_cache(_LIBRARIES_KEPT)(self._compile)
        self.decisive_inputs: tuple[str, ...] = ()
        self.compilations = 0
        if not self._rankless:
            self._find_network((), ())

    def run(self, inputs: Inputs, **kwargs: Any) -> tuple[Any, ...]:
        """Return the outputs, which can be indexed by position or by name."""
        feeds = _by_name(inputs, list(self._inputs))
        shapes = tuple((name, feeds[name].shape) for name in self._rankless)
        network = None
        while network is None:
            fixed = self.decisive_inputs
            values = tuple(self._initializer(name, feeds[name]) for name in fixed)
            network = self._find_network(tuple(s for s in shapes if s[0] not in fixed), values)
        results = network.run({tensor.name: feeds[tensor.name] for tensor in network.inputs})
        by_name = dict(zip((tensor.name for tensor in network.outputs), results, strict=True))
        return self._outputs(*(by_name[value.name] for value in self._model.graph.output))

    def _initializer(self, name: str, array: Array) -> bytes:
        stored = numpy_helper.from_array(array, name)
        declared = self._inputs[name].tensor_type.elem_type
        if stored.data_type != declared:
            wanted = helper.tensor_dtype_to_np_dtype(declared)
            raise Error(f'input "{name}" has dtype {array.dtype}, but the model takes {wanted}')
        return bytes(stored.SerializeToString())

    def _find_network(self, shapes: _Shapes, values: _Values) -> Network | None:
        """Return None if more inputs turn out to be decisive."""
        try:
            return self._network(shapes, values)
        except RankFromInputError as error:
            more = [name for name in error.inputs if name not in self.decisive_inputs]
            if not more:
                raise
            self.decisive_inputs += tuple(more)
            return None

    def _compile(self, shapes: _Shapes, values: _Values) -> Network:
        model = self._model
        if values:
            model = onnx.ModelProto()
            model.CopyFrom(self._model)
            model.graph.initializer.extend(map(onnx.TensorProto.FromString, values))
        with work_folder() as folder:
            path = Path(folder, "model.so")
            compile(model, path, target=self._target, shapes=dict(shapes))
            self.compilations += 1
            return load(path, self._threads)


def supports_device(device: str) -> bool:
    return device in _TARGETS


def prepare(
    model: onnx.ModelProto, device: str = "CPU", *, threads: int | None = None, **kwargs: Any
) -> PreparedModel:
    """Compile a model. Other keywords, such as the tolerances that tests pass, are ignored."""
    if not supports_device(device):
        raise Error(f"the device is {device!r}; give 'CPU'", ReturnCode.UNAVAILABLE_DEVICE)
    if not isinstance(model, onnx.ModelProto):
        raise Error(f"the model is a {type(model).__name__}; give an onnx.ModelProto")
    return PreparedModel(with_text_names(model), _TARGETS[device], threads)


def run_model(
    model: onnx.ModelProto, inputs: Inputs, device: str = "CPU", **kwargs: Any
) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Inputs,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int = NEWEST_OPSET,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run one node, given a value for each input that it names. `outputs_info` is not needed."""
    feeds = _by_name(inputs, [name for name in node.input if name])
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opsets = {node.domain: onnx.defs.onnx_ml_opset_version(), "": opset_version}
    model = helper.make_model(
        helper.make_graph([node], "node", declared, outputs),
        opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
    )
    return run_model(model, feeds, device, **kwargs)


def _by_name(inputs: Inputs, names: Sequence[str]) -> dict[str, Array]:
    expected = "the inputs are " + (", ".join(f'"{name}"' for name in names) or "none")
    if isinstance(inputs, Mapping):
        if inputs.keys() != set(names):
            raise Error(f"values are given for {list(inputs)}; {expected}")
        return {name: np.asarray(inputs[name]) for name in names}
    values = [inputs] if isinstance(inputs, np.ndarray | np.generic) else list(inputs)
    if len(values) != len(names):
        raise Error(f"the number of values given is {len(values)}; {expected}")
    return {name: np.asarray(value) for name, value in zip(names, values, strict=True)}
