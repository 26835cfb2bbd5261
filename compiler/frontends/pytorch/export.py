"""Turns a module, an `ExportedProgram`, a `.pt2` file or an `ONNXProgram` into an ONNX model."""

from __future__ import annotations

import logging
import os
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from ....ir.graph import Graph
from ....runtime.errors import Error, ReturnCode
from ..common.file_types import HEAD_BYTES, failed_download

try:
    import onnx_ir.passes.common
    import onnxscript  # noqa: F401 (the exporter needs it)
    import torch
    from torch.utils import _pytree as pytree
except ImportError as error:
    message = f'a PyTorch model needs {error.name}; install it with: pip install "nnkiln[torch]"'
    raise Error(message, ReturnCode.UNSUPPORTED) from None

from .effects import require_inference

# PyTorch traces as if a dynamic extent were at least this, and then accepts smaller ones too.
_TRACED_MINIMUM = 2
_MAX_EXTENT = 2**63 - 1
_REASON_CHARACTERS = 1500


@dataclass(frozen=True)
class Exported:
    model: onnx.ModelProto
    program: Any  # the `ExportedProgram`, which an `ONNXProgram` may lack
    module: Any = None  # the user's own, if there is one

    def bounds(self) -> dict[tuple[str, int], tuple[int, int]]:
        """Return, by input and axis, the extents that the trace holds for, where it limits them."""
        if self.program is None:
            return {}
        found = {}
        for value, example in zip(self.model.graph.input, self._traced_inputs(), strict=False):
            for axis, extent in enumerate(getattr(example, "shape", ())):
                if isinstance(extent, torch.SymInt) and (
                    limits := self.program.range_constraints.get(extent.node.expr)
                ):
                    low = int(limits.lower) if limits.lower > _TRACED_MINIMUM else 0
                    high = int(limits.upper) if limits.upper < _MAX_EXTENT - 1 else _MAX_EXTENT
                    if (low, high) != (0, _MAX_EXTENT):
                        found[value.name, axis] = low, high
        return found

    def bounded(self, graph: Graph) -> Graph:
        """Make the library refuse extents for which the model might have taken another branch."""
        ranges = dict(graph.ranges)
        for (name, axis), (low, high) in self.bounds().items():
            extent = graph.inputs[name].shape[axis]
            least, most = (extent,) * 2 if isinstance(extent, int) else (0, _MAX_EXTENT)
            least, most = ranges.get(str(extent), (least, most))
            if max(low, least) > min(high, most):
                raise Error(
                    f'axis {axis} of input "{name}" is given as {extent}, but was exported for '
                    f"{low} to {high}; give an extent among those, or export it for more"
                )
            if not isinstance(extent, int):
                ranges[str(extent)] = max(low, least), min(high, most)
        return replace(graph, ranges=ranges)

    def _traced_inputs(self) -> list[Any]:
        names = set(self.program.graph_signature.user_inputs)
        placeholders = self.program.graph.find_nodes(op="placeholder")
        traced = (node.meta.get("val") for node in placeholders if node.name in names)
        return [x for x in traced if isinstance(x, torch.Tensor | torch.SymInt)]


def export(model: Any, example_inputs: Any = None, dynamic_shapes: Any = None) -> Exported:
    is_module = isinstance(model, torch.nn.Module)
    if not is_module and (example_inputs is not None or dynamic_shapes is not None):
        raise Error(
            "example_inputs and dynamic_shapes are for a torch.nn.Module, but this model is "
            "exported already; leave them out"
        )
    if isinstance(model, Exported):
        return model
    if isinstance(model, str | os.PathLike):
        model = _load(Path(model))
    if isinstance(model, torch.onnx.ONNXProgram):
        if model.exported_program is not None:
            require_inference(model.exported_program)
        return Exported(model.model_proto, model.exported_program)
    if isinstance(model, torch.export.ExportedProgram):
        require_inference(model)
        return _translated(model, (), {}, None)
    if not is_module or isinstance(model, torch.jit.ScriptModule):
        raise Error(
            f"the model is a {type(model).__name__}; give a torch.nn.Module that is not "
            "TorchScript, an ExportedProgram or an ONNXProgram"
        )
    if example_inputs is None:
        raise Error("a torch.nn.Module needs example_inputs, such as example_inputs=(x,)")
    model = getattr(model, "_orig_mod", model)  # what torch.compile has wrapped
    if isinstance(example_inputs, Mapping):
        arguments, keywords = (), dict(example_inputs)
    else:
        is_sequence = isinstance(example_inputs, tuple | list)
        arguments, keywords = tuple(example_inputs) if is_sequence else (example_inputs,), {}
    return replace(_translated(model, arguments, keywords, dynamic_shapes), module=model)


def _translated(
    model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], dynamic_shapes: Any
) -> Exported:
    # The exporter's own optimiser would only take time, and copy the weights.
    options = {"kwargs": keywords, "dynamic_shapes": dynamic_shapes, "optimize": False}
    try:
        with torch.no_grad(), _quietly():
            result = torch.onnx.export(model, arguments, dynamo=True, verbose=False, **options)
    except (RuntimeError, TypeError, ValueError) as error:
        message = f"PyTorch cannot export the model to ONNX: {_reason(error)}"
        raise Error(message, ReturnCode.UNSUPPORTED) from error
    require_inference(result.exported_program)
    _name_outputs(result.model, result.exported_program)
    return Exported(result.model_proto, result.exported_program)


def _name_outputs(model: Any, program: Any) -> None:
    """Name them by their keys, or else "output_0" and so on, in place of their last operators."""
    returned = pytree.tree_unflatten(
        program.graph_signature.user_outputs, program.call_spec.out_spec
    )
    paths = [path for path, leaf in pytree.tree_flatten_with_path(returned)[0] if leaf is not None]
    taken = {value.name for value in model.graph.inputs}
    for value, path in zip(model.graph.outputs, paths, strict=False):
        words = re.findall(r"\w+", pytree.keystr(path))
        is_named = words and not words[0].isdecimal() and "_".join(words) not in taken
        if value not in model.graph.inputs and not value.is_initializer():
            value.name = "_".join(words if is_named else ["output", *words])
    onnx_ir.passes.common.NameFixPass()(model)


def _load(path: Path) -> Any:
    remedy = "save it with torch.export.save, from this version of PyTorch or an earlier one"
    try:
        with path.open("rb") as file:
            if what := failed_download(file.read(HEAD_BYTES)):
                raise Error(f"{path} is {what}", ReturnCode.INVALID_FILE)
            if not zipfile.is_zipfile(file):
                raise Error(f"{path} is not a whole zip archive; {remedy}", ReturnCode.INVALID_FILE)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", ReturnCode.INVALID_PATH) from None
    try:
        with _quietly():
            return torch.export.load(path)
    except Exception as error:  # whatever its readers raise
        message = f"PyTorch cannot load {path}: {_reason(error)}; {remedy}"
        raise Error(message, ReturnCode.INVALID_FILE) from error


def _reason(error: BaseException) -> str:
    """The exporter's own message is a page of advice, with the cause chained to it."""
    while isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__:
        error = error.__cause__
    return str(error).strip()[:_REASON_CHARACTERS]


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of packages that a model does not use."""
    loggers = {x: x.level for x in map(logging.getLogger, ("torch.onnx", "torch.export"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
