"""Devices, compilations, their caches, and executors."""

import functools
import hashlib
import multiprocessing
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnkiln
from nnkiln import nnrt
from nnkiln.nnrt import Compilation, Executor, Op, ReturnCode

FILE = "model.nnkiln-cache"
X = np.float32([[1, 2, 3], [4, 5, 6]])
WAIT = 120  # seconds, so that a fault fails a test and does not hang it


def power(exponent, rows=-1, finish=True):
    m = nnrt.Model()
    x = m.add_tensor("float32", [rows, 3], name="x", ranges={0: (1, 8)} if rows == -1 else None)
    y = m.add_tensor("float32", [rows, 3], name="y")
    m.add_operation(Op.POW, [], [x, m.add_tensor("float32", data=exponent)], [y])
    m.specify_inputs_and_outputs([x], [y])
    if finish:
        m.finish()
    return m


@functools.cache
def squaring():
    return Compilation(power(2)).build()


def stored(version, device=1, format=1, library=None):
    """Return a cache of the squaring model, laid out as docs/nnrt.md says."""
    library = library or squaring().to_bytes()[64:]
    header = b"NNKCACHE" + struct.pack("<IIQQ", format, version, device, len(library))
    return header + hashlib.sha256(header + library).digest() + library


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def assert_power(compilation, exponent):
    np.testing.assert_allclose(Executor(compilation).run_sync([X])[0], X**exponent, rtol=1e-6)


def refusal(call, *args, **kwargs):
    with pytest.raises(nnkiln.Error) as caught:
        call(*args, **kwargs)
    return caught.value


def test_devices_and_available_operations():
    cpu = nnrt.devices()[0]
    assert (cpu.name, cpu.type) == ("cpu", nnrt.DeviceType.CPU)
    assert [power(2).available_operations(given) for given in (0, cpu, cpu.id)] == [[True]] * 3
    assert refusal(power(2).available_operations, 99).code == ReturnCode.FAILED
    unfinished = power(2, finish=False)
    assert refusal(unfinished.available_operations).code == ReturnCode.OPERATION_FORBIDDEN


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"device": 99}, ReturnCode.FAILED),
        ({"device": "cpu"}, ReturnCode.INVALID_PARAMETER),
        ({"cache_dir": "no/such/directory"}, ReturnCode.INVALID_PATH),
        ({"cache_dir": ""}, ReturnCode.INVALID_PATH),
        ({"cache_dir": __file__}, ReturnCode.INVALID_PATH),
        ({"cache_dir": 3}, ReturnCode.INVALID_PARAMETER),
        ({"cache_version": -1}, ReturnCode.INVALID_PARAMETER),
        ({"cache_version": 2**32}, ReturnCode.INVALID_PARAMETER),
        ({"float16": "yes"}, ReturnCode.INVALID_PARAMETER),
        ({"performance_mode": 5}, ReturnCode.INVALID_PARAMETER),
        ({"priority": nnrt.PerformanceMode.LOW}, ReturnCode.INVALID_PARAMETER),
    ],
)
def test_a_bad_setting_surfaces_in_build(settings, code):
    error = refusal(Compilation(power(2), **settings).build)
    assert error.code == code
    assert next(iter(settings)) in str(error)


def test_hints_change_nothing_on_the_cpu():
    hints = {"performance_mode": nnrt.PerformanceMode.LOW, "priority": nnrt.Priority.HIGH}
    hinted = Compilation(power(2), float16=True, **hints).build()
    assert hinted.to_bytes() == squaring().to_bytes()


def test_steps_out_of_order(tmp_path):
    unbuilt = Compilation(power(2))
    for call in squaring().build, unbuilt.to_bytes, lambda: Executor(unbuilt):
        assert refusal(call).code == ReturnCode.OPERATION_FORBIDDEN
    (tmp_path / FILE).write_bytes(stored(0))
    for empty in Compilation(), Compilation(power(2, finish=False), cache_dir=tmp_path):
        assert refusal(empty.build).code == ReturnCode.INVALID_PARAMETER


def test_an_empty_directory_is_filled_in_the_documented_format(tmp_path):
    assert refusal(Compilation(cache_dir=tmp_path).build).code == ReturnCode.INVALID_PARAMETER
    compilation = Compilation(power(2), cache_dir=tmp_path, cache_version=7).build()
    assert not compilation.from_cache
    assert [path.name for path in tmp_path.iterdir()] == [FILE]
    assert (tmp_path / FILE).read_bytes() == stored(7) == compilation.to_bytes()


