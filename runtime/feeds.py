"""The arrays that commands read, make up and write."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.format import read_array

from .arrays import Array, dense_input
from .description import Description, TensorInfo
from .dtypes import is_float
from .errors import Error, ReturnCode
from .text import terminable

Feed: TypeAlias = dict[str, Array]
Shapes: TypeAlias = Mapping[str, Sequence[int | str]]
Inputs: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

DEFAULT_BATCH = 1
DEFAULT_EXTENT = 64  # a multiple of the strides of the usual image networks
_TOKEN_IDS = 100  # below the size of any ordinary vocabulary
_FLAT_FLOAT = 0.7  # not exact in binary, so that its sums round
_FLAT_LEVEL = 100

_MAX_MEMBER = 65_535  # in bytes, of a name in a zip file


def make_feed(
    description: Description,
    inputs: Inputs | None = None,
    shapes: Shapes | None = None,
    seed: int = 0,
) -> Feed:
    """Return an array for every input: the one in `inputs`, or else a random one."""
    if seed < 0:
        raise Error(f"the seed is {seed}; give a whole number from 0 up")
    tensors = {tensor.name: tensor for tensor in description.inputs}
    given = given_inputs(description, inputs)
    for name in (*given, *(shapes or {})):
        if name not in tensors:
            known = ", ".join(f'"{name}"' for name in tensors) or "none"
            raise Error(f'there is no input "{name}"; the model\'s inputs are {known}')
    feed = {name: dense_input(value, tensors[name]) for name, value in given.items()}
    extents = _extents(description, [*shapes_of(feed).items(), *(shapes or {}).items()])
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


def flat_feed(description: Description, feed: Feed, inputs: Inputs | None) -> Feed | None:
    """Return `feed` with one value throughout each input of random data, if it has any.

    Rounding errors that cancel in noise add up on a blank page, or in silence.
    """
    given = given_inputs(description, inputs)
    flat = {
        name: np.full_like(array, _FLAT_FLOAT if is_float(array.dtype) else _FLAT_LEVEL)
        for name, array in feed.items()
        if name not in given
        and "mask" not in name.lower()
        and (is_float(array.dtype) or (array.dtype.name in ("int8", "uint8") and array.ndim > 2))
    }
    return feed | flat if flat else None


def given_inputs(description: Description, inputs: Inputs | None) -> Mapping[str, Any]:
    if not isinstance(inputs, str | os.PathLike):
        return inputs or {}
    names = {terminable(tensor.name): tensor.name for tensor in description.inputs}
    return {names.get(name, name): array for name, array in read_arrays(Path(inputs)).items()}


def read_arrays(path: Path) -> Feed:
    try:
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


def _extents(
    description: Description, known: Sequence[tuple[str, Sequence[int | str]]]
) -> dict[str, int]:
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
                and extents.setdefault(old, new) != new
            ):
                raise Error(f'{found}, but "{old}" is {extents[old]} elsewhere; make them agree')
    for shape in declared.values():
        for axis, extent in enumerate(shape):
            if isinstance(extent, str):
                default = DEFAULT_EXTENT if axis else DEFAULT_BATCH
                low, high = description.ranges.get(extent, (default, default))
                extents.setdefault(extent, min(max(default, low), high))
    return extents


def _text(shape: Sequence[int | str]) -> str:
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


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    members: dict[str, Array] = {}
    for name, array in arrays.items():
        member = f"{terminable(name)}.npy"
        if member in members or len(member.encode()) > _MAX_MEMBER:
            problem = "is taken once NUL is spelled out" if member in members else "is too long"
            message = f'cannot write {path}: the name "{name[:80]}" {problem}; rename that output'
            raise Error(message)
        members[member] = array
    # `numpy.savez` would rename the file, and cannot store an array that is called "file".
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for member, array in members.items():
                with archive.open(member, "w", force_zip64=True) as file:
                    np.save(file, array, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}", ReturnCode.INVALID_PATH) from None
