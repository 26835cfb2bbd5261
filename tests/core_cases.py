"""Compiles many small graphs of core operators into one library, and holds them to NumPy.

Each runs at 1 and 3 threads, with a page that cannot be touched first right after and then right
before every input and output.
"""

import ctypes
import itertools
import math
import mmap
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

import nnkiln
from nnkiln.compiler.build import build_library, link_program, lower
from nnkiln.compiler.codegen.kernels import build_kernels
from nnkiln.compiler.options import CompileOptions
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.builder import GraphBuilder, translating
from nnkiln.ir.graph import Tensor, constant
from nnkiln.ir.problems import Window
from nnkiln.ir.symbolic import symbol
from nnkiln.targets import portable
from nnkiln.targets.catalog import resolve
from nnkiln.targets.cpu import Cpu
from nnkiln.targets.emulation import load_or_emulate


class Masking(Cpu):
    has_masks = True


class Indexing(Cpu):
    has_indexed_lanes = True


HOST = resolve("host")
# Other processors' sizes, in this one's instructions. LLVM splits a vector that is too wide.
OTHER_CPUS = {
    "avx512-sizes": replace(
        Masking(**vars(HOST)),
        vector_bytes=64,
        vector_registers=32,
        l1_bytes=48 << 10,
        l2_bytes=2 << 20,
    ),
    "neon-sizes": replace(
        Indexing(**vars(HOST)),
        vector_bytes=16,
        vector_registers=32,
        l1_bytes=64 << 10,
        l2_bytes=128 << 10,
    ),
}
if HOST.architecture == "x86_64":
    OTHER_CPUS["x86-64-v2"] = portable.X86_64_V2
# With AVX2, whose gathers, masks and shuffles are unlike those of AVX-512.
NARROWER = portable.X86_64_V3 if "avx512f" in HOST.features else OTHER_CPUS["neon-sizes"]

# Of the largest expected magnitude.
TOLERANCES = {"float16": 2e-3, "float32": 4e-6, "float64": 1e-13}

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(shape, dtype, at_end):
    """Return an array of junk that ends, or else starts, at a page that cannot be touched."""
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    whole[:] = 0xFF if at_end else 0x7B
    for offset in 0, page + room:
        assert _mprotect(whole.ctypes.data + offset, page, 0) == 0
    start = page + (room - size if at_end else 0)
    return whole[start : start + size].view(dtype).reshape(shape)


