"""Tells a comparison that only selects between pieces that meet, as in a leaky ReLU or an ELU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ...ir.graph import FLOATS, Graph, Node, Tensor
from ...ir.operator import Operator
from ..ops import elementwise as e

COMPARISONS = (e.equal, e.less, e.less_equal)

# Where two variables are compared they meet anywhere, so any number that is not special will do.
_ANY_NUMBER = 0.7318
# An activation function is a few nodes. This also bounds the work on a long chain of them.
_MAX_NODES = 64
_TOLERANCE = 1e-5


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, compare(a, b))


# What pieces are made of. A bool is 0 or 1, and NaN stands for a value that is not known.
_RULES: dict[Operator[..., Any], Callable[..., Any]] = {
    e.add: np.add,
    e.subtract: np.subtract,
    e.multiply: lambda a, b: np.where((a == 0) | (b == 0), 0.0, a * b),
    e.quotient: np.divide,
    e.negative: np.negative,
    e.absolute: np.abs,
    e.maximum: np.maximum,
    e.minimum: np.minimum,
    e.relu: lambda x: np.maximum(x, 0),
    e.exp: np.exp,
    e.log: np.log,
    e.sqrt: np.sqrt,
    e.tanh: np.tanh,
    e.float_power: np.power,
    e.equal: _comparison(np.equal),
    e.less: _comparison(np.less),
    e.less_equal: _comparison(np.less_equal),
    e.logical_not: lambda x: 1 - x,
    e.logical_and: np.minimum,
    e.logical_or: np.maximum,
    e.where: lambda c, a, b: np.where(np.isnan(c), np.nan, np.where(c == 1, a, b)),
}


def is_continuous(graph: Graph, comparison: Node) -> bool:
    """Say whether, with its operands equal, all that follows is the same for either answer.

    False means that it is untrue or unknown.
    """
    constants = (x.data.astype(float) for x in comparison.inputs if x.data is not None)
    point = next(constants, np.float64(_ANY_NUMBER))
    if not np.isfinite(point).any():
        return True
    meeting = dict.fromkeys(comparison.inputs, point)
    answers = [{**meeting, comparison.output: np.float64(answer)} for answer in (0, 1)]
    differing = [comparison.output]
    for tensor in differing:
        if tensor in graph.results or len(differing) > _MAX_NODES:
            return False
        for reader in graph.readers[tensor]:
            if _rule(reader) is None:
                return False
            with np.errstate(all="ignore"):
                a, b = (_value(reader.output, known, _MAX_NODES) for known in answers)
            if reader.output not in differing and not np.allclose(a, b, _TOLERANCE, 0):
                differing.append(reader.output)
    return True


def _rule(node: Node) -> Callable[..., Any] | None:
    if node.operator is e.cast and node.output.dtype in FLOATS:
        return lambda x: x
    return _RULES.get(node.operator)


def _value(tensor: Tensor, known: dict[Tensor, Any], depth: int) -> Any:
    if tensor not in known:
        if tensor.data is not None:
            known[tensor] = tensor.data.astype(float)
        elif depth and tensor.node and (rule := _rule(tensor.node)):
            known[tensor] = rule(*(_value(x, known, depth - 1) for x in tensor.node.inputs))
        else:
            known[tensor] = np.float64(np.nan)
    return known[tensor]
