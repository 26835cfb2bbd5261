"""The variables that a run changes, as states: each an input, and the output that it becomes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ....ir.builder import current_builder
from ....ir.graph import State, Tensor
from ...evaluate import constant_value
from ...ops.movement import reshape
from ..common.unsupported import unsupported
from .model import Entry
from .translation import Translator, Variable
from .values import Value

Key: TypeAlias = Entry | str


@dataclass(frozen=True)
class Change:
    """What runs do to a variable's shape: its rank, and the axes whose extents they change."""

    rank: int
    axes: frozenset[int]


@dataclass
class States:
    """`taken` are the names of the model's own inputs and outputs."""

    taken: set[str]
    inputs: dict[str, Tensor] = field(default_factory=dict)
    _states: dict[Key, State] = field(default_factory=dict)

    def add(self, translator: Translator, changes: Mapping[Key, Change]) -> None:
        """Have the translator read these variables from inputs, in place of their first values."""
        for key, change in changes.items():
            first = translator.read(key)
            shape = (1,) * (change.rank - first.tensor.rank) + first.tensor.shape
            name = self._new_name(_name(key))
            extents = tuple(
                current_builder().new_symbol("state") if axis in change.axes else extent
                for axis, extent in enumerate(shape)
            )
            initial = constant_value(reshape(first.tensor, shape=shape))
            if initial is None:
                raise unsupported(f'the variable "{name}" must start as a constant')
            self.inputs[name] = Tensor(first.dtype, extents)
            self._states[key] = State(name, self._new_name(f"{name}.next"), initial)
            value = Value(self.inputs[name], first.quant)
            translator.state[key] = Variable(value, value)

    def outputs(self, translator: Translator) -> dict[str, Tensor]:
        return {state.output: translator.read(key).tensor for key, state in self._states.items()}

    @property
    def pairs(self) -> tuple[State, ...]:
        return tuple(self._states.values())

    def _new_name(self, name: str) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        return name


def changed_variables(translator: Translator, known: Mapping[Key, Change]) -> dict[Key, Change]:
    """Return those that are `known` to change, with what this translation has found besides."""
    changes = dict(known)
    for key, variable in translator.state.items():
        if variable.initial is None or variable.final.tensor is variable.initial.tensor:
            continue
        before, after = variable.initial.tensor, variable.final.tensor
        if after.dtype != before.dtype or after.rank < before.rank:
            found = f'the variable "{_name(key)}" starts as {before}, and ends a run as {after}'
            raise unsupported(f"{found}; it must keep its type and its rank")
        padded = (1,) * (after.rank - before.rank) + before.shape
        axes = [i for i, n in enumerate(after.shape) if n != padded[i]]
        earlier = known[key].axes if key in known else frozenset()
        changes[key] = Change(after.rank, earlier.union(axes))
    return changes


def _name(key: Key) -> str:
    return key if isinstance(key, str) else key.name
