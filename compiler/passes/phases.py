"""Gives the phase of a Fourier transform the values of `atan2` on the real axis.

PyTorch exports `atan2(y, x)` as `atan(y / x)`, plus or minus pi if `x < 0`, by whether `y > 0`.
That is NaN at the origin, and -pi where `atan2` is pi. Exported models work only because ONNX
Runtime's transform leaves rounding errors where ours has exact zeros: in the imaginary part of
every first and middle bin, and in the bins of a constant frame.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.graph import Graph, Node, Tensor
from ...ir.operator import Kind, number
from ..ops import elementwise as e
from ..ops.fourier import spectrum
from ..ops.movement import take
from .rewriting import rewrite, scalar_value


def complete_phases(graph: Graph) -> Graph:
    if not any(node.operator is spectrum for node in graph.nodes):
        return graph
    # The first merges the parts that an exporter took twice.
    return rewrite(rewrite(graph), _complete_phase, _drop_spectrum)


def _complete_phase(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    if node.operator is e.atan and _divided_parts(node):
        zero = number(0, node.output.dtype)
        ratio = inputs[0].node
        assert ratio is not None
        is_origin = e.logical_and(*(e.equal(part, zero) for part in ratio.inputs))
        return e.atan(e.where(is_origin, zero, inputs[0]))
    if node.operator is e.where and _chooses_half_plane(node):
        test = inputs[0].node
        assert test is not None
        return e.where(e.less_equal(*test.inputs), *inputs[1:])
    return None


def _drop_spectrum(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    return inputs[0] if node.operator is spectrum else None


def _chooses_half_plane(node: Node) -> bool:
    """Say whether this is `where(0 < y, atan(y / x) + pi, ...)`."""
    test, turned = node.inputs[0].made_by(e.less), node.inputs[1].made_by(e.add)
    if test is None or turned is None or scalar_value(test.inputs[0]) != 0:
        return False
    angles = filter(None, (x.made_by(e.atan) for x in turned.inputs))
    return any(test.inputs[1] in _divided_parts(angle)[:1] for angle in angles)


def _divided_parts(angle: Node) -> tuple[Tensor, ...]:
    """Return `y` and `x` of `atan(y / x)` if they come from a transform, and else nothing."""
    ratio = angle.inputs[0].made_by(e.quotient)
    return ratio.inputs if ratio and _is_from_spectrum(ratio.inputs[0]) else ()


def _is_from_spectrum(x: Tensor) -> bool:
    """Look through what leaves a zero as it is: moves, casts and scales."""
    while (node := x.node) and node.inputs and node.operator is not spectrum:
        is_move = node.operator.kind is Kind.VIEW or node.operator in (take, e.cast)
        if not is_move and node.operator not in (e.multiply, e.quotient):
            return False
        x = node.inputs[-1] if scalar_value(node.inputs[0]) else node.inputs[0]
    return x.made_by(spectrum) is not None
