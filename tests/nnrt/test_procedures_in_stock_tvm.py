"""The operators that are written as loops give the right answers under stock TVM too."""

import numpy as np
import pytest
import tvm
from tvm import relax

import nnkiln
from nnrt import harness


def run_in_stock_tvm(model, arrays):
    machine = relax.VirtualMachine(tvm.compile(nnkiln.to_relax(model), "llvm"), tvm.cpu())
    results = machine["main"](*map(tvm.runtime.tensor, arrays))
    return [results.numpy()] if hasattr(results, "numpy") else [y.numpy() for y in results]


@pytest.mark.parametrize(
    "name", ["scatter_nd_rows", "detection_post_process_regular", "lstm_bidirectional"]
)
def test_contract_case_with_a_dynamic_input(name):
    (case,) = (harness.to_case(r) for r in harness.read_records("cases.json") if r["name"] == name)
    case.inputs[case.op == "SCATTER_ND"].dynamic = True
    harness.assert_matches(case, run_in_stock_tvm(*harness.as_builder([case])))


def test_nan_keeps_its_rank():
    b = nnkiln.Builder()
    x = b.input("x", "float32", [6])
    for y in b.arg_max(x), b.top_k(x, 4)[1], b.top_k(x, 2, sorted=False)[1]:
        b.output(y)
    found = run_in_stock_tvm(b, [np.float32([1, np.nan, 5, np.nan, 5, np.nan])])
    assert [y.tolist() for y in found] == [1, [1, 3, 5, 2], [1, 3]]
