"""NNRt's cases on OpenCL: a sample, or all of them with NNKILN_TEST_ALL_CASES set."""

import os

import pytest

import nnkiln
from nnrt import harness

CASES = [harness.to_case(record) for record in harness.read_records("cases.json")]
FAILING = [record for record in harness.read_records("invalid.json") if record["stage"] != "build"]
FAMILIES = sorted({harness.family(case.op) for case in CASES})


def of_family(family):
    return [case for case in CASES if harness.family(case.op) == family]


if os.environ.get("NNKILN_TEST_ALL_CASES"):
    SETS = {family: of_family(family) for family in FAMILIES}
else:
    SETS, FAILING = {"sample": [of_family(family)[0] for family in FAMILIES[::2]]}, FAILING[:1]


@pytest.mark.parametrize("name", SETS)
def test_cases(name, opencl, tmp_path):
    for batch in harness.batches(SETS[name]):
        outputs = harness.run(*harness.as_model(batch), tmp_path, target="opencl")
        for case in batch:
            harness.assert_matches(case, [outputs.pop(0) for _ in case.outputs])


@pytest.mark.parametrize("record", FAILING, ids=lambda record: record["name"])
def test_bad_data_fails_the_run(record, opencl, tmp_path):
    model, arrays = harness.as_model([harness.to_case(record)], exact_shapes=True)
    with pytest.raises(nnkiln.Error, match=record["op"]) as caught:
        harness.run(model, arrays, tmp_path, target="opencl")
    assert caught.value.code == record["expect_id"]
