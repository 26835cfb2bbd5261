"""Each command's result, for people."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..targets.cpu import Cpu
from .calls.benchmarking import OURS, Benchmark
from .calls.compiling import Compilation
from .calls.inspection import LibraryFacts, ModelFacts
from .calls.profiling import Profile
from .calls.running import Run
from .calls.verification import Verification
from .terminal import complain, say, table

_SOURCES_SHOWN = 3


def compilation(result: Compilation) -> None:
    say(
        f"wrote {result.library} ({_size(result.bytes)}, {_count(result.steps, 'step')}) and "
        f"{result.header} for {result.target} in {result.seconds:.1f} s"
    )


def run(result: Run) -> None:
    _input_shapes(result.input_shapes)
    rows = [
        [
            output.name,
            output.dtype,
            _shape(output.shape),
            _value(output.minimum),
            _value(output.maximum),
            " ".join(map(_value, output.first)),
        ]
        for output in result.outputs
    ]
    table(["Output", "Type", "Shape", "Min", "Max", "First values"], rows, {"Min", "Max"})
    if result.saved:
        say(f"wrote {result.saved}")


def verification(result: Verification) -> None:
    _input_shapes(result.input_shapes)
    rows = [[one.name, f"{one.difference:.1e}", one.problem or "agrees"] for one in result.outputs]
    table(["Output", "Difference", "Result"], rows, {"Difference"})
    limit = f"{result.tolerance:g} of the largest value"
    if result.passed:
        say(f"passed: every output is within {limit} in ONNX Runtime's", "green")
    else:
        complain(
            f"the answer differs from ONNX Runtime's (allowed: {limit})\n  {result.explanation}"
        )


def benchmark(result: Benchmark) -> None:
    say(f"{result.cpu}, {_count(result.threads, 'thread')}")
    _input_shapes(result.input_shapes)
    ours = result.timings[OURS].median_ms
    rows = [
        [name, *map(_time, (t.median_ms, t.p10_ms, t.p90_ms)), t.calls, f"{t.median_ms / ours:.2f}"]
        for name, t in result.timings.items()
    ]
    titles = ["Engine", "Median", "P10", "P90", "Calls", "Relative time"]
    table(titles, rows, titles[1:])
    if result.speedup:
        say(f"nnkiln runs at {result.speedup:.2f} times the speed of the fastest peer")


def profile(result: Profile, top: int | None) -> None:
    say(f"{result.cpu}, {_count(result.threads, 'thread')}")
    _input_shapes(result.input_shapes)
    rows = [
        [
            kernel.step,
            _time(kernel.median_ms),
            f"{kernel.share:.1%}",
            "" if kernel.gflops is None else f"{kernel.gflops:.1f}",
            "" if kernel.share_of_peak is None else f"{kernel.share_of_peak:.0%}",
            _shape(kernel.shape),
            kernel.schedule,
            _sources(kernel.sources),
        ]
        for kernel in result.kernels[:top]
    ]
    titles = ["Step", "Time", "Share", "GFLOP/s", "Peak", "Shape", "Schedule", "Nodes"]
    table(titles, rows, titles[:5])
    total = sum(kernel.median_ms for kernel in result.kernels)
    say(
        f"{_count(len(result.kernels), 'step')}: {_time(total)}; a whole call, not profiled: "
        f"{_time(result.latency_ms)}; measured FMA peak: {result.peak_gflops:.0f} GFLOP/s"
    )


def inspection(facts: LibraryFacts | ModelFacts) -> None:
    if isinstance(facts, LibraryFacts):
        _library(facts)
    else:
        opsets = ", ".join(f"{domain} {version}" for domain, version in facts.opsets.items())
        say(f"ONNX model, {_size(facts.bytes)}; opsets: {opsets or 'none'}")
        _ports(facts)
        table(["Operator", "Nodes"], facts.operators.items(), {"Nodes"})
        if facts.refusal:
            complain(facts.refusal)


def targets(cpus: Sequence[Cpu]) -> None:
    rows = [
        [
            cpu.name,
            cpu.architecture,
            f"{cpu.vector_registers} of {8 * cpu.vector_bytes} bits",
            f"{cpu.l1_bytes >> 10}, {cpu.l2_bytes >> 10}",
            " ".join(cpu.features),
        ]
        for cpu in cpus
    ]
    table(["Target", "Machine", "Vector registers", "L1, L2 (KiB)", "Features"], rows)


def _library(facts: LibraryFacts) -> None:
    arena = "depends on the shapes" if facts.arena_bytes is None else _size(facts.arena_bytes)
    say(f"library from nnkiln {facts.nnkiln_version}, ABI {facts.abi_version}")
    say(f"target: {facts.target} ({' '.join([facts.architecture, *facts.features])})")
    say(f"file: {_size(facts.bytes)}; weights: {_size(facts.weight_bytes)}; arena: {arena}")
    for name, (low, high) in facts.ranges.items():
        say(f"{name}: from {low} to {high}")
    _ports(facts)
    table(["Schedule", "Steps"], facts.schedules.items(), {"Steps"})


def _ports(facts: LibraryFacts | ModelFacts) -> None:
    rows = [
        [role, port.name, port.dtype, "no rank" if port.shape is None else _shape(port.shape)]
        for role, ports in (("input", facts.inputs), ("output", facts.outputs))
        for port in ports
    ]
    say("")
    table(["", "Name", "Type", "Shape"], rows)
    say("")


def _input_shapes(shapes: Mapping[str, Sequence[int]]) -> None:
    say(f"inputs: {', '.join(f'{name} {_shape(s)}' for name, s in shapes.items()) or 'none'}")


def _sources(sources: Sequence[str]) -> str:
    shown = [source.removeprefix("node ") for source in sources[:_SOURCES_SHOWN]]
    rest = len(sources) - len(shown)
    return ", ".join(shown) + (f" and {rest} more" if rest else "")


def _shape(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _value(value: float | None) -> str:
    return f"{value:.5g}" if isinstance(value, float) else "" if value is None else str(value)


def _time(milliseconds: float) -> str:
    return f"{milliseconds * 1e3:.1f} us" if milliseconds < 1 else f"{milliseconds:.2f} ms"


def _size(size: int) -> str:
    return f"{size / 1e3:.1f} kB" if size < 1e6 else f"{size / 1e6:.1f} MB"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
