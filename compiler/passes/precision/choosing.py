"""Gives each layer its precision: by the option `precision` and the target, or from records."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ....ir.graph import FLOATS, Graph, Tensor, ancestors
from ....ir.operator import Kind
from ....runtime.errors import Error, ReturnCode
from ....runtime.resource_limits import usable_cores
from ....targets.cpu import Cpu
from ...codegen.records import MixRecord, read_mixes, target_key
from ...instrument import Instrument
from ...options import CompileOptions
from .calibration import Statistics, calibrate
from .encodings import smoothing, static_encoding
from .layers import Layer, all_nodes, find_layers, is_faster, is_possible, weight_limit
from .settings import Encoding, Plan, Setting, read_setting

# Smaller constants may come of the shapes that a compile is given.
_MIN_WEIGHT_ELEMENTS = 64


def choose_precisions(
    graph: Graph, digest: str, cpu: Cpu, options: CompileOptions, watch: Instrument
) -> Plan:
    layers, precision = find_layers(graph), options.precision
    if precision == "mixed":
        return stored_plan(layers, _find_mix(digest, cpu, options).layers, cpu)
    chosen = worth_narrowing(layers, precision, cpu, options.winograd)
    if precision != "int8":
        plan = dict.fromkeys(chosen, Setting(precision))
    elif options.calibration is None:
        plan = integer_settings(chosen, {}, cpu)
        if count := len(chosen) - len(plan):
            subject = "1 convolution stays" if count == 1 else f"{count} convolutions stay"
            warnings.warn(f"{subject} in float32; for int8, give calibration", stacklevel=2)
    else:
        inputs = (layer.x for layer in chosen if not layer.is_nested)
        statistics = calibrate(graph, inputs, options.calibration, watch.progress)
        plan = integer_settings(chosen, statistics, cpu)
    if not chosen:
        message = f"no float32 layer would be faster in {precision} on the target {cpu.name!r}"
        warnings.warn(f"{message}, so none is changed", stacklevel=2)
    return plan


def worth_narrowing(
    layers: Sequence[Layer], precision: str, cpu: Cpu, winograd: bool
) -> list[Layer]:
    """A depthwise layer gains only by not making an integer convolution before it store floats."""
    dense = {
        layer.node: layer
        for layer in layers
        if not layer.is_depthwise and is_faster(layer, precision, cpu, winograd)
    }

    def follows_integers(layer: Layer) -> bool:
        def is_end(x: Tensor) -> bool:
            return x.node is not None and x.node.operator.kind is not Kind.ELEMENTWISE

        reads = [layer.x, *(x for node in ancestors([layer.x], is_end) for x in node.inputs)]
        return any(x.node in dense and dense[x.node].is_convolution for x in reads if x.node)

    return [
        layer
        for layer in layers
        if layer.node in dense
        or (layer.is_depthwise and is_possible(layer, precision, cpu) and follows_integers(layer))
    ]


def integer_settings(
    layers: Sequence[Layer], statistics: Mapping[Tensor, Statistics], cpu: Cpu
) -> dict[Layer, Setting]:
    """Leave out the convolutions whose inputs have no statistics."""
    plan: dict[Layer, Setting] = {}
    shared: dict[Tensor, Encoding] = {}
    for layer in layers:
        limit, found = weight_limit(cpu, layer), statistics.get(layer.x)
        if not layer.is_convolution:
            plan[layer] = Setting("int8", limit, smoothing(layer, found, limit) if found else None)
        elif found:
            shared[layer.x] = shared.get(layer.x) or static_encoding(layer, found)
            plan[layer] = Setting("int8", limit, shared[layer.x])
    return plan


def stored_plan(layers: Sequence[Layer], stored: Mapping[str, Any], cpu: Cpu) -> Plan:
    """Read what a record or a library's description says of each layer."""
    settings = {x: read_setting(stored[x.name], x) for x in layers if x.name in stored}
    plan = {x: found for x, found in settings.items() if is_possible(x, found.precision, cpu)}
    if skipped := sorted(stored.keys() - {layer.name for layer in plan}):
        warnings.warn(
            f"{len(skipped)} of the stored precisions, such as that of {skipped[0]}, fit no layer "
            "of this model on this target, and are not used",
            stacklevel=2,
        )
    return plan


def weights_digest(graph: Graph) -> str:
    """Identify an imported model by its weights, whatever the order of its nodes."""
    inputs = dict.fromkeys(x for node, _ in all_nodes(graph) for x in node.inputs)
    digests = {
        hashlib.sha256(np.ascontiguousarray(x.data).reshape(-1).view(np.uint8).data).digest()
        for x in inputs
        if x.data is not None and x.dtype in FLOATS and x.data.size >= _MIN_WEIGHT_ELEMENTS
    }
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _find_mix(digest: str, cpu: Cpu, options: CompileOptions) -> MixRecord:
    """Return the latest for this model and target, at the count of threads that is nearest."""
    remedy = "nnkiln.tune writes one when it is given calibration and a tolerance"
    if options.records is None:
        raise Error(f"precision 'mixed' needs the records with the model's mix; {remedy}")
    mixes, key = read_mixes(options.records), target_key(cpu)
    own = [mix for mix in mixes if mix.model == digest]
    fitting = [mix for mix in own if mix.target == key]
    if not fitting:
        found = "no mix of precisions" if not mixes else "only the mix of another model"
        found = f"this model's mix only for {own[-1].target!r}, not {key!r}" if own else found
        raise Error(f"{options.records} has {found}; {remedy}", ReturnCode.INVALID_FILE)
    threads = options.threads or usable_cores()
    return min(reversed(fitting), key=lambda mix: (abs(mix.threads - threads), -mix.time))
