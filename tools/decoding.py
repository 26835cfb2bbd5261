"""Feeds tokens to a decoder, with the mask and the positions that its inputs ask for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ..runtime.arrays import Array
from ..runtime.description import TensorInfo
from ..runtime.errors import Error
from ..runtime.feeds import Feed
from ..runtime.session import Session

# Long enough for the matmuls' full speed. Logits for this many positions are tens of megabytes.
_CHUNK = 256
_TOKENS = ("input_ids", "decoder_input_ids", "tokens", "ids")

# By name, an input's elements in a run that takes the positions from `start` up to `end`.
_MADE: Mapping[str, Callable[[int, int], ArrayLike]] = {
    "attention_mask": lambda start, end: np.ones(end, bool),
    "decoder_attention_mask": lambda start, end: np.ones(end, bool),
    "position_ids": np.arange,
    "cache_position": np.arange,
    "token_type_ids": lambda start, end: np.zeros(end - start, bool),
    "use_cache_branch": lambda start, end: start > 0,
    "num_logits_to_keep": lambda start, end: 1,
}


class Decoder:
    """Continues one sequence. The `given` inputs, such as an encoder's result, stay the same."""

    def __init__(self, session: Session, given: Feed) -> None:
        self._session, self._given = session, given
        self._inputs = {x.name: x for x in session.inputs if x.name not in given}
        self._name = next((name for name in _TOKENS if name in self._inputs), "")
        self._check_inputs()
        names = [tensor.name for tensor in session.outputs]
        self._logits = names.index("logits") if "logits" in names else 0
        length = self._inputs[self._name].shape[-1]
        self._chunk = length if isinstance(length, int) else _CHUNK
        self._tokens: list[int] = []

    def extend(self, tokens: Sequence[int]) -> Array:
        """Take in at least one more token, and return the logits of the one after them."""
        first = len(self._tokens)
        self._tokens += tokens
        end = len(self._tokens)
        if not self._session.description.states:
            return self._run(0, end)
        for start in range(first, end, self._chunk):
            logits = self._run(start, min(start + self._chunk, end))
        return logits

    def _run(self, start: int, end: int) -> Array:
        feed = dict(self._given)
        for name, tensor in self._inputs.items():
            values = self._tokens[start:end] if name == self._name else _MADE[name](start, end)
            feed[name] = _shaped(values, tensor)
        logits = self._session.run(feed)[self._logits]
        last: Array = logits.reshape(-1, logits.shape[-1])[-1]
        return last

    def _check_inputs(self) -> None:
        others = [name for name in self._inputs if name != self._name and name not in _MADE]
        outputs = self._session.outputs
        if not self._name or not self._inputs[self._name].shape or not outputs:
            listed = ", ".join(f'"{name}"' for name in self._inputs)
            raise Error(f'the library takes {listed}; a decoder takes "input_ids" and gives logits')
        if others and "past" in others[0]:
            found = f'the library takes its cache "{others[0]}" as an input'
            raise Error(f"{found}; compile the model with --state auto")
        if others:
            listed = ", ".join(f'"{name}"' for name in others)
            raise Error(f"the library also takes {listed}; give each with --inputs, or inputs=")


def _shaped(values: ArrayLike, tensor: TensorInfo) -> Array:
    """Return a batch of one."""
    array = np.asarray(values, tensor.dtype)
    return array.reshape((1,) * (len(tensor.shape) - array.ndim) + array.shape)
