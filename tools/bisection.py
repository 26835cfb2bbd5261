"""Finds the node at which our answer parts from the reference."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field, replace

import numpy as np

from ..compiler.driver import compile_with
from ..compiler.instrument import Instrument
from ..compiler.options import CompileOptions
from ..runtime.arrays import Array
from ..runtime.description import Description
from ..runtime.dtypes import DTYPE_CODES
from ..runtime.errors import Error
from ..runtime.feeds import Shapes
from ..targets.emulation import load_or_emulate
from ..toolchain.folders import work_folder
from .allowances import judge
from .comparison import Comparison, Oracle, Step
from .timing import Progress

_JUMP = 30  # an error this many times smaller than a later one is not taken for its cause
_FEW = 32  # values that are probed all at once


@dataclass(frozen=True)
class Search:
    """Compiles the model three times or so, with some inner values as its outputs.

    First comes the wrong output alone, then values spread over the model, and then all those just
    before the first wrong one. Asking for all values at once would undo the fusion at fault.
    """

    reference: Oracle
    library: Description  # whose options and tuning records each rebuild takes
    shapes: Shapes | None  # for a library of an earlier release, which records none
    threads: int | None
    tolerance: float
    widen: bool
    progress: Progress
    _probed: dict[str, Comparison] = field(default_factory=dict)
    _with_nan: set[str] = field(default_factory=set)  # where the reference has none

    def explain(self, output: str) -> tuple[str | None, str]:
        """Return the name of the first node that differs, if there is one, and a sentence."""
        try:
            self.progress("finding the node", 0, 3)
            self._probe([output])
            options = CompileOptions.of_library(self.library)
            if options.weights and not self._probed[output].problem:
                return None, (
                    f'"{output}" agrees when it is compiled without weights={options.weights!r}, '
                    "so narrowing costs this much, unless the library is from another model; give "
                    "wider weights, or a tolerance that allows it"
                )
            if self._has_precision and not self._probed[output].problem:
                return None, (
                    f'"{output}" agrees when it is compiled without precision='
                    f"{options.precision!r}, so narrowing costs this much, unless the library is "
                    "from another model; verify on real inputs, or tune with a tolerance"
                )
            if not self._probed[output].problem:
                return None, (
                    f'"{output}" agrees when it is compiled anew and alone; the library may be '
                    "from another model, or from another version of it"
                )
            wrong = self._probed[self._earliest(output)]
        except Error as error:
            return None, f"the search for the first node that differs failed: {error}"
        nodes = self.reference.steps([wrong.name])
        if not nodes:
            return None, f'"{wrong.name}", which no node computes, {wrong.problem}'
        node, fault = nodes[-1], f'"{wrong.name}" {wrong.problem}'
        if wrong.name in self._with_nan:
            return node.name, f"the first to make a NaN is {node.description}: {fault}"
        inputs = [self._probed[name] for name in node.inputs if name in self._probed]
        if before := [x.difference for x in inputs if x.problem]:
            jump = f"the error jumps from {max(before):.1e} to {wrong.difference:.1e}"
            return node.name, f"{jump} at {node.description}: {fault}"
        return node.name, (
            f"the first to differ is {node.description}: its inputs agree, but {fault}"
        )

    @property
    def _has_precision(self) -> bool:
        precision = CompileOptions.of_library(self.library).precision
        return precision != "float32" and not self.library.device

    def _earliest(self, wrong: str) -> str:
        compiles = 1
        while True:
            nodes = self.reference.steps([wrong])
            if cause := next((x for x in _passed(nodes) if self._may_cause(x, wrong)), None):
                wrong = cause
                continue
            suspects = self._suspects(nodes)
            if not suspects:
                return wrong
            if compiles == 1 and len(suspects) > _FEW:
                stride = math.isqrt(len(suspects))
                suspects = suspects[stride // 2 :: stride]
            self.progress("finding the node", compiles, max(compiles + 1, 3))
            self._probe(suspects)
            compiles += 1

    def _may_cause(self, earlier: str, wrong: str) -> bool:
        if wrong in self._with_nan:
            return earlier in self._with_nan
        found = self._probed.get(earlier)
        least = min(self._probed[wrong].difference, 1) / _JUMP
        return bool(found and found.problem and found.difference >= least)

    def _suspects(self, nodes: list[Step]) -> list[str]:
        """Return the values between the last of these nodes and those that were probed."""
        if not nodes:
            return []
        passed = _passed(nodes)
        cleared = set(_passed(self.reference.steps([x for x in passed if x in self._probed])))
        # A Relu can hide an error from one reader, so each suspect's own inputs are tried too.
        read = {
            name
            for node in nodes
            if cleared.isdisjoint(node.outputs)
            and (node is nodes[-1] or self._probed.keys().isdisjoint(node.outputs))
            for name in node.inputs
        }
        return [name for name in passed if name in read and name not in self._probed]

    def _probe(self, names: list[str]) -> None:
        self._probed.update({name: Comparison(name, 0.0, None) for name in names})
        answers = zip(names, self.reference.values(names), strict=True)
        expected = {name: value for name, value in answers if _is_tensor(value)}
        if not expected:
            return
        names, wanted = list(expected), list(expected.values())
        found = self._run(names)
        results = judge(self.reference, names, found, wanted, self.tolerance, self.widen)
        for result, ours, theirs in zip(results, found, wanted, strict=True):
            self._probed[result.name] = result
            if result.problem and np.isnan(ours).sum() > np.isnan(theirs).sum():
                self._with_nan.add(result.name)

    def _run(self, names: list[str]) -> list[Array]:
        options = CompileOptions.of_library(self.library)
        shapes = self.shapes if options.shapes is None else options.shapes
        options = replace(options, shapes=shapes, output_names=names, state=None, state_dtype=None)
        options = replace(options, weights=None)  # or the first matmul would always differ
        if self._has_precision:
            options = replace(options, precision="float32")
        with work_folder() as folder:
            if records := self.library.document.get("options", {}).get("records"):
                (folder / "records").write_text("\n".join(map(json.dumps, records)))
                options = replace(options, records=folder / "records")
            path = compile_with(self.reference.path, folder / "model.so", options, Instrument())
            with load_or_emulate(path, self.threads) as net:
                return net.run(self.reference.feed)


def _is_tensor(value: object) -> bool:
    """A sequence or a string can be no library's output."""
    return isinstance(value, np.ndarray) and value.dtype.name in DTYPE_CODES


def _passed(nodes: list[Step]) -> list[str]:
    """Return, in order, the values that one of these nodes computes and another reads."""
    read = {name for node in nodes for name in node.inputs if name}
    computing = (node for node in nodes if not node.is_constant)
    return [name for node in computing for name in node.outputs if name in read]
