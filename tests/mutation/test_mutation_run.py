"""A short run of what `make test-mutation` does at length, and the runner's own verdicts."""

import os
import signal
from collections import Counter

import pytest

import nnkiln
from nnkiln.runtime.errors import InternalError

from .campaign import Campaign
from .capped import MEMORY_BYTES, outcomes

# Generating every module's node cases would take longer than the run.
MODULES = "concat conv gather gemm if_ lrn lstm pad reshape scan slice split tile topk"
CASES = {"onnx": 120, "tflite": 80, "mindspore": 80, "library": 60, "records": 10, "cache": 20}


@pytest.mark.parametrize("reader", CASES)
def test_a_mutant_is_accepted_or_refused(reader, tmp_path):
    campaign = Campaign(tmp_path, 0, [reader], whole=0.02, modules=MODULES.split())
    results = list(campaign.run(range(CASES[reader])))
    assert not [f"case {n}: {x.kind}\n{x.detail}" for n, x in results if x.verdict == "finding"]
    verdicts = Counter(outcome.verdict for _, outcome in results)
    assert verdicts["accepted"] and (verdicts["refused"] or reader == "records")


def test_the_runner_sees_each_kind_of_fault():
    def fail(error):
        raise error

    def spin():
        while True:
            pass

    faults = {
        "": lambda: fail(nnkiln.Error("refused")),
        "InternalError": lambda: fail(InternalError("ours")),
        "MemoryError": lambda: bytes(2 * MEMORY_BYTES),
        "SIGSEGV": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        "_OutOfTime": spin,
        "SIGXCPU": lambda: all(range(1, 2**62)),
    }
    results = outcomes(lambda kind: faults[kind](), faults, cpu_seconds=0.1)
    assert [outcome.kind.split(" ")[0] for _, outcome in results] == list(faults)
