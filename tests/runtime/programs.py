"""Small programs on the kernels of kernels.c, with NumPy's answers."""

import numpy as np

from nnkiln.compiler.program.program import Buffer, Program, Step, Storage
from nnkiln.ir.symbolic import Expr, as_atom, symbol

ROWS = symbol("rows")
SCALE = np.array([0.5, -1, 2, 3], np.float32)
COSTLY = 10**9  # cycles: every thread is used, and a range may be a single task


def given(name, shape, dtype="float32"):
    return Buffer(Storage.INPUT, dtype, shape, name)


def result(name, shape, dtype="float32"):
    return Buffer(Storage.OUTPUT, dtype, shape, name)


def temporary(shape, dtype="float32"):
    return Buffer(Storage.ARENA, dtype, shape)


def weight(data):
    return Buffer(Storage.WEIGHT, data.dtype.name, data.shape, data=data)


def program(inputs, outputs, steps, checks=(), ranges=None):
    extents = (extent for buffer in inputs for extent in buffer.shape if isinstance(extent, Expr))
    symbols = tuple(dict.fromkeys(map(as_atom, extents)))
    return Program(tuple(inputs), tuple(outputs), symbols, checks, tuple(steps), ranges or {})


def copy_step(source, destination):
    return Step("copy_bytes", (source, destination), source.bytes, COSTLY)


def scaling(scale=SCALE):
    """y = x * scale"""
    x, y = given("x", (ROWS, 4)), result("y", (ROWS, 4))
    return program([x], [y], [Step("scale_rows", (x, weight(scale), y), ROWS, COSTLY, 16)])


def layer(rows=ROWS, **options):
    """The program of `layer_answer`. Its last step reads its first output."""
    shape, count = (rows, 4), rows * 4
    x, bias, scaled = given("x", shape), given("bias", shape), temporary(shape)
    total, squashed = result("total", shape), result("squashed", shape)
    steps = [
        Step(
            *("scale_rows", (x, weight(SCALE), scaled), rows, COSTLY, 16),
            sources=('node "scale" (Mul)',),
            schedule="by rows",
            shape=shape,
            flops=count,
        ),
        Step("add", (scaled, bias, total), count, COSTLY),
        Step("hyperbolic_tangent", (total, squashed), count, count * 50),
    ]
    return program([x, bias], [total, squashed], steps, **options)


def layer_answer(x, bias):
    return [x * SCALE + bias, np.tanh(x * SCALE + bias)]


def layer_inputs(rows, seed=0):
    return list(np.random.default_rng(seed).standard_normal((2, rows, 4), np.float32))


def assert_layer(outputs, inputs):
    for found, expected in zip(outputs, layer_answer(*inputs), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6, strict=True)
