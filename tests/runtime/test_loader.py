import ctypes
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.runtime.arrays import ADDRESSES
from nnkiln.runtime.cores import cgroup_quotas
from nnkiln.runtime.description import MAGIC
from nnkiln.runtime.errors import ReturnCode

from .programs import (
    SCALE,
    assert_layer,
    copy_step,
    given,
    layer,
    layer_inputs,
    program,
    result,
    scaling,
    weight,
)


@pytest.fixture
def net(layer_library):
    with nnkiln.load(layer_library, threads=2) as network:
        yield network


def test_inputs_and_outputs_are_described(net):
    assert [(t.name, t.dtype, t.shape) for t in (*net.inputs, *net.outputs)] == [
        (name, np.float32, ("rows", 4)) for name in ("x", "bias", "total", "squashed")
    ]


def test_shapes_change_and_earlier_results_stay(net):
    cases = [
        layer_inputs(rows, seed) for seed, rows in enumerate([3, 3, 0, 1, 90_000, 3, 500, 500])
    ]
    by_order = [net.run(inputs) for inputs in cases]
    by_name = [net.run({"bias": bias, "x": x}) for x, bias in cases]
    for outputs, inputs in zip(by_order + by_name, cases * 2, strict=True):
        assert_layer(outputs, inputs)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


class ForeignTensor:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(">f4"),
        lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
        unaligned,
        memoryview,
        ForeignTensor,
    ],
    ids=["fortran", "strided", "reversed", "swapped", "read-only", "unaligned", "buffer", "dlpack"],
)
def test_any_memory_layout_works(net, disguise):
    inputs = layer_inputs(5)
    net.run(layer_inputs(5, seed=1))
    assert_layer(net.run([disguise(array) for array in inputs]), inputs)


X = np.ones((3, 4), np.float32)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, r'input "bias" is missing; .* "bias" \(float32 \[rows, 4\]\)'),
        ({"x": X, "b": X}, 'input "bias" is missing; there is no input "b"'),
        ({"x": X, "bias": X, "z": X}, 'there is no input "z"'),
        ([X], "1 input was given"),
        (np.stack([X, X]), "of type ndarray, not a dict or a list"),
        ([X, X.astype(np.int32)], 'input "bias" has dtype int32, but the model takes float32'),
        ([X, [[1], [1, 2]]], 'input "bias" is not an array'),
        ([X[0], X], r'input "x" has shape \[4\], but the model takes \[rows, 4\]'),
        ([X, X.T.copy()], r'input "bias" has shape \[4, 3\], but the model takes \[rows, 4\]'),
        ([X, X[:2]], r'"bias" has shape \[2, 4\], so rows is 2, but it is 3 in input "x"'),
        ([np.zeros((100_001, 4), np.float32), X], "with rows from 0 to 100000"),
    ],
)
def test_bad_inputs_are_named_and_leave_the_network_working(net, inputs, message):
    net.run([X, X])
    with pytest.raises(nnkiln.Error, match=message) as caught:
        net.run(inputs)
    assert caught.value.code == ReturnCode.INVALID_PARAMETER
    assert_layer(net.run([X, X]), [X, X])


def before_guard_page(array):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    guard = np.frombuffer(memory, np.uint8).ctypes.data + mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), mmap.PAGESIZE, 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, mmap.PAGESIZE - array.nbytes)
    copy[...] = array
    return copy


def test_results_go_into_the_callers_arrays(net):
    inputs = [before_guard_page(array) for array in layer_inputs(3)]
    total, squashed = before_guard_page(X), before_guard_page(X)
    returned = net.run(inputs, outputs={"squashed": squashed, "total": total})
    assert returned[0] is total and returned[1] is squashed
    assert_layer([total, squashed], inputs)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda first: np.ones((2, 4), np.float32), r"is float32 \[2, 4\], but .* \[3, 4\]"),
        (lambda first: np.ones((3, 4)), "is float64"),
        (lambda first: np.asfortranarray(X), "is strided"),
        (lambda first: np.broadcast_to(X, X.shape), "is read-only"),
        (lambda first: first, 'overlaps output "total"'),
        (lambda first: X, 'overlaps input "x"'),  # so a dense input was not copied
    ],
)
def test_unusable_output_arrays_are_refused(net, second, message):
    first = X.copy()
    with pytest.raises(nnkiln.Error, match=f'"squashed" {message}'):
        net.run([X, X], outputs=[first, second(first)])


