"""Pairing inputs with the outputs that they become, as `state=` asks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ...ir.graph import Graph, State
from ...runtime.errors import Error

_PAST = re.compile(r"past(_key_values)?")
_PRESENT = re.compile(r"present(_key_values)?")


def with_states(graph: Graph, asked: Mapping[str, str] | str | None) -> Graph:
    if asked is None:
        return graph
    pairs = _usual_pairs(graph.inputs, graph.outputs) if isinstance(asked, str) else asked
    for name, output in pairs.items():
        if name not in graph.inputs or output not in graph.outputs:
            raise Error(f"state pairs {name!r} with {output!r}, which the model lacks")
    return replace(graph, states=(*graph.states, *(State(*pair) for pair in pairs.items())))


def _usual_pairs(inputs: Iterable[str], outputs: Iterable[str]) -> dict[str, str]:
    presents = {_PRESENT.sub("past", name): name for name in outputs if _PRESENT.search(name)}
    pasts = {name: _PAST.sub("past", name) for name in inputs}
    return {name: presents[key] for name, key in pasts.items() if key in presents}
