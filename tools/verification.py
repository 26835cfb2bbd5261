"""`nnkiln.verify`: our answers beside ONNX Runtime's, LiteRT's, PyTorch's or stored ones."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..runtime.arrays import Array
from ..runtime.description import Description
from ..runtime.errors import Error, ReturnCode
from ..runtime.feeds import (
    AnyShapes,
    Feed,
    Inputs,
    by_input,
    flat_feed,
    given_inputs,
    make_feed,
    shapes_of,
)
from ..runtime.formats import TFLITE, format_of, is_library
from ..runtime.loader import Network
from ..targets.emulation import load_or_emulate
from .allowances import judge
from .comparison import TOLERANCE, Comparison, Oracle
from .continuing import following_feed, initial_state
from .libraries import (
    File,
    exported_if_pytorch,
    library_of,
    require_library,
    target_for,
)
from .narrowing import Narrowing, is_narrowed, measure_narrowing
from .peers import import_peer
from .stored_answers import Expected, StoredAnswers
from .timing import Progress, silent

_TITLES = {"onnxruntime": "ONNX Runtime", "litert": "LiteRT", "torch": "PyTorch"}
_LOOSE = 0.25  # of the largest value: an allowance that is worth a warning
# A float16 key is off by up to 5e-4 of its size, and a softmax magnifies that.
_NARROW_STATE_TOLERANCE = 1e-2
# The reference has the file's own weights. Each is a few times what rounding costs one matmul.
_NARROW_WEIGHTS_TOLERANCES = {"float16": 5e-3, "bfloat16": 3e-2, "int8": 5e-2, "int4": 0.3}
_PRECISION_TOLERANCES = {"float16": 1e-2, "bfloat16": 3e-2, "int8": 0.2}


class _Default(float):
    """Tells a tolerance that was left out from the same number given."""


DEFAULT_TOLERANCE: float = _Default(TOLERANCE)


@dataclass(frozen=True)
class Verification:
    passed: bool
    tolerance: float
    input_shapes: dict[str, tuple[int, ...]]
    outputs: list[Comparison]
    node: str | None  # after a failure, the first node that differs
    explanation: str | None
    reference: str = "ONNX Runtime"
    flat_outputs: list[Comparison] | None = None  # with each random input made one value
    continued_outputs: list[Comparison] | None = None  # of a session's second run
    narrowing: Narrowing | None = None  # for a library with `precision` or `weights`


def verify(
    model: Any,
    library: File | None = None,
    *,
    target: str | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    inputs: Inputs | None = None,
    expected: Expected | None = None,
    shapes: AnyShapes | None = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    example_inputs: Any = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    records: File | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> Verification:
    """Run `library`, or else a new one for the file `model`, and compare every output.

    `tolerance` bounds the largest difference, over the largest magnitude in the reference.
    If it is left out, a model that magnifies rounding may differ as the reference's own answers do.
    A new library is for `target`. One for another architecture runs through qemu-user.
    `model` may also be PyTorch's, as in `nnkiln.compile`. Its examples are the default inputs.
    `expected` takes the place of another engine: an .npz file or a dict, with the outputs by name
    or as "out0", "out1" and so on. It may hold the inputs too, by name or as "in0" and so on.
    """
    if not 0 <= tolerance < math.inf:
        raise Error(f"the tolerance is {tolerance}; give a finite number from 0 up, such as 1e-4")
    if is_library(model) and (expected is None or library):
        raise Error(
            f"{model} is a library, which ONNX Runtime cannot run; give the ONNX file before it, "
            f"as in: nnkiln verify model.onnx {model}"
        )
    if library:
        require_library(library)
    exported = exported_if_pytorch(model, example_inputs, dynamic_shapes)
    source = exported or Path(model)
    target = target_for(library or model, target)
    options = {
        "shapes": shapes,
        "output_names": output_names,
        "signature": signature,
        "records": records,
    }
    compiled = library_of(library or source, progress, target=target, threads=threads, **options)
    if expected is not None:
        stored = StoredAnswers(expected, allows_others=output_names is not None)
        with compiled as path, load_or_emulate(path, threads) as net:
            given_feed = stored.feed(net.description, inputs, by_input(shapes), seed)
            return _against_stored(stored, net.description, given_feed, net.run, tolerance)
    peer = "torch" if exported else _engine(model)
    if exported and inputs is None and shapes is None:
        from .pytorch import example_feed

        inputs = example_feed(exported)
    import_peer(peer)
    shapes = by_input(shapes)
    with compiled as path, load_or_emulate(path, threads) as net:
        feed = make_feed(net.description, inputs, shapes, seed)
        signature = net.description.document.get("options", {}).get("signature")
        given = given_inputs(net.description, inputs).keys()
        if peer == "litert":
            feed |= _whole_range_levels(Path(model), signature, feed, given, seed)
        flat = flat_feed(feed, given)
        names, found = [tensor.name for tensor in net.outputs], net.run(feed)

        progress(peer, 0, 1)
        state = initial_state(net.description, feed) if peer != "litert" else {}
        reference = _oracle(peer, source, feed | state, signature)
        widen = tolerance is DEFAULT_TOLERANCE
        tolerance = _default_tolerance(net.description) if widen else tolerance
        answers = reference.values(names)
        outputs = judge(reference, names, found, answers, tolerance, widen)
        flat_outputs = continued_outputs = None
        if net.description.states and isinstance(net, Network) and not _wrong(outputs):
            again = partial(_oracle, peer, source, signature=signature)
            reference, continued_outputs = _continued(net, reference, again, tolerance, widen)
            outputs = _with_problems(outputs, continued_outputs, "in a session's second run")
        # Calibrated ranges need not cover a flat input.
        if flat and not _wrong(outputs) and not _is_calibrated(net.description):
            # A flat input makes ties and cancellations, so it always has the wider allowances.
            reference, widen = _oracle(peer, source, flat | state, signature), True
            if values := _values_if_any(reference, names):
                flat_outputs = judge(reference, names, net.run(flat), values, tolerance, widen)

    node = explanation = narrowing = None
    if is_narrowed(net.description):
        progress("measuring each layer's error", 0, 1)
        narrowing = measure_narrowing(source, net.description, feed, found, answers, threads)
    outputs = _with_problems(outputs, flat_outputs, "on a flat input")
    if wrong := _wrong(outputs):
        from .bisection import Search  # which imports the compiler

        limit = TOLERANCE if widen else tolerance  # the search narrows neither weights nor state
        search = Search(reference, net.description, shapes, threads, limit, widen, progress)
        if exported:
            from .pytorch import explain_by_export

            node, explanation = explain_by_export(exported, search, wrong[0])
        else:
            node, explanation = search.explain(wrong[0])
    else:
        _warn_if_loose(outputs)
    return Verification(
        passed=not wrong,
        tolerance=float(tolerance),
        input_shapes=shapes_of(feed),
        outputs=outputs,
        node=node,
        explanation=explanation,
        reference=_TITLES[peer],
        flat_outputs=flat_outputs,
        continued_outputs=continued_outputs,
        narrowing=narrowing,
    )


def _engine(model: File) -> str:
    found = format_of(model)
    if not found.engines:
        raise Error(
            f"{model} is a {found.name} model, and its runtime cannot be called from this Python. "
            "Run it there, save the arrays with numpy.savez(path, in0=..., out0=...), and give "
            f"that file: nnkiln verify {model} --expected FILE.npz, or expected= in Python",
            ReturnCode.UNSUPPORTED,
        )
    return found.engines[0]


def _against_stored(
    stored: StoredAnswers,
    library: Description,
    feed: Feed,
    run: Callable[[Feed], Sequence[Array]],
    tolerance: float,
) -> Verification:
    """Nothing can be run again, so there is no allowance, and no search for the node."""
    is_given = tolerance is not DEFAULT_TOLERANCE
    tolerance = tolerance if is_given else _default_tolerance(library)
    outputs = stored.compared(library, run(feed), tolerance, with_bytes=is_given)
    problems = [f'output "{output.name}" {output.problem}' for output in outputs if output.problem]
    return Verification(
        passed=not problems,
        tolerance=float(tolerance),
        input_shapes=shapes_of(feed),
        outputs=outputs,
        node=None,
        explanation=problems[0] if problems else None,
        reference=stored.title,
    )


def _narrowed_layers(library: Description) -> list[dict[str, Any]]:
    return list(library.document.get("options", {}).get("layers", {}).values())


def _is_calibrated(library: Description) -> bool:
    return any("scales" in layer for layer in _narrowed_layers(library))


def _default_tolerance(library: Description) -> float:
    weights = library.document.get("options", {}).get("weights")
    tolerance = _NARROW_WEIGHTS_TOLERANCES.get(weights, TOLERANCE)
    for layer in _narrowed_layers(library):
        name, *kind = str(layer.get("precision")).split()
        table = _NARROW_WEIGHTS_TOLERANCES if kind else _PRECISION_TOLERANCES
        tolerance = max(tolerance, table.get(name, 0))
    if any(x.stored_dtype.itemsize < x.dtype.itemsize for x in library.states):
        return max(tolerance, _NARROW_STATE_TOLERANCE)
    return tolerance


def _continued(
    net: Network, first: Oracle, again: Callable[..., Oracle], tolerance: float, widen: bool
) -> tuple[Oracle, list[Comparison] | None]:
    """Compare a session's second run, if the reference takes its inputs."""
    names, states = [tensor.name for tensor in net.outputs], net.description.states
    feed = {tensor.name: first.feed[tensor.name] for tensor in net.inputs}
    following = feed
    second: Oracle
    if format_of(first.path) is TFLITE:
        second = again(feed, runs=2)
    else:
        following = following_feed(net.description, feed)
        left = first.values([state.output for state in states])
        carried = {state.name: value for state, value in zip(states, left, strict=True)}
        second = again(following | carried)
    if not (expected := _values_if_any(second, names)):
        return first, None
    with net.session() as session:
        session.run(feed)
        return second, judge(second, names, session.run(following), expected, tolerance, widen)


