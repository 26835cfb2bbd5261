"""Rounding-sized changes to a model's Fourier transforms.

A bin that should be 0 holds only rounding error, which then decides its whole phase. Nudged
weights do not show that, since the reference's transform errs in the same way on the same frame.
"""

from __future__ import annotations

import onnx
from onnx import helper

from .nudging import Nudge

# Of a frame's largest bin: one unit in the last place of a float32.
_ERROR = 2.0**-23
_AXES_BECOME_AN_INPUT = 18


def nudge_spectra(model: onnx.ModelProto, nudge: Nudge) -> None:
    opset = max(x.version for x in model.opset_import if x.domain in ("", "ai.onnx"))
    nodes = model.graph.node
    for position in reversed(range(len(nodes))):
        if (node := nodes[position]).op_type in ("DFT", "STFT"):
            result, node.output[0] = node.output[0], f"{node.output[0]} (exact)"
            for added in reversed(_with_noise(node.output[0], result, nudge.seed, opset)):
                nodes.insert(position + 1, added)


def _with_noise(exact: str, result: str, seed: int, opset: int) -> list[onnx.NodeProto]:
    size, axes, largest, noise, error = (f"{exact} {i}" for i in range(5))
    node, frame = helper.make_node, [-2, -1]
    if opset < _AXES_BECOME_AN_INPUT:
        reduction = [node("ReduceMax", [size], [largest], axes=frame)]
    else:
        reduction = [node("Constant", [], [axes], value_ints=frame)]
        reduction.append(node("ReduceMax", [size, axes], [largest]))
    return [
        node("Abs", [exact], [size]),
        *reduction,
        node("RandomUniformLike", [exact], [noise], low=-_ERROR, high=_ERROR, seed=float(seed)),
        node("Mul", [noise, largest], [error]),
        node("Add", [exact, error], [result]),
    ]
