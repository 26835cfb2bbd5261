"""Nothing in data/operators.json is left out of the builders, the tests or docs/operators.md."""

from pathlib import Path

from nnkiln.compiler.frontends.nnrt import reference
from nnkiln.compiler.frontends.nnrt.registry import BUILDERS
from nnkiln.nnrt import Op
from nnrt import test_nnrt_cases


def test_every_operator_has_a_builder():
    assert [op.name for op in Op if op not in BUILDERS] == []
    assert len(BUILDERS) == 108


def test_every_case_is_run():
    assert (len(test_nnrt_cases.CASES), len(test_nnrt_cases.INVALID)) == (289, 46)
    assert {case.op for case in test_nnrt_cases.CASES} == {op.name for op in Op}


def test_the_reference_page_is_current():
    committed = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    assert committed.splitlines() == reference.page().splitlines(), "run `make docs`"
