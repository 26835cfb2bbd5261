"""Products, element-wise work, reductions and transforms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .graphs import Dims, Layer, Net, label, one_node


def _dense(rows: int, depth: int, columns: int, dynamic: bool = False) -> tuple[str, Layer]:
    dims = ("rows", depth) if dynamic else None
    return f"MatMul {label(rows, depth)} by weights to {columns}{' dynamic' * dynamic}", (
        lambda net: net("MatMul", net.input(rows, depth, dims=dims), net.weights(depth, columns))
    )


def _dynamic(operator: str, *inputs: tuple[tuple[int, ...], Dims], **at: Any) -> tuple[str, Layer]:
    shown = " ".join(f"{label(*dims)}={label(*shape)}" for shape, dims in inputs)
    return f"{operator} {shown}", lambda net: net(
        operator, *(net.input(*shape, dims=dims) for shape, dims in inputs), **at
    )


def _reduce(operator: str, shape: tuple[int, ...], *axes: int) -> tuple[str, Layer]:
    return f"{operator} {label(*shape)} over {label(*axes)}", lambda net: net(
        operator, net.input(*shape), list(axes)
    )


def _layer_norm(rows: int, length: int) -> tuple[str, Layer]:
    return f"LayerNormalization {label(rows, length)}", lambda net: net(
        "LayerNormalization", net.input(rows, length), net.array(length), net.array(length)
    )


def _positive(operator: str, dtype: str, *others: Any) -> tuple[str, Layer]:
    return f"{operator} {dtype} of positive numbers {label(*others)}".strip(), lambda net: net(
        operator, net.given(abs(net.array(250_000, dtype=dtype)) * 9 + 1), *others
    )


def _quantised(operator: str) -> tuple[str, Layer]:
    def layer(net: Net) -> str:
        x = net("DequantizeLinear", net.input(400_000, dtype="uint8"), 0.05, np.uint8(60))
        return net("QuantizeLinear", net(operator, x), 1 / 128, np.uint8(127))

    return f"quantised {operator}", layer


def _recurrent(operator: str, gates: int, steps: int, batch: int, units: int) -> tuple[str, Layer]:
    def layer(net: Net) -> str:
        weights = [net.array(1, gates * units, units) / np.float32(units**0.5) for _ in range(2)]
        return net(operator, net.input(steps, batch, units), *weights, hidden_size=units)

    return f"{operator} {label(steps, batch, units)}", layer


def _products() -> Iterator[tuple[str, Layer]]:
    for size in (1, 2048, 1000), (7, 768, 3072), (300, 64, 64), (5000, 3, 3), (4000, 256, 1):
        yield _dense(*size)
    yield _dense(1, 1024, 1024, dynamic=True)
    yield _dense(20_000, 16, 2, dynamic=True)
    yield one_node("MatMul", (1, 1200), (1200, 1800))
    yield one_node("MatMul", (3, 2048), (2048, 512))
    yield one_node("MatMul", (2000, 1000), (1000, 1))
    yield one_node("MatMul", (1500, 700), (700,))
    yield one_node("MatMul", (3000, 500), (500, 3))
    yield one_node("MatMul", (200_000,), (200_000,))
    yield one_node("MatMul", (300, 300), (300, 300))
    yield one_node("MatMul", (12, 1, 64), (12, 64, 700))
    yield one_node("MatMul", (12, 1, 700), (12, 700, 64))
    yield one_node("MatMul", (3000, 3, 3), (3000, 3, 3))
    yield one_node("MatMul", (2000, 4, 4), (2000, 4, 1))
    yield one_node("MatMul", (64, 49, 32), (64, 32, 49))
    yield one_node("MatMul", (128, 128), (128, 128), dtype="float64")
    yield one_node("MatMul", (12, 2000), (2000, 600))
    yield one_node("Gemm", (2000, 700), (2000, 1), transA=1)
    yield (
        "MatMulInteger 64x512 512x512",
        lambda net: net(
            "MatMulInteger", net.input(64, 512, dtype="uint8"), net.input(512, 512, dtype="int8")
        ),
    )
    yield one_node("Gemm", (1, 384), (6000, 384), transB=1)
    yield one_node("Gemm", (4, 128), (20_000, 128), transB=1)
    yield one_node("Gemm", (500, 200), (500, 200), transA=1)
    yield one_node("Einsum", (32, 100, 64), (32, 64), equation="bnd,bd->bn")
    yield one_node("Einsum", (600,), (700,), equation="i,j->ij")
    yield _dynamic("MatMul", ((1, 900), ("m", "k")), ((900, 1400), ("k", "n")))
    yield _dynamic("MatMul", ((1400, 900), ("m", "k")), ((900, 1), ("k", "n")))
    yield _dynamic("Gemm", ((1, 256), ("m", 256)), ((7000, 256), ("n", 256)), transB=1)
    yield _recurrent("LSTM", 4, 50, 1, 128)
    yield _recurrent("GRU", 3, 20, 8, 96)


def _elementwise() -> Iterator[tuple[str, Layer]]:
    for name in [
        "Relu",
        "Sigmoid",
        "Tanh",
        "Erf",
        "Exp",
        "Gelu",
        "HardSwish",
        "Softplus",
        "Elu",
        "Mish",
        "Round",
    ]:
        yield one_node(name, (250_000,))
    for name in ["Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh"]:
        yield one_node(name, (250_000,))
    for name in ["Tanh", "Exp", "Sigmoid", "Sin", "Cos"]:
        yield one_node(name, (150_000,), dtype="float64")
    for name, dtype in ("Log", "float32"), ("Log", "float64"), ("Acosh", "float32"):
        yield _positive(name, dtype)
    yield _positive("Pow", "float32", 2.2)
    yield _positive("Pow", "float32", 0.5)
    yield _positive("Pow", "float32", -2.0)
    yield _positive("Pow", "int32", np.int32(3))
    yield (
        "Pow int64 by small exponents",
        lambda net: net("Pow", net.input(60_000, dtype="int64"), net.indices(5, 60_000)),
    )
    yield one_node("Add", (1, 64, 56, 56), (1, 64, 56, 56))
    yield one_node("Add", (8,), (8,))
    yield one_node("Mul", (1, 96, 40, 40), (1, 96, 1, 1))
    yield one_node("Sub", (300, 400, 3), (3,))
    yield one_node("Mul", (90_000, 3), (90_000, 1))
    yield one_node("Sub", (400, 1, 2), (1, 400, 2))
    yield one_node("Div", (100_000,), (100_000,), dtype="int32")
    yield one_node("Mod", (100_000,), (100_000,), dtype="int64")
    yield one_node("Mod", (100_000,), (100_000,), fmod=1)
    yield one_node("Add", (300_000,), (300_000,), dtype="float16")
    yield one_node("Greater", (500, 600), (600,))
    yield one_node("Cast", (1, 480, 640, 3), dtype="uint8", to=1)
    yield one_node("Cast", (300_000,), to=7)
    yield _dynamic("Add", ((80_000, 4), ("a", "b")), ((80_000, 4), ("c", "d")))
    yield _dynamic("Mul", ((90_000, 2), ("a", "b")), ((90_000, 1), ("c", "d")))
    yield _dynamic("Add", ((60_000, 5), ("a", "b")), ((5,), ("b",)))
    yield _dynamic("Add", ((4, 100, 768), tuple("abc")), ((1, 1, 768), tuple("def")))
    yield _dynamic("Relu", ((100_000, 3), ("a", "b")))
    yield (
        "Where 400x700",
        lambda net: net("Where", net.input(400, 700, dtype="bool"), net.input(400, 700), 0.0),
    )
    yield (
        "QuantizeLinear 500000",
        lambda net: net("QuantizeLinear", net.input(500_000), 0.01, np.uint8(128)),
    )
    yield from map(_quantised, ("Sigmoid", "Tanh"))


def _reductions() -> Iterator[tuple[str, Layer]]:
    yield _reduce("ReduceSum", (600, 700), 0)
    yield _reduce("ReduceSum", (600, 700), 1)
    yield _reduce("ReduceSum", (120_000, 3), 1)
    yield _reduce("ReduceSum", (120_000, 3), 0)
    yield _reduce("ReduceSum", (900_000,), 0)
    yield _reduce("ReduceMean", (8, 128, 384), 1)
    yield _reduce("ReduceMean", (16, 32, 28, 28), 0, 2, 3)
    yield _reduce("ReduceMax", (1, 80, 8400), 1)
    yield _reduce("ReduceMax", (8400, 80), 1)
    yield _reduce("ReduceMin", (3, 400, 400), 0)
    yield _reduce("ReduceL2", (5000, 128), 1)
    yield _reduce("ReduceLogSumExp", (300, 1000), 1)
    yield one_node("ArgMax", (1, 21, 200, 200), axis=1)
    yield one_node("ArgMax", (4, 50_000), axis=1)
    yield one_node("ArgMax", (80_000, 4), axis=1)
    yield one_node("Softmax", (96, 128, 128))
    yield one_node("Softmax", (1, 50_000))
    yield one_node("Softmax", (120_000, 2))
    yield one_node("Softmax", (30_000, 10))
    yield one_node("Softmax", (1, 19, 128, 128), axis=1)
    yield one_node("LogSoftmax", (200, 2000))
    yield _dynamic("Softmax", ((80_000, 4), ("a", "b")))
    yield _dynamic("Softmax", ((20_000, 13), ("a", "b")))
    yield _dynamic("ReduceSum", ((90_000, 3), ("a", "b")))
    yield _dynamic("ArgMax", ((4, 50_000), ("a", "b")), axis=1)
    yield _dynamic("ArgMax", ((70_000, 5), ("a", "b")), axis=1)
    for size in (256, 768), (40_000, 8), (1, 4096):
        yield _layer_norm(*size)
    yield one_node("LpNormalization", (4000, 96))
    for shape, axis in ((500, 600), 0), ((500, 600), 1), ((10, 100, 100), 0), ((200_000,), 0):
        yield (
            f"CumSum {label(*shape)} along {axis}",
            lambda net, shape=shape, axis=axis: net("CumSum", net.input(*shape), axis),  # type: ignore[misc]
        )


def _transforms() -> Iterator[tuple[str, Layer]]:
    for shape in (1, 1024, 2), (1, 900, 2), (1, 1009, 2), (1, 4099, 2), (1, 65_536, 2), (1, 64, 2):
        yield one_node("DFT", shape)
    yield one_node("DFT", (200, 512, 1), onesided=1)
    yield one_node("DFT", (16, 3000, 1), onesided=1)
    yield _dynamic("DFT", ((4, 2018, 2), ("batch", "n", 2)))
    for length, hop in (400, 160), (2048, 512):
        window = np.hanning(length).astype("float32")
        yield (
            f"STFT {length} by {hop}",
            lambda net, hop=hop, window=window: net("STFT", net.input(1, 32_000, 1), hop, window),  # type: ignore[misc]
        )


def layers() -> Iterator[tuple[str, Layer]]:
    for family in _products, _elementwise, _reductions, _transforms:
        yield from family()
