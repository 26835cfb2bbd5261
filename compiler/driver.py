"""`nnkiln.compile`: from a model to a library."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ..ir.graph import Graph
from ..ir.problems import Options
from ..runtime.errors import Error, ReturnCode
from ..runtime.formats import is_tflite
from ..runtime.loader import check_threads
from ..targets.gpu import Gpu, Target
from ..toolchain import cache
from ..toolchain.errors import stage
from .build import build_library
from .codegen.dumps import make_dump_folder, write_dump
from .codegen.kernels import Progress
from .codegen.records import records_for
from .frontends.common.input_shapes import Shapes
from .link.library import check_destination
from .options import find_target
from .passes.pipeline import simplify

if TYPE_CHECKING:
    import onnx

    from .frontends.nnrt.builder import Builder
    from .frontends.nnrt.model import Model

AnyModel: TypeAlias = "str | os.PathLike[str] | onnx.ModelProto | Builder | Model"


def compile(
    model: AnyModel,
    path: str | os.PathLike[str],
    *,
    target: str = "host",
    mcpu: str | None = None,
    mattr: str | Sequence[str] | None = None,
    cc: str | None = None,
    shapes: Shapes | None = None,
    records: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    output_names: Sequence[str] | None = None,
    winograd: bool = True,
    precision: str = "float32",
    dump: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Path:
    """Compile a model into the shared library at `path`, write its header, and return the path.

    Args:
        model: The path of an ONNX or TFLite file, an `onnx.ModelProto`, a `Builder` or a
            finished `nnrt.Model`.
        target: A name from `nnkiln targets`.
        mcpu: LLVM's name for a processor of the target's architecture, whose features to use.
        mattr: LLVM's names for features to add or remove, as in "+dotprod,-fullfp16".
        cc: The command of a C compiler that builds the runtime and links, in place of zig.
        shapes: By input, extents to fix (ints) or to rename (names). The rest stay dynamic.
        records: A file that `nnkiln.tune` wrote. `progress` is told, as the stage "records", how
            many kernels follow one. What cannot be used is skipped with a warning.
        threads: The count whose records to use; by default, the one in the file that is nearest
            to the cores here. Any count runs, and the default schedules are the same for all.
        output_names: For ONNX and TFLite, the values at which to end the model.
        winograd: Whether 3-tap convolutions may use Winograd's algorithm. It is much quicker, but
            an infinity or NaN in the input then spreads to a tile of up to 4x4 outputs.
        precision: "float16" lets the tensor cores of the target "cuda" round the operands of
            float32 products and convolutions to half precision. Sums stay float32.
        dump: A folder for the graph at each stage, and each kernel's TIR and assembly or source.
        progress: Called with a stage's name, how much of it is done, and out of how much.

    A failure raises `nnkiln.Error` and leaves an earlier library at `path` as it was.
    """
    destination, folder = _path("path", path), None if dump is None else _path("dump", dump)
    with stage("find the target"):
        chosen = find_target(target, mcpu, mattr, cc)
    check_precision(precision, chosen)
    check_threads(threads)
    check_destination(destination, header=True)
    if isinstance(model, str | os.PathLike):
        _check_apart(_path("model", model), destination, "the model itself")
    found = None
    if records is not None:
        _check_apart(_path("records", records), destination, "the records themselves")
        with stage("read the records"):
            found = records_for(records, chosen, threads)
    if folder:
        make_dump_folder(folder)
    cache.trim()
    with _reporting(progress) as report:
        report("import", 0, 1)
        with stage("import the model"):
            graph = read_graph(model, shapes, output_names)
            if folder:
                write_dump(folder, "1-imported.txt", f"{graph}\n")
        report("simplify", 0, 1)
        with stage("simplify the graph"):
            graph = simplify(graph)
            if folder:
                write_dump(folder, "2-simplified.txt", f"{graph}\n")
        return build_library(
            graph,
            chosen,
            destination,
            options=Options(bool(winograd), precision),
            progress=report,
            dump=folder,
            records=found,
        )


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


def check_precision(precision: str, target: Target) -> None:
    if precision not in ("float32", "float16"):
        raise Error(f"precision is {precision!r}; give 'float32' or 'float16'")
    if precision == "float16" and not (isinstance(target, Gpu) and target.has_tensor_cores):
        raise Error(
            f"precision 'float16' needs tensor cores, which the target {target.name!r} lacks; "
            "choose the target 'cuda', or leave the precision 'float32'",
            ReturnCode.UNSUPPORTED,
        )


def read_graph(
    model: AnyModel, shapes: Shapes | None = None, output_names: Sequence[str] | None = None
) -> Graph:
    """Translate any model that `compile` takes into core operators."""
    # Each frontend is imported only when it is needed, since ONNX alone takes 0.3 s.
    from .frontends.nnrt.builder import Builder
    from .frontends.nnrt.model import Model

    if shapes is not None and not isinstance(shapes, Mapping):
        raise Error(f'shapes is {shapes!r}; give them by input, such as {{"ids": (1, "seq")}}')
    if isinstance(output_names, str):
        raise Error(f"output_names is {output_names!r}; give a list, such as [{output_names!r}]")
    if isinstance(model, Builder | Model):
        if output_names is not None:
            raise Error("output_names is for ONNX models; a built model names its own outputs")
        return model.graph(shapes)
    if isinstance(model, str | os.PathLike) and is_tflite(model):
        from .frontends.tflite.importer import import_tflite

        return import_tflite(Path(model), shapes, output_names)

    import onnx

    from .frontends.onnx.importer import import_onnx

    if isinstance(model, onnx.ModelProto):
        return import_onnx(model, shapes, output_names)
    if isinstance(model, str | os.PathLike):
        return import_onnx(Path(model), shapes, output_names)
    raise Error(
        f"the model is a {type(model).__name__}; give the path of an ONNX or TFLite file, "
        "an onnx.ModelProto, a nnkiln.Builder or a finished nnrt.Model"
    )
