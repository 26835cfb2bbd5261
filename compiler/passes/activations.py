"""Recognises GELU and gated activations, which exporters write out step by step."""

from __future__ import annotations

import math
from collections.abc import Sequence

from numpy.polynomial import Polynomial

from ...ir.graph import Node, Tensor
from ..ops import elementwise as e
from ..ops.arithmetic import affine, exact_gelu, gated, gelu
from .rewriting import MAX_REASSOCIATED, scalar_value

# The longest spelling, GELU by tanh with its cube as two products, is this deep.
_MAX_DEPTH = 6
# Constants in a file have been rounded to float32, and perhaps cut short before that.
_TOLERANCE = 2e-7
_X = Polynomial([0, 1])
_TANH_ARGUMENT = math.sqrt(2 / math.pi) * (_X + 0.044715 * _X**3)


def recognize_activations(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    if node.operator is not e.multiply or node.output.dtype != "float32":
        return None
    for value, gate in inputs, inputs[::-1]:
        if opened := gate.made_by(e.sigmoid):
            return gated(value, opened.inputs[0]) if gate.shape == node.output.shape else None
    scale, factors = _factors(inputs)
    if any(factor.shape != node.output.shape for factor in factors):
        return None
    if len(factors) == 1 and scale == 1 and _is_gelu(factors[0]):
        return factors[0]  # the half that came after the rest had been recognised
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        if found := _gelu_gate(x, gate):
            height, approximate = found
            return affine(gelu(x, approximate), scale * height, 0)
    return None


def _is_gelu(x: Tensor) -> bool:
    return bool(x.made_by(exact_gelu) or x.made_by(gated))


def _factors(operands: Sequence[Tensor], depth: int = 2) -> tuple[float, list[Tensor]]:
    """Split a product into its halves and doubles, and the rest."""
    scale = 1.0
    factors: list[Tensor] = []
    for x in operands:
        if scalar_value(x) in (0.5, 2.0):
            scale *= scalar_value(x)
        elif depth and (node := x.made_by(e.multiply)) and _has_number(node):
            inner, rest = _factors(node.inputs, depth - 1)
            scale, factors = scale * inner, factors + rest
        else:
            factors.append(x)
    return scale, factors


def _has_number(node: Node) -> bool:
    return any(scalar_value(x) in (0.5, 2.0) for x in node.inputs)


def _gelu_gate(x: Tensor, gate: Tensor) -> tuple[float, bool] | None:
    """If `gate` is a multiple of GELU's gate on `x`, return how many and whether it uses tanh."""
    node = gate.made_by(e.add)
    for term, offset in (node.inputs, node.inputs[::-1]) if node else ():
        scale, factors = _factors([term])
        if scalar_value(offset) != scale or len(factors) != 1:
            continue
        for operator, argument in (e.erf, _X * math.sqrt(0.5)), (e.tanh, _TANH_ARGUMENT):
            call = factors[0].made_by(operator)
            found = call and _polynomial(call.inputs[0], x, _MAX_DEPTH)
            if found and _is_close(found, argument):
                return 2 * scale, operator is e.tanh
    return None


def _polynomial(tensor: Tensor, x: Tensor, depth: int) -> Polynomial | None:
    """Return a tensor as a polynomial in `x`, if it is one."""
    if tensor is x:
        return _X
    if (number := scalar_value(tensor)) is not None:
        return Polynomial([number]) if abs(number) <= MAX_REASSOCIATED else None
    node = tensor.node
    if not depth or node is None or node.operator not in (e.add, e.multiply, e.quotient):
        return None
    a, b = (_polynomial(operand, x, depth - 1) for operand in node.inputs)
    if a is None or b is None:
        return None
    if node.operator is e.quotient:
        return a / b.coef[0] if b.degree() == 0 and b.coef[0] else None
    return a + b if node.operator is e.add else a * b


def _is_close(a: Polynomial, b: Polynomial) -> bool:
    pairs = zip(a.coef, b.coef, strict=False)
    return a.degree() == b.degree() and all(math.isclose(*p, rel_tol=_TOLERANCE) for p in pairs)
