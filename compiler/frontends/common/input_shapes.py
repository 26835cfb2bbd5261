"""Fixes or renames the extents that a model declares for its inputs, as the user asks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TypeAlias

from ....ir.limits import check_rank, check_size
from ....ir.symbolic import Shape, symbol
from ....runtime.errors import Error
from ....runtime.feeds import GivenShape, is_independent, named_shapes
from ....runtime.feeds import Shapes as Shapes

# A number, a name, or None for a dynamic extent without a name.
Declared: TypeAlias = int | str | None


def resolve_shapes(
    declared: Mapping[str, list[Declared] | None], shapes: Shapes
) -> dict[str, Shape]:
    """Return each input's shape. One that is declared as None has no rank, and must be given."""
    shapes = named_shapes(shapes, declared)
    for name, shape in shapes.items():
        if name not in declared:
            known = ", ".join(f'"{name}"' for name in declared) or "none"
            raise Error(f'a shape is given for "{name}", which is no input; the inputs are {known}')
        _check_given(name, declared[name], shape)
    shapes = {
        name: [None if is_independent(n) else n for n in shape] for name, shape in shapes.items()
    }
    for name, extents in declared.items():
        check_rank(len(shapes.get(name, extents or ())), f'input "{name}"')
    resolved = {
        name: tuple(symbol(n) if isinstance(n, str) else int(n) for n in shape)
        for name, shape in _named(_resolved(declared, shapes)).items()
    }
    for name, found in resolved.items():
        check_size(found, f'input "{name}"')
    return resolved


def _text(shape: Sequence[Declared]) -> str:
    return f"[{', '.join('?' if extent is None else str(extent) for extent in shape)}]"


def _is_extent(given: Declared) -> bool:
    if isinstance(given, Integral):
        return int(given) >= -1
    return given is None or (isinstance(given, str) and given != "")


def _check_given(name: str, declared: list[Declared] | None, given: GivenShape) -> None:
    found = f'input "{name}" is given the shape'
    if isinstance(given, str | Integral):
        raise Error(f'{found} {given!r}; give a sequence of extents, such as (1, "seq")')
    found += f" {_text(given)}"
    if not all(map(_is_extent, given)):
        raise Error(f"{found}; each extent must be a name, -1, or a whole number of at least 0")
    if declared is None:
        return
    found += f", but is {_text(declared)} in the model"
    if len(given) != len(declared):
        raise Error(f"{found}; give {len(declared)} extents")
    for axis, (old, new) in enumerate(zip(declared, given, strict=True)):
        if isinstance(old, int) and old != new:
            raise Error(f"{found}; axis {axis} is fixed, and must be {old}")


def _resolved(
    declared: Mapping[str, list[Declared] | None], shapes: Shapes
) -> dict[str, list[Declared]]:
    """Apply the given shapes, and carry them to the other uses of each name in the model."""
    meanings: dict[str, list[int | str]] = defaultdict(list)
    for name, shape in shapes.items():
        for old, new in zip(declared[name] or (), shape, strict=False):
            if isinstance(old, str) and new is not None and new not in (old, *meanings[old]):
                meanings[old].append(new)

    def follow(name: str, extent: Declared) -> Declared:
        options = meanings.get(extent) if isinstance(extent, str) else None
        if options and len(options) > 1:
            raise Error(
                f'input "{name}" has the extent "{extent}", which is given as both {options[0]} '
                f'and {options[1]}; make them agree, or give "{name}" a shape of its own'
            )
        return options[0] if options else extent

    result: dict[str, list[Declared]] = {}
    for name, in_file in declared.items():
        if in_file is not None:
            pairs = zip(in_file, shapes.get(name, in_file), strict=True)
            result[name] = [follow(name, old) if new == old else new for old, new in pairs]
        elif name in shapes:
            result[name] = list(shapes[name])
        else:
            raise Error(
                f'input "{name}" has no rank in the file; give its shape, as in '
                f"--shape {name}=1x3x224x224"
            )
    return result


def _named(shapes: Mapping[str, list[Declared]]) -> dict[str, list[int | str]]:
    """Give each unnamed extent a name that no other has."""
    taken = {extent for shape in shapes.values() for extent in shape}

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    return {
        name: [fresh(f"{name}_{axis}") if n is None else n for axis, n in enumerate(shape)]
        for name, shape in shapes.items()
    }
