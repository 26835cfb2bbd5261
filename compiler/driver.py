"""`nnkiln.compile`: from a model to a library."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from ..ir.builder import GraphBuilder
from ..ir.graph import Graph
from ..ir.symbolic import expecting
from ..runtime.errors import Error, ReturnCode
from ..runtime.feeds import AnyShapes, Feeds, by_input
from ..runtime.formats import TFLITE, format_of, is_pytorch
from ..runtime.garbage import collecting_rarely
from ..targets.cpu import Cpu
from ..targets.gpu import Target, host_of
from ..toolchain import cache
from ..toolchain.errors import stage
from ..toolchain.linker import building_ahead
from .build import build_library
from .codegen.records import records_for
from .instrument import Instrument, Progress, make_dump_folder
from .link.library import check_destination
from .options import CompileOptions
from .passes.caches import grow_caches_in_place
from .passes.narrow_filters import narrow_filters
from .passes.pipeline import simplify
from .passes.precision.choosing import choose_precisions, weights_digest
from .passes.precision.lowering import with_precisions
from .passes.states import with_states
from .passes.weight_formats import choose_weight_formats
from .typical_shapes import typical_extents

if TYPE_CHECKING:
    import onnx
    import torch

    from .frontends.nnrt.builder import Builder
    from .frontends.nnrt.model import Model
    from .frontends.pytorch.export import Exported

TorchModel: TypeAlias = "torch.nn.Module | torch.export.ExportedProgram | torch.onnx.ONNXProgram"
AnyModel: TypeAlias = (
    "str | os.PathLike[str] | bytes | onnx.ModelProto | Builder | Model | TorchModel | Exported"
)


def compile(
    model: AnyModel,
    path: str | os.PathLike[str],
    *,
    target: str = "host",
    mcpu: str | None = None,
    mattr: str | Sequence[str] | None = None,
    cc: str | None = None,
    shapes: AnyShapes | None = None,
    typical_shapes: AnyShapes | None = None,
    records: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    winograd: bool = True,
    smallest: bool = False,
    cmake: bool = False,
    work_group: int | None = None,
    precision: str = "float32",
    calibration: Feeds | None = None,
    weights: str | None = None,
    state: Mapping[str, str] | str | None = None,
    state_dtype: str | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    dump: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    timings: MutableMapping[str, float] | None = None,
) -> Path:
    """Compile a model into the library at `path`, write its header, and return the path.

    Args:
        model: The path of an ONNX, TFLite, `.ms` or `.pt2` file; an `onnx.ModelProto` or its
            bytes; a `Builder` or a finished `nnrt.Model`; or PyTorch's `Module`,
            `ExportedProgram` or `ONNXProgram`.
        path: A name that ends in ".a" gives a static archive, and any other a shared library.
        target: A name from `nnkiln targets`.
        mcpu: LLVM's name for a processor of the target's architecture, whose features to use.
        mattr: LLVM's names for features to add or remove, as in "+dotprod,-fullfp16".
        cc: The command of a C compiler that builds the runtime and links, in place of zig.
        shapes: By input, extents to fix (ints) or to rename (names). The rest stay dynamic.
            -1, "?" or None unties an extent from the others. A lone input needs no dict.
        typical_shapes: By input, the shape that most runs will have. Kernels are planned for it,
            and dynamic extents stay dynamic.
        records: A file that `nnkiln.tune` wrote. `progress` is told, as the stage "records", how
            many kernels follow one. What cannot be used is skipped with a warning.
        threads: The count whose records to use; by default, the one in the file that is nearest
            to the cores here. Any count runs, and the default schedules are the same for all.
        output_names: For ONNX, TFLite and `.ms`, the values at which to end the model.
        signature: For TFLite, the signature to compile, whose names the inputs and outputs take.
        winograd: Whether 3-tap convolutions may use Winograd's algorithm. It is much quicker, but
            an infinity or NaN in the input then spreads to a tile of up to 4x4 outputs.
        smallest: Whether to store no weights larger than the model does, at a small cost in speed.
        cmake: Whether to write a package file for CMake too. A shared library then has a SONAME.
        work_group: For OpenCL, the most work-items in a group, if a device takes fewer than 256.
        precision: "int8", "float16" or "bfloat16" rounds the operands of float32 matmuls and
            convolutions so, where that is faster. "mixed" takes each layer's from `records`.
        calibration: For "int8", real inputs: dicts, `.npz` files or a folder of those. Without
            them, convolutions stay float32.
        weights: "int4", "int8", "float16" or "bfloat16" stores the matrices of matmuls and lookups
            so, if they are wider. With integers, a CPU also rounds those matmuls' activations.
        state: By input, the output that it becomes in a session's next run. "auto" pairs the
            usual names of key-value caches. The library's inputs and outputs leave them out.
        state_dtype: "float16" stores attention's caches so, where they grow in place.
        example_inputs: For a `torch.nn.Module`, a tuple of its arguments, or a dict of keywords.
        dynamic_shapes: Which extents of those stay dynamic, as in `torch.export.export`.
        dump: A folder for the graph after each pass, and each kernel's TIR and assembly or source.
        progress: Called with a stage's name, how much of it is done, and out of how much.
        timings: A dict to fill with the seconds of each stage, and of each "stage/pass".

    A failure raises `nnkiln.Error` and leaves an earlier library at `path` as it was.
    """
    options = CompileOptions(
        target=target,
        mcpu=mcpu,
        mattr=mattr,
        cc=cc,
        shapes=by_input(shapes),
        output_names=output_names,
        winograd=winograd,
        precision=precision,
        records=records,
        threads=threads,
        signature=signature,
        weights=weights,
        state=state,
        state_dtype=state_dtype,
        calibration=calibration,
        typical_shapes=by_input(typical_shapes),
        smallest=smallest,
        cmake=cmake,
        work_group=work_group,
    )
    destination, folder = _path("path", path), None if dump is None else _path("dump", dump)
    if timings is not None and not isinstance(timings, MutableMapping):
        raise Error(f"timings is {timings!r}; give a dict to fill, or None")
    with _reporting(progress) as report:
        instrument = Instrument(report, folder, {} if timings is None else timings)
        if example_inputs is not None or dynamic_shapes is not None:
            check_destination(destination)
            instrument.progress("export", 0, 1)
            with instrument.stage("export", "export the model"):
                model = export_pytorch(model, example_inputs, dynamic_shapes)
        return compile_with(model, destination, options, instrument)


def compile_with(model: AnyModel, path: Path, options: CompileOptions, watch: Instrument) -> Path:
    with stage("find the target"):
        target = options.find_target()
    check_destination(path, header=True)
    if isinstance(model, str | os.PathLike):
        _check_apart(_path("model", model), path, "the model itself")
    records = None
    if options.records is not None:
        _check_apart(_path("records", options.records), path, "the records themselves")
        with stage("read the records"):
            records = records_for(options.records, target, options.threads)
    if watch.folder:
        make_dump_folder(watch.folder)
    cache.trim()
    with building_ahead(host_of(target)), collecting_rarely():
        graph = simplified_graph(model, target, options, watch)
        return build_library(
            graph, target, path, options=options, instrument=watch, records=records
        )


def simplified_graph(
    model: AnyModel, target: Target, options: CompileOptions, watch: Instrument
) -> Graph:
    """Import and simplify, which need no target, and then choose precisions and formats."""
    graph, digest = portable_graph(model, options, watch)
    if isinstance(target, Cpu) and options.precision != "float32":
        with watch.stage("precision", "choose the precisions"):
            graph = with_precisions(graph, choose_precisions(graph, digest, target, options, watch))
    return with_formats(graph, target, options, watch)


def portable_graph(
    model: AnyModel, options: CompileOptions, watch: Instrument
) -> tuple[Graph, str]:
    """Return the simplified graph and, for a mix of precisions, the digest of its weights."""
    watch.progress("import", 0, 1)
    with watch.stage("import", "import the model"):
        graph = with_states(read_graph(model, options), options)
        graph = replace(graph, typical=typical_extents(graph, options.typical_shapes or {}))
        digest = weights_digest(graph) if options.precision == "mixed" else ""
        watch.dump("1-imported.txt", graph)
    watch.progress("simplify", 0, 1)
    with watch.stage("simplify", "simplify the graph"), expecting(graph.typical):
        graph = simplify(graph, watch, absorbs=options.may_add_weights)
        watch.dump("2-simplified.txt", graph)
    return graph, digest


def with_formats(graph: Graph, target: Target, options: CompileOptions, watch: Instrument) -> Graph:
    builder = GraphBuilder.for_rewriting(graph)
    with watch.stage("formats", "choose the formats of the weights"), builder.active():
        if isinstance(target, Cpu):
            if graph.states:
                graph = grow_caches_in_place(graph, target, options.state_dtype)
            graph = narrow_filters(graph)
        return choose_weight_formats(graph, target, options)


def _path(name: str, given: object) -> Path:
    try:
        text = os.fsdecode(given) if isinstance(given, str | bytes | os.PathLike) else None
        if text is not None and b"\0" not in os.fsencode(text):
            return Path(text)
    except UnicodeError:
        pass
    raise Error(f"{name} is {given!r}, which cannot be a file's path", ReturnCode.INVALID_PATH)


def _check_apart(source: Path, library: Path, role: str) -> None:
    for written in library, library.with_suffix(".h"):
        with stage("find the files"):
            if os.path.realpath(source) == os.path.realpath(written):
                raise Error(f"{written} is {role}; give the library another path")


class _Carrier(BaseException):
    """Takes an exception of the user's own past the stages, which would call it our bug."""


