"""The order of the passes."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.builder import GraphBuilder
from ...ir.graph import Graph, Node, Tensor
from ..ops.control_flow import Body
from ..ops.quantized import dequantize
from . import peephole
from .activations import recognize_activations
from .attention import recognize_attention
from .conv3d import convolve_by_planes
from .folding import fold_constants
from .padding import pad_in_window
from .pointwise import convolve_before_enlarging, scale_channels
from .qkv import merge_projections
from .quantization import delay_dequantization, multiply_integers
from .resizing import resize_rows_first
from .rewriting import repeat, rewrite
from .transposes import sink_transposes


def simplify(graph: Graph) -> Graph:
    with GraphBuilder.for_rewriting(graph).active():
        return _simplified(graph)


def _simplified(graph: Graph) -> Graph:
    graph = rewrite(graph, _simplify_bodies) if graph.sync_points else graph
    graph = fold_constants(graph, keep=dequantize)
    graph = rewrite(graph, delay_dequantization, multiply_integers, peephole.concatenate_in_rounds)
    graph = fold_constants(graph)
    graph = rewrite(graph, peephole.merge_views, peephole.drop_neutral_operand)
    graph = rewrite(graph, peephole.multiply_for_division)
    graph = rewrite(graph, recognize_attention(graph), recognize_activations)
    graph = rewrite(graph, merge_projections(graph))
    graph = rewrite(graph, peephole.merge_views, sink_transposes(graph))
    graph = rewrite(graph, peephole.reshape_for_transpose, peephole.scale_weights(graph))
    graph = rewrite(graph, peephole.reshape_before_transpose)  # not before they have cancelled
    graph = rewrite(graph, scale_channels, convolve_before_enlarging(graph))
    graph = rewrite(graph, resize_rows_first(graph), pad_in_window, convolve_by_planes)
    return rewrite(graph, peephole.merge_views)


def _simplify_bodies(node: Node, inputs: Sequence[Tensor]) -> tuple[Tensor, ...] | None:
    if "bodies" not in node.attributes:
        return None
    bodies = [Body(_simplified(x.graph), x.assignments) for x in node.attributes["bodies"]]
    return tuple(repeat(node, inputs, bodies=tuple(bodies)))
