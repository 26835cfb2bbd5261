"""The order of the passes."""

from __future__ import annotations

from ..graph import Graph
from ..ops.quantized import dequantize
from . import peephole
from .activations import recognize_activations
from .attention import recognize_attention
from .folding import fold_constants
from .layout import sink_transposes
from .projections import merge_projections
from .quantization import delay_dequantization, multiply_integers
from .resizing import resize_rows_first
from .rewriting import rewrite


def simplify(graph: Graph) -> Graph:
    graph = fold_constants(graph, keep=dequantize)
    graph = rewrite(graph, delay_dequantization, multiply_integers)
    graph = fold_constants(graph)
    graph = rewrite(graph, peephole.merge_views, peephole.drop_neutral_operand)
    graph = rewrite(graph, peephole.multiply_for_division)
    graph = rewrite(graph, recognize_attention(graph), recognize_activations)
    graph = rewrite(graph, merge_projections(graph))
    graph = rewrite(graph, peephole.merge_views, sink_transposes(graph))
    graph = rewrite(graph, peephole.reshape_for_transpose, peephole.scale_weights(graph))
    graph = rewrite(graph, peephole.reshape_before_transpose)  # not before they have cancelled
    graph = rewrite(graph, resize_rows_first(graph))
    return rewrite(graph, peephole.merge_views)
