"""ONNX Runtime, OpenVINO and LiteRT, at their best float32 settings and with telemetry off."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ..runtime.arrays import Array
from ..runtime.errors import Error, ReturnCode
from ..runtime.feeds import Feed
from ..runtime.formats import PYTORCH, format_of, is_pytorch
from .timing import Call, time_interleaved

_EXTRAS = {"onnxruntime": "verify", "openvino": "bench", "litert": "litert", "torch": "torch"}
_MODULES = {"litert": "ai_edge_litert.interpreter"}
_TRIAL_SECONDS = 0.3
_TRIAL_BLOCKS = 2


def import_peer(name: str) -> Any:
    if name not in _EXTRAS:
        raise Error(f'there is no peer "{name}"; choose from {", ".join(_EXTRAS)}')
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    # OpenVINO reports its own import, unless importing its telemetry package fails.
    modules: dict[str, Any] = sys.modules
    modules.setdefault("openvino_telemetry", None)
    try:
        module = import_module(_MODULES.get(name, name))
    except ImportError as error:
        remedy = f'install it with: pip install "nnkiln[{_EXTRAS[name]}]"'
        raise Error(f"cannot import {name} ({error}); {remedy}", ReturnCode.UNSUPPORTED) from None
    if module.__name__.startswith("nnkiln."):
        raise Error(f"nnkiln stands in for {name} in this process; compare them in another")
    if name == "onnxruntime":
        module.disable_telemetry_events()
    return module


@contextmanager
def failures_of(peer: str, model: Path) -> Iterator[None]:
    """Turn what a peer raises, which has no common base, into an `Error`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        message = f"{peer} cannot run {model}: {str(error).strip()}"
        raise Error(message, ReturnCode.FAILED) from error


def onnxruntime_session(
    model: Path | bytes,
    threads: int,
    *,
    optimise: bool = True,
    extents: Mapping[str, int] | None = None,
    weights_folder: Path | None = None,
) -> Any:
    onnxruntime = import_peer("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4  # it raises its errors too
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, extent in (extents or {}).items():
        options.add_free_dimension_override_by_name(name, extent)
    if weights_folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(weights_folder))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def litert_call(
    model: Path | bytes, feed: Feed, threads: int, xnnpack: bool = True
) -> Callable[[], list[Array]]:
    """Return what runs a TFLite model on `feed`, which is in the order of its inputs."""
    litert = import_peer("litert")
    kernels = "AUTO" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
    interpreter = litert.Interpreter(
        model_content=model.read_bytes() if isinstance(model, Path) else model,
        num_threads=threads,
        experimental_op_resolver_type=litert.OpResolverType[kernels],
    )
    ports = {port["index"]: tuple(port["shape"]) for port in interpreter.get_input_details()}
    inputs = list(zip(ports, feed.values(), strict=True))
    for index, array in inputs:
        if ports[index] != array.shape:
            interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    outputs = [port["index"] for port in interpreter.get_output_details()]

    def call() -> list[Array]:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def require_readable(name: str, model: Any) -> None:
    """Refuse a peer that is not installed, or that does not read the model's format."""
    found = PYTORCH if is_pytorch(model) else format_of(model)
    if name in _EXTRAS and name not in found.engines:
        subject = f"the {found.name} model {model if isinstance(model, Path) else ''}".strip()
        remedy = f"choose {found.engines[0]}" if found.engines else "no peer can, so time it alone"
        raise Error(f"{name} cannot run {subject}; {remedy}")
    import_peer(name)


def peer_call(name: str, model: Path, feed: Feed, threads: int) -> Call:
    """Return a call that runs `feed`. A dynamic model gets the quicker of static and dynamic."""
    import_peer(name)
    with failures_of(name, model):
        variants = _VARIANTS[name](model, feed, threads)
        for call in variants.values():
            call()
    if len(variants) == 1:
        return variants.popitem()[1]
    trial = time_interleaved(variants, _TRIAL_SECONDS, _TRIAL_BLOCKS)
    return variants[min(trial, key=lambda variant: trial[variant].median_ms)]


def _onnxruntime_variants(model: Path, feed: Feed, threads: int) -> dict[str, Call]:
    sessions = {"declared": onnxruntime_session(model, threads)}
    extents = {
        declared: extent
        for value in sessions["declared"].get_inputs()
        for declared, extent in zip(value.shape, feed[value.name].shape, strict=False)
        if isinstance(declared, str)
    }
    if extents:
        with suppress(Error):  # a model may give one name to extents that differ
            with failures_of("onnxruntime", model):
                static = onnxruntime_session(model, threads, extents=extents)
                static.run(None, feed)
            sessions["static"] = static
    return {name: partial(session.run, None, feed) for name, session in sessions.items()}


def _openvino_variants(model: Path, feed: Feed, threads: int) -> dict[str, Call]:
    core = import_peer("openvino").Core()
    network = core.read_model(model)
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    # It drops an input that nothing uses, and may give one several names.
    arrays = [feed[min(port.get_names() & feed.keys())] for port in network.inputs]

    def prepared() -> Call:
        request = core.compile_model(network, "CPU", settings).create_infer_request()
        return partial(request.infer, arrays, share_inputs=True, share_outputs=True)

    variants = {"declared": prepared()}
    if any(port.partial_shape.is_dynamic for port in network.inputs):
        network.reshape({index: list(array.shape) for index, array in enumerate(arrays)})
        variants["static"] = prepared()
    return variants


_VARIANTS: Mapping[str, Callable[[Path, Feed, int], dict[str, Call]]] = {
    "onnxruntime": _onnxruntime_variants,
    "openvino": _openvino_variants,
    "litert": lambda model, feed, threads: {"declared": litert_call(model, feed, threads)},
}
