"""The arrays that commands read, make up and write."""

from __future__ import annotations

import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, read_array

from .arrays import Array, dense_input
from .description import Description, TensorInfo
from .dtypes import is_float
from .errors import Error, ReturnCode
from .text import terminable

Feed: TypeAlias = dict[str, Array]
# An extent of -1, "?" or None is dynamic, and independent of every other.
GivenShape: TypeAlias = Sequence[int | str | None]
Shapes: TypeAlias = Mapping[str, GivenShape]
AnyShapes: TypeAlias = Shapes | GivenShape  # a bare shape is that of the only input
Inputs: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | list[Path]
# Dicts of inputs, or .npz files of them; or one such file, or a folder of them.
Feeds: TypeAlias = Iterable[Mapping[str, Any] | str | os.PathLike[str]] | str | os.PathLike[str]

ONLY_INPUT = ""  # what a bare shape is filed under, until the inputs are known

DEFAULT_BATCH = 1
DEFAULT_EXTENT = 64  # a multiple of the strides of the usual image networks
_TOKEN_IDS = 100  # below the size of any ordinary vocabulary
_FLAT_FLOAT = 0.7  # not exact in binary, so that its sums round
_FLAT_LEVEL = 100

_MAX_MEMBER = 65_535  # in bytes, of a name in a zip file


def make_feed(
    description: Description,
    inputs: Inputs | None = None,
    shapes: AnyShapes | None = None,
    seed: int = 0,
) -> Feed:
    """Return an array for every input: the one in `inputs`, or else a random one."""
    if seed < 0:
        raise Error(f"the seed is {seed}; give a whole number from 0 up")
    tensors = {tensor.name: tensor for tensor in description.inputs}
    given = given_inputs(description, inputs)
    shapes = named_shapes(by_input(shapes) or {}, tensors)
    for name in (*given, *shapes):
        if name not in tensors:
            raise Error(f'there is no input "{name}"; the model\'s inputs are {_listed(tensors)}')
    if not isinstance(inputs, Mapping):
        given = {name: converted(array, tensors[name]) for name, array in given.items()}
    feed = {name: dense_input(value, tensors[name]) for name, value in given.items()}
    extents = _extents(description, [*shapes_of(feed).items(), *shapes.items()])
    generator = np.random.default_rng(seed)
    for name, tensor in tensors.items():
        if name not in feed:
            shape = tuple(extents[n] if isinstance(n, str) else n for n in tensor.shape)
            try:
                feed[name] = np.asarray(_random(tensor, shape, generator), tensor.dtype, order="C")
            except (MemoryError, ValueError):
                message = f'cannot allocate input "{name}" as {list(shape)}; give a smaller shape'
                raise Error(message, ReturnCode.MEMORY_ERROR) from None
    return {name: feed[name] for name in tensors}


def flat_feed(feed: Feed, given: Collection[str]) -> Feed | None:
    """Return `feed` with one value throughout each input of random data, if it has any.

    Rounding errors that cancel in noise add up on a blank page, or in silence.
    """
    flat = {
        name: np.full_like(array, _FLAT_FLOAT if is_float(array.dtype) else _FLAT_LEVEL)
        for name, array in feed.items()
        if name not in given
        and "mask" not in name.lower()
        and (is_float(array.dtype) or (array.dtype.name in ("int8", "uint8") and array.ndim > 2))
    }
    return feed | flat if flat else None


def by_input(shapes: AnyShapes | None) -> Shapes | None:
    if isinstance(shapes, list | tuple):
        return {ONLY_INPUT: shapes} if shapes else {}
    return cast("Shapes | None", shapes)


def named_shapes(shapes: Shapes, inputs: Collection[str]) -> Shapes:
    """Give a bare shape to the only input."""
    if ONLY_INPUT not in shapes or ONLY_INPUT in inputs:
        return shapes
    if len(inputs) != 1 or len(shapes) != 1:
        raise Error(
            f"a shape without a name is for a model's only input, and must be the only shape; "
            f"the inputs are {_listed(inputs)}, so write NAME=1x5"
        )
    return dict.fromkeys(inputs, shapes[ONLY_INPUT])


def is_independent(extent: object) -> bool:
    return extent is None or (isinstance(extent, str | Integral) and extent in (-1, "?"))


def given_inputs(description: Description, inputs: Inputs | None) -> Mapping[str, Any]:
    """Return by name what the user gave. Arrays without names are the inputs in order."""
    if inputs is None or isinstance(inputs, Mapping):
        return inputs or {}
    names = {terminable(tensor.name): tensor.name for tensor in description.inputs}
    named: Feed = {}
    unnamed: list[Array] = []
    for path in inputs if isinstance(inputs, list) else [inputs]:
        for name, array in read_arrays(Path(path)).items():
            if name not in names and re.fullmatch(r"arr_\d+", name):  # as numpy.savez numbers them
                unnamed.append(array)
            elif named.setdefault(names.get(name, name), array) is not array:
                raise Error(f'input "{name}" is in two of the files; give it once')
    rest = [name for name in names.values() if name not in named]
    if unnamed and len(unnamed) != len(rest):
        raise Error(
            f"the arrays without a name number {len(unnamed)}, but the inputs left for them are "
            f"{_listed(rest)}; give one for each, or name them with numpy.savez(path, NAME=array)"
        )
    return named | dict(zip(rest, unnamed, strict=False))


