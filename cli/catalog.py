"""`nnkiln targets`: what a library can be compiled for."""

from __future__ import annotations

from ..runtime.errors import Error
from ..targets import catalog
from ..targets.gpu import Target


def list_targets() -> list[Target]:
    found = []
    for name in catalog.names():
        try:
            found.append(catalog.resolve(name))
        except Error:
            continue  # a machine that is no target itself can still compile for the others
    return found
