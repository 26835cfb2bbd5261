"""Runs a model on the user's inputs, and keeps statistics of some of its tensors.

Feeds are read one at a time, so the memory is that of one run, however many there are.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ....ir.builder import GraphBuilder, errors_from
from ....ir.graph import Graph, Tensor
from ....runtime.arrays import dense_input, in_order
from ....runtime.description import Description
from ....runtime.dtypes import is_float
from ....runtime.errors import Error, ReturnCode
from ....runtime.feeds import Feed, Feeds, converted, given_inputs
from ....runtime.loader import load
from ....targets.catalog import resolve
from ....toolchain.folders import work_folder
from ...build import build_library
from ...instrument import Progress
from ...ops.narrow import Array
from ...options import CompileOptions
from ..weight_formats import choose_weight_formats

# Of each tensor. It is enough to see what clipping one value in ten thousand would cost.
_SAMPLE_ELEMENTS = 1 << 17


class Statistics:
    """Of a tensor, by channel, which is its last axis. `sample` is a uniform one of its rows."""

    def __init__(self, channels: int) -> None:
        self.low, self.high = (np.full(channels, x, np.float32) for x in (np.inf, -np.inf))
        self.rows, self._sum = 0, np.zeros(channels)
        self.sample, self._keys = np.empty((0, channels), np.float32), np.empty(0)
        self._random = np.random.default_rng(0)

    @property
    def mean(self) -> Array:
        return (self._sum / self.rows).astype(np.float32)

    def add(self, values: Array) -> None:
        rows = values.reshape(-1, len(self.low))
        if not len(rows):
            return
        self.low, self.high = np.minimum(self.low, rows.min(0)), np.maximum(self.high, rows.max(0))
        self.rows += len(rows)
        self._sum += rows.sum(0, np.float64)
        # The rows with the lowest random keys.
        keys = np.concatenate([self._keys, self._random.random(len(rows))])
        kept, old = np.argsort(keys)[: max(_SAMPLE_ELEMENTS // rows.shape[1], 64)], len(self._keys)
        earlier, later = kept[kept < old], kept[kept >= old]
        self.sample = np.concatenate([self.sample[earlier], rows[later - old]])
        self._keys = keys[np.concatenate([earlier, later])]


def calibrate(
    graph: Graph, tensors: Iterable[Tensor], feeds: Feeds, progress: Progress
) -> dict[Tensor, Statistics]:
    """Return those of the tensors that any feed gives a value."""
    probes = {f"\0{number}": x for number, x in enumerate(dict.fromkeys(tensors))}
    items, host = listed(feeds), resolve("host")
    progress("calibration", 0, 1)
    probed = replace(graph, outputs={**graph.outputs, **probes})
    with GraphBuilder.for_rewriting(probed).active():
        probed = choose_weight_formats(probed, host, CompileOptions())
    found: dict[Tensor, Statistics] = {}
    with work_folder() as folder:
        net = load(build_library(probed, host, folder / "float.so", header=False))
    with net:
        for number, (label, feed) in enumerate(read_feeds(items, net.description), 1):
            with errors_from(label):
                results = dict(zip((y.name for y in net.outputs), net.run(feed), strict=True))
                for name, tensor in probes.items():
                    values = results.pop(name)
                    found.setdefault(tensor, Statistics(values.shape[-1])).add(values)
                    _require_finite(found[tensor], tensor)
            progress("calibration", number, number + 1)
    return {tensor: statistics for tensor, statistics in found.items() if statistics.rows}


def _require_finite(statistics: Statistics, tensor: Tensor) -> None:
    if statistics.rows and not np.isfinite([statistics.low, statistics.high]).all():
        source = tensor.node.source if tensor.node else "an input"
        raise Error(f"it makes a NaN or an infinity in {source}; leave this feed out")


def listed(feeds: Feeds) -> Iterable[Mapping[str, Any] | Path]:
    """Check what can be checked before any work. Folders become their files."""
    example = "give a list of dicts of inputs, .npz files, or a folder of those"
    if isinstance(feeds, Mapping):
        raise Error(f"calibration is one dict; {example}")
    if isinstance(feeds, str | os.PathLike):
        feeds = [feeds]
    if not isinstance(feeds, Iterable) or isinstance(feeds, bytes | np.ndarray):
        raise Error(f"calibration is of the type {type(feeds).__name__}; {example}")

    def items(given: Iterable[object]) -> Iterator[Mapping[str, Any] | Path]:
        for number, item in enumerate(given):
            if isinstance(item, Mapping):
                yield item
            elif isinstance(item, str | os.PathLike):
                yield from _files(Path(item))
            else:
                found = f"calibration feed {number} is of the type {type(item).__name__}"
                raise Error(f"{found}; {example}")

    return list(items(feeds)) if isinstance(feeds, Sequence) else items(feeds)


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise Error(f"there is no calibration file or folder {path}", ReturnCode.INVALID_PATH)
    if not path.is_dir():
        return [path]
    # macOS leaves a hidden twin beside each file.
    files = [x for x in path.iterdir() if x.suffix.lower() in (".npz", ".npy") and x.name[0] != "."]
    if not files:
        remedy = "write each feed there with numpy.savez(path, NAME=array)"
        raise Error(f"the calibration folder {path} has no .npz file; {remedy}")
    return sorted(files)


def read_feeds(
    items: Iterable[Mapping[str, Any] | Path], description: Description
) -> Iterator[tuple[str, Feed]]:
    """Yield each feed, whole and finite, with its name in messages."""
    is_empty = True
    for number, item in enumerate(items):
        label = (
            f"calibration file {item}" if isinstance(item, Path) else f"calibration feed {number}"
        )
        with errors_from(label):
            values = in_order(given_inputs(description, item), description.inputs, "input")
            feed = {}
            for tensor, value in zip(description.inputs, values, strict=True):
                value = converted(value, tensor) if isinstance(item, Path) else value
                feed[tensor.name] = array = dense_input(value, tensor)
                if is_float(array.dtype) and not np.isfinite(array).all():
                    remedy = "mend it, or leave this feed out"
                    raise Error(f'input "{tensor.name}" has a NaN or an infinity; {remedy}')
        is_empty &= bool(feed) and not any(array.size for array in feed.values())
        yield label, feed
    if is_empty:
        raise Error("the calibration data is empty; give some dozens of real inputs")
