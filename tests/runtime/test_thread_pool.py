import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.compiler.program.program import Step
from nnkiln.runtime.errors import ReturnCode

from .programs import (
    COSTLY,
    ROWS,
    assert_layer,
    given,
    layer_inputs,
    program,
    result,
    scaling,
)


def counting(cycles):
    outputs = [result(name, (ROWS,), "int64") for name in ("calls", "range lengths")]
    steps = [Step("count_calls", tuple(outputs), ROWS, cycles)]
    return program([given("x", (ROWS, 0))], outputs, steps)


def count(net, tasks):
    return net.run([np.empty((tasks, 0), np.float32)], outputs=list(np.zeros((2, tasks), np.int64)))


@pytest.fixture
def meeting(build):
    arrived = result("arrived", (), "int64")
    return build(program([], [arrived], [Step("meet", (arrived,), 2, COSTLY)]), "meeting.so")


def meet(net):
    return net.run([], outputs=[np.array(0)])[0]


@pytest.mark.parametrize("cycles", [COSTLY, ROWS * 700])
def test_each_task_runs_once_with_teams_of_any_size(build, cycles):
    path = build(counting(cycles))
    nets = [nnkiln.load(path, threads) for threads in (2, 7, 3)]
    for tasks in [*range(70), 1009, 100_003]:
        for net in nets:
            assert (count(net, tasks)[0] == 1).all()


def test_cheap_steps_and_single_threads_make_one_call(build):
    path = build(counting(ROWS * 100))
    assert (count(nnkiln.load(path, 4), 50)[1] == 50).all()
    assert (count(nnkiln.load(path, 1), 5000)[1] == 5000).all()
    assert (count(nnkiln.load(path, 2), 5000)[1] < 2500).all()


def thread_states():
    tasks = Path("/proc/self/task").iterdir()
    return [(task / "stat").read_text().rpartition(") ")[2][0] for task in tasks]


def test_workers_sleep_when_idle_and_wake_for_work(meeting):
    with nnkiln.load(meeting, 2) as net:
        for _ in range(3):
            assert meet(net) == 2
            assert any(time.sleep(0.005) or thread_states().count("R") == 1 for _ in range(2000))


def test_models_share_one_pool_that_outlives_the_first(build, meeting):
    first, second = nnkiln.load(build(scaling()), 2), nnkiln.load(meeting, 2)
    first.run([np.ones((9, 4), np.float32)])
    threads = len(thread_states())
    first.close()
    assert meet(second) == 2
    assert len(thread_states()) <= threads


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_child_of_a_fork_runs_on_threads_of_its_own(meeting):
    with nnkiln.load(meeting, 2) as net:
        meet(net)
        if (child := os.fork()) == 0:
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                arrived = meet(net)
                net.close()
                os._exit(int(arrived))
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
        assert meet(net) == 2


def test_concurrent_callers_get_right_answers_until_close(layer_library):
    net = nnkiln.load(layer_library, 2)

    def call(seed):
        for iteration in range(10**6):
            inputs = layer_inputs(1 + (seed * 131 + iteration // 2 * 37) % 900, seed + iteration)
            try:
                assert_layer(net.run(inputs), inputs)
            except nnkiln.Error as error:
                return error.code
            if iteration == 40:
                net.close()
        return None

    with ThreadPoolExecutor(8) as callers:
        assert set(callers.map(call, range(8))) == {ReturnCode.OPERATION_FORBIDDEN}
