"""Matmuls and attention, at sizes around their tiles, blocks and tasks."""

from dataclasses import replace

import numpy as np
import pytest

from core_cases import HOST, OTHER_CPUS, Cases, np_gelu, np_softmax
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.arithmetic import gelu
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.ops.movement import broadcast_to, narrow, reshape, transpose
from nnkiln.compiler.ops.reduction import softmax
from nnkiln.ir.operator import number


def check_matmul(c, left, right, packed=True, dtype="float32"):
    schedules = ["matmul"] if dtype.startswith("float") and 0 not in left else []
    with c.case(f"{left} @ {right} {dtype} {packed}", *schedules):
        a, b = c.input(*left, dtype=dtype), (c.constant if packed else c.input)(*right, dtype=dtype)
        c.expect(matmul(a, b), np.matmul, a, b)


def split_heads(c, batch, rows, heads, size):
    with c.case(f"{heads} heads of {size}", "matmul"):
        x, w, b = c.input(batch, rows, 10), c.constant(10, heads * size), c.constant(heads * size)
        split = reshape(e.add(matmul(x, w), b), shape=(*x.shape[:2], heads, size))
        c.expect(
            transpose(split, order=(0, 2, 1, 3)),
            lambda x, w, b: (x @ w + b).reshape(*x.shape[:2], heads, size).swapaxes(1, 2),
            *(x, w, b),
        )


def attention(c, query, key, value, mask=None, make=None):
    """`key` is `[..., S, D]`, as in models."""
    with c.case(f"attention {query} {key} {value} {mask}", "attention"):
        q, k, v = c.input(*query), c.input(*key), c.input(*value)
        order = (*range(k.rank - 2), k.rank - 1, k.rank - 2)
        scores = e.quotient(matmul(q, transpose(k, order=order)), number(3, "float32"))
        bias = [c.input(*mask, make=make)] if mask else []
        scores = e.add(scores, *bias) if mask else scores
        c.expect(
            matmul(softmax(scores, axis=scores.rank - 1), v),
            lambda q, k, v, bias=0: np_softmax(q @ k.swapaxes(-1, -2) / 3 + bias) @ v,
            *(q, k, v, *bias),
        )


def causal(shape):
    return np.triu(np.full(shape, -np.inf), 1)


def test_static_matmuls(tmp_path):
    c = Cases(tmp_path / "m.so")
    for rows, depth, columns in [
        *[(1, 1, 1), (1, 37, 100), (5, 9, 15), (6, 10, 16), (7, 12, 17), (13, 3, 33)],
        *[(101, 13, 25), (9, 515, 7), (230, 600, 130)],
    ]:
        check_matmul(c, (rows, depth), (depth, columns))
    check_matmul(c, (2, 1, 7, 5), (3, 5, 9))
    check_matmul(c, (2, 1, 13, 11), (1, 3, 11, 17), packed=False)
    check_matmul(c, (3, 5, 8), (8, 48), packed=False)
    check_matmul(c, (7, 10), (10, 9), dtype="float64")
    check_matmul(c, (2, 11, 6), (2, 6, 5), packed=False, dtype="float64")
    check_matmul(c, (3, 20), (20, 9), dtype="float16")
    check_matmul(c, (3, 20), (20, 9), dtype="int32")
    check_matmul(c, (3, 0), (0, 9))
    check_matmul(c, (0, 4), (4, 9))
    c.check()


def test_sliced_k(tmp_path):
    """In this L2, 210 steps are cut into slices for every tile, and 211 cannot be cut."""
    c = Cases(tmp_path / "m.so", replace(HOST, vector_bytes=32, l2_bytes=32 << 10))
    check_matmul(c, (1, 210), (210, 27))
    check_matmul(c, (3, 211), (211, 16))
    check_matmul(c, (2, 263, 210), (2, 210, 27))
    check_matmul(c, ("m", 210), (210, "n"), packed=False)
    c.check(*({"m": m, "n": 1 + m * 7 % 50} for m in (0, 1, 2, 3, 4, 5, 6, 7, 13, 300)))


