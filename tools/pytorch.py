"""Eager PyTorch, as the reference and the peer for a model that came from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch.utils import _pytree as pytree

from ..compiler.frontends.pytorch.export import Exported
from ..runtime.arrays import Array
from ..runtime.dlpack import from_dlpack
from ..runtime.errors import Error
from ..runtime.feeds import Feed
from ..toolchain.folders import work_folder
from .bisection import Search
from .comparison import Step, compare
from .nudging import nudges
from .peers import failures_of
from .reference import Reference


def example_feed(exported: Exported) -> Feed:
    """Return the inputs that the model was exported with, if it has kept them."""
    if exported.program is None or exported.program.example_inputs is None:
        return {}
    leaves, places = _leaves(exported)
    return {name: _as_array(leaves[place]) for name, place in places.items()}


def eager_call(exported: Exported, feed: Feed, threads: int | None = None) -> Callable[[], Any]:
    if exported.program is None:
        raise Error("this ONNXProgram has no ExportedProgram to run; save it, and give the file")
    module = exported.program.module() if exported.module is None else exported.module
    leaves, places = _leaves(exported)
    for name, place in places.items():
        is_number = isinstance(leaves[place], int | torch.SymInt)
        leaves[place] = feed[name].item() if is_number else _as_tensor(feed[name])
    arguments, keywords = pytree.tree_unflatten(leaves, exported.program.call_spec.in_spec)

    def call() -> Any:
        before = torch.get_num_threads()
        if threads is None or threads == before:
            with torch.no_grad():
                return module(*arguments, **keywords)
        torch.set_num_threads(threads)
        try:
            return call()
        finally:
            torch.set_num_threads(before)

    return call


def save_onnx(exported: Exported, path: Path) -> Path:
    model = onnx.ModelProto()
    model.CopyFrom(exported.model)  # saving takes the weights out of it
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def explain_by_export(exported: Exported, search: Search, output: str) -> tuple[str | None, str]:
    """Look for the first node that differs in the ONNX export, where ONNX Runtime can name it."""
    with work_folder() as folder:
        reference = Reference(save_onnx(exported, folder / "model.onnx"), search.reference.feed)
        try:
            (theirs,), (expected,) = (x.values([output]) for x in (reference, search.reference))
        except Error as error:
            return None, f"the search for the first node that differs failed: {error}"
        if problem := compare(output, theirs, expected, search.tolerance).problem:
            found = f'ONNX Runtime\'s "{output}" also {problem}'
            return None, f"{found}, so the ONNX export or its rounding differs from eager PyTorch"
        return replace(search, reference=reference).explain(output)


class TorchReference:
    """It knows only a model's outputs, and none of the values inside."""

    nudges_coarsely = False

    def __init__(self, exported: Exported, feed: Feed) -> None:
        self.path, self.feed, self._exported = Path("the model"), feed, exported

    def steps(self, names: Sequence[str]) -> list[Step]:
        return []

    def values(self, names: Sequence[str]) -> list[Array]:
        return self._run(names, self.feed)

    def other_values(self, names: Sequence[str]) -> Iterator[list[Array]]:
        return (self._run(names, nudge.feed(self.feed)) for nudge in nudges(False))

    def slack(self, names: Sequence[str], expected: Sequence[Array]) -> list[float]:
        return [0.0] * len(names)

    def float_values(self, names: Sequence[str]) -> list[Array] | None:
        return None

    def _run(self, names: Sequence[str], feed: Feed) -> list[Array]:
        with failures_of("PyTorch", self.path):
            returned = pytree.tree_leaves(eager_call(self._exported, feed)())
        outputs = (value.name for value in self._exported.model.graph.output)
        found = dict(zip(outputs, (x for x in returned if x is not None), strict=False))
        if inner := [name for name in names if name not in found]:
            raise Error(f'PyTorch gives no value "{inner[0]}"; choose among {", ".join(found)}')
        return [_as_array(found[name]) for name in names]


def _leaves(exported: Exported) -> tuple[list[Any], dict[str, int]]:
    """Return the flattened arguments, and the place among them of each of the library's inputs."""
    program = exported.program
    specs = [x.arg for x in program.graph_signature.input_specs if x.kind.name == "USER_INPUT"]
    places = [place for place, spec in enumerate(specs) if not hasattr(spec, "value")]
    leaves = [getattr(spec, "value", None) for spec in specs]
    if program.example_inputs is not None:
        leaves = pytree.tree_leaves(program.example_inputs)
    names = (value.name for value in exported.model.graph.input)
    return leaves, dict(zip(names, places, strict=False))


def _as_array(value: Any) -> Array:
    is_tensor = isinstance(value, torch.Tensor)
    return from_dlpack(value.detach().contiguous()) if is_tensor else np.asarray(value)


def _as_tensor(array: Array) -> Any:
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.tensor(array)
