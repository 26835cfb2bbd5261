"""Finds the layers whose precision can be chosen, and says which would be faster on a target."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ....ir.graph import Graph, Node, Tensor
from ....ir.problems import NARROW_WEIGHT
from ....ir.symbolic import estimate, product
from ....schedules.cpu.arithmetic import NARROW_BYTES, SIGNED_BYTES, UNSIGNED_BYTES, intrinsics_for
from ....targets.cpu import Cpu
from ...fusion.exactness import exact_results
from ...ops.convolution import correlate
from ...ops.linear import dot
from ...ops.narrow import Array, NarrowMatrix, narrow_dot
from ..narrow_weights import MIN_ELEMENTS

# These store the weights narrow, with the kernels of `weights=`, which suit a row or a few.
WEIGHTS_ONLY = {f"{name} weights": name for name in ("int8", "int4", "float16", "bfloat16")}
# The most promising first. bfloat16 weights are as quick as float16 ones, and less accurate.
PRECISIONS = ("int8", "bfloat16", "float16", "int8 weights", "int4 weights", "float16 weights")

# More products than this could overflow an int32.
_MAX_K = (2**31 - 1) // (255 * 128)
# How much quicker than float32 the integer microkernels are: one instruction for four products in
# each lane, or `pmaddubsw`, `pmaddwd` and an addition.
_ONE_INSTRUCTION_GAIN, _THREE_INSTRUCTION_GAIN = 3.5, 1.8
_HALF_GAIN = 1.8
# What F(4,3) gains with its transforms, from the channels on at which those are small.
_WINOGRAD_GAIN, _WINOGRAD_CHANNELS = 2.2, 64
# In multiply-adds of a vector: rounding a vector, scaling a vector of results, finding a row's
# range from its vectors, and one more launch.
_ROUNDING_COST, _SCALING_COST, _ROW_COST, _LAUNCH_COST = 6, 4, 100, 400
# Weights come from beyond L1, which takes as long as this many more rows.
_MEMORY_ROWS = 3
# The estimates are rough, and float32 is more accurate.
_MIN_GAIN = 1.15


@dataclass(frozen=True, eq=False)
class Layer:
    """A float32 matmul or convolution with constant weights. `name` is unique in its model."""

    name: str
    node: Node
    is_nested: bool  # in a branch or a loop, where calibration cannot see its input

    @property
    def x(self) -> Tensor:
        return self.node.inputs[0]

    @property
    def is_convolution(self) -> bool:
        return self.node.operator is correlate

    @property
    def is_depthwise(self) -> bool:
        return self.is_convolution and self.weight.shape[-1] == 1 < self.node.attributes["groups"]

    @cached_property
    def weight(self) -> Array:
        """`[N, K]`, or a convolution's `[N, height, width, channels]`, perhaps in 16 bits."""
        if self.node.operator is narrow_dot:
            return NarrowMatrix.read_by(self.node, self.node.inputs).arrays[0]
        data = self.node.inputs[1].data
        assert data is not None
        return data if self.is_convolution else data.reshape(data.shape[-2:]).T

    @property
    def k_size(self) -> int:
        return math.prod(self.weight.shape[1:])

    @property
    def rows(self) -> int:
        return estimate(product(self.node.output.shape[:-1]))


def find_layers(graph: Graph) -> list[Layer]:
    """Leave out those whose exact zeros and whole numbers matter, as Winograd does."""
    exact, counts, layers = exact_results(graph), Counter[str](), []
    for node, is_nested in all_nodes(graph):
        if _is_layer(node):
            counts[node.source] += 1
            number = f" #{counts[node.source]}" if counts[node.source] > 1 else ""
            layer = Layer(node.source + number, node, is_nested)
            if node.output not in exact and np.isfinite(layer.weight).all():
                layers.append(layer)
    return layers


def all_nodes(graph: Graph, is_nested: bool = False) -> Iterator[tuple[Node, bool]]:
    """Yield each node, also of bodies, and whether it is in one."""
    for node in graph.nodes:
        yield node, is_nested
        for body in node.attributes.get("bodies", ()):
            yield from all_nodes(body.graph, True)


def _is_layer(node: Node) -> bool:
    if node.operator not in (dot, correlate, narrow_dot) or node.output.dtype != "float32":
        return False
    x, weight = node.inputs[:2]
    if weight.data is None or x.data is not None or 0 in (*weight.shape, *node.output.shape):
        return False
    if node.operator is narrow_dot:
        return bool(node.attributes["format"].bits > 8)
    if node.operator is dot:
        return weight.size == product(weight.shape[-2:]) and weight.rank <= x.rank
    return weight.rank == 4


def weight_limit(cpu: Cpu, layer: Layer) -> int:
    """Return the largest code of a weight. `pmaddubsw` is exact only for seven bits."""
    return 127 if _has_byte_instruction(cpu) or layer.is_depthwise else NARROW_WEIGHT


def _has_byte_instruction(cpu: Cpu) -> bool:
    return any(intrinsics_for(cpu, table) for table in (UNSIGNED_BYTES, SIGNED_BYTES))


def multiplies_bytes(cpu: Cpu) -> bool:
    return _has_byte_instruction(cpu) or intrinsics_for(cpu, NARROW_BYTES) is not None


def is_possible(layer: Layer, precision: str, cpu: Cpu) -> bool:
    if precision in WEIGHTS_ONLY:
        return not layer.is_convolution and layer.weight.size >= MIN_ELEMENTS
    if precision == "int8":
        has_ranges = not (layer.is_convolution and layer.is_nested)
        return multiplies_bytes(cpu) and layer.k_size <= _MAX_K and has_ranges
    if precision not in cpu.half_types or layer.weight.shape[-1] % 2:
        return False
    return precision == "bfloat16" or _fits_float16(layer.weight)


def _fits_float16(weight: Array) -> bool:
    """Most of the weights would be subnormal, or one would overflow."""
    return bool(2.0**-12 <= max(float(weight.max()), -float(weight.min())) < 2.0**15)


def is_faster(layer: Layer, precision: str, cpu: Cpu, winograd: bool) -> bool:
    """Estimate it, for a layer other than a depthwise one, whose neighbours decide."""
    if not is_possible(layer, precision, cpu):
        return False
    gain = _HALF_GAIN
    if precision == "int8":
        gain = _ONE_INSTRUCTION_GAIN if _has_byte_instruction(cpu) else _THREE_INSTRUCTION_GAIN
    lanes, rows = cpu.vector_bytes // 4, layer.rows
    vectors, channels = -(-len(layer.weight) // lanes), layer.weight.shape[-1]
    wide = (rows + _MEMORY_ROWS) * vectors * layer.k_size
    narrow = wide / gain + rows * vectors * _SCALING_COST + _LAUNCH_COST
    if layer.is_convolution:  # the layer before rounds its input, which saves on storing it
        window = layer.node.attributes["window"]
        is_plain = (window.size, window.strides) == ((3, 3), (1, 1))
        # Integers have a Winograd of their own, with words.
        if winograd and is_plain and channels >= _WINOGRAD_CHANNELS and precision != "int8":
            narrow *= _WINOGRAD_GAIN
    else:
        narrow += rows * (channels / lanes * _ROUNDING_COST + _ROW_COST * (precision == "int8"))
    return narrow * _MIN_GAIN <= wide
