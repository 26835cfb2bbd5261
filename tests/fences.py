"""Builds libraries whose kernels cannot stray unseen.

Each buffer of each step, weights and the arena's too, and each array in scratch lies against a page
that cannot be touched: once before it and once after it. What a step only reads cannot be written,
and what it creates holds junk first. A kernel that strays fails the run, saying `STRAYED`.

`pytest -p fences PATH...` builds every library of those tests in this way.
"""

import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
from tvm import tirx

from nnkiln.compiler import build
from nnkiln.compiler.codegen.lowering import Lowering
from nnkiln.compiler.program.program import Storage
from nnkiln.ir.symbolic import Symbol, symbol, terms
from nnkiln.ir.te import int64
from nnkiln.schedules.emit.kernel import Kernel
from nnkiln.targets.cpu import Cpu

STRAYED = "the kernel of step"

_STEP = """
kernel {kernel};
int32_t {name}(void *const *buffers, const int64_t *extents, void *trail, int64_t _, int64_t end) {{
  static int turn;
  operand operands[] = {{{operands}}};
  return run_fenced({kernel}, buffers, extents + {symbols}, trail, end, operands, {count}, turn++);
}}"""


@contextmanager
def fenced_builds():
    if not shutil.which("cc"):
        pytest.skip("cc is not installed")
    signature, write_library = Lowering.signature.func, build.write_library

    def write_fenced(program, objects, path, target, **options):
        if not isinstance(target, Cpu):
            pytest.skip("only a CPU's kernels can be fenced")
        # With no cycles a step stays on one thread, and so is one call.
        # The model's symbols go before a step's own extents, for the sizes of its buffers.
        model = tuple(symbol(x.name, x.last, x.signed) for x in program.symbols)
        steps = [
            replace(x, kernel=f"fenced_{i}", cycles=0, extents=(*model, *(x.extents or model)))
            for i, x in enumerate(program.steps)
        ]
        with tempfile.TemporaryDirectory() as folder:
            source, fenced = Path(folder, "fenced.c"), Path(folder, "fenced.o")
            wrappers = "".join(_wrappers(program))
            source.write_text(Path(__file__).with_suffix(".c").read_text() + wrappers)
            kernels = [Path(folder, f"{i}.o") for i in range(len(set(objects.values())))]
            for file, code in zip(kernels, dict.fromkeys(objects.values()), strict=True):
                file.write_bytes(code)
            subprocess.run(["cc", "-r", "-fPIC", "-o", fenced, source, *kernels], check=True)
            objects = dict.fromkeys((step.kernel for step in steps), fenced)
            program = replace(program, steps=tuple(steps))
            return write_library(program, objects, path, target, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "scratch_address", _scratch_address)
        patch.setattr(Lowering, "signature", property(lambda self: f"{signature(self)}\nfenced"))
        patch.setattr(build, "write_library", write_fenced)
        yield


@pytest.fixture(scope="session", autouse=True)
def _fence_every_library():
    with fenced_builds():
        yield


def _scratch_address(kernel, size):
    kernel.fenced_arrays = getattr(kernel, "fenced_arrays", 0) + 1
    number = int64(kernel.fenced_arrays - 1)
    return tirx.call_pure_extern("int64", "fenced_scratch", number, kernel.index(size))


def _wrappers(program):
    named = {state.output for state in program.states if state.is_in_place}
    for position, step in enumerate(program.steps):
        written, operands = {step.buffers[i] for i in step.writes}, []
        for buffer in step.buffers:
            if buffer not in written or buffer.storage in (Storage.INPUT, Storage.WEIGHT):
                use = "READ"
            else:
                use = "UPDATE" if buffer in named else "CREATE"
            size = _in_c(buffer.bytes, program.symbols)
            operands.append(f"{{{size}, {use}, {step.buffers.index(buffer)}}}")
        named.update(step.buffers)
        yield _STEP.format(
            name=f"fenced_{position}",
            kernel=step.kernel,
            operands=", ".join(operands),
            count=len(operands),
            symbols=len(program.symbols),
        )


def _in_c(extent, symbols):
    def factor(atom):
        if isinstance(atom, Symbol):
            return f"extents[{symbols.index(atom)}]"
        return f"extent_{atom.function}({_in_c(atom.left, symbols)}, {_in_c(atom.right, symbols)})"

    products = ("*".join([f"{scale}L", *map(factor, atoms)]) for atoms, scale in terms(extent))
    return " + ".join(products) or "0"
