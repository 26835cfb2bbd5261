"""Rewrites each layer of a plan in its precision."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....ir.builder import GraphBuilder, translating
from ....ir.graph import Graph, Node, Tensor, constant
from ....ir.operator import Kind, number
from ....ir.problems import NARROW_WEIGHT
from ...ops import elementwise as e
from ...ops.control_flow import Body
from ...ops.convolution import max_pool
from ...ops.low_precision import half_correlate, half_dot, quantize_rows, round_to_byte
from ...ops.movement import concat, narrow
from ...ops.narrow import Array, NarrowMatrix, narrow_dot
from ...ops.quantized import byte_correlate, byte_dot
from ..rewriting import repeat, rewrite
from ..weight_quantization import narrowed
from .layers import WEIGHTS_ONLY, Layer
from .settings import Encoding, Plan, Setting

SWITCHES = "\0switches"


def with_precisions(graph: Graph, plan: Plan) -> Graph:
    with GraphBuilder.for_rewriting(graph).active():
        lowered = _Lowering(plan).apply(graph)
    return replace(lowered, precisions={x.name: setting.as_json() for x, setting in plan.items()})


def with_switches(graph: Graph, plan: Plan) -> Graph:
    """Compute each layer both ways. One more input, a bool for each, says which result goes on."""
    switches, places = Tensor("bool", (len(plan),)), {x.node: (i, x) for i, x in enumerate(plan)}

    def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        if node not in places:
            return None
        place, layer = places[node]
        low = _Lowering(plan).layer(layer, inputs[0])
        return e.where(narrow(switches, 0, place, 1), low, repeat(node, inputs))

    with GraphBuilder.for_rewriting(graph).active():
        return replace(rewrite(graph, rule), inputs={**graph.inputs, SWITCHES: switches})


@dataclass(frozen=True)
class _Affine:
    """`sums * scale + bias`, and then perhaps a ReLU. Rounding it folds into the two vectors."""

    sums: Tensor
    scale: Array
    bias: Array
    has_relu: bool = False

    def tensor(self) -> Tensor:
        result = e.multiply(self.sums, _floats(self.scale))
        result = e.add(result, _floats(self.bias)) if self.bias.any() else result
        return e.relu(result) if self.has_relu else result


class _Lowering:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._layers = plan, {layer.node: layer for layer in plan}
        self._affines: dict[Tensor, _Affine] = {}  # by tensor of the new graph
        self._codes: dict[tuple[Tensor, bytes, int], Tensor] = {}
        # By tensor of the old graph, for those that integer convolutions read.
        self._encodings = {
            layer.x: setting.encoding
            for layer, setting in plan.items()
            if layer.is_convolution and setting.encoding
        }

    def apply(self, graph: Graph) -> Graph:
        bytes_only = {x for x in self._encodings if self._needs_no_floats(graph, x)}

        def rule(node: Node, inputs: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...] | None:
            if bodies := node.attributes.get("bodies"):
                new = tuple(Body(self.apply(x.graph), x.assignments) for x in bodies)
                return tuple(repeat(node, inputs, bodies=new))
            if node in self._layers:
                return self.layer(self._layers[node], inputs[0])
            if not bytes_only.isdisjoint(node.inputs):
                inputs = [
                    self._decoded(new, self._encodings[old]) if old in bytes_only else new
                    for old, new in zip(node.inputs, inputs, strict=True)
                ]
                return self._folded(node, inputs) or repeat(node, inputs)
            return self._folded(node, inputs)

        return rewrite(graph, rule)

    def _needs_no_floats(self, graph: Graph, x: Tensor) -> bool:
        """Say whether sums and the like may read a tensor's bytes, which alone are then stored."""

        def takes_bytes(reader: Node) -> bool:
            if reader in self._layers:
                return self._plan[self._layers[reader]].precision == "int8"
            kinds = (Kind.ELEMENTWISE, Kind.REDUCTION)
            return reader.operator.kind in kinds or reader.operator in (concat, max_pool)

        readers = graph.readers.get(x)
        is_inner = bool(readers) and x.node is not None and x not in graph.results
        return is_inner and all(map(takes_bytes, readers or ()))

    def layer(self, layer: Layer, x: Tensor) -> Tensor:
        setting = self._plan[layer]
        if setting.precision in WEIGHTS_ONLY:
            matrix = narrowed(NarrowMatrix.of_floats(layer.weight), WEIGHTS_ONLY[setting.precision])
            return narrow_dot(x, *matrix.tensors(), format=matrix.format)
        if setting.precision == "int8":
            rule = self._convolution if layer.is_convolution else _matmul
            return rule(layer, x, setting)
        x, weight = e.cast(x, dtype=setting.precision), layer.weight.astype(setting.precision)
        if layer.is_convolution:
            return half_correlate(x, constant(weight), **layer.node.attributes)
        return half_dot(x, constant(weight.T))

    def _convolution(self, layer: Layer, x: Tensor, setting: Setting) -> Tensor:
        encoding, groups = setting.encoding, layer.node.attributes["groups"]
        assert encoding is not None
        weight = layer.weight.astype(np.float32)

        def by_filter(channels: Array) -> Array:
            own = np.repeat(channels.reshape(groups, -1), len(weight) // groups, 0)
            return own[:, None, None, :]

        codes, scale = _rounded(weight * by_filter(encoding.scales), setting.limit)
        # Rounding the weights shifts each result by as much on average, which the bias takes back.
        decoded = codes * scale[:, None, None, None] / by_filter(encoding.scales)
        shift = ((weight - decoded) * by_filter(encoding.means)).sum((1, 2, 3))
        operands = self._encoded(x, encoding), constant(codes), number(encoding.zero, "uint8")
        is_narrow = setting.limit <= NARROW_WEIGHT
        sums = byte_correlate(*operands, **layer.node.attributes, is_narrow=is_narrow)
        return self._noted(_Affine(e.cast(sums, dtype="float32"), scale, shift))

    def _noted(self, affine: _Affine) -> Tensor:
        self._affines[result := affine.tensor()] = affine
        return result

    def _folded(self, node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
        """Take a bias or a ReLU into the integer convolution before it."""
        for x, other in (inputs, inputs[::-1]) if node.operator is e.add else ():
            affine, bias = self._affines.get(x), other.data
            if not affine or affine.has_relu or bias is None or x.shape != node.output.shape:
                continue
            if bias.size in (1, *bias.shape[-1:]):
                return self._noted(replace(affine, bias=affine.bias + bias.reshape(-1)))
        if node.operator is e.relu and inputs[0] in self._affines:
            return self._noted(replace(self._affines[inputs[0]], has_relu=True))
        return None

    def _encoded(self, x: Tensor, encoding: Encoding) -> Tensor:
        key = (x, encoding.scales.tobytes(), encoding.zero)
        if key not in self._codes:
            self._codes[key] = self._encode(x, encoding)
        return self._codes[key]

    def _encode(self, x: Tensor, encoding: Encoding) -> Tensor:
        """Round as early as possible, so that pools and concatenations move bytes."""
        node, inverse, zero = x.node, 1 / encoding.scales, encoding.zero
        if node and node.operator is max_pool:
            with translating(node.source):
                return max_pool(self._encoded(node.inputs[0], encoding), **node.attributes)
        if node and node.operator is concat and node.attributes["axis"] == x.rank - 1:
            ends = np.cumsum([part.shape[-1] for part in node.inputs])[:-1]
            shares = zip(node.inputs, np.split(encoding.scales, ends), strict=True)
            parts = [self._encoded(y, replace(encoding, scales=scales)) for y, scales in shares]
            with translating(node.source):
                return concat(*parts, **node.attributes)
        affine = self._affines.get(x)
        if affine is None:
            has_relu = node is not None and node.operator is e.relu
            source = node.inputs[0] if node and has_relu else x
            affine = _Affine(source, np.ones(1), np.zeros(1), has_relu)
        steps = _Affine(affine.sums, affine.scale * inverse, affine.bias * inverse + zero)
        with translating(node.source if node else ""):
            return round_to_byte(steps.tensor(), lowest=zero if affine.has_relu else 0)

    def _decoded(self, x: Tensor, encoding: Encoding) -> Tensor:
        steps = e.cast(e.cast(self._encoded(x, encoding), dtype="int32"), dtype="float32")
        return _Affine(steps, encoding.scales, -encoding.zero * encoding.scales).tensor()


def _matmul(layer: Layer, x: Tensor, setting: Setting) -> Tensor:
    weight, encoding = layer.weight.astype(np.float32, copy=False), setting.encoding
    bias = np.zeros(len(weight), np.float32)
    if encoding:
        x = e.multiply(e.subtract(x, constant(encoding.means)), _floats(1 / encoding.scales))
        weight, bias = weight * encoding.scales, weight @ encoding.means
    codes, scale = _rounded(weight, setting.limit)
    rows, row_scale, row_zero = quantize_rows(x)
    is_narrow = setting.limit <= NARROW_WEIGHT
    sums = byte_dot(rows, constant(codes.T), number(0, "uint8"), is_narrow=is_narrow)
    share = e.multiply(row_zero, _floats(codes.sum(1, np.int64)))
    centred = e.subtract(e.cast(sums, dtype="float32"), share)
    return _Affine(e.multiply(centred, row_scale), scale, bias).tensor()


def _rounded(weight: Array, limit: int) -> tuple[Array, Array]:
    """Return int8 codes, and a scale for each index of the first axis."""
    axes = tuple(range(1, weight.ndim))
    largest = np.maximum(weight.max(axes, keepdims=True), -weight.min(axes, keepdims=True))
    scale = np.maximum(largest / np.float32(limit), np.finfo(np.float32).tiny)
    return np.rint(weight / scale).clip(-limit, limit).astype(np.int8), scale.ravel()


def _floats(values: Array) -> Tensor:
    return constant(values, "float32")