@contextmanager
def _reporting(progress: Progress | None) -> Iterator[Progress]:
    if progress is not None and not callable(progress):
        raise Error(f"progress is {progress!r}; give a function of a stage and two counts, or None")

    def report(name: str, done: int, total: int) -> None:
        try:
            if progress is not None:
                progress(name, done, total)
        except Exception as error:
            raise _Carrier(error) from None

    try:
        yield report
    except _Carrier as carrier:
        raise carrier.args[0] from carrier.args[0].__cause__


def export_pytorch(model: Any, example_inputs: Any = None, dynamic_shapes: Any = None) -> Exported:
    if not is_pytorch(model):
        found = "example_inputs and dynamic_shapes are for a torch.nn.Module"
        raise Error(f"{found}; for any other model give shapes")
    from .frontends.pytorch.export import export

    return export(model, example_inputs, dynamic_shapes)


def _is_tflite(model: AnyModel) -> bool:
    return isinstance(model, str | os.PathLike) and format_of(model) is TFLITE


def read_graph(model: AnyModel, options: CompileOptions = CompileOptions()) -> Graph:  # noqa: B008
    """Translate any model that `compile` takes into core operators."""
    if options.signature is not None and not _is_tflite(model):
        raise Error(f"signature is {options.signature!r}, but only a TFLite file has signatures")
    if is_pytorch(model):
        exported = export_pytorch(model)
        return exported.bounded(read_graph(exported.model, options))
    # Each frontend is imported only when it is needed, since ONNX alone takes 0.3 s.
    if isinstance(model, str | os.PathLike):
        frontend = import_module(f".frontends.{format_of(model).frontend}.importer", __package__)
        return cast(Graph, frontend.import_model(Path(model), options))

    from .frontends.nnrt.builder import Builder
    from .frontends.nnrt.model import Model

    if isinstance(model, Builder | Model):
        if options.output_names is not None:
            raise Error("output_names is for ONNX models; a built model names its own outputs")
        return model.graph(options.shapes)

    import onnx

    from .frontends.onnx.importer import import_model
    from .frontends.onnx.reading import parse_model

    if isinstance(model, bytes | bytearray | memoryview):
        model = parse_model(bytes(model), "the data")
    if isinstance(model, onnx.ModelProto):
        return import_model(model, options)
    raise Error(
        f"the model is a {type(model).__name__}; give the path of an ONNX, TFLite or .ms file, "
        "an onnx.ModelProto or its bytes, a PyTorch module, a nnkiln.Builder or a finished "
        "nnrt.Model"
    )
