"""Stock TVM compiles and runs the module from `to_relax`."""

import dataclasses

import numpy as np
import onnx
import pytest
import tvm
from tvm import relax

import nnkiln
from nnrt import harness

# An operator for each way of writing a body: rules, reductions, tuple reductions and loops.
OPERATORS = ["POW", "STRIDED_SLICE", "SHAPE", "GATHER", "SOFTMAX", "ARG_MAX", "CONV2D", "MAX_POOL"]
OPERATORS += ["MATMUL", "QUANT_DTYPE_CAST", "TOP_K", "LSTM", "SCATTER_ND"]
FIRST = {record["op"]: record for record in reversed(harness.read_records("cases.json"))}


def stock(module):
    """Return a function that runs a module on arrays, and gives a list of them."""
    relax.analysis.well_formed(module)
    main = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]

    def run(*arrays):
        result = main(*map(tvm.runtime.tensor, arrays))
        return [y.numpy() for y in ([result] if hasattr(result, "numpy") else result)]

    return run


def with_dynamic_inputs(case):
    inputs = [dataclasses.replace(x, dynamic=not x.const) for x in case.inputs]
    return dataclasses.replace(case, inputs=inputs)


@pytest.mark.slow
def test_the_contracts_cases():
    cases = [harness.to_case(FIRST[op]) for op in OPERATORS]
    cases += [
        harness.to_case(record)
        for record in harness.read_records("cases.json")
        if record["name"] in ("mod_float_signs", "detection_post_process_regular_zero_filled")
    ]
    dynamic = ("STRIDED_SLICE", "SHAPE", "GATHER", "SOFTMAX", "MATMUL", "TOP_K")
    cases = [with_dynamic_inputs(case) if case.op in dynamic else case for case in cases]
    model, arrays = harness.as_model(cases)
    outputs = stock(nnkiln.to_relax(model))(*arrays)
    for case in cases:
        harness.assert_matches(case, [outputs.pop(0) for _ in case.outputs])
    assert not outputs


def test_an_onnx_model_runs_at_several_sizes():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        model (float[n, 4] x) => (float[m] y, float[n, 4] same, float[2] fixed)
            <int64[1] flat = {-1}, float[2] fixed = {1, 2}> {
            row = Reshape(x, flat)
            y = Concat<axis = 0>(row, row)
            same = Identity(x)
        }""")
    run = stock(nnkiln.to_relax(model))
    for rows in 0, 1, 5:
        x = np.arange(4 * rows, dtype="float32").reshape(rows, 4)
        y, same, fixed = run(x)
        assert (y.tolist(), same.tolist()) == (2 * x.ravel().tolist(), x.tolist())
        assert fixed.tolist() == [1, 2]


def test_checks_become_assertions():
    b = nnkiln.Builder()
    x = b.input("x", "float32", ["n"], ranges={"n": (1, 4)})
    total = b.add(x, b.input("y", "float32", ["m"]))
    b.output(b.gather(total, b.input("at", "int32", [1]), 0))
    three, five = np.float32([1, 2, 3]), np.ones(5, "float32")
    checked, unchecked = nnkiln.to_relax(b), nnkiln.to_relax(b, checks=False)
    run = stock(checked)
    for text, (x, y, at) in {
        "from 1 to 4": (five, five, 0),
        "do not broadcast": (three, five, 0),
        "out of range": (three, three, 3),
    }.items():
        with pytest.raises(AssertionError, match=text):
            run(x, y, np.int32([at]))
    assert unchecked["main"].is_pure and not checked["main"].is_pure
    for each in run, stock(unchecked):
        assert each(three, three, np.int32([2]))[0].tolist() == [6]
