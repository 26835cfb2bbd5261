"""What a session does when the cache lacks its library. Only this imports the compiler."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from ..cli.terminal import progress_bar
from ..compiler.frontends.onnx.inputs import extents_of
from ..compiler.frontends.onnx.metadata import declared_shape, read_metadata, read_origin
from ..compiler.frontends.onnx.names import messages_in
from ..compiler.frontends.onnx.reading import initializers, parse_model, read_dtype, read_model
from ..runtime.errors import Error
from ..runtime.feeds import GivenShape
from ..runtime.formats import ONNX, format_of
from .libraries import Request
from .signature import NodeArg, Signature, UnknownRanksError, metadata_of, type_name


def data_files_of(model: Path | bytes) -> list[str]:
    """Return the locations of the model's external data, as it names them."""
    tensors = (x for x in messages_in(_read(model)) if isinstance(x, onnx.TensorProto))
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return sorted({os.fsdecode(entry.value) for entry in entries if entry.key == "location"})


def compile_request(request: Request, library: Path) -> Path:
    shapes = dict(_shapes(request))
    name = request.model.name if isinstance(request.model, Path) else "a model"
    with progress_bar(shows_warnings=False) as bar:

        def progress(stage: str, done: int, total: int) -> None:
            bar(f"nnkiln compiles {name} once: {stage}", done, total)

        progress("starting", 0, 1)
        from ..compiler.driver import compile

        target = request.target
        return compile(request.model, library, target=target, shapes=shapes, progress=progress)


def _read(model: Path | bytes) -> onnx.ModelProto:
    if isinstance(model, bytes):
        return parse_model(model, "the model")
    if (found := format_of(model)) is not ONNX:
        raise Error(
            f"{model} is a {found.name} model, and a session takes ONNX or a library; "
            f"make one with: nnkiln compile {model}"
        )
    return read_model(model)


def _shapes(request: Request) -> Iterator[tuple[str, GivenShape]]:
    model = _read(request.model)
    weights = initializers(model.graph)
    for value in model.graph.input:
        if value.name in weights or not value.type.HasField("tensor_type"):
            continue
        declared = declared_shape(value)
        if declared is None and value.name not in request.ranks:
            raise UnknownRanksError(_declared_signature(model))
        shape = [None] * request.ranks[value.name] if declared is None else declared
        fixed = [request.extents.get(n, n) if isinstance(n, str) else n for n in shape]
        if value.name in request.ranks:
            yield value.name, [n if isinstance(n, int) else None for n in fixed]
        elif fixed != declared:
            pairs = zip(fixed, extents_of(value), strict=True)
            yield value.name, [n if isinstance(n, int) else name for n, name in pairs]


def _declared_signature(model: onnx.ModelProto) -> Signature:
    def argument(value: onnx.ValueInfoProto) -> NodeArg:
        element = value.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
        dtype = np.dtype(read_dtype(element, f'"{value.name}"'))
        return NodeArg(value.name, type_name(dtype), declared_shape(value) or [])

    weights = initializers(model.graph)
    inputs = [argument(value) for value in model.graph.input if value.name not in weights]
    metadata = metadata_of(read_origin(model, ()), read_metadata(model))
    return Signature(inputs, list(map(argument, model.graph.output)), metadata)
