"""Pools, reductions, norms and data movement, at lengths around a vector and a task."""

from dataclasses import replace

import numpy as np
import pytest

from core_cases import HOST, OTHER_CPUS, Cases, np_softmax, taps, window
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.convolution import average_pool, max_pool
from nnkiln.compiler.ops.guards import gather
from nnkiln.compiler.ops.movement import concat, pad, slice_axis, transpose
from nnkiln.compiler.ops.reduction import log_softmax, mean, reduce, softmax, standardize
from nnkiln.ir.graph import DTYPES
from nnkiln.schedules.emit.kernel import Kernel
from nnkiln.schedules.emit.memory import Memory
from nnkiln.schedules.emit.nests import cheapest_nest
from nnkiln.targets.portable import X86_64_V4

LENGTHS = [0, 1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 2047, 2048, 2049, 4100]
CPUS = {"host": HOST, **OTHER_CPUS}


def reduction(c, reducer, shape, axes, dtype="float32"):
    def oracle(x):
        if reducer in ("max", "min"):
            limits = np.iinfo(dtype) if x.dtype.kind != "f" else None
            ends = (limits.min, limits.max) if limits else (-np.inf, np.inf)
            return getattr(x, reducer)(axes, keepdims=True, initial=ends[reducer == "min"])
        if reducer in ("all", "any"):
            return getattr(x, reducer)(axes, keepdims=True)
        return (np.sum if reducer == "sum" else np.prod)(x, axes, x.dtype, keepdims=True)

    with c.case(f"{reducer} {dtype} {shape} {axes}"):
        x = c.input(*shape, dtype=dtype)
        c.expect(reduce(x, axes=axes, reducer=reducer), oracle, x)


def np_standardize(x, axes):
    count = np.prod([x.shape[axis] for axis in axes])
    centred = x - x.sum(axes, keepdims=True) / count
    return centred / np.sqrt((centred**2).sum(axes, keepdims=True) / count + 0.25)


def pools(c, image, shape):
    def total(x):
        return sum(elements for _, elements in taps(x, shape))

    with c.case(f"pools {image} {shape}"):
        x = c.input(*image)
        c.expect(
            max_pool(x, window=shape),
            lambda x: np.max([elements for _, elements in taps(x, shape, -np.inf)], 0),
            x,
        )
        c.expect(average_pool(x, window=shape), lambda x: total(x) / total(np.ones_like(x)), x)


@pytest.mark.parametrize("name", CPUS)
def test_rows_of_every_length(tmp_path, name):
    c = Cases(tmp_path / "m.so", CPUS[name])
    reduction(c, "sum", (3, "n"), (1,))
    reduction(c, "max", (3, "n"), (0,))
    reduction(c, "min", (2, "n"), (1,), "int8")
    with c.case("rows", "rows"):
        x = c.input(3, "n")
        c.expect(softmax(x, axis=1), np_softmax, x)
        c.expect(standardize(x, [1], 0.25), lambda x: np_standardize(x, (1,)), x)
    with c.case("movement"):
        x, y = c.input(3, "n"), c.input(3, 5)
        c.expect(concat(y, e.relu(x), y, axis=1), lambda x, y: np.hstack([y, x.clip(0), y]), x, y)
        c.expect(transpose(x, order=(1, 0)), np.transpose, x)
    with c.case("float16"):
        x = c.input("n", dtype="float16")
        c.expect(e.add(e.multiply(x, x), x), lambda x: x * x + x, x, tolerance=0, widen=False)
    pools(c, (1, 5, 4, 19), window((3, 3), 2, before=1))
    c.check(*({"n": n} for n in LENGTHS))


