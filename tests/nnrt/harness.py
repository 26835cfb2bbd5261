"""Puts cases of one operation each into a `Model` or a `Builder`, and runs many in one library."""

from __future__ import annotations

import json
import keyword
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import nnkiln
from nnkiln import nnrt
from nnkiln.compiler.frontends.nnrt import families as families  # which fills BUILDERS
from nnkiln.compiler.frontends.nnrt.parameters import FromOutputs
from nnkiln.compiler.frontends.nnrt.registry import BUILDERS

DATA = Path(__file__).parent / "data"
SIGNATURES = json.loads((DATA / "operators.json").read_text())
OPERATORS = {entry["name"]: entry for entry in SIGNATURES["operators"]}
DTYPES = list(SIGNATURES["enums"]["data_type"])
WAYS = ["model", "builder"]

MAX_PER_SIDE = 200  # of a Model's inputs, and of its outputs


@dataclass
class Given:
    """An input or an expected output. `dynamic` hides all extents, or those of some axes."""

    array: np.ndarray
    const: bool = False
    dynamic: bool | tuple[int, ...] = False
    quant: nnrt.QuantParam | None = None

    @property
    def declared(self):
        hidden = range(self.array.ndim) if self.dynamic is True else self.dynamic or ()
        return [-1 if axis in hidden or n == 0 else n for axis, n in enumerate(self.array.shape)]


@dataclass
class Case:
    name: str
    op: str
    inputs: list[Given]
    outputs: list[Given]
    params: dict = field(default_factory=dict)
    param_dtypes: dict = field(default_factory=dict)
    rtol: float = 0.0
    atol: float = 0.0


def method_name(op):
    return op.lower() + "_" * keyword.iskeyword(op.lower())


def family(op):
    """Return the name of the file that holds an operator's builder."""
    return BUILDERS[nnrt.Op[op]].build.__module__.rpartition(".")[2]


def read_records(file_name):
    return json.loads((DATA / file_name).read_text())


def to_case(record):
    def given(entry):
        array = np.zeros(entry["shape"], entry["dtype"])
        if "data" in entry:
            array = np.array(entry["data"], entry["dtype"]).reshape(entry["shape"])
        quant = entry.get("quant")
        quant = quant and nnrt.QuantParam(quant["scale"], quant["zero_point"], quant["num_bits"])
        return Given(array, entry.get("const", False), quant=quant)

    return Case(
        record["name"],
        record["op"],
        [given(entry) for entry in record["inputs"]],
        [given(entry) for entry in record["outputs"]],
        record["params"],
        record.get("param_dtypes", {}),
        rtol=1e-4,
        atol=1e-4,
    )


def add_parameter(model, case, name):
    if name == "elementwise_affine":
        kind, dtype = nnrt.TensorType.LAYER_NORM_ELEMENTWISE_AFFINE, "bool"
    else:
        entries = [OPERATORS[case.op], *OPERATORS.values()]
        found = next(p for entry in entries for p in entry["params"] if p["keyword"] == name)
        kind, dtype = nnrt.TensorType(found["tensor_type_id"]), found["dtype"]
    value = np.atleast_1d(case.params[name])
    return model.add_tensor(case.param_dtypes.get(name, dtype), value.shape, data=value, kind=kind)


def as_model(cases, exact_shapes=False):
    """Return a finished model of all the cases, and its inputs. An empty extent is declared -1."""
    model = nnrt.Model()
    # A model needs an input, even if every operand is constant.
    inputs, arrays, outputs = [model.add_tensor("float32", [1])], [np.zeros(1, "float32")], []

    def add(x, **options):
        shape = x.array.shape if exact_shapes else x.declared
        return model.add_tensor(x.array.dtype, shape, quant=x.quant, **options)

    for case in cases:
        operands = [add(x, data=x.array if x.const else None) for x in case.inputs]
        for index, x in zip(operands, case.inputs, strict=True):
            if not x.const:
                inputs.append(index)
                arrays.append(x.array)
        params = [add_parameter(model, case, name) for name in case.params]
        results = [add(y) for y in case.outputs]
        model.add_operation(nnrt.Op[case.op], params, operands, results)
        outputs += results
    model.specify_inputs_and_outputs(inputs, outputs)
    model.finish()
    return model, arrays


def as_builder(cases):
    """Return a Builder of all the cases, and its inputs."""
    b, arrays = nnkiln.Builder(), []

    def add(x):
        if x.const:
            return b.constant(x.array, quant=x.quant)
        arrays.append(x.array)
        return b.input(f"x{len(arrays)}", x.array.dtype, x.declared, quant=x.quant)

    for case in cases:
        operands = [add(x) for x in case.inputs]
        if OPERATORS[case.op]["inputs"][0]["variadic"]:
            operands = [operands]
        said = {FromOutputs.QUANT: case.outputs[0].quant, FromOutputs.COUNT: len(case.outputs)}
        marks = BUILDERS[nnrt.Op[case.op]].from_outputs
        keywords = {name: said[mark] for name, mark in marks.items()} | case.params
        results = getattr(b, method_name(case.op))(*operands, **keywords)
        for result in results if isinstance(results, tuple) else [results]:
            b.output(result)
    return b, arrays


def run(model, arrays, directory, **options):
    with nnkiln.load(nnkiln.compile(model, directory / "model.so", **options)) as network:
        return network.run(arrays)


def batches(cases):
    batch = []
    for case in cases:
        inputs = 1 + sum(not x.const for each in (*batch, case) for x in each.inputs)
        outputs = sum(len(each.outputs) for each in (*batch, case))
        if max(inputs, outputs) > MAX_PER_SIDE:
            yield batch
            batch = []
        batch.append(case)
    yield batch


def run_cases(cases, way, directory):
    """Return each case's outputs, in order, from as few libraries as can hold the cases."""
    results = []
    for batch in batches(cases):
        model, arrays = (as_model if way == "model" else as_builder)(batch)
        outputs = run(model, arrays, directory)
        assert len(outputs) == sum(len(case.outputs) for case in batch)
        results += [[outputs.pop(0) for _ in case.outputs] for case in batch]
    return results


def assert_matches(case, outputs):
    for found, expected in zip(outputs, (y.array for y in case.outputs), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), case.name
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(found, expected, case.rtol, case.atol, err_msg=case.name)
        else:
            np.testing.assert_array_equal(found, expected, err_msg=case.name)


def check_cases(cases, way, directory):
    assert cases
    for case, outputs in zip(cases, run_cases(cases, way, directory), strict=True):
        assert_matches(case, outputs)


def random_array(rng, dtype, shape):
    """Return values from all over an integer dtype's range, or normal floats."""
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.startswith("float"):
        return np.asarray(rng.standard_normal(shape), dtype)
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
