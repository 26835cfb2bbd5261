"""`nnkiln.bench`: the time of a whole call, NumPy in to NumPy out, beside other engines'."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..runtime.errors import Error
from ..runtime.feeds import AnyShapes, Feed, Inputs, make_feed, shapes_of
from ..runtime.formats import TFLITE, format_of, is_library
from ..runtime.loader import load
from ..toolchain.folders import work_folder
from .continuing import initial_state
from .libraries import (
    File,
    exported_if_pytorch,
    library_of,
    require_library,
    target_for,
)
from .peers import peer_call, require_readable
from .timing import Call, Progress, Timing, check_seconds, cpu_model, silent, time_interleaved

if TYPE_CHECKING:
    from ..compiler.frontends.pytorch.export import Exported

OURS = "nnkiln"


@dataclass(frozen=True)
class Benchmark:
    cpu: str
    threads: int
    input_shapes: dict[str, tuple[int, ...]]
    timings: dict[str, Timing]  # by engine
    speedup: float | None  # the fastest peer's median over ours
    device: str | None = None  # the accelerator that ran ours; peers run on the CPU


def bench(
    model: Any,
    library: File | None = None,
    *,
    target: str | None = None,
    against: Sequence[str] = (),
    threads: int | None = None,
    seconds: float = 2.0,
    inputs: Inputs | None = None,
    shapes: AnyShapes | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    records: File | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> Benchmark:
    """Time a library or a model, and the peers in `against`, each for about `seconds`.

    Peers run `model`, which must then be a model's file, or PyTorch's model, whose own eager
    mode is the peer "torch". `library` saves compiling it again.
    """
    check_seconds(seconds)
    if against and is_library(model):
        raise Error(
            f"{model} is a library, which other engines cannot run; give the ONNX file before "
            f"it, as in: nnkiln bench model.onnx {model}"
        )
    if library:
        require_library(library)
    exported = exported_if_pytorch(model, example_inputs, dynamic_shapes)
    for peer in against:
        require_readable(peer, exported or Path(model))
    given = library or exported or model
    compiled = library_of(
        given,
        progress,
        target=target_for(given, target),
        shapes=shapes,
        records=records,
        threads=threads,
    )
    with compiled as path, load(path, threads) as net:
        if against and (signature := net.description.document.get("options", {}).get("signature")):
            raise Error(
                f'{given} is for the signature "{signature}", and a peer would run the first '
                "subgraph; time the library alone"
            )
        if exported and inputs is None and shapes is None:
            from .pytorch import example_feed

            inputs = example_feed(exported)
        feed = make_feed(net.description, inputs, shapes, seed)
        net.run(feed)
        calls: dict[str, Call] = {OURS: partial(net.run, feed)}
        # A TFLite model's state is inside it.
        if against and (exported or format_of(model) is not TFLITE):
            feed = feed | initial_state(net.description, feed)
        for done, peer in enumerate(against):
            progress(f"starting {peer}", done, len(against))
            calls[peer] = (
                _pytorch_call(peer, exported, feed, net.threads)
                if exported
                else peer_call(peer, Path(model), feed, net.threads)
            )
        timings = time_interleaved(calls, seconds, progress=progress)
    ratios = [timings[peer].median_ms / timings[OURS].median_ms for peer in against]
    speedup = min(ratios, default=None)
    return Benchmark(cpu_model(), net.threads, shapes_of(feed), timings, speedup, net.device_name)


def _pytorch_call(peer: str, exported: Exported, feed: Feed, threads: int) -> Call:
    from .pytorch import eager_call, save_onnx

    if peer == "torch":
        return eager_call(exported, feed, threads)
    with work_folder() as folder:
        return peer_call(peer, save_onnx(exported, folder / "model.onnx"), feed, threads)
