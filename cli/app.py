"""The commands. Each parses its options, makes one call, and prints the result."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, Context, Exit, Option, Typer

from .. import __version__
from ..runtime.errors import Error
from ..targets import catalog
from ..toolchain import cache as build_cache
from ..tools import benchmarking, inspection, profiling, verification
from ..tools.comparison import TOLERANCE
from ..tools.generation import DEFAULT_TOKENS
from ..tools.timing import Progress
from . import compiling, generating, options, running, tuning, views
from .json_output import to_json
from .options import calibration_files, parse_names, parse_shapes, parse_state
from .terminal import complain, live_view, progress_bar, stream

Result = TypeVar("Result")

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@contextmanager
def _working(as_json: bool) -> Iterator[Progress]:
    with _refusals(as_json), progress_bar() as progress:
        yield progress


@contextmanager
def _refusals(as_json: bool) -> Iterator[None]:
    """Turn a refusal into a message and exit status 1."""
    try:
        yield
    except Error as error:
        if as_json:
            print(to_json({"error": {"message": str(error), "code": error.code.name}}))
        complain(str(error))
        raise Exit(1) from None


def _show(result: Result, view: Callable[[Result], None], as_json: bool) -> None:
    if as_json:
        print(to_json(result))
    else:
        view(result)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nnkiln {__version__}")
        raise Exit


@app.callback()
def nnkiln(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile a neural network into one fast, standalone shared library."""


@app.command()
def compile(
    model: options.Model,
    more: options.MoreCalibration = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="Default: MODEL's name with .so, here. With .a it is a static archive.",
        ),
    ] = None,
    cmake: Annotated[bool, Option("--cmake", help="Write a package file for CMake too.")] = False,
    target: options.Target = "host",
    mcpu: options.Mcpu = None,
    mattr: options.Mattr = None,
    cc: options.Cc = None,
    work_group: Annotated[
        int | None, Option(metavar="32|64|128|256", help="OpenCL's largest work-group.")
    ] = None,
    records: options.Records = None,
    shape: options.Shapes = None,
    output_names: options.OutputNames = None,
    signature: options.Signature = None,
    threads: Annotated[int | None, Option(min=1, help="The count to plan for; any runs.")] = None,
    typical_shape: options.TypicalShapes = None,
    winograd: options.Winograd = True,
    smallest: options.Smallest = False,
    precision: options.Precision = "float32",
    calibration: options.Calibration = None,
    weights: options.Weights = None,
    state: options.State = None,
    state_dtype: options.StateDtype = None,
    dump: Annotated[
        Path | None, Option(metavar="DIR", help="Write each pass's graph, and kernels' code.")
    ] = None,
    timings: Annotated[bool, Option("--timings", help="Show where the time went.")] = False,
    json: options.Json = False,
) -> None:
    """Compile a model into a library and a C header."""
    with _working(json) as progress:
        result = compiling.compile_file(
            model,
            output or Path(f"{model.stem}.so"),
            target=target,
            mcpu=mcpu,
            mattr=mattr,
            cc=cc,
            records=records,
            shapes=parse_shapes(shape),
            threads=threads,
            output_names=parse_names(output_names),
            signature=signature,
            typical_shapes=parse_shapes(typical_shape, "--typical-shape"),
            winograd=winograd,
            smallest=smallest,
            precision=precision,
            calibration=calibration_files(calibration, more),
            weights=weights,
            state=parse_state(state),
            state_dtype=state_dtype,
            cmake=cmake,
            work_group=work_group,
            dump=dump,
            timings=timings,
            progress=progress,
        )
    _show(result, views.compilation, json)


