"""The node cases, which the onnx package generates as its modules are imported."""

import pickle
import pkgutil
import sys
import warnings
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case import node as generators

# Generating them all takes a quarter of a minute, so each module's are kept.
STORE = Path(__file__).parents[2] / "build" / "conformance" / f"onnx-{onnx.__version__}"

_PLAIN = {
    TensorProto.DataType.Value(name)
    for name in (
        *("BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"),
        *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    )
}


@dataclass(frozen=True)
class Case:
    name: str
    operator: str  # for an expanded case, the one that it is the expansion of
    model: onnx.ModelProto
    data_sets: list
    rtol: float
    atol: float

    @property
    def is_plain(self):
        """Whether the inputs and outputs are all plain numeric tensors."""
        values = [*self.model.graph.input, *self.model.graph.output]
        return all(value.type.tensor_type.elem_type in _PLAIN for value in values)


def all_modules():
    found = pkgutil.walk_packages(generators.__path__, f"{generators.__name__}.")
    return [m.name.removeprefix(f"{generators.__name__}.") for m in found if not m.ispkg]


def load_cases(modules):
    return [Case(*row) for module in modules for row in _stored(module)]


def _stored(module):
    path = STORE / f"{module}.pickle"
    if not path.exists():
        STORE.mkdir(parents=True, exist_ok=True)
        rows = _generate(module)
        partial = path.with_suffix(f".{id(rows)}")
        partial.write_bytes(pickle.dumps(rows))
        partial.replace(path)
    return pickle.loads(path.read_bytes())


def _generate(module):
    made, name = generators._NodeTestCases, f"{generators.__name__}.{module}"
    assert name not in sys.modules, f"{name} has made its cases already, and does so only once"
    before = len(made)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import_module(name)
    rows, operator = [], None
    for case in made[before:]:
        if "_expanded" not in case.name:
            operator = case.model.graph.node[-1].op_type
        data = [[list(map(_array, side)) for side in pair] for pair in case.data_sets]
        rows.append((case.name, operator, case.model, data, case.rtol, case.atol))
    return rows


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value