def converted(array: Array, tensor: TensorInfo) -> Array:
    """Return a file's array in the input's type, with a warning. Only a float may be rounded."""
    old, new = array.dtype, tensor.dtype
    if old.name == new.name or old.kind not in "biuf":
        return array
    with np.errstate(all="ignore"):
        result = array.astype(new)
        is_same = (result.astype(old) == array) & ((result < 0) == (array < 0))
    found = f'input "{tensor.name}" has dtype {old}'
    rounds = old.kind == "f" and is_float(new)
    lost = np.isfinite(array) & ~np.isfinite(result) if rounds else ~is_same
    if lost.any():
        raise Error(
            f"{found}, and its value {array[lost][0]} does not fit the model's {new}; "
            "scale or round the data, and save it in that type"
        )
    change = "changes no value"
    if (rounded := ~is_same & np.isfinite(array)).any():
        errors = np.abs(result[rounded].astype(np.float64) / array[rounded] - 1)
        change = f"rounds values by up to {errors.max():.0e} of their size"
    warnings.warn(f"{found}; it is converted to {new}, which {change}", stacklevel=2)
    return result


def _listed(names: Collection[str]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def read_arrays(path: Path) -> Feed:
    """Read an .npz file, or the array of an .npy file as "arr_0"."""
    try:
        with path.open("rb") as file:
            if file.read(len(MAGIC_PREFIX)) == MAGIC_PREFIX:
                file.seek(0)
                return {"arr_0": read_array(file, allow_pickle=False)}
        # By member, since `numpy.load` confuses an array "a.npy" with the member that holds "a".
        with zipfile.ZipFile(path) as archive:
            return {
                member.removesuffix(".npy"): read_array(archive.open(member), allow_pickle=False)
                for member in archive.namelist()
            }
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", ReturnCode.INVALID_PATH) from None
    except (
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise Error(
            f"cannot read {path}: {error}; write it with numpy.savez(path, NAME=array)",
            ReturnCode.INVALID_FILE,
        ) from None


def shapes_of(feed: Feed) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feed.items()}


def _extents(description: Description, known: Sequence[tuple[str, GivenShape]]) -> dict[str, int]:
    """Choose each dynamic extent: as the known shapes have it, or else by default."""
    declared = {tensor.name: tensor.shape for tensor in description.inputs}
    extents: dict[str, int] = {}
    for name, shape in known:
        wanted = declared[name]
        found = f'input "{name}" is given the shape {_text(shape)}'
        if len(shape) != len(wanted) or any(
            isinstance(old, int) and old != new for old, new in zip(wanted, shape, strict=True)
        ):
            raise Error(f"{found}, but the model takes {_text(wanted)}")
        for old, new in zip(wanted, shape, strict=True):
            if (
                isinstance(old, str)
                and isinstance(new, int)
                and not is_independent(new)
                and extents.setdefault(old, new) != new
            ):
                raise Error(f'{found}, but "{old}" is {extents[old]} elsewhere; make them agree')
    first = next(iter(declared.values()), ())
    for name, shape in declared.items():
        for axis, extent in enumerate(shape):
            if isinstance(extent, str):
                default = DEFAULT_EXTENT if axis else DEFAULT_BATCH
                # A decoder's mask has an extent of its own, which starts as that of its tokens.
                if description.states and "mask" in name.lower() and len(shape) == len(first):
                    like = first[axis]
                    default = like if isinstance(like, int) else extents.get(like, default)
                low, high = description.ranges.get(extent, (default, default))
                extents.setdefault(extent, min(max(default, low), high))
    return extents


def _text(shape: GivenShape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _random(tensor: TensorInfo, shape: tuple[int, ...], generator: np.random.Generator) -> Any:
    name, dtype = tensor.name.lower(), tensor.dtype
    if "mask" in name:
        return np.ones(shape, dtype)
    if is_float(dtype):
        return generator.standard_normal(shape, np.float32)
    if dtype.kind == "b":
        return generator.integers(0, 2, shape)
    if "type" in name or "segment" in name:
        return np.zeros(shape, dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).copy()
    if dtype.itemsize == 1:  # pixels, or quantised values
        return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
    return generator.integers(0, _TOKEN_IDS, shape)


def check_writable(path: Path, names: Collection[str]) -> None:
    if _is_npy(path) and len(names) != 1:
        raise Error(
            f"cannot write {path}: an .npy file holds one array, and the outputs are "
            f"{_listed(names)}; write {path.with_suffix('.npz')}"
        )


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file, or the only array if the name ends in .npy."""
    check_writable(path, arrays)
    try:
        if _is_npy(path):
            (array,) = arrays.values()
            with path.open("wb") as file:
                np.save(file, array, allow_pickle=False)
        else:
            _write_archive(path, arrays)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}", ReturnCode.INVALID_PATH) from None


def _is_npy(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _write_archive(path: Path, arrays: Mapping[str, Array]) -> None:
    members: dict[str, Array] = {}
    for name, array in arrays.items():
        member = f"{terminable(name)}.npy"
        if member in members or len(member.encode()) > _MAX_MEMBER:
            problem = "is taken once NUL is spelled out" if member in members else "is too long"
            message = f'cannot write {path}: the name "{name[:80]}" {problem}; rename that output'
            raise Error(message)
        members[member] = array
    # `numpy.savez` would rename the file, and cannot store an array that is called "file".
    with zipfile.ZipFile(path, "w") as archive:
        for member, array in members.items():
            with archive.open(member, "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)