@app.command()
def run(
    library: Annotated[Path, Argument(metavar="LIBRARY", help="From `nnkiln compile`.")],
    arrays: Annotated[
        list[Path] | None, Argument(metavar="[FILE.npy]...", help="The inputs, in order.")
    ] = None,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE.npz",
            help="Save the outputs, or the only one as FILE.npy.",
        ),
    ] = None,
    shape: options.Shapes = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Run a library once; through qemu-user if it is for another architecture."""
    files = [*(arrays or ()), *([inputs] if inputs else ())]
    with _working(json):
        result = running.run_file(
            library, output, inputs=files, shapes=parse_shapes(shape), threads=threads, seed=seed
        )
    _show(result, views.run, json)


@app.command()
def generate(
    library: Annotated[
        Path, Argument(metavar="LIBRARY", help="A decoder, compiled with --state auto.")
    ],
    tokenizer: Annotated[Path, Option(metavar="tokenizer.json", help="The file, or its folder.")],
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")],
    tokens: Annotated[int, Option(min=0, help="The most to generate.")] = DEFAULT_TOKENS,
    temperature: Annotated[float, Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    seed: Annotated[int, Option(min=0, help="For the draws, if the temperature is above 0.")] = 0,
    stop: Annotated[
        list[str] | None, Option(metavar="TOKEN", help="Another token that ends the text.")
    ] = None,
    inputs: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Other inputs, such as an encoder's result.")
    ] = None,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Continue a text with a language model, and print it as it comes."""
    with _refusals(json):
        result = generating.generate_text(
            library,
            tokenizer,
            prompt,
            tokens=tokens,
            temperature=temperature,
            seed=seed,
            stop=stop or (),
            inputs=inputs,
            threads=threads,
            show=(lambda _: None) if json else stream,
        )
    _show(result, views.generation, json)


