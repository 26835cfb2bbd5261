"""Operators that move, pick or order elements."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .graphs import Layer, Net, label, one_node, settings


def _with(operator: str, shape: tuple[int, ...], *constants: Any, **at: Any) -> tuple[str, Layer]:
    shown = " ".join(label(*constant) for constant in constants)
    return f"{operator} {label(*shape)} with {shown}{settings(at)}", lambda net: net(
        operator, net.input(*shape), *constants, **at
    )


def _gather(
    operator: str, shape: tuple[int, ...], indices: tuple[int, ...], axis: int
) -> tuple[str, Layer]:
    return f"{operator} {label(*shape)} by {label(*indices)} on axis {axis}", lambda net: net(
        operator, net.input(*shape), net.indices(shape[axis], *indices), axis=axis
    )


def _top_k(shape: tuple[int, ...], count: int, axis: int = -1) -> tuple[str, Layer]:
    return f"TopK {count} of {label(*shape)} on axis {axis}", lambda net: net.outputs(
        2, "TopK", net.input(*shape), [count], axis=axis
    )


def _unique(count: int, distinct: int, ordered: int) -> tuple[str, Layer]:
    return f"Unique {count} of {distinct} sorted={ordered}", lambda net: net.outputs(
        4, "Unique", net.indices(distinct, count), sorted=ordered
    )


def _suppression(boxes: int, classes: int, limit: int, least: float) -> tuple[str, Layer]:
    def layer(net: Net) -> str:
        low = net.random.uniform(0, 600, (1, boxes, 2))
        corners = np.concatenate([low, low + net.random.uniform(20, 160, low.shape)], 2)
        scores = net.given(abs(net.array(1, classes, boxes)) ** 8)
        given = net.given(corners.astype("float32"))
        return net(
            "NonMaxSuppression",
            given,
            scores,
            [limit],
            np.array([0.45], np.float32),
            np.array([least], np.float32),
        )

    return f"NonMaxSuppression {boxes} boxes, {classes} classes, above {least}", layer


def _embeddings(net: Net) -> str:
    rows = [net("Gather", net.array(100 + 7 * i, 16), net.indices(100, 32)) for i in range(26)]
    return net("Concat", *rows, axis=1)


def _scatter_rows(net: Net) -> str:
    rows = net.given(net.random.permutation(3000)[:500, None])
    return net("ScatterND", net.input(3000, 128), rows, net.input(500, 128))


def _scatter_sums(net: Net) -> str:
    operands = net.input(500, 64), net.indices(500, 3000, 64), net.input(3000, 64)
    return net("ScatterElements", *operands, reduction="add")


def layers() -> Iterator[tuple[str, Layer]]:
    for dtype in "float32", "uint8", "float16", "int64":
        yield one_node("Transpose", (1200, 1700), dtype=dtype)
    yield one_node("Transpose", (2048, 2048))
    yield one_node("Transpose", (1, 84, 8400), perm=[0, 2, 1])
    yield one_node("Transpose", (1, 64, 80, 80), perm=[0, 2, 3, 1])
    yield one_node("Transpose", (1, 80, 80, 64), perm=[0, 3, 1, 2])
    yield one_node("Transpose", (1, 3, 360, 480), perm=[0, 2, 3, 1])
    yield one_node("Transpose", (1, 360, 480, 3), perm=[0, 3, 1, 2])
    yield one_node("Transpose", (1, 720, 960, 3), dtype="uint8", perm=[0, 3, 1, 2])
    yield one_node("Transpose", (1, 3, 720, 960), dtype="uint8", perm=[0, 2, 3, 1])
    yield one_node("Transpose", (1, 4, 300, 300), dtype="float16", perm=[0, 2, 3, 1])
    yield one_node("Transpose", (4, 128, 12, 64), perm=[0, 2, 1, 3])
    yield one_node("Transpose", (20, 30, 25, 35), perm=[3, 1, 0, 2])
    yield (
        "Transpose 900x1100 dynamic",
        lambda net: net("Transpose", net.input(900, 1100, dims=("a", "b"))),
    )
    yield _with("Tile", (40, 90, 2), [2, 6, 7])
    yield _with("Tile", (1, 77, 512), [8, 1, 1])
    yield _with("Tile", (5000, 1), [1, 48])
    yield _with("Expand", (300, 1, 4), [300, 200, 4])
    yield _with("Pad", (1, 32, 100, 100), [0, 0, 1, 1] * 2)
    yield _with("Pad", (1, 32, 100, 100), [0, 0, 3, 3] * 2, mode="reflect")
    yield _with("Pad", (300, 300, 3), [2, 2, 0] * 2, mode="edge")
    yield _with("Slice", (1, 3, 480, 640), [0, 1], [480, 640], [2, 3], [2, 2])
    yield _with("Slice", (60_000, 6), [0], [4], [1])
    yield _with("Slice", (600, 700), [-1], [-701], [1], [-1])
    yield _with("Slice", (300, 400, 3), [-1], [-4], [2], [-1])
    yield one_node("Concat", (1, 64, 40, 40), (1, 128, 40, 40), axis=1)
    yield one_node("Concat", (50_000, 2), (50_000, 2), (50_000, 1), axis=1)
    yield one_node("Trilu", (600, 600))
    yield (
        "Split 20000x12 in three",
        lambda net: net.outputs(3, "Split", net.input(20_000, 12), axis=1, num_outputs=3),
    )
    yield _gather("Gather", (20_000, 256), (4, 128), 0)
    yield _gather("Gather", (500, 900), (400,), 1)
    yield _gather("Gather", (100_000,), (100_000,), 0)
    yield _gather("GatherElements", (700, 900), (700, 300), 1)
    yield _gather("GatherElements", (900, 200), (600, 200), 0)
    yield (
        "GatherND 30000 of 300x300",
        lambda net: net("GatherND", net.input(300, 300), net.indices(300, 30_000, 2)),
    )
    yield "26 embedding tables", _embeddings
    yield "ScatterND 500 rows", _scatter_rows
    yield "ScatterElements 3000x64 added", _scatter_sums
    yield (
        "OneHot 3000 of 100",
        lambda net: net("OneHot", net.indices(100, 3000), 100, np.array([0, 1], np.float32)),
    )
    yield "Range to an input", lambda net: net("Range", 0, net.given(np.array(200_000)), 1)
    yield one_node("NonZero", (400, 500), dtype="bool")
    yield (
        "Compress 20000x16",
        lambda net: net("Compress", net.input(20_000, 16), net.input(20_000, dtype="bool"), axis=0),
    )
    yield _top_k((1, 50_000), 50)
    yield _top_k((1, 24_000), 24_000)
    yield _top_k((1, 8400), 1000)
    yield _top_k((2000, 64), 4)
    yield _top_k((300, 200), 200)
    yield _top_k((100, 500), 5, 0)
    yield _unique(80_000, 2000, 1)
    yield _unique(30_000, 10**9, 0)
    yield _suppression(8400, 20, 100, 0.25)
    yield _suppression(3000, 1, 1000, 0.0)
