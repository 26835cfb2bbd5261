"""Chooses how each large matrix is stored, once the target and the option `weights` are known."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations

import numpy as np

from ...ir.graph import HALVES, Graph, Node, Tensor, constant
from ...targets.gpu import Gpu, Target
from ..ops import elementwise as e
from ..ops.control_flow import Body
from ..ops.linear import dot
from ..ops.movement import take
from ..ops.narrow import NarrowMatrix, narrow_dot, narrow_rows
from ..options import CompileOptions
from .narrow_weights import MIN_ELEMENTS
from .rewriting import repeat, rewrite
from .weight_quantization import BLOCK, narrowed

# Neighbouring threads take neighbouring columns, whose words then share a memory transaction.
_GPU_LANES = 16
# Enough rows to tell sines and cosines from learned tables, and how far bfloat16 may move them.
_ANGLE_ROWS, _ANGLE_TOLERANCE = 16, 0.02


def choose_weight_formats(graph: Graph, target: Target, options: CompileOptions) -> Graph:
    """A table that is also a matmul's weight, as a tied embedding is, takes that one's form."""
    matrices = _find_matrices(graph)
    if not matrices:
        return graph
    multiplied = dict.fromkeys(x for node, x in matrices.items() if not _is_lookup(node))
    tied: set[NarrowMatrix] = set()
    for node in filter(_is_lookup, list(matrices)):
        if twin := next((x for x in multiplied if _are_equal(x, matrices[node])), None):
            matrices[node] = twin
            tied.add(twin)
    tables = [x for x in dict.fromkeys(matrices.values()) if x not in multiplied]
    exact = {x for x in tables if x.format.shape[1] < BLOCK}
    if options.weights:  # the search goes over every pair of tables
        exact |= _rotary_tables(tables)
    vector_lanes = _GPU_LANES if isinstance(target, Gpu) else target.vector_bytes // 4

    @cache
    def stored(matrix: NarrowMatrix) -> tuple[NarrowMatrix, tuple[Tensor, ...]]:
        weights = None if matrix in exact else options.weights
        chosen = narrowed(matrix, weights) if weights else matrix
        return chosen, chosen.tensors(vector_lanes if matrix in multiplied else 1)

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...] | None:
        if bodies := node.attributes.get("bodies"):
            new = tuple(Body(rewrite(x.graph, rule), x.assignments) for x in bodies)
            return tuple(repeat(node, inputs, bodies=new))
        if node not in matrices:
            return None
        matrix, tensors = stored(matrices[node])
        is_unchanged = matrix is matrices[node] and node.operator in (dot, take)
        if isinstance(target, Gpu) and options.precision == "float16" and matrix.format.bits > 8:
            # Tensor cores pack a float32 constant as float16 themselves.
            is_plain = is_unchanged or _is_lookup(node)
            return None if is_plain else dot(inputs[0], constant(matrix.arrays[0].T, "float32"))
        if is_unchanged and matrices[node] not in tied:
            return None
        if not _is_lookup(node):
            return narrow_dot(inputs[0], *tensors, format=matrix.format)
        indices = inputs[1] if node.operator is take else inputs[0]
        return e.cast(narrow_rows(indices, *tensors, format=matrix.format), dtype=node.output.dtype)

    return rewrite(graph, rule)


def _rotary_tables(tables: Sequence[NarrowMatrix]) -> set[NarrowMatrix]:
    """Find pairs of cosines and sines, which are no weights: narrow, they would blur positions."""
    found: set[NarrowMatrix] = set()
    for pair in combinations((x for x in tables if x.format.bits > 8), 2):
        if pair[0].format.shape == pair[1].format.shape:
            radii = np.hypot(*(x.arrays[0][-_ANGLE_ROWS:].astype(np.float64) for x in pair))
            if np.allclose(radii, radii[0, 0], rtol=_ANGLE_TOLERANCE, atol=0):
                found.update(pair)
    return found


def _is_lookup(node: Node) -> bool:
    return node.operator in (take, narrow_rows)


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.attributes.get("bodies", ()):
            yield from _all_nodes(body.graph)


def _find_matrices(graph: Graph) -> dict[Node, NarrowMatrix]:
    """Nodes that read the same tensors in the same way get the same object."""
    found: dict[Node, NarrowMatrix] = {}
    by_operands: dict[object, NarrowMatrix] = {}
    for node in _all_nodes(graph):
        if matrix := _matrix_of(node):
            weights = node.inputs[:1] if node.operator is take else node.inputs[1:]
            found[node] = by_operands.setdefault((node.operator, node.settings, weights), matrix)
    return found


def _matrix_of(node: Node) -> NarrowMatrix | None:
    if node.operator in (narrow_dot, narrow_rows):
        return NarrowMatrix.read_by(node, node.inputs)
    if node.operator is not dot and not (node.operator is take and node.attributes["axis"] == 0):
        return None
    weight = node.inputs[1] if node.operator is dot else node.inputs[0]
    if weight.data is None or weight.rank != 2 or weight.dtype not in ("float32", *HALVES):
        return None
    if weight.data.size < MIN_ELEMENTS:
        return None
    return NarrowMatrix.of_floats(weight.data.T if node.operator is dot else weight.data)


def _are_equal(a: NarrowMatrix, b: NarrowMatrix) -> bool:
    def layout(x: NarrowMatrix) -> object:
        arrays = [(array.dtype, array.shape) for array in x.arrays]
        return arrays, x.format.shape, x.format.bits, x.format.block, x.format.codebook

    if layout(a) != layout(b) or not np.array_equal(a.arrays[0][0], b.arrays[0][0]):
        return False
    return all(map(np.array_equal, a.arrays, b.arrays))