@pytest.mark.parametrize("model", [None, power(3)])
def test_the_same_version_is_loaded_without_compiling(model, tmp_path):
    (tmp_path / FILE).write_bytes(stored(7))
    compilation = Compilation(model, cache_dir=tmp_path, cache_version=7).build()
    (tmp_path / FILE).write_bytes(b"")
    assert compilation.from_cache
    assert_power(compilation, 2)


def test_an_older_version_is_overwritten(tmp_path):
    (tmp_path / FILE).write_bytes(stored(6))
    settings = {"cache_dir": tmp_path, "cache_version": 7}
    assert refusal(Compilation(**settings).build).code == ReturnCode.INVALID_PARAMETER
    assert_power(Compilation(power(3), **settings).build(), 3)
    assert_power(Compilation(**settings).build(), 3)


def test_a_newer_version_is_refused_and_kept(tmp_path):
    (tmp_path / FILE).write_bytes(stored(8))
    error = refusal(Compilation(power(3), cache_dir=tmp_path, cache_version=7).build)
    assert (error.code, "newer" in str(error)) == (ReturnCode.INVALID_PARAMETER, True)
    assert (tmp_path / FILE).read_bytes() == stored(8)


UNUSABLE = {
    "empty": lambda: b"",
    "cut": lambda: stored(7)[:-1],
    "version bit": lambda: flipped(stored(7), 13),
    "library bit": lambda: flipped(stored(7), 5000),
    "later format": lambda: stored(7, format=3),
    "other device": lambda: stored(8, device=2),
    "other ABI": lambda: stored(7, library=stored(7)[64:].replace(b"NNKILN\0\0\1", b"NNKILN\0\0c")),
}


@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_cache_needs_the_model(kind, tmp_path):
    data, settings = UNUSABLE[kind](), {"cache_dir": tmp_path, "cache_version": 7}
    (tmp_path / FILE).write_bytes(data)
    assert refusal(Compilation.from_bytes, data).code == ReturnCode.INVALID_FILE
    assert refusal(Compilation(**settings).build).code == ReturnCode.INVALID_FILE
    assert not Compilation(power(3), **settings).build().from_cache
    assert_power(Compilation(**settings).build(), 3)


def test_a_cache_that_cannot_be_saved(tmp_path):
    (tmp_path / FILE).mkdir()
    compilation = Compilation(power(2), cache_dir=tmp_path)
    assert refusal(compilation.build).code == ReturnCode.SAVE_CACHE_EXCEPTION
    assert not compilation.built
    assert [path.name for path in tmp_path.iterdir()] == [FILE]


def test_a_cache_and_bytes_run_without_tvm(tmp_path):
    (tmp_path / FILE).write_bytes(stored(0))
    program = """
import sys, numpy
from nnkiln.nnrt import Compilation, Executor
data = Compilation(cache_dir=".").build().to_bytes()
executor = Executor(Compilation.from_bytes(data))
print(executor.run_async([numpy.float32([[1, 2, 3]])]).result()[0].tolist(), "tvm" in sys.modules)
"""
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=WAIT)
    assert done.stdout == "[[1.0, 4.0, 9.0]] False\n", done.stderr


def test_a_precompiled_library(tmp_path):
    assert_power(Compilation.from_library(nnkiln.compile(power(3), tmp_path / "cube.so")), 3)
    assert refusal(Compilation.from_library, tmp_path / "no.so").code == ReturnCode.INVALID_PATH
    assert refusal(Compilation.from_library, tmp_path / "cube.h").code == ReturnCode.INVALID_FILE


def test_descriptions_and_shapes():
    executor = Executor(squaring())
    (x,), (y,) = executor.inputs, executor.outputs
    assert (x.name, x.data_type, x.shape, x.byte_size) == ("x", nnrt.DataType.FLOAT32, (-1, 3), 0)
    assert refusal(lambda: y.element_count).code == ReturnCode.DYNAMIC_SHAPE
    assert executor.output_shape(0) == (-1, 3)
    executor.run_sync({"x": X})
    assert executor.output_shape(0) == (2, 3)
    for call in executor.output_shape, executor.input_dim_range:
        assert {refusal(call, index).code for index in (1, -1)} == {ReturnCode.INVALID_PARAMETER}


