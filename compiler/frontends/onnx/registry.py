"""The converters, each of which translates one ONNX operator onto the core.

    @converter("Flatten")
    def flatten(x: Tensor, *, axis: int = 1) -> Tensor: ...

Positional parameters are the node's inputs, with None for one that is left out. Keyword-only ones
are its attributes, in snake case; a node with any other attribute is refused. A converter that has
the keyword `output_count` is told how many outputs the node lists. Before it is called, the node
has been checked against the operator's schema.
"""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from ..common.unsupported import unsupported
from .values import Value

OLDEST_OPSET = 1  # `legacy.py` brings those below 7 up to it
# An operator that a later opset revises is refused until its converter is held to that revision.
NEWEST_OPSET = 29

Translation: TypeAlias = Callable[..., Value | Sequence[Value]]
Function = TypeVar("Function", bound=Translation)


@dataclass(frozen=True)
class Converter:
    translate: Translation

    @cached_property
    def _keywords(self) -> frozenset[str]:
        parameters = inspect.signature(self.translate).parameters.values()
        return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)

    @cached_property
    def _takes_any(self) -> bool:
        return inspect.getfullargspec(self.translate).varkw is not None

    def __call__(
        self, operands: Sequence[Value | None], attributes: Mapping[str, Any], output_count: int
    ) -> Sequence[Value]:
        keywords = {"output_count": output_count} if "output_count" in self._keywords else {}
        for name, value in attributes.items():
            keyword = re.sub("(?<=.)(?=[A-Z])", "_", name).lower()
            if keyword not in self._keywords and not self._takes_any:
                raise unsupported(f"the attribute {name} is not supported; export without it")
            keywords[keyword] = value
        results = self.translate(*operands, **keywords)
        return results if isinstance(results, Sequence) else [results]


# By operator, then by the first opset that the converter serves.
CONVERTERS: dict[str, dict[int, Converter]] = defaultdict(dict)


def converter(*op_types: str, since: int = 1) -> Callable[[Function], Function]:
    """Register a function for the opsets from `since` up to the operator's next converter."""

    def register(function: Function) -> Function:
        for op_type in op_types:
            assert since not in CONVERTERS[op_type], f"{op_type} has two converters"
            CONVERTERS[op_type][since] = Converter(function)
        return function

    return register


def find_converter(op_type: str, opset: int) -> Converter | None:
    versions = CONVERTERS.get(op_type, {})
    since = max((since for since in versions if since <= opset), default=None)
    return None if since is None else versions[since]
