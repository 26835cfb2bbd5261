"""What LiteRT computes for any tensor in a TFLite model, and how far its own kernels disagree."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import numpy as np

from ..compiler.frontends.tflite.model import Entry
from ..compiler.frontends.tflite.reading import read_model
from ..runtime.arrays import Array
from ..runtime.feeds import Feed
from .comparison import Step
from .peers import failures_of, litert_call

# Given float data and 8-bit weights, LiteRT rounds the data to 8 bits too.
_PRODUCTS = (
    *("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
)


class LiteRtReference:
    def __init__(self, path: Path, feed: Feed, signature: str | None = None) -> None:
        self.path = path
        self.feed = feed
        self._model = read_model(path, signature)

    def steps(self, names: Sequence[str]) -> list[Step]:
        operations = self._model.needed_for(list(self._model.find(names).values()))
        return [
            Step(
                operation.name,
                str(operation),
                [x.name for x in operation.inputs if x],
                [y.name for y in operation.outputs],
                operation.is_constant,
            )
            for operation in operations
        ]

    def values(self, names: Sequence[str], xnnpack: bool = True) -> list[Array]:
        entries = list(self._model.find(names).values())
        with failures_of("litert", self.path):
            model = self._ending_at(entries)
            if xnnpack:
                with suppress(RuntimeError):  # it fails on some models that the plain kernels run
                    return litert_call(model, self.feed, 1)()
            return litert_call(model, self.feed, 1, xnnpack=False)()

    def slack(self, name: str, expected: Array) -> float:
        """Allow a quantised model one step, and twice what LiteRT's two sets of kernels differ by.

        The format does not say how to round, and later layers magnify a step's difference.
        """
        (entry,) = self._model.find([name]).values()
        operations = self._model.needed_for([entry])
        if not any(y.quant for each in operations if not each.is_constant for y in each.outputs):
            return 0.0
        (plain,) = self.values([name], xnnpack=False)
        gaps = np.abs(plain.astype(np.float64) - expected)
        last = operations[-1]
        source = last.inputs[0] if last.kind == "DEQUANTIZE" else None
        step = float(source.quant.scale.max()) if source and source.quant else bool(entry.quant)
        return step + 2 * float(gaps[np.isfinite(gaps)].max(initial=0))

    def _ending_at(self, outputs: Sequence[Entry]) -> Path | bytes:
        """Return the model with these outputs, and with float weights for float data."""
        needed = self._model.needed_for(outputs)
        narrow = {
            weight: (weight.data.astype(np.float32) - weight.quant.zero) * weight.quant.scale
            for operation in needed
            if operation.kind in _PRODUCTS
            and any(x and x.data is None and x.dtype == "float32" for x in operation.inputs)
            for weight in operation.inputs
            if weight and weight.quant and weight.data is not None
        }
        is_whole = list(outputs) == list(self._model.outputs.values())
        if not narrow and is_whole and self._model.signature is None:
            return self.path
        schema = import_module("ai_edge_litert.schema_py_generated")
        content = self.path.read_bytes()
        model = schema.ModelT.InitFromPackedBuf(content, 0)
        for buffer in model.buffers:
            if buffer.offset > 1:
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = buffer.size = 0
        graphs, own = model.subgraphs, self._model.index
        graphs[0], graphs[own] = graphs[own], graphs[0]
        graph, model.signatureDefs = graphs[0], None
        graph.inputs = [entry.index for entry in self._model.inputs]
        graph.outputs = [entry.index for entry in outputs]
        pairs = zip(graph.operators or (), self._model.operations, strict=True)
        graph.operators = [node for node, operation in pairs if operation in needed]
        kinds = sorted(
            {node.opcodeIndex for each in model.subgraphs for node in each.operators or ()}
        )
        # LiteRT refuses a custom operator that is only listed.
        model.operatorCodes = [model.operatorCodes[kind] for kind in kinds]
        for node in (node for each in model.subgraphs for node in each.operators or ()):
            node.opcodeIndex = kinds.index(node.opcodeIndex)
        for weight, real in narrow.items():
            tensor, buffer = graph.tensors[weight.index], schema.BufferT()
            tensor.type, tensor.buffer = schema.TensorType.FLOAT32, len(model.buffers)
            tensor.quantization = tensor.sparsity = None
            buffer.data = real.astype(np.float32).reshape(-1).view(np.uint8)
            model.buffers.append(buffer)
        builder = import_module("flatbuffers").Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())