def test_large_outputs_start_on_a_cache_line(net):
    outputs = [array for rows in range(300, 310) for array in net.run(layer_inputs(rows))]
    assert {array.ctypes.data % 64 for array in outputs} == {0}


def test_the_quick_way_to_an_arrays_address_agrees_with_numpy():
    for array in (X, X[1:], unaligned(X), np.array(1), np.empty(0)):
        assert ADDRESSES[id(array) >> 3] == array.ctypes.data


def test_scalars_and_models_without_inputs(build):
    x, y = given("x", (), "int64"), result("y", (), "int64")
    [copied] = nnkiln.load(build(program([x], [y], [copy_step(x, y)]))).run([7])
    np.testing.assert_array_equal(copied, np.array(7), strict=True)
    constant = nnkiln.load(build(program([], [y], [copy_step(weight(np.array(9)), y)])))
    assert constant.run({}) == constant.run([]) == [9]


def test_profile_gives_each_step_an_interval(net):
    times = [moment for interval in net.profile(layer_inputs(1000)) for moment in interval]
    assert len(times) == 6 and times == sorted(times) and 0 <= times[0] < times[-1]


def test_run_after_close_is_an_error(layer_library):
    with nnkiln.load(layer_library) as net:
        net.run([X, X])
    net.close()
    with pytest.raises(nnkiln.Error, match="closed") as caught:
        net.run([X, X])
    assert caught.value.code == ReturnCode.OPERATION_FORBIDDEN


def test_a_recompiled_path_loads_anew_beside_the_old_library(build):
    nets = [nnkiln.load(build(scaling(SCALE * factor))) for factor in (1, 2, 3)]
    for factor, net in enumerate(nets, 1):
        np.testing.assert_array_equal(net.run([X])[0], X * SCALE * factor)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a 64-bit ELF"),
        (lambda data: data[:30], "cut short"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data.replace(MAGIC + b"\1", MAGIC + b"\2"), "ABI version 2.*upgrade"),
        (lambda data: data.replace(b'"inputs"', b'"inpats"'), "damaged"),
        (lambda data: data[:18] + b"\xf3\0" + data[20:], f"riscv64, but .* {os.uname().machine}"),
        (lambda data: Path(np._core._multiarray_umath.__file__).read_bytes(), "did not compile"),
    ],
)
def test_bad_files_are_refused(layer_library, tmp_path, damage, message):
    path = tmp_path / "bad.so"
    path.write_bytes(damage(layer_library.read_bytes()))
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.load(path)


def test_bad_arguments_of_load(layer_library, tmp_path):
    for path in (tmp_path / "absent.so", tmp_path):
        with pytest.raises(nnkiln.Error, match="cannot read") as caught:
            nnkiln.load(path)
        assert caught.value.code == ReturnCode.INVALID_PATH
    with pytest.raises(nnkiln.Error, match="threads is 0"):
        nnkiln.load(layer_library, threads=0)


def test_loading_imports_no_compiler_and_closing_frees_everything(build):
    script = """if True:
        import os, sys, time, numpy as np, nnkiln
        def held():
            threads = len(os.listdir("/proc/self/task"))
            mapped = sys.argv[1] in open("/proc/self/maps").read()
            return threads, len(os.listdir("/proc/self/fd")), mapped
        before = held()
        for _ in range(20):
            with nnkiln.load(sys.argv[1], threads=3) as net:
                net.run([np.ones((8, 4), "f")] * 2)
                assert held()[0] >= before[0] + 2 and held()[2]
        while held()[0] != before[0]:  # a joined thread stays listed for a moment
            time.sleep(0.001)
        assert held() == before
        assert not {"tvm", "onnx", "nnkiln.compiler"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script, build(layer(8))], check=True, timeout=60)


def test_cgroup_quotas_of_both_versions(tmp_path):
    files = {
        "cpu.max": "max 100000",
        "pod/cpu.max": "350000 100000",
        "pod/app/cpu.max": "50000 100000",
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "cpu/job/cpu.cfs_quota_us": "200000",
        "cpu/job/cpu.cfs_period_us": "100000",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(cgroup_quotas("0::/pod/app\n", tmp_path)) == [1, 3]
    assert list(cgroup_quotas("5:cpuset:/pod\n4:cpu,cpuacct:/job\n", tmp_path)) == [2]
    assert list(cgroup_quotas("0::/\n", tmp_path)) == []
