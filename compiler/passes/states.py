"""Pairing inputs with the outputs that they become, as `state=` asks."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from ...ir.graph import Graph, State
from ...ir.symbolic import format_shape
from ...runtime.errors import Error
from ..options import CompileOptions
from ..program.states import starting_shapes

# What exporters add to a name, to say that it is before a run or after it.
_BEFORE = re.compile(r"past(_key_values?)?")
_AFTER = re.compile(r"present(_key_values?)?")
_INPUT_WORDS = re.compile(r"^(in|input|prev|old)[_.]|[_.](in|input|prev|old)$")
_OUTPUT_WORDS = re.compile(r"^(out|output|next|new)[_.]|[_.](out|output|next|new)$|N$")
_STATE_WORDS = re.compile(r"cache|state", re.IGNORECASE)
_NAMES_SHOWN = 12


def with_states(graph: Graph, options: CompileOptions) -> Graph:
    """Add to the states that the frontend has found."""
    taken = {name for state in graph.states for name in (state.input, state.output)}
    inputs = [name for name in graph.inputs if name not in taken]
    outputs = [name for name in graph.outputs if name not in taken]
    pairs = options.state or {}
    if isinstance(pairs, str):
        pairs = usual_pairs(inputs, outputs)
        if not pairs and not graph.states:
            raise Error(
                "state is 'auto', but no input and output have the usual names of a cache, such as "
                f'"past.0.key" and "present.0.key"; the inputs are {_listed(inputs)} and the '
                f"outputs are {_listed(outputs)}, so name the pairs, as in --state INPUT=OUTPUT"
            )
    if options.state_dtype and not pairs and not graph.states:
        raise Error(f"state_dtype is {options.state_dtype!r}, but there is no state; give `state`")
    _check_names(pairs, inputs, outputs)
    added = [_state(graph, name, output) for name, output in pairs.items()]
    if added:
        graph = replace(graph, states=(*graph.states, *added))
    starting_shapes(graph)  # for its errors, before the long work
    return graph


def usual_pairs(inputs: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    presents = {_AFTER.sub("past", name): name for name in outputs if _AFTER.search(name)}
    # Only a name that says so is a state: "in_image" does not become "out_image".
    presents |= {
        _OUTPUT_WORDS.sub("", name): name
        for name in outputs
        if _OUTPUT_WORDS.search(name) and _STATE_WORDS.search(name) and "hidden_states" not in name
    }
    keys = {name: _INPUT_WORDS.sub("", _BEFORE.sub("past", name)) for name in inputs}
    return {name: presents[key] for name, key in keys.items() if key in presents}


def _check_names(pairs: Mapping[str, str], inputs: list[str], outputs: list[str]) -> None:
    first_with: dict[str, str] = {}
    for name, output in pairs.items():
        found = f'state pairs "{name}" with "{output}"'
        if name not in inputs:
            raise Error(f'{found}, but there is no input "{name}"; they are {_listed(inputs)}')
        if output not in outputs:
            raise Error(f'{found}, but there is no output "{output}"; they are {_listed(outputs)}')
        if first_with.setdefault(output, name) != name:
            raise Error(f'{found}, as it does "{first_with[output]}"; give each its own output')


def _state(graph: Graph, name: str, output: str) -> State:
    before, after = graph.inputs[name], graph.outputs[output]
    fixed = zip(before.shape, after.shape, strict=False)
    if (before.dtype, before.rank) != (after.dtype, after.rank) or any(
        isinstance(old, int) and isinstance(new, int) and old != new for old, new in fixed
    ):
        raise Error(
            f'state pairs "{name}", which is {before.dtype} {format_shape(before.shape)}, with '
            f'"{output}", which is {after.dtype} {format_shape(after.shape)}; '
            "an output must fit the input that it becomes"
        )
    # Optimum's merged decoders compute these in the first run, and give an empty tensor after it.
    return State(name, output, is_kept_if_empty=".encoder." in name)


def _listed(names: list[str]) -> str:
    shown = ", ".join(f'"{name}"' for name in names[:_NAMES_SHOWN]) or "none"
    rest = len(names) - _NAMES_SHOWN
    return f"{shown} and {rest} more" if rest > 0 else shown