def test_operands_that_are_views(tmp_path):
    c = Cases(tmp_path / "m.so")
    with c.case("both transposed", "matmul"):
        a, b = c.input(11, 7), c.input(19, 11)
        result = matmul(transpose(a, order=(1, 0)), transpose(b, order=(1, 0)))
        c.expect(result, lambda a, b: a.T @ b.T, a, b)
    with c.case("by itself", "gemv"):
        a = c.input(9, 9)
        c.expect(e.add(matmul(a, a), a), lambda a: a @ a + a, a)
    with c.case("strided", "matmul"):
        a, b = c.input(5, 21), c.input(11, 30)
        result = matmul(narrow(a, 1, 20, 11, -2), narrow(b, 1, 2, 10, 3))
        c.expect(result, lambda a, b: a[:, ::-2] @ b[:, 2::3], a, b)
    with c.case("irregular", "matmul"):
        a, w = c.input(4, 3, 6), c.constant(15, 9)
        result = matmul(reshape(narrow(a, 2, 1, 5), shape=(4, 15)), w)
        c.expect(result, lambda a, w: a[..., 1:].reshape(4, 15) @ w, a, w)
    with c.case("broadcast, with the weight in the epilogue too", "matmul"):
        a, w = c.input(7, 1), c.constant(7, 18)
        result = e.subtract(matmul(broadcast_to(a, shape=(7, 7)), w), w)
        c.expect(result, lambda a, w: a.repeat(7, 1) @ w - w, a, w)
    split_heads(c, 2, 7, 3, 5)
    c.check()


def test_dynamic_matmuls(tmp_path):
    c = Cases(tmp_path / "m.so")
    check_matmul(c, ("b", "m", "k"), ("b", "k", "n"), packed=False)
    check_matmul(c, ("m", 520), (520, 16))
    split_heads(c, "b", "m", 2, 16)
    with c.case("bias, GELU and residual", "matmul"):
        x, w, b, r = c.input("m", 11), c.constant(11, 19), c.constant(19), c.input("m", 19)
        result = e.add(gelu(e.add(matmul(x, w), b)), r)
        c.expect(result, lambda x, w, b, r: np_gelu(x @ w + b) + r, x, w, b, r)
    sizes = [{"b": 1 + i % 3, "m": i, "k": i * 7 % 15, "n": i * 5 % 53} for i in range(54)]
    c.check(*sizes, {"b": 0, "m": 3, "k": 3, "n": 3}, {"b": 2, "m": 700, "k": 70, "n": 99})


def test_attention(tmp_path):
    c = Cases(tmp_path / "m.so")
    attention(c, ("b", 2, "q", 12), ("b", 2, "s", 12), ("b", 2, "s", 12), ("q", "s"), causal)
    attention(c, (2, 3, 7, 5), (2, 1, 17, 5), (1, 3, 17, 35), (2, 1, 1, 17))
    attention(c, (1, 8), (1, 8), (1, 1))
    attention(c, (2, 1, 37), (2, "s", 37), (2, "s", 5))
    lengths = [1, 2, 5, 6, 7, 8, 9, 15, 16, 17, 24, 25, 33, 255, 256, 257, 300]
    sizes = [{"b": 1 + q % 2, "q": q, "s": s} for q, s in zip(lengths, lengths[::-1], strict=True)]
    c.check(*sizes, {"b": 1, "q": 3, "s": 0}, {"b": 1, "q": 0, "s": 3})


def test_attention_rows_that_are_not_finite(tmp_path):
    bias = np.zeros((7, 11))
    bias[0], bias[1, 10], bias[2, 0], bias[3, :10], bias[4] = -np.inf, np.nan, np.inf, -np.inf, -9.0
    bias[5, 1:] = np.finfo(np.float32).min
    c = Cases(tmp_path / "m.so")
    attention(c, (7, 4), (11, 4), (11, 4), bias.shape, lambda _: bias)
    c.check()


@pytest.mark.parametrize("name", OTHER_CPUS)
@pytest.mark.slow
def test_matmuls_sized_for_other_cpus(tmp_path, name):
    c = Cases(tmp_path / "m.so", OTHER_CPUS[name])
    check_matmul(c, (11, 13), (13, 70))
    check_matmul(c, (2, 13, "k"), (2, "k", "n"), packed=False)
    split_heads(c, 1, "m", 3, 6)
    attention(c, ("m", 6), ("n", 6), ("n", 18), ("m", "n"), causal)
    c.check(*({"m": i, "k": i * 7 % 19, "n": 1 + i * 11 % 70} for i in range(20)))
