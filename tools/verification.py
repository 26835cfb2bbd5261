"""`nnkiln.verify`: our answers beside ONNX Runtime's, or for TFLite beside LiteRT's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..runtime.errors import Error
from ..runtime.feeds import Feed, Inputs, Shapes, make_feed, shapes_of
from ..runtime.formats import format_of
from ..targets.emulation import load_or_emulate
from .comparison import TOLERANCE, Comparison, Oracle, judge
from .libraries import File, is_library, library_of, require_library, target_for
from .peers import import_peer
from .timing import Progress, silent

_TITLES = {"onnxruntime": "ONNX Runtime", "litert": "LiteRT"}


@dataclass(frozen=True)
class Verification:
    passed: bool
    tolerance: float
    input_shapes: dict[str, tuple[int, ...]]
    outputs: list[Comparison]
    node: str | None  # after a failure, the first node that differs
    explanation: str | None
    reference: str = "ONNX Runtime"


def verify(
    model: File,
    library: File | None = None,
    *,
    target: str | None = None,
    tolerance: float = TOLERANCE,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    threads: int | None = None,
    records: File | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> Verification:
    """Run `library`, or else a new one for the file `model`, and compare every output.

    `tolerance` bounds the largest difference, over the largest magnitude in the reference.
    A new library is for `target`. One for another architecture runs through qemu-user.
    """
    if not 0 <= tolerance < math.inf:
        raise Error(f"the tolerance is {tolerance}; give a finite number from 0 up, such as 1e-4")
    if is_library(model):
        raise Error(
            f"{model} is a library, which ONNX Runtime cannot run; give the ONNX file before it, "
            f"as in: nnkiln verify model.onnx {model}"
        )
    if library:
        require_library(library)
    target, peer = target_for(library or model, target), format_of(model).engines[0]
    options = {
        "shapes": shapes,
        "output_names": output_names,
        "signature": signature,
        "records": records,
    }
    import_peer(peer)
    with (
        library_of(library or model, progress, target=target, threads=threads, **options) as path,
        load_or_emulate(path, threads) as net,
    ):
        feed = make_feed(net.description, inputs, shapes, seed)
        names, found = [tensor.name for tensor in net.outputs], net.run(feed)

    progress(peer, 0, 1)
    reference = _oracle(
        peer, Path(model), feed, net.description.document.get("options", {}).get("signature")
    )
    pairs = zip(names, found, reference.values(names), strict=True)
    outputs = [judge(reference, *pair, tolerance) for pair in pairs]
    node = explanation = None
    if wrong := [output.name for output in outputs if output.problem]:
        from .bisection import Search  # which imports the compiler

        search = Search(reference, net.description, shapes, threads, tolerance, progress)
        node, explanation = search.explain(wrong[0])
    title = _TITLES[peer]
    return Verification(not wrong, tolerance, shapes_of(feed), outputs, node, explanation, title)


def _oracle(peer: str, model: Path, feed: Feed, signature: str | None) -> Oracle:
    if peer == "litert":
        from .litert import LiteRtReference

        return LiteRtReference(model, feed, signature)
    from .reference import Reference

    return Reference(model, feed)
