"""What LiteRT computes for any tensor in a TFLite model, and how far its own kernels disagree."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ..compiler.frontends.tflite.model import Entry
from ..compiler.frontends.tflite.reading import read_model
from ..runtime.arrays import Array
from ..runtime.feeds import Feed
from .comparison import Distance, Step, resembles
from .dequantising import dequantise_all, dequantise_weights
from .nudging import nudges
from .peers import failures_of, litert_call

_FAILURES = (RuntimeError, ValueError)  # what LiteRT raises


class LiteRtReference:
    """The answers are those of the last of `runs` on the same feed, with the state carried on."""

    def __init__(self, path: Path, feed: Feed, signature: str | None = None, runs: int = 1) -> None:
        self._runs = runs
        self.path = path
        self.feed = feed
        self.nudges_coarsely = False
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

    def values(self, names: Sequence[str]) -> list[Array]:
        with failures_of("litert", self.path):
            return self._answers(names, self.feed, xnnpack=True)

    def other_values(self, names: Sequence[str]) -> Iterator[list[Array]]:
        runs = [(self.feed, False), *((x.feed(self.feed), True) for x in nudges(coarse=False))]
        for feed, xnnpack in runs:
            with suppress(*_FAILURES):
                yield self._answers(names, feed, xnnpack)

    def slack(self, names: Sequence[str], expected: Sequence[Array]) -> list[float]:
        """Allow a quantised value one step, and twice what LiteRT's two sets of kernels differ by.

        The format does not say how to round, and later layers magnify a step's difference.
        """
        entries = self._entries(names)
        if not self._quantised(entries):
            return [0.0] * len(names)
        with failures_of("litert", self.path):
            plain = self._answers(names, self.feed, xnnpack=False)
        return [
            self._step(entry) + 2 * Distance.between(one, other).largest
            if self._quantised([entry]) and one.shape == other.shape
            else 0.0
            for entry, one, other in zip(entries, plain, expected, strict=True)
        ]

    def float_values(self, names: Sequence[str]) -> list[Array] | None:
        """Both its sets of kernels may share a coarse table, or a ratio in fixed point."""
        entries = self._entries(names)
        if not self._quantised(entries):
            return None
        model = self._ending_at(entries)
        with suppress(*_FAILURES):
            dequantise_all(model)
            return self._run(_packed(model), self.feed, xnnpack=False)
        return None

    def _entries(self, names: Sequence[str]) -> list[Entry]:
        return list(self._model.find(names).values())

    def _quantised(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the quantised tensors that are computed on the way to these."""
        operations = self._model.needed_for(entries)
        return [y for each in operations if not each.is_constant for y in each.outputs if y.quant]

    def _step(self, entry: Entry) -> float:
        last = self._model.needed_for([entry])[-1]
        source = last.inputs[0] if last.kind == "DEQUANTIZE" else None
        return float(source.quant.scale.max()) if source and source.quant else bool(entry.quant)

    def _answers(self, names: Sequence[str], feed: Feed, xnnpack: bool) -> list[Array]:
        """Run the file. Given float data and 8-bit weights, LiteRT rounds the data to 8 bits too.

        So it runs again with float weights, and that answer counts if it is like the first.
        """
        entries = self._entries(names)
        model = self._ending_at(entries)
        is_whole = entries == list(self._model.outputs.values()) and self._model.signature is None
        rounded = self._run(self.path if is_whole else _packed(model), feed, xnnpack)
        with suppress(*_FAILURES):
            if dequantise_weights(model):
                pairs = zip(self._run(_packed(model), feed, xnnpack=False), rounded, strict=True)
                return [exact if resembles(exact, own) else own for exact, own in pairs]
        return rounded

    def _run(self, model: Path | bytes, feed: Feed, xnnpack: bool) -> list[Array]:
        if xnnpack:
            with suppress(RuntimeError):  # it fails on some models that the plain kernels run
                return self._last_answers(litert_call(model, feed, 1))
        return self._last_answers(litert_call(model, feed, 1, xnnpack=False))

    def _last_answers(self, call: Callable[[], list[Array]]) -> list[Array]:
        for _ in range(self._runs - 1):
            call()
        return call()

    def _ending_at(self, outputs: Sequence[Entry]) -> Any:
        """Return the file as LiteRT's own schema reads it, with these outputs."""
        needed = self._model.needed_for(outputs, state=self._runs > 1)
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
            # A file may leave out an empty list, as of CALL_ONCE.
            node.inputs, node.outputs = (
                [] if x is None else x for x in (node.inputs, node.outputs)
            )
        return model


def int16_inputs(path: Path, signature: str | None) -> list[int]:
    """Return the positions of the inputs that are quantised to 16 bits."""
    inputs = read_model(path, signature).inputs
    return [i for i, entry in enumerate(inputs) if entry.quant and entry.dtype == "int16"]


def _packed(model: Any) -> bytes:
    builder = import_module("flatbuffers").Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
