"""What a library's fewer bits cost, beside the same model in float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..runtime.arrays import Array
from ..runtime.description import Description
from ..runtime.feeds import Feed

# Layers are measured one by one, in up to this many runs.
_MAX_RUNS = 100


@dataclass(frozen=True)
class LayerError:
    name: str
    precision: str
    error: float  # of the worst output, with only this layer narrowed


@dataclass(frozen=True)
class Narrowing:
    """Each error is the root of the summed squared differences, over the reference's."""

    errors: dict[str, float]  # by float output
    layers: list[LayerError]  # the worst first


def is_narrowed(library: Description) -> bool:
    options = library.document.get("options", {})
    return not library.device and bool(options.get("layers") or options.get("weights"))


def measure_narrowing(
    model: Any,
    library: Description,
    feed: Feed,
    found: Sequence[Array],
    expected: Sequence[Array],
    threads: int | None,
) -> Narrowing:
    from ..compiler.driver import portable_graph
    from ..compiler.instrument import Instrument
    from ..compiler.options import CompileOptions
    from ..compiler.passes.precision.choosing import stored_plan
    from ..compiler.passes.precision.layers import find_layers, is_possible
    from ..compiler.passes.precision.settings import Setting
    from ..targets.cpu import Cpu
    from ..tuning.layer_errors import Builds, output_errors

    options = CompileOptions.of_library(library)
    target, (graph, _) = options.find_target(), portable_graph(model, options, Instrument())
    assert isinstance(target, Cpu)
    layers, setting = find_layers(graph), Setting(f"{options.weights} weights")
    plan = {
        x: setting for x in layers if options.weights and is_possible(x, "int8 weights", target)
    }
    plan |= stored_plan(layers, library.document["options"].get("layers", {}), target)
    builds = Builds(graph, target, replace(options, weights=None), threads)
    by_layer = builds.layer_errors(plan, [feed], _MAX_RUNS)
    causes = [LayerError(x.name, plan[x].precision, error) for x, error in by_layer.items()]
    errors = output_errors([found], [expected])
    return Narrowing(
        errors={library.outputs[position].name: error for position, error in errors.items()},
        layers=sorted(causes, key=lambda layer: -layer.error),
    )
