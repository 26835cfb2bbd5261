"""The passes, by name and in order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from ...ir.builder import GraphBuilder
from ...ir.graph import Graph, Node, Tensor
from ..instrument import Instrument
from ..ops.control_flow import Body
from ..ops.quantized import dequantize
from . import peephole
from .absorption import absorb_projections
from .activations import recognize_activations
from .attention import recognize_attention
from .conv3d import convolve_by_planes
from .float16 import widen_float16
from .folding import fold_constants
from .full_width import convolve_rows
from .lookup_tables import round_before_concat, tabulate_activations
from .narrow_weights import keep_weights_narrow
from .padding import pad_in_window
from .phases import complete_phases
from .pointwise import convolve_before_enlarging, scale_channels
from .qkv import merge_projections
from .quantization import delay_dequantization, multiply_integers
from .resizing import resize_rows_first
from .rewriting import Rule, repeat, rewrite
from .subnormals import flush_subnormal_weights
from .transposes import shuffle_in_place, sink_transposes

Pass: TypeAlias = Callable[[Graph], Graph]

# Runs only if asked for, as it may store weights twice.
_ABSORPTION = "absorb-projections"


def _rules(*rules: Rule) -> Pass:
    return lambda graph: rewrite(graph, *rules)


# Every `rewrite` also eliminates common subexpressions and dead code.
PASSES: Mapping[str, Pass] = {
    "widen-float16": widen_float16,
    "simplify-bodies": lambda g: rewrite(g, _simplify_bodies) if g.sync_points else g,
    "keep-weights-narrow": keep_weights_narrow,
    "fold-constants": partial(fold_constants, keep=dequantize),
    "complete-phases": complete_phases,
    "lower-qdq": _rules(delay_dequantization, multiply_integers, peephole.concatenate_in_rounds),
    "fold-dequantize": fold_constants,
    "drop-identities": _rules(peephole.merge_views, peephole.drop_neutral_operand),
    "reduce-strength": _rules(peephole.multiply_for_division),
    "match-patterns": lambda g: rewrite(g, recognize_attention(g), recognize_activations),
    _ABSORPTION: absorb_projections,
    "merge-qkv": lambda g: rewrite(g, merge_projections(g)),
    "sink-transposes": lambda g: rewrite(
        g, shuffle_in_place, peephole.merge_views, sink_transposes(g)
    ),
    "fold-scales": lambda g: rewrite(g, peephole.reshape_for_transpose, peephole.scale_weights(g)),
    "hoist-reshapes": _rules(peephole.reshape_before_transpose),  # once transposes have cancelled
    "simplify-pointwise": lambda g: rewrite(g, scale_channels, convolve_before_enlarging(g)),
    "lower-windows": lambda g: rewrite(
        g, resize_rows_first(g), pad_in_window, convolve_rows, convolve_by_planes
    ),
    "round-before-concat": lambda g: rewrite(g, round_before_concat(g)),
    "tabulate-activations": tabulate_activations,
    "flush-subnormal-weights": flush_subnormal_weights,
    "merge-views": _rules(peephole.merge_views),
}


def simplify(graph: Graph, instrument: Instrument | None = None, absorbs: bool = False) -> Graph:
    with GraphBuilder.for_rewriting(graph).active():
        return _run_passes(graph, instrument or Instrument(), absorbs)


def _run_passes(graph: Graph, instrument: Instrument, absorbs: bool = False) -> Graph:
    for number, (name, run) in enumerate(PASSES.items(), 1):
        with instrument.stage(f"simplify/{name}", f"run the pass {name}"):
            graph = run(graph) if absorbs or name != _ABSORPTION else graph
            instrument.dump(f"2-{number:02}-{name}.txt", graph)
    return graph


def _simplify_bodies(node: Node, inputs: Sequence[Tensor]) -> tuple[Tensor, ...] | None:
    if "bodies" not in node.attributes:
        return None
    bodies = [
        Body(_run_passes(x.graph, Instrument()), x.assignments) for x in node.attributes["bodies"]
    ]
    return tuple(repeat(node, inputs, bodies=tuple(bodies)))