@pytest.mark.parametrize("way", ["model", "builder"])
def test_ranges_are_reported_and_enforced(way):
    b = nnkiln.Builder()
    b.output(b.pow(b.input("x", "float32", ("rows", 3), ranges={"rows": (1, 8)}), 2.0))
    executor = Executor(squaring() if way == "model" else Compilation(b).build())
    assert executor.input_dim_range(0) == ((1, 3), (8, 3))
    for rows in 0, 9:
        error = refusal(executor.run_sync, [np.ones((rows, 3), "float32")])
        assert (error.code, "8" in str(error)) == (ReturnCode.INVALID_PARAMETER, True)
    for rows in 1, 8:
        assert executor.run_sync([np.ones((rows, 3), "float32")])[0].shape == (rows, 3)


@pytest.mark.parametrize("rows", [-1, 2])
def test_the_callers_buffers(rows):
    executor = Executor(Compilation(power(2, rows)).build())
    assert executor.outputs[0].byte_size == (24 if rows == 2 else 0)
    for bad in np.zeros(5, "float32"), np.zeros(6, "float64"), np.zeros(12, "float32")[::2], [0]:
        assert refusal(executor.run_sync, [X], [bad]).code == ReturnCode.INVALID_PARAMETER
        assert executor.output_shape(0) == (2, 3)
    for run in executor.run_sync, lambda *args: executor.run_async(*args).result(WAIT):
        buffer = np.zeros(8, "float32")
        (y,) = run([X], {"y": buffer})
        assert buffer.tolist() == [1, 4, 9, 16, 25, 36, 0, 0]
        assert y.shape == (2, 3) and np.shares_memory(y, buffer)


def test_threads_share_an_executor():
    executor = Executor(squaring())
    inputs = [np.full((1 + i % 8, 3), i, "float32") for i in range(64)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(inputs, pool.map(lambda x: executor.run_sync([x]), inputs), strict=True):
            np.testing.assert_array_equal(y, x * x)


def test_asynchronous_runs_call_back_in_order():
    calls = []
    with Executor(squaring()) as executor:
        futures = [
            executor.run_async([x], timeout_ms=1e9, on_done=lambda *a: calls.append(a), user_data=i)
            for i, x in enumerate([X, X[:0], X[:1]])
        ]
    assert futures[2].result(WAIT)[0].tolist() == [[1, 4, 9]]
    assert futures[1].exception().code == ReturnCode.INVALID_PARAMETER
    assert [(i, code) for i, code, _ in calls] == [(0, 0), (1, 2), (2, 0)]
    assert calls[0][2] is futures[0].result() and calls[1][2] is None
    assert executor.output_shape(0) == (1, 3)
    assert refusal(executor.run_sync, [X]).code == ReturnCode.OPERATION_FORBIDDEN


def test_a_run_that_waits_past_its_limit_times_out():
    executor, gate, calls = Executor(squaring()), threading.Event(), []
    executor.run_async([X], on_done=lambda *_: gate.wait(WAIT))
    buffer = np.zeros(6, "float32")
    late = executor.run_async([X], [buffer], timeout_ms=5, on_done=lambda *a: calls.append(a))
    assert late.exception(WAIT).code == ReturnCode.TIMEOUT
    gate.set()
    assert executor.run_async([X]).result(WAIT)[0].shape == (2, 3)
    assert calls == [(None, ReturnCode.TIMEOUT, None)]
    assert not buffer.any()


def test_a_forked_child_can_run_asynchronously():
    executor = Executor(squaring())
    executor.run_async([X]).result(WAIT)

    def child():
        assert executor.run_async([X]).result(WAIT)[0].tolist() == (X * X).tolist()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_a_failing_callback_is_logged(caplog):
    assert Executor(squaring()).run_async([X], on_done=lambda *_: 1 / 0).result(WAIT)
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    "arguments",
    [{"inputs": []}, {"inputs": [X.astype("int8")]}, {"timeout_ms": -1}, {"on_done": 3}],
)
def test_bad_arguments_are_refused_before_a_run_is_queued(arguments):
    error = refusal(Executor(squaring()).run_async, **{"inputs": [X], **arguments})
    assert error.code == ReturnCode.INVALID_PARAMETER
