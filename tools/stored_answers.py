"""Inputs and outputs that another engine left in a file, for `verify` to compare with."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from ..runtime.arrays import Array
from ..runtime.description import Description, TensorInfo
from ..runtime.dtypes import is_float
from ..runtime.errors import Error
from ..runtime.feeds import Feed, Inputs, Shapes, converted, given_inputs, make_feed, read_arrays
from ..runtime.text import terminable
from .comparison import Comparison, compare

Expected: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

# Any slack makes `compare` measure integers as it does floats. This one allows no step by itself.
_UNDER_A_STEP = 1e-9


class StoredAnswers:
    """An array that is neither an input nor an output is refused, unless `allows_others`."""

    def __init__(self, expected: Expected, allows_others: bool) -> None:
        self._allows_others = allows_others
        if isinstance(expected, Mapping):
            self.title = "the expected data"
            self._arrays = {name: np.asarray(value) for name, value in expected.items()}
        elif isinstance(expected, str | os.PathLike):
            self.title, self._arrays = Path(expected).name, read_arrays(Path(expected))
        else:
            found = f"expected is a {type(expected).__name__}"
            raise Error(f"{found}; give the path of an .npz file, or a dict of arrays")
        for name, array in self._arrays.items():
            if array.dtype.kind not in "biu" and not is_float(array.dtype):
                raise Error(f'"{name}" in {self.title} is {array.dtype}; it must hold numbers')

    def feed(
        self, library: Description, inputs: Inputs | None, shapes: Shapes | None, seed: int
    ) -> Feed:
        """Return the inputs: those in `inputs`, or else stored ones, or else random ones."""
        keys = self._keys(library.inputs, "in")
        known = {*keys.values(), *self._output_keys(library)}
        if not self._allows_others and (others := [x for x in self._arrays if x not in known]):
            raise Error(
                f"{self.title} holds {_listed(others)}, which the model lacks; its inputs are "
                f"{_listed([x.name for x in library.inputs])}, or in0, in1 and so on"
            )
        tensors = {tensor.name: tensor for tensor in library.inputs}
        given = make_feed(library, inputs, shapes, seed) if inputs is not None else {}
        arrays = {name: given[name] for name in given_inputs(library, inputs)}
        for name in keys.keys() - arrays.keys():
            arrays[name] = converted(self._arrays[keys[name]], tensors[name])
        if missing := [name for name in tensors if name not in arrays]:
            warnings.warn(
                f"{self.title} lacks {_listed(missing)}, so random data of the seed {seed} is "
                "used; store the inputs beside the answers, or give them with --inputs",
                stacklevel=3,
            )
        return make_feed(library, arrays, shapes, seed)

    def compared(
        self, library: Description, found: Sequence[Array], tolerance: float, with_bytes: bool
    ) -> list[Comparison]:
        """With `with_bytes` the tolerance holds for 8-bit integers too, as for quantised levels."""
        results = []
        for tensor, key, y in zip(library.outputs, self._output_keys(library), found, strict=True):
            slack = _UNDER_A_STEP if with_bytes and y.dtype.name in ("int8", "uint8") else 0.0
            results.append(compare(tensor.name, y, self._arrays[key], tolerance, slack))
        return results

    def _output_keys(self, library: Description) -> list[str]:
        keys = self._keys(library.outputs, "out", "arr_")  # as numpy.savez numbers arrays
        for position, tensor in enumerate(library.outputs):
            if tensor.name not in keys:
                raise Error(
                    f'{self.title} lacks the output "{tensor.name}", and holds '
                    f"{_listed(list(self._arrays))}; store it by that name, or as out{position}"
                )
        return list(keys.values())

    def _keys(self, tensors: Sequence[TensorInfo], *prefixes: str) -> dict[str, str]:
        """Return the key of each tensor that is stored: all by position, if they can be."""
        for prefix in prefixes:
            numbered = {tensor.name: f"{prefix}{i}" for i, tensor in enumerate(tensors)}
            is_by_name = all(tensor.name in self._arrays for tensor in tensors)
            if not is_by_name and all(key in self._arrays for key in numbered.values()):
                return numbered
        found = {}
        for i, tensor in enumerate(tensors):
            spellings = tensor.name, terminable(tensor.name), f"{prefixes[0]}{i}"
            if keys := [key for key in spellings if key in self._arrays]:
                found[tensor.name] = keys[0]
        return found


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"
