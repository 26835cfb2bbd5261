"""Models through the C API: it refuses what `nnrt.Model` does, and computes the stored answers."""

import math
import random
from functools import partial

import numpy as np
import pytest

import nnkiln
from nnkiln import nnrt
from nnkiln.compiler.frontends.nnrt.registry import BUILDERS, parameter_keywords
from nnkiln.nnrt import Op, QuantParam, ReturnCode, TensorType
from nnrt import harness

from . import calls

CASES = [harness.to_case(record) for record in harness.read_records("cases.json")]
INTEGERS = [0, 1, 1, 1, 2, 2, 3, 4, 12, 13, -1, -2, 96, 127, -128]
VALUES = {
    "bool": [False, True],
    "int8": INTEGERS,
    "int32": [*INTEGERS, 2**31 - 1],
    "int64": [*INTEGERS, 2**40, 2**40 + 2**20, 2**63 - 1, -(2**63)],
    "float32": [0.0, -0.0, 0.5, 1.0, 1.0000001, -1.0, -0.99999994, 1e-45, math.inf, math.nan],
}


def code_of(action, *arguments):
    try:
        action(*arguments)
    except nnkiln.Error as error:
        return error.code
    return ReturnCode.SUCCESS


def add_random_operation(op, seed, model):
    """Nearly every part is right, so that each check is often the only one that fails."""
    rng, declaration = random.Random(seed), BUILDERS[op]

    def mostly(right, *wrong):
        return right if rng.random() < 0.94 else rng.choice(wrong)

    def operands(count):
        return [model.add_tensor("float32", [2]) for _ in range(mostly(count, 0, 1, 2, count + 1))]

    params = []
    for kind, keyword in parameter_keywords(op).items():
        parameter = declaration.parameters[keyword]
        if rng.random() < (0.4 if keyword in declaration.defaults else 0.95):
            dtype = mostly(parameter.dtype, *VALUES)
            shape = mostly([abs(n) for n in parameter.shape], [1], [4], [2, 2], [1, 2], [4, 1, 1])
            data = mostly([rng.choice(VALUES[dtype])] * math.prod(shape), None)
            kind = mostly(kind, 0, *parameter_keywords(op))
            params += [model.add_tensor(dtype, shape, data=data, kind=kind)] * mostly(1, 2)
    inputs, outputs = operands(len(declaration.inputs)), operands(len(declaration.outputs))
    model.add_operation(op, params, inputs, mostly(outputs, inputs, outputs * 2, params, [99]))


@pytest.mark.filterwarnings("ignore:operation 0")
def test_add_operation_answers_as_the_python_model_does(library):
    found = []
    for op in Op:
        for seed in range(10 + 25 * len(BUILDERS[op].parameters)):
            add = partial(add_random_operation, op, seed)
            found.append(code_of(add, calls.Model(library)))
            assert found[-1] == code_of(add, nnrt.Model()), (op, seed)
    assert all(found.count(code) > 1000 for code in (0, 2)) and ReturnCode.UNSUPPORTED in found


@pytest.fixture
def as_c_model(library, monkeypatch):
    def build(cases, **options):
        with monkeypatch.context() as patch:
            patch.setattr(nnrt, "Model", partial(calls.Model, library), raising=False)
            return harness.as_model(cases, **options)

    return build


@pytest.mark.slow
def test_the_stored_cases(library, as_c_model):
    """An empty input is below the range of an open extent."""
    cases = [case for case in CASES if all(x.array.size for x in case.inputs)]
    sample = list({case.op: case for case in cases}.values())
    assert len(sample) == len(Op)
    for batch in harness.batches(sample):
        model, arrays = as_c_model(batch)
        outputs = calls.Compilation(library, model).run(arrays)
        for case in batch:
            harness.assert_matches(case, [outputs.pop(0) for _ in case.outputs])


@pytest.mark.slow
def test_what_openharmonys_clients_send(library):
    """A pad mode under the kind of a list, quantisation with no effect, and a k that is fed."""
    m, nothing = calls.Model(library), QuantParam(0.0)
    x = m.add_tensor("float32", [1, 1, 4, 1], quant=QuantParam(0.2))
    weight = m.add_tensor("float32", [1, 1, 2, 1], data=[1, 10])
    bias = m.add_tensor("float32", [1], data=[0])
    valid = m.add_tensor("int8", data=1, kind=TensorType.DEPTHWISE_CONV2D_NATIVE_PAD, quant=nothing)
    y = m.add_tensor("float32", [1, 1, 3, 1])
    m.add_operation(Op.DEPTHWISE_CONV2D_NATIVE, [valid], [x, weight, bias], [y])
    q, k = m.add_tensor("int8", [3], quant=QuantParam(0.5, 1)), m.add_tensor("int8")
    real = m.add_tensor("float32", [3])
    kinds = {TensorType.QUANT_DTYPE_CAST_SRC_T: 2, TensorType.QUANT_DTYPE_CAST_DST_T: 11}
    types = [m.add_tensor("int64", data=code, kind=kind) for kind, code in kinds.items()]
    m.add_operation(Op.QUANT_DTYPE_CAST, types, [q], [real])
    top = [m.add_tensor("float32", [-1]), m.add_tensor("int32", [-1])]
    ordered = m.add_tensor("bool", data=True, kind=TensorType.TOP_K_SORTED)
    m.add_operation(Op.TOP_K, [ordered], [real, k], top)
    m.specify_inputs_and_outputs([x, q, k], [y, *top])
    m.finish()
    feed = [np.float32([1, 2, 3, 4]).reshape(1, 1, 4, 1), np.int8([5, 1, 9]), np.array(2, "int8")]
    results = calls.Compilation(library, m).run(feed)
    assert [y.ravel().tolist() for y in results] == [[21, 32, 43], [4, 2], [2, 0]]


@pytest.mark.slow
def test_build_gives_the_compilers_refusal(library, capfd):
    m = calls.Model(library)
    a, b, y = (m.add_tensor("float32", [n]) for n in (2, 3, 3))
    m.add_operation(Op.ADD, [], [a, b], [y])
    m.specify_inputs_and_outputs([a, b], [y])
    m.finish()
    assert calls.Compilation(library, m).code() == ReturnCode.INVALID_PARAMETER
    assert "OH_NNCompilation_Build: operation 0 (ADD): " in capfd.readouterr().err
