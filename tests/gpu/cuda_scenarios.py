"""Uses of the CUDA launcher on the mock driver: `python cuda_scenarios.py NAME LIBRARY`.

Each has a process of its own, since a driver is opened for good. The library computes
`x * SCALE + bias`, and fails if `bias` has a negative element.
"""

import ctypes
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import nnkiln
from nnkiln.runtime.errors import InternalError, ReturnCode

SCALE = np.array([0.5, -1, 2, 3], np.float32)
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def calls(name):
    return mock.mock_calls(name.encode())


def inputs(rows):
    return list(np.random.default_rng(rows).random((2, rows, 4), np.float32))


def check(net, rows):
    x, bias = inputs(rows)
    np.testing.assert_array_equal(net.run([x, bias])[0], x * SCALE + bias)
    assert mock.mock_depth() == 0


def refusal(code, action, *words):
    try:
        action()
    except InternalError:
        raise
    except nnkiln.Error as error:
        assert error.code == code and all(word in str(error) for word in words), (error.code, error)
    else:
        raise AssertionError("it succeeded")


@scenario
def fixed_shapes_have_a_graph_from_the_start(path):
    net = nnkiln.load(path)
    for _ in range(3):
        check(net, 6)
    names = ["cuLaunchKernel", "cuGraphCreate", "cuGraphLaunch"]
    assert list(map(calls, names)) == [0, 1, 3]


@scenario
def a_shape_that_repeats_gets_one_graph(path):
    net = nnkiln.load(path)
    check(net, 9)
    assert (calls("cuLaunchKernel"), calls("cuGraphLaunch")) == (3, 0)
    for rows in (3, 9, 3, 9, 3):
        check(net, rows)
    assert calls("cuLaunchKernel") == 6
    assert (calls("cuGraphInstantiateWithFlags"), calls("cuGraphLaunch")) == (2, 4)


@scenario
def a_run_is_one_round_trip(path):
    net = nnkiln.load(path)
    names = ["cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuStreamSynchronize"]
    before = list(map(calls, names))
    check(net, 5)
    assert list(map(calls, names)) == [count + 1 for count in before]
    assert calls("unpinned uploads") == 1  # the weights


@scenario
def graphs_do_not_outlive_their_memory(path):
    net = nnkiln.load(path)
    for rows in (2, 2, 5000, 2, 2, 5000):
        check(net, rows)
    for rows in range(1, 300):
        check(net, rows)
        check(net, rows)
    assert calls("cuGraphInstantiateWithFlags") - calls("cuGraphExecDestroy") == 128


@scenario
def graphs_can_be_turned_off(path):
    os.environ["NNKILN_CUDA_GRAPHS"] = "0"
    net = nnkiln.load(path)
    for _ in range(3):
        check(net, 4)
    assert len(net.profile(inputs(4))) == len(net.description.steps)
    assert calls("cuGraphCreate") == 0


@scenario
def steps_are_timed_by_the_device(path):
    net = nnkiln.load(path)
    for _ in range(2):
        spans = zip(net.description.steps, net.profile(inputs(4)), strict=True)
        lengths = [end - start for step, (start, end) in spans if step.place == "device"]
        np.testing.assert_allclose(lengths, [1000] * 3, atol=1)


@scenario
def a_guard_fails_only_its_own_run(path):
    net = nnkiln.load(path)
    x, bias = inputs(4)
    bias[2, 1] = -7
    for _ in range(3):
        refusal(ReturnCode.FAILED, lambda: net.run([x, bias]), "a bias is -7")
        check(net, 4)


@scenario
def threads_share_the_weights(path):
    nets = [nnkiln.load(path), nnkiln.load(path)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: check(nets[i % 2], i % 7 + 1), range(200)))
    assert (calls("unpinned uploads"), calls("cuModuleLoadData")) == (1, 2)


@scenario
def the_callers_context_stays_current(path):
    theirs, current = ctypes.c_void_p(8), ctypes.c_void_p()
    mock.cuCtxPushCurrent_v2(theirs)
    with nnkiln.load(path) as net:
        net.run(inputs(3))
    mock.cuCtxPopCurrent_v2(ctypes.byref(current))
    assert (current.value, mock.mock_depth()) == (8, 0)


