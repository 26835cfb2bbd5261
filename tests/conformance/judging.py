"""Gives each case one of the `VERDICTS`."""

import multiprocessing
import re
import signal
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait

import numpy as np
from onnx import defs
from onnx.backend.test import BackendTest

from nnkiln import onnx_backend
from nnkiln.compiler.codegen import kernels
from nnkiln.runtime.errors import Error, InternalError

VERDICTS = ("pass", "unmatchable", "refused", "wrong", "crash")
_AXES = ("axes", "axis")
# Here an input picks between the branches of an If, whose results differ in rank.
_RANKS_BY_BRANCH = {"test_affine_grid_3d_align_corners_expanded": {"size"}}
_SECONDS_A_CASE = 120


@dataclass(frozen=True)
class Outcome:
    verdict: str
    detail: str = ""
    seconds: float = 0


def judge(case):
    start = time.perf_counter()
    try:
        prepared = onnx_backend.prepare(case.model, threads=2)
        results = [prepared.run(inputs) for inputs, _ in case.data_sets]
        decisive = set(prepared.decisive_inputs) - _RANKS_BY_BRANCH.get(case.name, set())
        assert decisive <= _axis_inputs(case.model.graph), f"compiled for each value of {decisive}"
        verdict, detail = _compare(case, results)
    except Exception as error:
        is_clear = isinstance(error, Error) and not isinstance(error, InternalError)
        verdict, detail = ("refused", str(error)) if is_clear else ("crash", traceback.format_exc())
    return Outcome(verdict, detail, time.perf_counter() - start)


def _axis_inputs(graph):
    """Return the values that feed an operand which its schema calls "axes" or "axis"."""
    found = set()
    for node in reversed(graph.node):
        if found & set(node.output):
            found.update(node.input)
        elif defs.has(node.op_type):
            formals = defs.get_schema(node.op_type).inputs
            found.update(x for x, f in zip(node.input, formals, strict=False) if f.name in _AXES)
    return found


def _compare(case, results):
    stand_in = next(
        (f for pattern, f in _UNMATCHABLE.items() if re.match(pattern, case.name)), None
    )
    try:
        for (inputs, expected), ours in zip(case.data_sets, results, strict=True):
            if stand_in:
                expected = [stand_in(inputs[0], ours[0]).astype(expected[0].dtype)]
            BackendTest.assert_similar_outputs(expected, ours, case.rtol, case.atol)
    except AssertionError as error:
        return "wrong", str(error).strip()
    return ("unmatchable", stand_in.__doc__) if stand_in else ("pass", "")


def _any_draw(chances, ours):
    """The case expects one particular draw of NumPy's generator."""
    return np.broadcast_to(ours != 0, chances.shape)


def _exact_inverse(x, ours):
    """The case expects NumPy's float32 rounding error of 2e-7 where the answer is 0."""
    result = np.fft.ifft(x.astype(np.float64) @ [1, 1j], axis=1)
    return np.stack([result.real, result.imag], -1)


# These never count as passes. Each is held to what a right answer must satisfy instead.
_UNMATCHABLE = {"test_bernoulli": _any_draw, "test_dft_inverse(_opset19)?$": _exact_inverse}


def judge_apart(cases, jobs=1):
    """Yield each case with its outcome. One that kills or hangs its process is a crash."""
    waiting, busy = list(reversed(range(len(cases)))), {}

    def assign(pipe, process):
        if waiting:
            busy[pipe] = process, waiting[-1]
            pipe.send(waiting.pop())
        else:
            pipe.send(None)
            process.join()

    for _ in range(jobs):
        assign(*_start(cases))
    while busy:
        for pipe in wait(list(busy)):
            process, index = busy.pop(pipe)
            try:
                outcome = pipe.recv()
            except (EOFError, ConnectionError):
                process.join()
                outcome = Outcome("crash", f"the process ended with status {process.exitcode}")
                pipe, process = _start(cases)
            assign(pipe, process)
            yield cases[index], outcome


def _start(cases):
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    process = context.Process(target=_serve, args=(cases, ours, theirs), daemon=True)
    process.start()
    theirs.close()
    return ours, process


class _InProcess:
    """Stands in for `Workers`, whose fork for each case would take a quarter of the run's time.

    The process that judges a case is already one that may crash.
    """

    def __init__(self, function, count):
        self._function = function

    def each(self, requests):
        return ((request, self._function(request)) for request in requests)

    def close(self):
        pass


def _serve(cases, parent_end, pipe):
    parent_end.close()
    kernels.Workers = _InProcess
    with suppress(EOFError, ConnectionError):  # the parent was stopped
        while (index := pipe.recv()) is not None:
            signal.alarm(_SECONDS_A_CASE)
            outcome = judge(cases[index])
            signal.alarm(0)
            pipe.send(outcome)
