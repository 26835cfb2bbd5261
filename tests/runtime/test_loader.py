import copy
import ctypes
import mmap
import os
import pickle
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tvm

import nnkiln
from nnkiln.ir.symbolic import symbol
from nnkiln.runtime.description import MAGIC
from nnkiln.runtime.errors import ReturnCode
from nnkiln.runtime.memory import ADDRESSES

from .programs import (
    SCALE,
    assert_layer,
    copy_step,
    given,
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


class LazilyNegated(ForeignTensor):
    def __init__(self, array):
        super().__init__(-array)
        self.resolve_neg = lambda: ForeignTensor(array)


class OldForeignTensor:
    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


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
        OldForeignTensor,
        LazilyNegated,
        lambda array: array.__dlpack__(),
        lambda array: np.asfortranarray(array).__dlpack__(max_version=(1, 0)),
    ],
    ids=[
        *("fortran", "strided", "reversed", "swapped", "read-only", "unaligned", "buffer"),
        *("dlpack", "old dlpack", "negated", "capsule", "versioned capsule"),
    ],
)
def test_any_memory_layout_works(net, disguise):
    inputs = layer_inputs(5)
    net.run(layer_inputs(5, seed=1))
    assert_layer(net.run([disguise(array) for array in inputs]), inputs)


def test_a_bfloat16_dlpack_tensor_works_and_a_used_capsule_is_refused(build):
    x, y = given("x", (3,), "bfloat16"), result("y", (3,), "bfloat16")
    net = nnkiln.load(build(program([x], [y], [copy_step(x, y)])))
    values = np.array([1.5, -2, 3e38], ml_dtypes.bfloat16)
    tensor = tvm.runtime.tensor(values)
    capsule = tensor.__dlpack__()
    for form in (tensor, capsule, tensor):
        np.testing.assert_array_equal(net.run([form])[0], values, strict=True)
    with pytest.raises(nnkiln.Error, match=r'input "x" .* used already'):
        net.run([capsule])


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


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_a_network_says_why_it_cannot_be_pickled(net, duplicate):
    with pytest.raises(nnkiln.Error, match="load its library again"):
        duplicate(net)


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
        (lambda data: b"", "not an ELF shared library"),
        (lambda data: data[:30], "cut short"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data.replace(MAGIC + b"\1", MAGIC + b"\2"), "ABI version 2.*upgrade"),
        (lambda data: data.replace(b'"inputs"', b'"inpats"'), "damaged"),
        (lambda data: data.replace(b'"format":1', b'"format":4'), "format version 4.*upgrade"),
        (lambda data: data.replace(b'"rows",4]', b'"rows",[]'), "damaged"),
        (lambda data: data.replace(b"nnkiln_get_model", b"nnkiln_got_model"), "checksum"),
        (lambda data: data[:-3000] + bytes(3000), "did not compile"),
        (lambda data: data[:18] + b"\xf3\0" + data[20:], f"riscv64, but .* {os.uname().machine}"),
        (lambda data: Path(np._core._multiarray_umath.__file__).read_bytes(), "did not compile"),
    ],
)
def test_bad_files_are_refused_before_dlopen(layer_library, tmp_path, damage, message, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda path: pytest.fail(f"{path} was loaded"))
    path = tmp_path / "bad.so"
    path.write_bytes(damage(layer_library.read_bytes()))
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.load(path)


def test_bad_arguments_of_load(layer_library, tmp_path):
    os.mkfifo(tmp_path / "pipe.so")
    for path in (tmp_path / "absent.so", tmp_path, tmp_path / "pipe.so", "zero\0.so"):
        with pytest.raises(nnkiln.Error, match="cannot read") as caught:
            nnkiln.load(path)
        assert caught.value.code == ReturnCode.INVALID_PATH
    with pytest.raises(nnkiln.Error, match="threads is 0"):
        nnkiln.load(layer_library, threads=0)
    with pytest.raises(nnkiln.Error, match="is a bytes; give its path"):
        nnkiln.load(layer_library.read_bytes())


def test_a_stripped_or_extended_library_loads_from_any_path(layer_library, tmp_path):
    stripped, extended = tmp_path / "$ORIGIN" / "${LIB}.so", tmp_path / "signed.so"
    stripped.parent.mkdir()
    subprocess.run(["strip", "-o", stripped, layer_library], check=True)
    extended.write_bytes(layer_library.read_bytes() + b"a signature")
    for path in (stripped, extended):
        assert_layer(nnkiln.load(path).run([X, X]), [X, X])


def test_outputs_that_cannot_be_made_are_errors(build):
    a, b = symbol("a"), symbol("b")
    net = nnkiln.load(build(program([given("x", (0, a, b))], [result("y", (b, a, a))], [])))
    for shape, message in [
        ((0, 2**25, 1), "cannot allocate"),
        ((0, 2**40, 0), "too large|overflows"),
    ]:
        with pytest.raises(nnkiln.Error, match=message):
            net.run([np.empty(shape, "f")])
        assert net.run([np.empty((0, 2, 0), "f")])[0].shape == (0, 2, 2)