@scenario
def each_gpu_gets_its_own_code(path):
    os.environ["MOCK_DEVICES"] = "75 80 89 90"
    mock.mock_loaded.restype = ctypes.c_char_p
    refusal(ReturnCode.UNSUPPORTED, lambda: nnkiln.load(path), "GPU 0", "7.5", "8.0 or later")
    for device, code in ((1, b"sm_80"), (2, b"sm_80"), (3, b"sm_90")):
        assert nnkiln.load(path, device=device).device_name == f"Mock GPU {device}"
        assert mock.mock_loaded().startswith(code)
    os.environ.update(MOCK_DEVICES="75 120", NNKILN_DEVICE="1")
    check(nnkiln.load(path), 3)
    assert mock.mock_loaded().startswith(b"ptx")


@scenario
def ptx_stands_in_for_code_that_a_gpu_cannot_run(path):
    os.environ["MOCK_DEVICES"] = "87 89"  # a Jetson Orin, and one whose driver refuses the cubin
    mock.mock_loaded.restype = ctypes.c_char_p
    check(nnkiln.load(path), 3)
    assert mock.mock_loaded().startswith(b"ptx") and calls("cuModuleLoadData") == 2
    os.environ["MOCK_NO_BINARY"] = "1"
    check(nnkiln.load(path, device=1), 3)
    assert mock.mock_loaded().startswith(b"ptx") and calls("cuModuleLoadData") == 6


@scenario
def a_missing_device_is_named(path):
    unavailable = ReturnCode.UNAVAILABLE_DEVICE
    refusal(unavailable, lambda: nnkiln.load(path, device=1), "no device 1", "has 1")
    os.environ["NNKILN_DEVICE"] = "first"
    refusal(ReturnCode.INVALID_PARAMETER, lambda: nnkiln.load(path), 'NNKILN_DEVICE is "first"')
    os.environ["MOCK_DEVICES"] = ""
    refusal(unavailable, lambda: nnkiln.load(path), "CUDA_ERROR_NO_DEVICE")


@scenario
def exhausted_memory_is_survived(path):
    limit = ctypes.c_size_t.in_dll(mock, "mock_memory")
    limit.value = 100
    refusal(ReturnCode.MEMORY_ERROR, lambda: nnkiln.load(path), "out of memory", "the weights")
    limit.value = 1 << 20
    net = nnkiln.load(path)
    check(net, 12_000)
    check(net, 15_000)  # which fits only without spare room
    refusal(ReturnCode.MEMORY_ERROR, lambda: check(net, 50_000), "a run needs", "[50000, 4]")
    check(net, 15_000)


@scenario
def any_call_may_fail(path):
    def life():
        with nnkiln.load(path) as net:
            for rows in (2, 2, 2, 900):
                check(net, rows)
            net.profile(inputs(2))

    for position in range(1, 1000):
        mock.mock_fail(position, 999)
        try:
            life()
        except nnkiln.Error as error:
            assert "CUDA could not" in str(error) and "999" in str(error), error
        gc.collect()
        assert (mock.mock_alive(), mock.mock_depth()) == (0, 0), position
        if mock.mock_fail(0, 0):
            break
    assert 50 < position < 999


@scenario
def a_forked_child_is_refused(path):
    net = nnkiln.load(path)
    check(net, 3)
    if not (child := os.fork()):
        forbidden, syncs = ReturnCode.OPERATION_FORBIDDEN, calls("cuStreamSynchronize")
        refusal(forbidden, lambda: check(net, 3), "forked")
        refusal(forbidden, lambda: nnkiln.load(path), "forked")
        net.close()
        os._exit(calls("cuStreamSynchronize") != syncs or calls("cuMemFree_v2") > 0)
    assert os.waitpid(child, 0)[1] == 0
    check(net, 3)


@scenario
def nnrt_lists_the_gpus_that_can_be_used(path):
    from nnkiln import nnrt

    os.environ["MOCK_DEVICES"] = "75 90"
    (gpu,) = [device for device in nnrt.devices() if device.target == "cuda"]
    assert (gpu.name, gpu.type, calls("cuInit")) == ("cuda:1 Mock GPU 1", nnrt.DeviceType.GPU, 0)
    net = nnrt.Compilation.from_library(path, device=gpu.id).load()
    assert net.device_name == "Mock GPU 1"
    check(net, 3)


if __name__ == "__main__":
    os.environ["MOCK_DEVICES"] = "90"
    mock = ctypes.CDLL("libcuda.so.1")
    gc.freeze()
    SCENARIOS[sys.argv[1]](sys.argv[2])
    gc.collect()
    assert mock.mock_alive() == 0
