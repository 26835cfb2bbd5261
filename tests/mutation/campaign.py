"""Makes each case from a seed and its number, and takes it as far as a user's command would."""

import math
import random
from functools import cached_property

import nnkiln
from conformance.cases import all_modules
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.runtime.errors import ReturnCode
from nnkiln.runtime.feeds import DEFAULT_EXTENT, make_feed
from tflite_files import File

from .capped import outcomes
from .mindspore_mutants import MindsporeMutants
from .onnx_mutants import OnnxMutants
from .stored_mutants import CacheMutants, LibraryMutants, RecordMutants, product
from .tflite_mutants import TfliteMutants

# How many of each 24 cases. Models have by far the most to check.
READERS = {"onnx": 11, "tflite": 5, "mindspore": 4, "library": 2, "records": 1, "cache": 1}
# A valid model may take any time to run, so one with more elements is only compiled.
_MAX_ELEMENTS = 1 << 22


class Campaign:
    """`whole` is the share of the accepted models and records that is compiled and run."""

    def __init__(self, folder, seed, readers=tuple(READERS), whole=0.02, modules=None):
        self.folder, self.seed, self.whole, self._modules = folder, seed, whole, modules
        self._turns = [reader for reader in readers for _ in range(READERS[reader])]
        self._mutants = {reader: getattr(self, f"_{reader}") for reader in readers}
        # What these import and cache, each worker inherits.
        nnkiln.compile(product(), folder / "whole.so")
        f = File()
        f.output(f.input((1,)))
        read_graph(f.save(folder / "plain.tflite"))

    @cached_property
    def _onnx(self):
        return OnnxMutants(self._modules or all_modules())

    @cached_property
    def _tflite(self):
        return TfliteMutants()

    @cached_property
    def _mindspore(self):
        return MindsporeMutants()

    @cached_property
    def _library(self):
        return LibraryMutants(self.folder)

    @cached_property
    def _records(self):
        return RecordMutants()

    @cached_property
    def _cache(self):
        return CacheMutants(self._library.path)

    def reader(self, number):
        return self._turns[number % len(self._turns)]

    def path(self, number):
        return self.folder / f"model{self._mutants[self.reader(number)].suffix}"

    def run(self, numbers):
        return outcomes(self.attempt, numbers)

    def attempt(self, number):
        rng, reader = random.Random(f"{self.seed}/{number}"), self.reader(number)
        mutants, path = self._mutants[reader], self.path(number)
        path.write_bytes(mutants.make(rng, self.folder))
        is_whole, library = rng.random() < self.whole, self.folder / "whole.so"
        if reader not in ("onnx", "tflite", "mindspore"):
            mutants.read(path)
            if is_whole and reader == "records":
                _run(nnkiln.compile(product(), library, records=path))
            return
        try:
            if rng.random() < 0.1:
                nnkiln.inspect(path)
            graph = simplify(read_graph(path))
            if is_whole:
                nnkiln.compile(path, library)
        except nnkiln.Error as error:
            # For a file this small, the cap on memory is no excuse.
            assert error.code != ReturnCode.MEMORY_ERROR
            raise
        if is_whole and _is_light(graph):
            _run(library)


def _is_light(graph):
    """A loop may have any count, and a window any size: its taps are counted squared."""
    if any("bodies" in node.attributes for node in graph.nodes):
        return False
    windows = [node.attributes["window"] for node in graph.nodes if "window" in node.attributes]
    tensors = [*graph.inputs.values(), *(y for node in graph.nodes for y in node.outputs)]
    shapes = [*(x.shape for x in tensors), *(window.size * 2 for window in windows)]
    extents = [[n if isinstance(n, int) else DEFAULT_EXTENT for n in shape] for shape in shapes]
    return all(math.prod(shape) < _MAX_ELEMENTS for shape in extents)


def _run(library):
    with nnkiln.load(library, threads=1) as net:
        net.run(make_feed(net.description))