def _with_problems(
    outputs: list[Comparison], others: list[Comparison] | None, where: str
) -> list[Comparison]:
    """Put in the place of each output that of another run, if it is wrong there."""
    return (
        [
            replace(other, problem=f"{other.problem}, {where}") if other.problem else output
            for output, other in zip(outputs, others, strict=True)
        ]
        if others
        else outputs
    )


def _whole_range_levels(
    model: Path, signature: str | None, feed: Feed, given: Collection[str], seed: int
) -> Feed:
    """Draw quantised int16 inputs anew. Random integers are small, and would stand for about 0."""
    from .litert import int16_inputs

    generator, quantised = np.random.default_rng(seed), int16_inputs(model, signature)
    return {
        name: generator.integers(-(2**15), 2**15, feed[name].shape, np.int16)
        for position, name in enumerate(feed)
        if name not in given and position in quantised
    }


def _wrong(outputs: Sequence[Comparison]) -> list[str]:
    return [output.name for output in outputs if output.problem]


def _values_if_any(reference: Oracle, names: Sequence[str]) -> list[Array] | None:
    """A model need not be valid on a flat input: it may find no object to index, say."""
    try:
        return reference.values(names)
    except Error:
        return None


def _warn_if_loose(outputs: Sequence[Comparison]) -> None:
    for output in outputs:
        if output.allowed and output.allowed >= _LOOSE:
            warnings.warn(
                f'rounding alone moves some of "{output.name}" by much of its range on these '
                "inputs, so a small fault could pass; check earlier values too, with output_names",
                stacklevel=3,
            )


def _oracle(peer: str, model: Any, feed: Feed, signature: str | None, runs: int = 1) -> Oracle:
    if peer == "torch":
        from .pytorch import TorchReference

        return TorchReference(model, feed)
    if peer == "litert":
        from .litert import LiteRtReference

        return LiteRtReference(model, feed, signature, runs=runs)
    from .reference import Reference

    return Reference(model, feed)
