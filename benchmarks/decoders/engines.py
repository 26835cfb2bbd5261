"""nnkiln and ONNX Runtime as decoders."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

import nnkiln
from nnkiln.runtime.arrays import Array
from nnkiln.tools.peers import import_peer, onnxruntime_session

from .decoder import Inputs, ids_and_mask


class SessionDecoder:
    """A library that was compiled with `state=`."""

    def __init__(self, library: Path, threads: int, inputs: Inputs = ids_and_mask) -> None:
        self._net = nnkiln.load(library, threads)
        self._session = self._net.session()
        self._inputs = inputs
        self._length = 0

    def reset(self, capacity: int) -> None:
        self._session.reset()
        self._length = 0

    def feed(self, tokens: Array) -> Array:
        (logits,) = self._session.run(self._inputs(tokens, self._length))
        self._length += len(tokens)
        last: Array = logits[0, -1]
        return last

    def close(self) -> None:
        self._session.close()
        self._net.close()


class CopyingDecoder:
    """Any engine on a file as it is written: the outputs after the logits are the next cache."""

    def __init__(
        self,
        run: Callable[[dict[str, Array]], Sequence[Array]],
        empty_cache: Mapping[str, Array],
        inputs: Inputs,
    ) -> None:
        self._run = run
        self._empty_cache = self._cache = empty_cache
        self._inputs = inputs
        self._length = 0

    def reset(self, capacity: int) -> None:
        self._cache = self._empty_cache
        self._length = 0

    def feed(self, tokens: Array) -> Array:
        logits, *present = self._run({**self._inputs(tokens, self._length), **self._cache})
        self._cache = dict(zip(self._cache, present, strict=True))
        self._length += len(tokens)
        last: Array = logits[0, -1]
        return last

    def close(self) -> None:
        """The caller owns the engine."""


class SharedBufferDecoder:
    """ONNX Runtime as onnxruntime-genai runs its files: past and present are the same memory."""

    def __init__(self, file: Path, threads: int) -> None:
        self._session = onnxruntime_session(file, threads)
        self._binding = self._session.io_binding()
        self._value_of = import_peer("onnxruntime").OrtValue.ortvalue_from_numpy
        model = json.loads(file.with_name("genai_config.json").read_text())["model"]
        self._config = model["decoder"]
        self._logits: Array = np.empty((1, 1, model["vocab_size"]), np.float32)
        self._binding.bind_ortvalue_output("logits", self._value_of(self._logits))
        self._caches: dict[str, Array] = {}  # a binding does not keep its array alive
        self._capacity = self._length = 0

    def reset(self, capacity: int) -> None:
        self._length = 0
        if capacity == self._capacity:
            return
        self._capacity = capacity
        shape = (1, self._config["num_key_value_heads"], capacity, self._config["head_size"])
        for present in self._session.get_outputs()[1:]:
            past = present.name.replace("present", "past_key_values")
            self._caches[past] = np.zeros(shape, np.float32)
            value = self._value_of(self._caches[past])
            self._binding.bind_ortvalue_input(past, value)
            self._binding.bind_ortvalue_output(present.name, value)

    def feed(self, tokens: Array) -> Array:
        feed = ids_and_mask(tokens, self._length)
        for name, array in feed.items():
            self._binding.bind_cpu_input(name, array)
        self._session.run_with_iobinding(self._binding)
        self._length += len(tokens)
        last: Array = self._logits[0, -1]
        return last

    def close(self) -> None:
        del self._binding, self._session