class Cases:
    def __init__(self, path, cpu=HOST, **options):
        self.path, self.cpu, self.options = path, cpu, CompileOptions(**options)
        self.rng = np.random.default_rng(0)
        self._inputs, self._makers, self._expected, self._schedules = {}, {}, {}, {}
        self.builder, self._label = GraphBuilder(), None
        self.algorithm = None  # wherever it is offered, whatever this CPU's cost model says

    @contextmanager
    def case(self, label, *schedules):
        """Each of `schedules` must be in the name of one of the case's kernels."""
        assert label not in self._schedules
        self._label, self._schedules[label] = label, schedules
        with self.builder.active(), translating(label):
            yield

    def random(self, shape, dtype="float32"):
        if dtype.startswith("float"):
            return np.asarray(self.rng.standard_normal(shape)).astype(dtype)
        low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(self.rng.integers(low, high, shape, dtype, endpoint=True))

    def input(self, *shape, dtype="float32", make=None):
        """A name in `shape` is a dynamic extent. `make` gives the values for a shape."""
        tensor = Tensor(dtype, tuple(symbol(n) if isinstance(n, str) else n for n in shape))
        self._inputs[f"input{len(self._inputs)}"] = tensor
        self._makers[tensor] = shape, make or (lambda sizes: self.random(sizes, dtype))
        return tensor

    def given(self, array):
        return self.input(*array.shape, dtype=array.dtype.name, make=lambda _: array)

    def constant(self, *shape, dtype="float32"):
        return constant(self.random(shape, dtype))

    def expect(self, result, oracle, *operands, tolerance=None, widen=True):
        """`oracle` gets the values of `operands`, with floats as float64 if `widen`."""
        tolerance = TOLERANCES.get(result.dtype, 0) if tolerance is None else tolerance
        name = f"{self._label} #{len(self._expected)}"
        self._expected[name] = result, oracle, operands, tolerance, widen

    def graph(self):
        outputs = {name: row[0] for name, row in self._expected.items()}
        return simplify(self.builder.finish(self._inputs, outputs))

    def kernels(self):
        lowered = lower(self.graph(), self.cpu, self.options.for_schedules)
        return build_kernels(lowered.lowerings, self.cpu, lambda *_: None)

    def build(self):
        if self.algorithm:
            lowered = lower(self.graph(), self.cpu, self.options.for_schedules)
            chosen = [replace(x, choices={"algorithm": self.algorithm}) for x in lowered.lowerings]
            kernels = build_kernels(chosen, self.cpu, lambda *_: None)
            return link_program(lowered.program(kernels), kernels, self.path, self.cpu)
        return build_library(self.graph(), self.cpu, self.path, options=self.options, header=False)

    def check(self, *extents):
        """Run once for each dict of dynamic extents."""
        faults = []
        self.build()
        with nnkiln.load(self.path, 1) as one, nnkiln.load(self.path, 3) as three:
            faults += self._wrong_schedules(one)
            for sizes in extents or [{}]:
                faults += [f"{fault} {sizes}" for fault in self._faults(one, three, sizes)]
        assert not faults, "\n".join(faults)

    def check_emulated(self, *extents):
        """As `check`, under qemu and without the guard pages."""
        with load_or_emulate(self.build(), 2) as net:
            faults = list(self._wrong_schedules(net))
            for sizes in extents or [{}]:
                values, expected = self._data(sizes)
                rows = zip(
                    self._expected.items(), net.run([*values.values()]), expected, strict=True
                )
                found = {name: _difference(a, wanted, row[3]) for (name, row), a, wanted in rows}
                faults += [f"{name}: {fault} {sizes}" for name, fault in found.items() if fault]
        assert not faults, "\n".join(faults)

    def _wrong_schedules(self, net):
        for label, wanted in self._schedules.items():
            used = [step.schedule for step in net.description.steps if label in step.sources]
            if not all(any(name in schedule for schedule in used) for name in wanted):
                yield f"{label}: wanted {wanted}, but the kernels are {used}"

    def _data(self, sizes):
        values = {
            tensor: np.asarray(make(tuple(sizes.get(n, n) for n in shape)), tensor.dtype)
            for tensor, (shape, make) in self._makers.items()
        }
        expected = []
        for _, oracle, operands, _, widen in self._expected.values():
            arrays = [values.get(x, x.data) for x in operands]
            arrays = [a.astype(np.float64) if widen and a.dtype.kind == "f" else a for a in arrays]
            with np.errstate(all="ignore"):
                expected.append(np.asarray(oracle(*arrays)))
        return values, expected

    def _faults(self, one, three, sizes):
        values, expected = self._data(sizes)
        runs = []
        for network, at_end in (one, True), (three, False):
            inputs = [fenced(a.shape, a.dtype, at_end) for a in values.values()]
            for copy, array in zip(inputs, values.values(), strict=True):
                copy[...] = array
            pairs = zip(expected, network.outputs, strict=True)
            runs.append(network.run(inputs, [fenced(a.shape, o.dtype, at_end) for a, o in pairs]))
        for (name, row), wanted, a, b in zip(self._expected.items(), expected, *runs, strict=True):
            if a.tobytes() != b.tobytes():
                yield f"{name}: 1 and 3 threads differ"
            if difference := _difference(a, wanted, row[3]):
                yield f"{name}: {difference}"


def _difference(found, wanted, tolerance):
    if tolerance:
        with np.errstate(invalid="ignore"):
            limit = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            right = (np.abs(found - wanted) <= limit) | (found == wanted)
    else:
        right = found == wanted
    wrong = ~(right | ((found != found) & (wanted != wanted)))
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"{wrong.sum()} of {wrong.size} are wrong; {at} is {found[at]}, not {wanted[at]}"


def window(size, stride=1, dilation=1, before=0, after=None):
    """A number stands for the same on each axis. `after` is by default as `before`."""
    parts = stride, dilation, before, before if after is None else after
    return Window(size, *((n,) * len(size) if isinstance(n, int) else n for n in parts))


def taps(x, window, fill=0):
    """Yield each offset in the window, and the cells of `x [N, ..., C]` that it meets."""
    padding = [(0, 0), *zip(window.before, window.after, strict=True), (0, 0)]
    padded = np.pad(x, padding, constant_values=fill)
    for tap in itertools.product(*map(range, window.size)):
        axes = zip(
            tap, window.size, window.dilations, window.strides, padded.shape[1:-1], strict=True
        )
        yield tap, padded[:, *(slice(t * d, n - (k - 1 - t) * d, s) for t, k, d, s, n in axes)]


def np_convolve(x, weight, window, groups=1):
    total = 0
    for tap, cells in taps(x, window):
        parts = zip(np.split(cells, groups, -1), np.split(weight[:, *tap], groups), strict=True)
        total = total + np.concatenate([part @ filters.T for part, filters in parts], -1)
    return total


def np_softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


def np_erf(x):
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def np_gelu(x):
    return x * (1 + np_erf(x / math.sqrt(2))) / 2
