"""Builds one group of a model into a library of its own, for trials."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..compiler.build import link_program
from ..compiler.codegen.kernels import build_kernels, build_uncached
from ..compiler.codegen.lowering import Lowering
from ..compiler.fusion.groups import Group
from ..compiler.ops.movement import copy
from ..compiler.program.builder import Lowered
from ..compiler.program.program import Buffer, Program, Storage
from ..ir.graph import Graph, Node, Tensor
from ..ir.symbolic import Shape, Symbol, estimate, substitute, symbol
from ..runtime.arrays import Array
from ..runtime.description import read_description
from ..runtime.dtypes import is_float
from ..runtime.trial import Executable
from ..schedules.choices import Choices
from ..targets.cpu import Cpu
from ..targets.gpu import Target
from ..toolchain.folders import work_folder

# A smaller constant arrives from memory in no time that could be measured.
_MIN_COLD_WEIGHT = 1024


@dataclass(frozen=True)
class Variant:
    """A group's kernels under one config."""

    choices: Choices
    schedule: str
    executable: Executable


@dataclass(frozen=True)
class CandidateBuilder:
    """Makes trial libraries for a target. They keep `extents` dynamic, and run at these values."""

    target: Target
    extents: Mapping[Symbol, int]

    @property
    def has_cold_weights(self) -> bool:
        """Weights that a trial passes in would have to be sent to an accelerator for each run."""
        return isinstance(self.target, Cpu)

    def variant(self, lowering: Lowering) -> Variant:
        """Copies before and after stand for the neighbours, and leave the caches as they would."""
        lowering = replace(lowering, symbols=lowering.used_symbols)
        sources, results = _sources(lowering), lowering.group.root.outputs
        inputs = {name: Tensor(t.dtype, t.shape) for name, t in sources.items()}
        outputs = {f"output {i}": Tensor(t.dtype, t.shape) for i, t in enumerate(results)}

        def copying(source: Tensor, destination: Tensor) -> Lowering:
            node = Node(copy, (source,), {}, "", (destination,))
            # No schedule has this knob. It keeps their names apart from a group's that only copies.
            return replace(lowering, group=Group([node]), choices={"neighbour": "yes"})

        before = list(map(copying, inputs.values(), sources.values()))
        after = list(map(copying, results, outputs.values()))
        copies = build_kernels([*before, *after], self.target, lambda *_: None)
        built = build_uncached(lowering, self.target)
        kernels = [*copies[: len(before)], built, *copies[len(before) :]]
        # An empty input, whose shape tells the library the dynamic extents.
        carrier = Tensor("bool", (0, *(symbol(s.name, s.last, s.signed) for s in lowering.symbols)))
        graph = Graph({"extents": carrier, **inputs}, outputs)
        output_names = {tensor: name for name, tensor in outputs.items()}
        lowered = Lowered(graph, output_names, lowering.placements, [*before, lowering, *after])
        first = sum(len(kernel.names) for kernel in kernels[: len(before)])
        program = lowered.program(kernels)
        operands = program.steps[first].buffers[: len(lowering.inputs)]
        program, weights = self._for_trials(program, operands)
        with work_folder() as folder:
            path = link_program(program, kernels, folder / "trial.so", self.target)
            library, steps = path.read_bytes(), read_description(path).steps
        own = [i for i, step in enumerate(steps) if step.kernel in built.names]
        executable = Executable(library, weights, (own[0], own[-1] + 1))
        return Variant(built.choices, built.plan.launches[-1].schedule, executable)

    def inputs(self, lowering: Lowering) -> dict[str, Array]:
        """Return seeded values for the inputs that all of a group's variants share."""
        generator = np.random.default_rng(0)
        arrays = {
            "extents": np.zeros((0, *map(self.extents.__getitem__, lowering.used_symbols)), bool)
        }
        for name, tensor in _sources(lowering).items():
            shape, dtype = self.concrete(tensor.shape), np.dtype(tensor.dtype)
            if is_float(dtype):
                arrays[name] = np.asarray(generator.standard_normal(shape, np.float32), dtype)
            else:  # wide integers are mostly indices or masks
                end = 256 if dtype.name.endswith("int8") else 2
                arrays[name] = np.asarray(generator.integers(0, end, shape)).astype(dtype)
        return arrays

    def concrete(self, shape: Shape) -> tuple[int, ...]:
        return tuple(estimate(substitute(extent, self.extents)) for extent in shape)

    def _for_trials(
        self, program: Program, operands: Sequence[Buffer]
    ) -> tuple[Program, dict[str, Array]]:
        """Fix the shapes of the inputs, and make inputs of the weights so that they can be cold."""
        carrier, *inputs = program.inputs
        changed = {buffer: replace(buffer, shape=self.concrete(buffer.shape)) for buffer in inputs}
        weights: dict[str, Array] = {}
        for position, buffer in enumerate(operands):
            data = buffer.data
            is_large = data is not None and data.nbytes >= _MIN_COLD_WEIGHT
            if self.has_cold_weights and data is not None and is_large and buffer not in changed:
                weights[name := f"weight {position}"] = data
                changed[buffer] = Buffer(Storage.INPUT, buffer.dtype, data.shape, name)
        steps = tuple(
            replace(step, buffers=tuple(changed.get(buffer, buffer) for buffer in step.buffers))
            for step in program.steps
        )
        return replace(program, inputs=(carrier, *changed.values()), steps=steps), weights


def _sources(lowering: Lowering) -> dict[str, Tensor]:
    return {f"input {i}": t for i, t in enumerate(lowering.inputs) if t.data is None}