def test_static_reductions(tmp_path):
    c = Cases(tmp_path / "m.so")
    for reducer, shape, axes, dtype in [
        ("sum", (5, 33, 3), (0, 2), "float32"),
        ("sum", (2, 49, 40), (1,), "float16"),
        ("sum", (3, 0, 9), (1,), "float32"),
        ("max", (3, 0), (1,), "float32"),
        ("max", (0, 3), (1,), "float32"),
        ("sum", (7, 65), (0, 1), "int32"),
        ("product", (3, 9), (1,), "float64"),
        ("product", (3, 5), (1,), "int64"),
        ("min", (4, 35), (1,), "uint64"),
        ("max", (35, 4), (0,), "uint32"),
        ("max", (4, 35), (1,), "int64"),
        ("all", (40, 2), (1,), "bool"),
        ("any", (2, 131), (0,), "bool"),
    ]:
        reduction(c, reducer, shape, axes, dtype)
    with c.case("softmax"):
        x, long = c.input(2, 5, 11), c.input(1, 33000)
        c.expect(softmax(x, axis=1), lambda x: np_softmax(x, 1), x)
        c.expect(log_softmax(x, 0), lambda x: np.log(np_softmax(x, 0)), x)
        c.expect(log_softmax(long, 1), lambda x: np.log(np_softmax(x)), long)
        c.expect(standardize(x, [0, 2], 0.25), lambda x: np_standardize(x, (0, 2)), x)
    c.check()


def test_long_sums_keep_their_digits(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("means"):
        for shape in (1, 1 << 20), (1, 1 << 16, 8):
            x = c.input(*shape, make=lambda shape: 1 + c.rng.random(shape))
            c.expect(mean(x, [1]), lambda x: x.mean(1, keepdims=True), x, tolerance=2e-5)
    c.check()


def test_pools(tmp_path):
    c = Cases(tmp_path / "m.so")
    pools(c, (2, 7, 9, 1), window((2, 3), (2, 1), (1, 2), (1, 0), (0, 2)))
    pools(c, (1, 20, 3), window((4,), 3, before=2))
    pools(c, (1, "h", "w", 8), window((3, 3), 2, before=1))
    c.check(*({"h": 1 + i % 4, "w": 1 + i} for i in range(12)))


def test_movement_along_the_last_axis(tmp_path):
    c = Cases(tmp_path / "m.so")
    for mode in "constant", "reflect", "symmetric", "edge", "wrap":
        for length in 11, "n":
            with c.case(f"{mode} {length}"):
                x = c.input(2, length)
                padded = pad(x, before=(1, 3), after=(0, 2), mode=mode, value=0)
                c.expect(padded, lambda x, mode=mode: np.pad(x, [(1, 0), (3, 2)], mode), x)
    for dtype in {np.dtype(name).itemsize: name for name in reversed(DTYPES)}.values():
        with c.case(dtype):
            x, y = c.input(3, 1, dtype=dtype), c.input(3, "n", dtype=dtype)
            joined = concat(x, slice_axis(y, 1, -2, None, -2), y, axis=1)
            c.expect(joined, lambda x, y: np.hstack([x, y[:, -2::-2], y]), x, y)
    with c.case("gather"):
        x = c.input(2, "n")
        at = c.input(11, dtype="int32", make=lambda shape: c.rng.integers(-4, 4, shape))
        c.expect(concat(x, gather(x, at, 1), axis=1), lambda x, i: np.hstack([x, x[:, i]]), x, at)
    c.check(*({"n": n} for n in LENGTHS if n > 3))


@pytest.mark.parametrize(("stride", "registers"), [(1, 4), (3, 4), (100, 1)])
def test_a_reduction_that_loads_each_lane_takes_one_register_at_a_time(stride, registers):
    k = Kernel(replace(X86_64_V4, features=()), ())
    x = Memory.at(k, k.argument_address(0), "float32", (1024, stride))

    def body(at, lanes):
        value = x.read((*at, 0), lanes)
        for _ in range(20):  # enough arithmetic for a gather to pay
            value = value * value

    nest = cheapest_nest(k, (1024,), "float32", True, lambda nest: nest.serial(body))
    assert nest.width == registers * 16
