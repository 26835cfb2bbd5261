"""Single layers with constant weights, each for nnkiln, for stock TVM and in NumPy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import nnkiln
from nnkiln.runtime.arrays import Array


@dataclass(frozen=True)
class Matmul:
    rows: int
    depth: int
    columns: int

    def __str__(self) -> str:
        return f"Matmul {self.rows}x{self.depth}x{self.columns}"

    def operands(self) -> tuple[Array, Array]:
        return _random((self.rows, self.depth), (self.depth, self.columns))

    def model(self) -> nnkiln.Builder:
        x, weight = self.operands()
        b = nnkiln.Builder()
        b.output(b.matmul(b.input("x", "float32", x.shape), weight), name="y")
        return b

    def expected(self) -> Array:
        x, weight = self.operands()
        return x @ weight

    def tensor_expression(self, x: Any, weight: Any) -> Any:
        from tvm import topi

        return topi.nn.matmul(x, weight)


@dataclass(frozen=True)
class Convolution:
    """3x3 with stride 1, channels last, and padded to keep its size."""

    size: int
    channels: int

    def __str__(self) -> str:
        return f"Convolution 3x3, {self.size}x{self.size}x{self.channels}"

    def operands(self) -> tuple[Array, Array]:
        return _random(
            (1, self.size, self.size, self.channels), (3, 3, self.channels, self.channels)
        )

    def model(self) -> nnkiln.Builder:
        x, weight = self.operands()
        b = nnkiln.Builder()
        image, bias = b.input("x", "float32", x.shape), np.zeros(self.channels, np.float32)
        b.output(b.conv2d(image, weight.transpose(3, 0, 1, 2), bias, pad=(1, 1, 1, 1)), name="y")
        return b

    def expected(self) -> Array:
        x, weight = self.operands()
        windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
        return np.tensordot(windows, weight, ((4, 5, 3), (0, 1, 2)))

    def tensor_expression(self, x: Any, weight: Any) -> Any:
        from tvm import topi

        return topi.nn.conv2d_nhwc(x, weight, stride=1, padding=1, dilation=1)


Layer: TypeAlias = Matmul | Convolution

LAYERS: dict[str, Layer] = {
    "convolution": Convolution(28, 128),  # from the middle of ResNet-50
    "matmul": Matmul(128, 384, 1536),  # MiniLM's feed-forward layer at 128 tokens
    "small-convolution": Convolution(14, 32),
    "small-matmul": Matmul(64, 128, 128),
}


def _random(data: tuple[int, ...], weight: tuple[int, ...]) -> tuple[Array, Array]:
    generator = np.random.default_rng(0)
    return generator.standard_normal(data, np.float32), generator.standard_normal(
        weight, np.float32
    )
