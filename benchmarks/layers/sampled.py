"""Layers of random shapes, so that a sweep is not only of those that were tuned for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import islice
from random import Random
from typing import Any, TypeAlias

import numpy as np

from .graphs import Layer, Net, label, settings
from .windows import conv

Shape: TypeAlias = tuple[int, ...]

_EXTENTS = [1, 2, 3, 4, 5, 7, 8, 10, 12, 16, 17, 21, 24, 32, 48, 64, 77, 96, 100, 128, 197, 256]
_EXTENTS += [300, 384, 512, 768, 1000, 2048, 5000, 30_000, 100_000]
_CHANNELS = (1, 2, 3, 4, 8, 12, 16, 20, 24, 32, 48, 64, 96, 128, 256, 512)
_SIDES = {
    1: (20, 100, 333, 1500, 16_000),
    2: (2, 4, 7, 10, 14, 20, 28, 40, 56, 75, 112, 224),
    3: (4, 8, 16, 30),
}
# Less is mostly the cost of a call, and more makes a sweep slow.
_MIN_ELEMENTS, _MAX_ELEMENTS, _MAX_PRODUCTS = 20_000, 2_000_000, 300_000_000
_DYNAMIC_SHARE = 0.25


class _Sampler(Random):
    """Each kind returns one layer, or None if its draw is out of bounds."""

    is_dynamic = False

    def shape(self, *ranks: int) -> Shape:
        rank = self.choice(ranks)
        while True:
            shape = tuple(self.choices(_EXTENTS, k=rank))
            if _MIN_ELEMENTS <= math.prod(shape) <= _MAX_ELEMENTS:
                return shape

    def image(self, *ranks: int) -> Shape:
        rank = self.choice(ranks)
        while True:
            sides = [self.choice(_SIDES[rank])] * rank
            sides[-1] = self.choice([sides[-1], self.choice(_SIDES[rank])])
            shape = (self.choice([1, 1, 1, 2, 8]), self.choice(_CHANNELS), *sides)
            if _MIN_ELEMENTS // 4 <= math.prod(shape) <= _MAX_ELEMENTS:
                return shape

    def operand(self, shape: Shape, *fixed: int, dtype: str = "float32") -> Callable[[Net], str]:
        """In a dynamic layer all the axes are dynamic, but for those that are `fixed`."""
        dims = [n if i in fixed else f"n{len(shape) - i}_{n}" for i, n in enumerate(shape)]
        chosen = dims if self.is_dynamic else None
        return lambda net: net.input(*shape, dtype=dtype, dims=chosen)

    def node(
        self,
        operator: str,
        shape: Shape,
        *constants: Any,
        dtype: str = "float32",
        fixed: Shape = (),
        **at: Any,
    ) -> tuple[str, Layer]:
        x = self.operand(shape, *fixed, dtype=dtype)
        shown = "".join(f" {label(*np.ravel(each))}" for each in constants if str(each))
        name = f"{operator} {dtype} {label(*shape)}{shown}{settings(at)}".replace(" float32", "")
        return name, lambda net: net(operator, x(net), *constants, **at)

    def convolution(self) -> tuple[str, Layer] | None:
        shape = self.image(1, 2, 2, 2, 2, 3)
        _, inputs, *sides = shape
        size = (self.choice([1, 1, 3, 3, 3, 5, 7]),) * len(sides)
        stride, apart = self.choice([(1, 1)] * 4 + [(2, 1), (2, 1), (1, 2)])
        groups = self.choice([1, 1, 1, 1, inputs, math.gcd(inputs, 4)])
        outputs = groups * self.choice([1, 1, 1, 2] if groups == inputs > 1 else _CHANNELS)
        results = math.prod(shape) // inputs * outputs // stride ** len(sides)
        if results > _MAX_ELEMENTS or results * math.prod(size) * inputs > _MAX_PRODUCTS * groups:
            return None
        at = {"group": groups, "strides": [stride] * len(sides), "dilations": [apart] * len(sides)}
        x = self.operand(shape, 1)
        return f"Conv {label(*size)} {label(*shape)} to {outputs}{settings(at)}", (
            lambda net: conv(net, x(net), inputs, outputs, size, **at)
        )

    def pool(self) -> tuple[str, Layer] | None:
        shape, size = self.image(1, 2, 2, 2, 3), self.choice([2, 2, 3, 3, 5, 7])
        rank, stride = len(shape) - 2, self.choice([1, 2, size])
        if min(shape[2:]) < size:
            return None
        at: dict[str, Any] = {"kernel_shape": [size] * rank, "strides": [stride] * rank}
        pads = [max(size - stride, 0) // 2] * 2 * rank
        return self.node(
            self.choice(["MaxPool", "AveragePool"]), shape, fixed=(1,), pads=pads, **at
        )

    def resize(self) -> tuple[str, Layer] | None:
        shape, scale = self.image(2), self.choice([0.5, 1.5, 2, 2, 4])
        if math.prod(shape) * scale**2 > _MAX_ELEMENTS:
            return None
        scales, mode = np.array([1, 1, scale, scale], "float32"), self.choice(["nearest", "linear"])
        return self.node("Resize", shape, "", scales, fixed=(1,), mode=mode)

    def product(self) -> tuple[str, Layer] | None:
        rows, depth, columns = self.choices(_EXTENTS, k=3)
        kind = self.choice(["weights", "weights", "input", "transposed", "batch"])
        batch = (self.choice([2, 8, 12, 100]),) if kind == "batch" else ()
        sizes = [math.prod(batch) * n for n in (rows * depth, depth * columns, rows * columns)]
        if not _MIN_ELEMENTS <= max(sizes) <= _MAX_ELEMENTS or sizes[0] * columns > _MAX_PRODUCTS:
            return None
        left, right = (*batch, rows, depth), (*batch, depth, columns)
        if kind == "weights":
            x = self.operand(left, 1)
            return f"MatMul {label(*left)} by weights to {columns}", (
                lambda net: net("MatMul", x(net), net.weights(*right))
            )
        operator, at = ("Gemm", {"transB": 1}) if kind == "transposed" else ("MatMul", {})
        right = right[::-1] if at else right
        a, b = self.operand(left), self.operand(right)
        return f"{operator} {label(*left)} {label(*right)}{settings(at)}", (
            lambda net: net(operator, a(net), b(net), **at)
        )

    def binary(self) -> tuple[str, Layer]:
        operator = self.choice(["Add", "Sub", "Mul", "Div", "Max", "Greater"])
        shape, dtype = self.shape(1, 2, 3, 4), self.choice(["float32"] * 4 + ["int32", "int64"])
        other = tuple(self.choice([n, 1]) for n in shape)
        a, b = self.operand(shape, dtype=dtype), self.operand(other, dtype=dtype)
        return f"{operator} {dtype} {label(*shape)} {label(*other)}", (
            lambda net: net(operator, a(net), b(net))
        )

    def reduction(self) -> tuple[str, Layer]:
        shape = self.shape(2, 3, 4)
        axis = self.randrange(len(shape))
        operator = self.choice(
            ["ReduceSum", "ReduceMean", "ReduceMax", "ArgMax", "Softmax", "LogSoftmax", "CumSum"]
        )
        if operator.startswith("Reduce"):
            return self.node(operator, shape, sorted({axis, self.randrange(len(shape))}))
        if operator == "CumSum":
            return self.node(operator, shape, axis)
        return self.node(operator, shape, axis=axis)

    def transpose(self) -> tuple[str, Layer]:
        shape, dtype = self.shape(2, 3, 4), self.choice(["float32"] * 4 + ["uint8", "int64"])
        order = self.sample(range(len(shape)), len(shape))
        return self.node("Transpose", shape, dtype=dtype, perm=order)

    def movement(self) -> tuple[str, Layer] | None:
        shape = self.shape(2, 3, 4)
        axis = self.randrange(len(shape))
        match self.choice(["Slice", "Pad", "Tile", "Gather", "Concat"]):
            case "Slice":
                step = self.choice([1, 1, 2, 3])
                return self.node("Slice", shape, [shape[axis] // 4], [shape[axis]], [axis], [step])
            case "Pad":
                pads = [self.choice([1, 2]) * (i == axis) for i in range(len(shape))] * 2
                return self.node("Pad", shape, pads, mode=self.choice(["constant", "edge"]))
            case "Tile":
                repeats = [self.choice([1, 1, 2, 3]) for _ in shape]
                fits = math.prod(shape) * math.prod(repeats) <= _MAX_ELEMENTS
                return self.node("Tile", shape, repeats) if fits else None
            case "Gather":
                x, count = self.operand(shape), -(-shape[axis] // 2)
                return f"Gather {label(*shape)} by {count} on axis {axis}", (
                    lambda net: net("Gather", x(net), net.indices(shape[axis], count), axis=axis)
                )
        x = self.operand(shape)
        return f"Concat two of {label(*shape)} on axis {axis}", (
            lambda net: net("Concat", x(net), x(net), axis=axis)
        )

    def layers(self) -> Iterator[tuple[str, Layer]]:
        kinds = [self.convolution] * 3 + [self.product, self.reduction, self.movement] * 2
        kinds += [self.pool, self.resize, self.binary, self.transpose]
        while True:
            self.is_dynamic, kind = self.random() < _DYNAMIC_SHARE, self.choice(kinds)
            name, layer = next(filter(None, iter(kind, ())))
            yield name + " dynamic" * self.is_dynamic, layer


def layers(count: int, seed: int) -> dict[str, Layer]:
    return dict(islice(_Sampler(seed).layers(), count))