@app.command()
def verify(
    context: Context,
    model: options.Model,
    library: options.Compiled = None,
    target: options.TargetOfModel = None,
    tolerance: Annotated[
        float,
        Option(
            min=0,
            help="The largest difference, over the largest output. Left out, it is widened for "
            "a model that magnifies rounding.",
        ),
    ] = TOLERANCE,
    inputs: options.Inputs = None,
    expected: options.Expected = None,
    records: options.Records = None,
    shape: options.Shapes = None,
    output_names: options.OutputNames = None,
    signature: options.Signature = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Compare the answers with the model's own engine's, and name the first node that differs."""
    source = context.get_parameter_source("tolerance")
    if source and source.name == "DEFAULT":
        tolerance = verification.DEFAULT_TOLERANCE
    with _working(json) as progress:
        result = verification.verify(
            model,
            library,
            target=target,
            tolerance=tolerance,
            inputs=inputs,
            expected=expected,
            records=records,
            shapes=parse_shapes(shape),
            output_names=parse_names(output_names),
            signature=signature,
            threads=threads,
            seed=seed,
            progress=progress,
        )
    _show(result, views.verification, json)
    if not result.passed:
        raise Exit(1)


@app.command()
def bench(
    model: options.ModelOrLibrary,
    library: options.Compiled = None,
    target: options.TargetOfModel = None,
    against: Annotated[
        list[str] | None,
        Option(metavar="PEERS", help="onnxruntime, openvino, litert or torch, parted by commas."),
    ] = None,
    threads: options.Threads = None,
    seconds: options.Seconds = 2.0,
    inputs: options.Inputs = None,
    records: options.Records = None,
    shape: options.Shapes = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Time whole calls, alone or in turn with other engines."""
    with _working(json) as progress:
        result = benchmarking.bench(
            model,
            library,
            target=target,
            against=parse_names(against) or (),
            threads=threads,
            seconds=seconds,
            inputs=inputs,
            records=records,
            shapes=parse_shapes(shape),
            seed=seed,
            progress=progress,
        )
    _show(result, views.benchmark, json)


@app.command()
def profile(
    model: options.ModelOrLibrary,
    target: options.TargetOfModel = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE.json", help="Write a trace for Perfetto or Chrome.")
    ] = None,
    top: Annotated[int | None, Option(min=1, help="Show only this many rows.")] = None,
    threads: options.Threads = None,
    seconds: options.Seconds = 1.0,
    inputs: options.Inputs = None,
    records: options.Records = None,
    shape: options.Shapes = None,
    output_names: options.OutputNames = None,
    signature: options.Signature = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Time each kernel, slowest first, against this machine's peak."""
    with _working(json) as progress:
        result = profiling.profile(
            model,
            target=target,
            threads=threads,
            seconds=seconds,
            inputs=inputs,
            records=records,
            shapes=parse_shapes(shape),
            output_names=parse_names(output_names),
            signature=signature,
            seed=seed,
            trace=trace,
            progress=progress,
        )
    _show(result, partial(views.profile, top=top), json)


@app.command()
def tune(
    model: options.Model,
    records: Annotated[
        Path, Option(metavar="FILE", help="Trials are added to it, and a later run resumes.")
    ],
    more: options.MoreCalibration = None,
    tolerance: Annotated[
        float | None,
        Option(min=0, help="Find the fastest mix of precisions with at most this relative error."),
    ] = None,
    seconds: Annotated[float, Option(min=0.001, help="The budget for the whole run.")] = 300.0,
    target: options.Target = "host",
    mcpu: options.Mcpu = None,
    mattr: options.Mattr = None,
    cc: options.Cc = None,
    shape: options.Shapes = None,
    at: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=1x128", help="The shape at which to time an input that stays dynamic."
        ),
    ] = None,
    inputs: options.Inputs = None,
    output_names: options.OutputNames = None,
    signature: options.Signature = None,
    typical_shape: options.TypicalShapes = None,
    winograd: options.Winograd = True,
    smallest: options.Smallest = False,
    precision: options.Precision = "float32",
    calibration: options.Calibration = None,
    weights: options.Weights = None,
    state: options.State = None,
    state_dtype: options.StateDtype = None,
    threads: Annotated[int | None, Option(min=1, help="Default: the device's cores.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Measure on this Dask scheduler's workers.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE.png", help="Draw the latency against the tuning time.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Search for quicker kernels, and keep them as records for `compile --records`."""
    with _refusals(json), live_view() as show:
        show("starting the compiler")
        report = tuning.tune_file(
            model,
            records,
            seconds=seconds,
            target=target,
            mcpu=mcpu,
            mattr=mattr,
            cc=cc,
            shapes=parse_shapes(shape),
            at=parse_shapes(at, "--at"),
            inputs=inputs,
            output_names=parse_names(output_names),
            signature=signature,
            typical_shapes=parse_shapes(typical_shape, "--typical-shape"),
            winograd=winograd,
            smallest=smallest,
            precision=precision,
            calibration=calibration_files(calibration, more),
            weights=weights,
            state=parse_state(state),
            state_dtype=state_dtype,
            threads=threads,
            tolerance=tolerance,
            scheduler=scheduler,
            plot=plot,
            progress=lambda report: show(views.tuning_so_far(report)),
        )
    _show(report, views.tuning, json)
    if report.stage == tuning.INTERRUPTED:
        raise Exit(128 + signal.SIGINT)


@app.command()
def inspect(
    model: options.ModelOrLibrary,
    shape: options.Shapes = None,
    output_names: options.OutputNames = None,
    signature: options.Signature = None,
    check: Annotated[bool, Option("--check", help="Verify a library's checksums too.")] = False,
    json: options.Json = False,
) -> None:
    """Describe a model or a library, without running it."""
    with _working(json):
        facts = inspection.inspect(
            model,
            shapes=parse_shapes(shape),
            output_names=parse_names(output_names),
            signature=signature,
            check=check,
        )
    _show(facts, views.inspection, json)
    if isinstance(facts, inspection.ModelFacts) and facts.refusal:
        raise Exit(1)


@app.command()
def ndk(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="It gets include/ and lib/.")],
    target: options.Target = "host",
    cc: options.Cc = None,
    json: options.Json = False,
) -> None:
    """Build the headers and libraries of OpenHarmony's NNRt, for C and C++ programs."""
    from ..nnrt.c_api import building  # here, so that the other commands start sooner

    with _working(json):
        result = building.ndk(folder, target=target, cc=cc)
    _show(result, views.ndk, json)


@app.command(hidden=True)
def ndk_compile(target: Annotated[str, Argument(metavar="TARGET")]) -> None:
    """Compile the model on standard input, for OH_NNCompilation_Build."""
    from ..nnrt.c_api.serving import serve

    serve(target)


@app.command()
def targets(json: options.Json = False) -> None:
    """List what a library can be compiled for."""
    _show(catalog.available(), views.targets, json)


@app.command()
def cache(
    clear: Annotated[bool, Option("--clear", help="Remove all that nnkiln keeps there.")] = False,
    json: options.Json = False,
) -> None:
    """Show where built kernels are kept, and how much there is."""
    with _refusals(json):
        facts = build_cache.cache(clear=clear)
    _show(facts, views.cache, json)
