"""`nnkiln.compile`: from a model to a library."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from ..runtime.errors import Error, ReturnCode
from ..schedules.problems import Options
from ..targets.catalog import resolve
from ..targets.custom import customize_target
from ..targets.gpu import Gpu, Target
from .codegen.assembly import build_library
from .codegen.kernels import Progress
from .codegen.library import check_destination
from .frontends.shapes import Shapes
from .frontends.tflite.model import is_tflite
from .graph import Graph
from .passes.pipeline import simplify
from .records import records_for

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
    chosen, destination = customize_target(resolve(target), mcpu, mattr, cc), Path(path)
    check_precision(precision, chosen)
    check_threads(threads)
    check_destination(destination, header=True)
    if isinstance(model, str | os.PathLike) and Path(model).resolve() == destination.resolve():
        raise Error(f"{destination} is the model itself; give the library another path")
    if records is not None and Path(records).resolve() == destination.resolve():
        raise Error(f"{destination} is the records themselves; give the library another path")
    found = None if records is None else records_for(records, chosen, threads)
    report = progress or (lambda stage, done, total: None)
    folder = _dump_folder(dump)
    report("import", 0, 1)
    graph = read_graph(model, shapes, output_names)
    if folder:
        (folder / "1-imported.txt").write_text(f"{graph}\n")
    report("simplify", 0, 1)
    graph = simplify(graph)
    if folder:
        (folder / "2-simplified.txt").write_text(f"{graph}\n")
    return build_library(
        graph,
        chosen,
        destination,
        options=Options(winograd, precision),
        progress=report,
        dump=folder,
        records=found,
    )


def check_precision(precision: str, target: Target) -> None:
    if precision not in ("float32", "float16"):
        raise Error(f"precision is {precision!r}; give 'float32' or 'float16'")
    if precision == "float16" and not (isinstance(target, Gpu) and target.has_tensor_cores):
        raise Error(
            f"precision 'float16' needs tensor cores, which the target {target.name!r} lacks; "
            "choose the target 'cuda', or leave the precision 'float32'",
            ReturnCode.UNSUPPORTED,
        )


def check_threads(threads: int | None) -> None:
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise Error(f"threads is {threads!r}; give a positive number, or None")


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


def _dump_folder(dump: str | os.PathLike[str] | None) -> Path | None:
    if dump is None:
        return None
    try:
        Path(dump).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"cannot make the folder {dump}: {error.strerror}; give one that can be written"
        raise Error(message, ReturnCode.INVALID_PATH) from error
    return Path(dump)
