"""`nnkiln.inspect`: what a library or a model holds. Nothing is compiled, loaded or run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..runtime.description import DeviceInfo, Labels, Place, TensorInfo, description_of
from ..runtime.errors import Error, InternalError
from ..runtime.feeds import AnyShapes, Shapes, by_input
from ..runtime.formats import MINDSPORE, TFLITE, format_of, is_library
from ..runtime.opening import open_library
from ..runtime.seal import check_seal, check_weights
from .libraries import File, exported_if_pytorch

if TYPE_CHECKING:
    import onnx

    from ..compiler.frontends.mindspore.model import Entry as MindsporeEntry
    from ..compiler.frontends.tflite.model import Entry as TfliteEntry
    from ..ir.graph import Tensor


@dataclass(frozen=True)
class Port:
    name: str
    dtype: str
    shape: tuple[int | str, ...] | None  # None if a model's file gives no rank


@dataclass(frozen=True)
class LabelledPort(Port):
    """An output of a classifier."""

    labels: Labels


@dataclass(frozen=True)
class PlacedStep:
    place: Place
    schedule: str
    sources: tuple[str, ...]


@dataclass(frozen=True)
class LibraryFacts:
    inputs: list[Port]
    outputs: list[Port]
    ranges: dict[str, tuple[int, int]]
    target: str
    architecture: str
    features: tuple[str, ...]
    nnkiln_version: str
    abi_version: int
    bytes: int
    weight_bytes: int
    arena_bytes: int | None  # None if it depends on the input shapes
    schedules: dict[str, int]  # how many steps use each
    device: DeviceInfo | None = None  # None for a CPU
    steps: tuple[PlacedStep, ...] = ()
    states: tuple[Port, ...] = ()  # each in the type that it is stored in
    states_in_place: int = 0
    metadata: dict[str, str] = field(default_factory=dict)
    levels: tuple[str, ...] = ()  # that it chooses among at load; the rest describes the last
    is_checked: bool = False


@dataclass(frozen=True)
class ModelFacts:
    inputs: list[Port]
    outputs: list[Port]
    opsets: dict[str, int]
    bytes: int
    operators: dict[str, int]  # how many nodes use each
    refusal: str | None  # why the model cannot be imported
    format: str = "ONNX"
    signatures: tuple[str, ...] = ()  # of a TFLite file
    states: tuple[Port, ...] = ()  # its variables that a run changes
    metadata: dict[str, str] = field(default_factory=dict)


def inspect(
    model: File,
    *,
    shapes: AnyShapes | None = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    check: bool = False,
) -> LibraryFacts | ModelFacts:
    """Describe a library for any target, or a model's file, even one that cannot be compiled.

    `check` reads all of a library, and refuses one that does not match its checksums.
    """
    if not is_library(model):
        if check:
            raise Error(f"{model} is not a library, so it has no checksums to check")
        return _model_facts(Path(model), by_input(shapes), output_names, signature)
    if signature is not None:
        raise Error(f"{model} is already compiled; to choose a signature, give the model")
    if shapes or output_names:
        raise Error(f"{model} is already compiled; to choose shapes or outputs, give the model")
    with open_library(model) as elf:
        description = description_of(elf)
        if check:
            check_seal(elf)
            check_weights(elf, description)
    return LibraryFacts(
        inputs=list(map(_compiled, description.inputs)),
        outputs=list(map(_compiled, description.outputs)),
        ranges=dict(description.ranges),
        target=description.target,
        architecture=description.architecture,
        features=description.features,
        nnkiln_version=description.nnkiln_version,
        abi_version=description.abi_version,
        bytes=Path(model).stat().st_size,
        weight_bytes=description.weight_bytes,
        arena_bytes=description.arena_bytes,
        schedules=dict(Counter(step.schedule for step in description.steps).most_common()),
        device=description.device,
        steps=tuple(PlacedStep(x.place, x.schedule, x.sources) for x in description.steps),
        states=tuple(Port(x.name, x.stored_dtype.name, x.shape) for x in description.states),
        states_in_place=sum(state.in_place for state in description.states),
        metadata=dict(description.metadata),
        levels=description.levels,
        is_checked=bool(check),
    )


def _model_facts(
    path: Path, shapes: Shapes | None, output_names: Sequence[str] | None, signature: str | None
) -> ModelFacts:
    from ..compiler.driver import read_graph
    from ..compiler.options import CompileOptions

    options = CompileOptions(shapes=shapes, output_names=output_names, signature=signature)
    exported = exported_if_pytorch(path, None, None)
    if format_of(path) is TFLITE:
        declared = _tflite_facts(path, signature)
    elif format_of(path) is MINDSPORE:
        declared = _mindspore_facts(path)
    else:
        declared = _onnx_facts(path, exported.model if exported else None)
    try:
        graph = read_graph(exported or path, options)
    except InternalError:
        raise
    except Error as error:
        return replace(declared, refusal=str(error))
    hidden = {name for state in graph.states for name in (state.input, state.output)}
    inputs = [_imported(name, x) for name, x in graph.inputs.items() if name not in hidden]
    results = {name: y for name, y in graph.outputs.items() if name not in hidden}
    outputs = [_imported(name, y, graph.labels.get(name)) for name, y in results.items()]
    states = tuple(_imported(state.input, graph.inputs[state.input]) for state in graph.states)
    return replace(declared, inputs=inputs, outputs=outputs, states=states)


def _tflite_facts(path: Path, signature: str | None) -> ModelFacts:
    from ..compiler.frontends.tflite.reading import read_model

    model = read_model(path, signature)
    operations = (x for graph in model.reachable() for x in graph.operations)
    return ModelFacts(
        inputs=[_stored(entry.name, entry) for entry in model.inputs],
        outputs=[_stored(*item) for item in model.outputs.items()],
        opsets={},
        bytes=path.stat().st_size,
        operators=dict(Counter(operation.kind for operation in operations).most_common()),
        refusal=None,
        format=TFLITE.name,
        signatures=model.signatures,
        metadata=dict(model.metadata),
    )


def _mindspore_facts(path: Path) -> ModelFacts:
    from ..compiler.frontends.mindspore.reading import read_model

    model = read_model(path)
    return ModelFacts(
        inputs=[_stored(entry.name, entry) for entry in model.inputs],
        outputs=[_stored(*item) for item in model.outputs.items()],
        opsets={},
        bytes=path.stat().st_size,
        operators=dict(Counter(operation.kind for operation in model.operations).most_common()),
        refusal=None,
        format=MINDSPORE.name,
    )


def _stored(name: str, entry: TfliteEntry | MindsporeEntry) -> Port:
    return Port(name, entry.dtype, tuple("?" if n is None else n for n in entry.shape))


def _onnx_facts(path: Path, export: onnx.ModelProto | None) -> ModelFacts:
    from ..compiler.frontends.onnx.metadata import read_metadata
    from ..compiler.frontends.onnx.reading import initializers, read_model

    model = read_model(path) if export is None else export
    weights = initializers(model.graph)
    return ModelFacts(
        inputs=[_declared(value) for value in model.graph.input if value.name not in weights],
        outputs=list(map(_declared, model.graph.output)),
        opsets={entry.domain or "ai.onnx": entry.version for entry in model.opset_import},
        bytes=path.stat().st_size,
        operators=dict(Counter(node.op_type for node in model.graph.node).most_common()),
        refusal=None,
        format=format_of(path).name,
        metadata=read_metadata(model),
    )


def _compiled(tensor: TensorInfo) -> Port:
    return _port(tensor.name, tensor.dtype.name, tensor.shape, tensor.labels)


def _imported(name: str, tensor: Tensor, labels: Labels | None = None) -> Port:
    from ..ir.symbolic import readable

    shape = tuple(map(readable, tensor.shape))
    return _port(name, tensor.dtype, shape, labels)


def _port(name: str, dtype: str, shape: tuple[int | str, ...], labels: Labels | None) -> Port:
    return LabelledPort(name, dtype, shape, labels) if labels else Port(name, dtype, shape)


def _declared(value: onnx.ValueInfoProto) -> Port:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensor = value.type.tensor_type
    try:
        dtype = tensor_dtype_to_np_dtype(tensor.elem_type).name
    except KeyError:
        dtype = "?"
    shape = tuple(
        n.dim_value if n.HasField("dim_value") else n.dim_param or "?" for n in tensor.shape.dim
    )
    return Port(value.name, dtype, shape if tensor.HasField("shape") else None)
