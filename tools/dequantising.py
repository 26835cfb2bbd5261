"""Makes float models of quantised TFLite ones, in LiteRT's own schema.

The stored numbers stay as they are. Operators are added, so that it is LiteRT that decodes them.
"""

from __future__ import annotations

from copy import copy
from importlib import import_module
from typing import Any

import numpy as np

_PRODUCTS = (
    *("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "SVDF"),
    *("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"),
    *("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"),
)
_LEVELS = ("INT8", "UINT8", "INT16")


def dequantise_weights(model: Any) -> bool:
    """Give float weights to the products of float data. Return whether there were any."""
    changed = [_Editor(model, graph).dequantise_weights() for graph in model.subgraphs]
    return any(changed)


def dequantise_all(model: Any) -> None:
    """Compute in float32, clamped to each tensor's range. Outputs are levels, not rounded."""
    _Editor(model, model.subgraphs[0]).dequantise_all()


class _Editor:
    def __init__(self, model: Any, graph: Any) -> None:
        self.schema = import_module("ai_edge_litert.schema_py_generated")
        self.types, self.kinds = self.schema.TensorType, self.schema.BuiltinOperator
        self.model, self.graph = model, graph
        self.nodes, graph.operators = graph.operators or [], []

    def dequantise_weights(self) -> bool:
        for node in self.nodes:
            operands = [self.graph.tensors[i] for i in node.inputs if i >= 0]
            has_float_data = any(
                x.type == self.types.FLOAT32 and not self._is_stored(x) for x in operands
            )
            if has_float_data and self._is_one_of(node, *_PRODUCTS):
                node.inputs = [self._float_weight(index) for index in node.inputs]
            self.graph.operators.append(node)
        return len(self.graph.operators) > len(self.nodes)

    def _float_weight(self, index: int) -> int:
        tensor = self.graph.tensors[index]
        if index >= 0 and self._is_stored(tensor) and (blocks := self._blocks(tensor)):
            return self._decoded_by_block(index, blocks)
        if index < 0 or not (_is_quantised(tensor) and self._is_stored(tensor)):
            return index
        if tensor.type == self.types.UINT8:  # beside float data, LiteRT's kernels take it as signed
            signed = copy(tensor)
            signed.type = self.types.INT8
            index = self._add(signed)
        return self._decoded(index)

    def _blocks(self, tensor: Any) -> Any:
        details = tensor.quantization and tensor.quantization.details
        is_blockwise = isinstance(details, self.schema.BlockwiseQuantizationT)
        return details if is_blockwise and tensor.shape[-1] % details.blockSize == 0 else None

    def _decoded_by_block(self, index: int, blocks: Any) -> int:
        """LiteRT's DEQUANTIZE knows no blocks, so each becomes a row, with one scale."""
        rows = self._float_rows(index, blocks.blockSize)
        if blocks.zeroPoints > 0:
            zeros = self._float_rows(blocks.zeroPoints, 1)
            rows = self._emit("SUB", [rows, zeros], self._float_like(rows))
        scales = self._float_rows(blocks.scales, 1)
        rows = self._emit("MUL", [rows, scales], self._float_like(rows))
        shape = self._constant(np.asarray(self.graph.tensors[index].shape, np.int32))
        return self._emit("RESHAPE", [rows, shape], self._float_like(index))

    def _float_rows(self, index: int, width: int) -> int:
        """Return a stored tensor's numbers as they are, in float32 and in rows of this width."""
        tensor = copy(self.graph.tensors[index])
        tensor.shape, tensor.shapeSignature = [int(np.prod(tensor.shape)) // width, width], None
        tensor.quantization = None
        if tensor.type == self.types.FLOAT32:
            return self._add(tensor)
        if tensor.type not in (self.types.FLOAT16, self.types.INT32):
            tensor.quantization = self.schema.QuantizationParametersT()
            tensor.quantization.scale, tensor.quantization.zeroPoint = [1.0], [0]
        kind, rows = "CAST" if tensor.type == self.types.INT32 else "DEQUANTIZE", self._add(tensor)
        return self._emit(kind, [rows], self._float_like(rows))

    def dequantise_all(self) -> None:
        floats: dict[int, int] = {}  # by the index of a quantised tensor

        def real(index: int) -> int:
            if index >= 0 and index not in floats and _is_quantised(self.graph.tensors[index]):
                floats[index] = self._decoded(index)
            return floats.get(index, index)

        for node in self.nodes:
            outputs = list(node.outputs)
            quantised = [i for i in outputs if _is_quantised(self.graph.tensors[i])]
            node.inputs = [real(index) for index in node.inputs]
            node.outputs = [self._float_like(i) if i in quantised else i for i in outputs]
            if self._is_one_of(node, "QUANTIZE", "DEQUANTIZE"):
                self._emit("CAST", node.inputs, node.outputs[0])
            else:
                self.graph.operators.append(node)
            for old, new in zip(outputs, node.outputs, strict=True):
                if old in quantised:
                    floats[old] = self._clamped(new, self.graph.tensors[old])
        self.graph.outputs = [
            self._levels(floats[i], self.graph.tensors[i]) if i in floats else i
            for i in self.graph.outputs
        ]

    def _decoded(self, index: int) -> int:
        tensor = self.graph.tensors[index]
        if tensor.type in (self.types.INT32, self.types.INT64):  # a bias
            whole = self._emit("CAST", [index], self._float_like(index))
            return self._apply("MUL", whole, tensor.quantization.scale)
        return self._emit("DEQUANTIZE", [index], self._float_like(index))

    def _clamped(self, index: int, quantised: Any) -> int:
        name = next((x for x in _LEVELS if getattr(self.types, x) == quantised.type), "INT32")
        limits, (scale, zero) = np.iinfo(name.lower()), _scale_and_zero(quantised)
        raised = self._apply("MAXIMUM", index, (limits.min - zero) * scale)
        return self._apply("MINIMUM", raised, (limits.max - zero) * scale)

    def _levels(self, index: int, quantised: Any) -> int:
        scale, zero = _scale_and_zero(quantised)
        return self._apply("ADD", self._apply("DIV", index, scale), zero)

    def _apply(self, kind: str, index: int, operand: Any) -> int:
        constant = self._constant(np.asarray(operand, np.float32))
        return self._emit(kind, [index, constant], self._float_like(index))

    def _constant(self, values: Any) -> int:
        constant, buffer = self.schema.TensorT(), self.schema.BufferT()
        constant.type, constant.shape = getattr(self.types, values.dtype.name.upper()), values.shape
        constant.buffer, buffer.data = len(self.model.buffers), values.reshape(-1).view(np.uint8)
        self.model.buffers.append(buffer)
        return self._add(constant)

    def _emit(self, kind: str, inputs: list[int], output: int) -> int:
        code, node = self.schema.OperatorCodeT(), self.schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(self.kinds, kind)
        node.opcodeIndex, node.inputs, node.outputs = (
            len(self.model.operatorCodes),
            inputs,
            [output],
        )
        self.model.operatorCodes.append(code)
        self.graph.operators.append(node)
        return output

    def _float_like(self, index: int) -> int:
        tensor = copy(self.graph.tensors[index])
        tensor.type, tensor.buffer = self.types.FLOAT32, 0
        tensor.quantization = tensor.sparsity = None
        return self._add(tensor)

    def _add(self, tensor: Any) -> int:
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def _is_stored(self, tensor: Any) -> bool:
        data = self.model.buffers[tensor.buffer].data
        return data is not None and len(data) > 0

    def _is_one_of(self, node: Any, *kinds: str) -> bool:
        code = self.model.operatorCodes[node.opcodeIndex]
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        return number in [getattr(self.kinds, kind) for kind in kinds]


def _is_quantised(tensor: Any) -> bool:
    scale = tensor.quantization and tensor.quantization.scale
    is_float = tensor.type == 0  # which a converter may leave a scale on
    return scale is not None and len(scale) > 0 and not is_float


def _scale_and_zero(tensor: Any) -> tuple[float, int]:
    zero = tensor.quantization.zeroPoint
    return float(tensor.quantization.scale[0]), 0 if zero is None else int(zero[0])
