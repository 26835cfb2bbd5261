"""A part of what `make conformance` runs, and the runner's own verdicts."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from . import judging
from .baseline import regressions, summary
from .cases import load_cases
from .judging import Outcome, judge, judge_apart

# Of these modules, the first case and the last, which is often an expansion.
SAMPLED = """
    ai_onnx_ml.binarizer bitcast bitshift causal_conv_with_state center_crop_pad compress cumprod
    expm1 eyelike geglu hannwindow hardmax log1p melweightmatrix negativeloglikelihoodloss nonzero
    rangeop reducel2 reshape scan squeeze stft topk
"""


@pytest.mark.parametrize("module", SAMPLED.split())
def test_node_cases_pass(module):
    cases = [case for case in load_cases([module]) if case.is_plain]
    for case in {case.name: case for case in (cases[0], cases[-1])}.values():
        outcome = judge(case)
        assert outcome.verdict == "pass", f"{case.name}: {outcome.detail}"


def test_log_softmax_keeps_small_results_in_each_spelling():
    for case in load_cases(["logsoftmax"]):
        if "small_log_probability_float32_axis_1" in case.name:
            assert judge(case).verdict == "pass", case.name


@pytest.mark.parametrize(
    ("module", "named"),
    [
        ("string_concat", "StringConcat (it works on strings)"),
        ("sequenceinsert", "is of the kind sequence"),
        ("sequence_map", "is of the kind sequence"),
        ("momentum", "Momentum (it is for training)"),
    ],
)
def test_what_is_left_out_is_refused_by_name(module, named):
    outcome = judge(load_cases([module])[0])
    assert outcome.verdict == "refused" and named in outcome.detail


def test_the_runner_sees_wrong_answers_and_outlives_a_crash(monkeypatch):
    (right,) = load_cases(["abs"])
    ((inputs, _),) = right.data_sets
    wrong, deadly = replace(right, data_sets=[(inputs, inputs)]), replace(right, name="deadly")
    monkeypatch.setattr(judging, "judge", lambda c: os._exit(9) if c is deadly else judge(c))
    verdicts = [outcome.verdict for _, outcome in judge_apart([deadly, wrong, right])]
    assert verdicts == ["crash", "wrong", "pass"]


def test_only_a_worse_run_than_the_baseline_is_a_regression():
    def run(*verdicts):
        return [(SimpleNamespace(name=f"case{i}"), Outcome(v)) for i, v in enumerate(verdicts)]

    baseline = summary(run("pass", "refused"))
    for same_or_better in run("pass", "refused"), run("pass", "pass", "pass"):
        assert regressions(same_or_better, baseline) == []
    for worse in run("refused", "pass"), run("pass", "wrong"), run("pass"):
        assert len(regressions(worse, baseline)) == 1
    assert regressions(run("wrong"), summary(run("wrong")))
