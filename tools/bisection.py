"""Finds the node at which our answer parts from the reference."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace

from ..compiler.driver import compile_with
from ..compiler.instrument import Instrument
from ..compiler.options import CompileOptions
from ..runtime.description import Description
from ..runtime.errors import Error
from ..runtime.feeds import Shapes
from ..targets.emulation import load_or_emulate
from ..toolchain.folders import work_folder
from .comparison import Comparison, Oracle, Step, judge
from .timing import Progress


@dataclass(frozen=True)
class Search:
    """Bisects the model, ending it at one value at a time.

    Asking for all values at once would take one compile, but would undo the fusion at fault.
    """

    reference: Oracle
    library: Description  # whose options and tuning records each rebuild takes
    shapes: Shapes | None  # for a library of an earlier release, which records none
    threads: int | None
    tolerance: float
    progress: Progress

    def explain(self, output: str) -> tuple[str | None, str]:
        """Return the name of the first node that differs, if there is one, and a sentence."""
        try:
            wrong = self._compare(output)
            if not wrong.problem:
                return None, (
                    f'"{output}" agrees when it is compiled anew and alone; the library may be '
                    "from another model, or from another version of it"
                )
            wrong = self._earliest(wrong)
        except Error as error:
            return None, f"the search for the first node that differs failed: {error}"
        nodes = self.reference.steps([wrong.name])
        if not nodes:
            return None, f'"{wrong.name}", which no node computes, {wrong.problem}'
        return nodes[-1].name, (
            f"the first to differ is {nodes[-1].description}: its inputs agree, but "
            f'"{wrong.name}" {wrong.problem}'
        )

    def _earliest(self, wrong: Comparison) -> Comparison:
        agreeing: set[str] = set()
        cleared: set[str] = set()  # what an agreeing value depends on
        while True:
            nodes = self.reference.steps([wrong.name])
            # A Relu can hide an error from one reader, so the node's own inputs are always tried.
            direct = set(nodes[-1].inputs) if nodes else set()
            suspects = [
                n for n in _passed(nodes) if n not in (agreeing if n in direct else cleared)
            ]
            if not suspects:
                return wrong
            done = len(agreeing)
            self.progress("finding the node", done, done + len(suspects).bit_length())
            middle = self._compare(suspects[len(suspects) // 2])
            if middle.problem:
                wrong = middle
            else:
                agreeing.add(middle.name)
                cleared.update(_passed(self.reference.steps([middle.name])), agreeing)

    def _compare(self, name: str) -> Comparison:
        options = CompileOptions.of_library(self.library)
        shapes = self.shapes if options.shapes is None else options.shapes
        options = replace(options, shapes=shapes, output_names=[name])
        with work_folder() as folder:
            if records := self.library.document.get("options", {}).get("records"):
                (folder / "records").write_text("\n".join(map(json.dumps, records)))
                options = replace(options, records=folder / "records")
            path = compile_with(self.reference.path, folder / "model.so", options, Instrument())
            with load_or_emulate(path, self.threads) as net:
                (found,) = net.run(self.reference.feed)
        (expected,) = self.reference.values([name])
        return judge(self.reference, name, found, expected, self.tolerance)


def _passed(nodes: list[Step]) -> list[str]:
    """Return, in order, the values that one of these nodes computes and another reads."""
    read = {name for node in nodes for name in node.inputs if name}
    computing = (node for node in nodes if not node.is_constant)
    return [name for node in computing for name in node.outputs if name in read]
