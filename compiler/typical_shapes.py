"""The extents that kernels are planned for, where they stay dynamic."""

from __future__ import annotations

from numbers import Integral

from ..ir.graph import Graph
from ..ir.symbolic import Symbol, as_atom, format_shape
from ..runtime.errors import Error
from ..runtime.feeds import Shapes, named_shapes


def typical_extents(graph: Graph, shapes: Shapes) -> dict[str, int]:
    """Return, by name, the value of each dynamic extent in the typical shapes of some inputs."""
    found: dict[str, int] = {}
    for name, shape in named_shapes(shapes, graph.inputs).items():
        if name not in graph.inputs:
            known = ", ".join(f'"{name}"' for name in graph.inputs) or "none"
            given = f'a typical shape is given for "{name}", which is no input'
            raise Error(f"{given}; the inputs are {known}")
        declared, problem = graph.inputs[name].shape, f'the typical shape of "{name}" is {shape!r}'
        if isinstance(shape, str | Integral) or len(shape) != len(declared):
            raise Error(f"{problem}; give {len(declared)} numbers, for {format_shape(declared)}")
        for axis, (extent, size) in enumerate(zip(declared, shape, strict=True)):
            if not isinstance(size, Integral) or size < 0:
                raise Error(f"{problem}; each extent must be a whole number of at least 0")
            atom = as_atom(extent)
            wanted = found.setdefault(atom.name, int(size)) if isinstance(atom, Symbol) else extent
            if size != wanted:
                cause = f"is {extent}, which is given elsewhere as" if atom else "is fixed at"
                raise Error(f"{problem}, but axis {axis} {cause} {wanted}; make them agree")
    return {name: max(size, 1) for name, size in found.items()}
