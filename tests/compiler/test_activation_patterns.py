"""GELU and gates are found in their usual spellings, and in no others."""

import math

import numpy as np
import pytest

from core_cases import Cases, np_erf
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.arithmetic import exact_gelu, gated, power
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.graph import Graph, Tensor
from nnkiln.ir.operator import number

pytestmark = pytest.mark.usefixtures("graph_builder")

ROOT, SLOPE = math.sqrt(2), math.sqrt(2 / math.pi)
GELUS = [
    "x * (erf(x / ROOT) + 1) * 0.5",
    "x * 0.5 * (1 + erf(x / ROOT))",
    "0.5 * (1 + erf(x * 0.7071067811865476)) * x",
    "x * (0.5 + 0.5 * erf(0.70710678 * x))",
    "x * (1 + erf(x / ROOT)) / 2",
    "x / 2 * (1 + erf(x / ROOT))",
    "x * ((1 + erf(x / ROOT)) / 2)",
    "x * (1 + erf(x / ROOT))",
    "0.5 * x * (1 + tanh(SLOPE * (x + 0.044715 * x**3)))",
    "x * (0.5 * (1 + tanh(0.7978845608 * (x + 0.044715 * (x * x * x)))))",
    "0.5 * x * (1 + tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))",
    "x * sigmoid(1.702 * x)",
    "sigmoid(y) * x",
]
NEAR_MISSES = [
    "0.5 * x * (1 + erf(x / 1.414))",
    "0.5 * x * (1 + erf(x / -ROOT))",
    "0.5 * x * (1 + erf(y / ROOT))",
    "0.5 * x * (1 + erf(ROOT / x))",
    "0.5 * x * (1 + erf(x / ROOT + 0.001))",
    "0.5 * x * (1.001 + erf(x / ROOT))",
    "0.5 * x * (1 + 0.5 * erf(x / ROOT))",
    "0.5 * x * (1 + tanh(x / ROOT))",
    "2 / x * (1 + erf(x / ROOT))",
    "x * (2 / (1 + erf(y * y / ROOT)))",
    "0.5 * x * (1 + erf(SLOPE * (x + 0.044715 * x**3)))",
    "0.5 * x * (1 + tanh(SLOPE * (x + 0.0447 * x**3)))",
    "0.5 * x * (1 + tanh(SLOPE * (x + 0.044715 * x**2)))",
    "0.5 * x * (1 + tanh(SLOPE * (y + 0.044715 * x**3)))",
]


class Spelled:
    """A tensor with Python's operators."""

    def __init__(self, x):
        self.tensor = (
            x if isinstance(x, Tensor) else getattr(x, "tensor", None) or number(x, "float32")
        )


def _operator(function, order):
    return lambda *xs: Spelled(function(*(Spelled(x).tensor for x in xs[::order])))


for _name, _function in {
    "add": e.add,
    "mul": e.multiply,
    "truediv": e.quotient,
    "pow": power,
}.items():
    setattr(Spelled, f"__{_name}__", _operator(_function, 1))
    setattr(Spelled, f"__r{_name}__", _operator(_function, -1))


def spell(text, x, y):
    names = {name: _operator(getattr(e, name), 1) for name in ("erf", "tanh", "sigmoid")}
    return eval(text, globals(), {"x": Spelled(x), "y": Spelled(y), **names}).tensor


def oracle(text, x, y):
    names = {"erf": np_erf, "tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x))}
    return eval(text, globals(), {"x": x, "y": y, **names})


@pytest.mark.parametrize("text", GELUS + NEAR_MISSES)
def test_what_is_recognised(text):
    x, y = Tensor("float32", (3, 5)), Tensor("float32", (3, 5))
    graph = simplify(Graph({"x": x, "y": y}, {"z": spell(text, x, y)}))
    operators = {node.operator for node in graph.nodes}
    assert bool(operators & {exact_gelu, gated}) == (text in GELUS)
    assert bool(operators & {e.erf, e.tanh, e.sigmoid}) != (text in GELUS)


def test_values_stay_as_they_were(tmp_path):
    c = Cases(tmp_path / "m.so")
    x, y = c.given(np.linspace(-6, 6, 64, dtype="f")), c.input(64)
    for text in GELUS:
        with c.case(text):
            c.expect(spell(text, x, y), lambda x, y, text=text: oracle(text, x, y), x, y)
    c.check()
