"""Measures the most float32 arithmetic that this machine can do."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..compiler.link.library import write_library
from ..compiler.program.program import Buffer, Program, Step, Storage
from ..runtime.loader import load
from ..schedules.cpu.llvm import generate
from ..schedules.emit.kernel import Kernel
from ..schedules.emit.memory import Memory
from ..targets.cpu import Cpu
from ..targets.host import detect_host
from ..toolchain.folders import work_folder
from .timing import time_interleaved

_KERNEL = "fma_peak"
_REPEATS = 16384  # about 40 us a task, so that neither its loads nor the pool's start count
_TASKS_PER_THREAD = 32
_SECONDS = 0.3


def measure_peak(threads: int) -> float:
    """Return the GFLOP/s of a kernel that only multiplies and adds, in full vector registers."""
    cpu = detect_host()
    # Every register but two is an accumulator, which hides the latency of the FMA.
    shape = (_TASKS_PER_THREAD * threads, cpu.vector_registers - 2, cpu.vector_bytes // 4)
    start = np.full(shape, 0.5, np.float32)
    flops = 2 * _REPEATS * start.size
    source = Buffer(Storage.INPUT, "float32", shape, "start")
    result = Buffer(Storage.OUTPUT, "float32", shape, "end")
    step = Step(_KERNEL, (source, result), tasks=shape[0], cycles=flops)
    program = Program((source,), (result,), symbols=(), checks=(), steps=(step,))
    with work_folder() as folder:
        code, library = Path(folder, "peak.o"), Path(folder, "peak.so")
        generate({_KERNEL: _chains(cpu, *shape)}, cpu).write_to_file(str(code))
        with load(write_library(program, {_KERNEL: code}, library, cpu), threads) as net:
            timing = time_interleaved({_KERNEL: partial(net.run, [start])}, _SECONDS)[_KERNEL]
    return flops / timing.p10_ms / 1e6


def _chains(cpu: Cpu, tasks: int, chains: int, width: int) -> Any:
    k = Kernel(cpu, ())
    shape = (tasks, chains, width)
    source, result = (Memory.at(k, k.argument_address(i), "float32", shape) for i in range(2))
    with k.tasks(tasks) as task:
        lanes = k.lanes(width)
        indices = [(task, chain, lanes.index) for chain in range(chains)]
        starts = [source.read(index, lanes) for index in indices]
        accumulators = [k.variable("float32", width, start) for start in starts]
        with k.loop(_REPEATS):
            for accumulator in accumulators:
                accumulator.set(accumulator.value.fma(starts[0], starts[1]))
        for index, accumulator in zip(indices, accumulators, strict=True):
            result.write(index, accumulator.value, lanes)
    return k.function()
