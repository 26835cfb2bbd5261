"""Sorts cases into pass, refused, wrong and crash."""

import multiprocessing
import signal
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait

from onnx.backend.test import BackendTest

from nnkiln import onnx_backend
from nnkiln.runtime.errors import Error, InternalError

VERDICTS = ("pass", "refused", "wrong", "crash")
_SECONDS_A_CASE = 120


@dataclass(frozen=True)
class Outcome:
    verdict: str
    detail: str = ""
    decisive_inputs: tuple = ()  # those whose values the backend compiled for
    seconds: float = 0


def judge(case):
    start, decisive = time.perf_counter(), ()
    try:
        prepared = onnx_backend.prepare(case.model, threads=2)
        results = [prepared.run(inputs) for inputs, _ in case.data_sets]
        decisive = prepared.decisive_inputs
        verdict, detail = _compare(case, results)
    except Exception as error:
        is_clear = isinstance(error, Error) and not isinstance(error, InternalError)
        verdict, detail = ("refused", str(error)) if is_clear else ("crash", traceback.format_exc())
    return Outcome(verdict, detail, decisive, time.perf_counter() - start)


def _compare(case, results):
    try:
        for (_, expected), ours in zip(case.data_sets, results, strict=True):
            BackendTest.assert_similar_outputs(expected, ours, case.rtol, case.atol)
    except AssertionError as error:
        return "wrong", str(error).strip()
    return "pass", ""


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


def _serve(cases, parent_end, pipe):
    parent_end.close()
    while (index := pipe.recv()) is not None:
        signal.alarm(_SECONDS_A_CASE)
        outcome = judge(cases[index])
        signal.alarm(0)
        pipe.send(outcome)
