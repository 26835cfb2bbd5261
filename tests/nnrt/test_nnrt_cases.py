"""The cases in data/: cases.json, whose "oracle" names what computed each expected result (an
ONNX Runtime operator, or NumPy), and invalid.json, which must be refused.

A family's cases share a library. Run one family alone with `-k indexing`, say. When a library
cannot be built or run, each of its cases gets its own, so that only those at fault fail.
"""

import functools

import pytest

import nnkiln
from nnrt import harness

CASES = [harness.to_case(record) for record in harness.read_records("cases.json")]
INVALID = harness.read_records("invalid.json")
# Builder has no declared outputs to get wrong, and its parameters are Python numbers.
ONLY_BY_INDEX = {"sigmoid_two_outputs", "top_k_one_output", "relu_output_shape"}
ONLY_BY_INDEX |= {record["name"] for record in INVALID if "param_dtypes" in record}
# Here the empty extent is the fault, and the harness would declare it as dynamic for Builder.
ONLY_BY_INDEX.add("relu_dimension_0")


@pytest.fixture(scope="module")
def family_results(tmp_path_factory):
    @functools.cache
    def results(family, way):
        cases = [case for case in CASES if harness.family(case.op) == family]
        try:
            outputs = harness.run_cases(cases, way, tmp_path_factory.mktemp(family))
        except Exception as error:
            return error
        return {case.name: found for case, found in zip(cases, outputs, strict=True)}

    return results


@pytest.mark.parametrize("way", harness.WAYS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{harness.family(case.op)}-{case.name}")
def test_case(case, way, family_results, tmp_path):
    results = family_results(harness.family(case.op), way)
    if isinstance(results, Exception):
        harness.check_cases([case], way, tmp_path)
    else:
        harness.assert_matches(case, results[case.name])


@pytest.mark.parametrize("way", harness.WAYS)
@pytest.mark.parametrize("family", sorted({harness.family(case.op) for case in CASES}))
def test_cases_share_a_library(family, way, family_results):
    results = family_results(family, way)
    if isinstance(results, Exception):
        raise results
    assert set(results) == {case.name for case in CASES if harness.family(case.op) == family}


@pytest.mark.parametrize(
    ("record", "way"),
    [
        pytest.param(record, way, id=f"{harness.family(record['op'])}-{record['name']}-{way}")
        for record in INVALID
        for way in harness.WAYS
        if way == "model" or record["name"] not in ONLY_BY_INDEX
    ],
)
def test_invalid(record, way, tmp_path):
    case = harness.to_case(record)

    def build():
        if way == "model":
            model, arrays = harness.as_model([case], exact_shapes=True)
        else:
            model, arrays = harness.as_builder([case])
        return nnkiln.compile(model, tmp_path / "model.so"), arrays

    if record["stage"] == "build":
        with pytest.raises(nnkiln.Error) as caught:
            build()
    else:
        path, arrays = build()
        with nnkiln.load(path) as network, pytest.raises(nnkiln.Error) as caught:
            network.run(arrays)
    assert caught.value.code == record["expect_id"]
    message = str(caught.value)
    # A tensor with an empty extent is refused before any operator is named.
    assert ("tensor" if record["name"] == "relu_dimension_0" else f"({case.op})") in message
    assert all(name in message for name in case.param_dtypes)
