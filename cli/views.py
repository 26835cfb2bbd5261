"""Each command's result, for people."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import Group
from rich.text import Text

from ..targets.cpu import Cpu
from ..targets.gpu import Gpu, Target
from ..toolchain.cache import CacheFacts
from ..tools.benchmarking import OURS, Benchmark
from ..tools.comparison import Comparison
from ..tools.inspection import LabelledPort, LibraryFacts, ModelFacts
from ..tools.profiling import Profile
from ..tools.verification import Verification
from ..tuning.report import KernelReport, LayerTrial, MixReport, Report
from .compiling import Compilation
from .generating import Generation
from .running import Run
from .terminal import complain, make_table, note, say, stream, table

if TYPE_CHECKING:
    from ..nnrt.c_api.building import Ndk

_LABELS_SHOWN = 10
_METADATA_SHOWN = 60  # characters of a value
_NDK_LIBRARIES = "-lneural_network_runtime -lneural_network_core"
_LAYERS_SHOWN = 10
_SOURCES_SHOWN = 3
_TUNING_TITLES = ("Uses", "Default", "Best", "Gain", "Trials", "Shape")
_LINES_BESIDE_KERNELS = 6


def compilation(result: Compilation) -> None:
    say(
        f"wrote {result.library} ({_size(result.bytes)}, {_count(result.steps, 'step')}) and "
        f"{result.header} for {result.target} in {result.seconds:.1f} s"
    )
    if result.kernels is not None:
        say(f"{result.tuned_kernels} of {_count(result.kernels, 'kernel')} used a tuning record")
    if result.timings:
        rows = [
            [name, f"{seconds:.2f}", f"{seconds / result.seconds:.0%}"]
            for name, seconds in result.timings.items()
        ]
        table(["Stage", "Seconds", "Share"], rows, ["Seconds", "Share"])


def tuning(report: Report) -> None:
    say(f"{report.target}, {_count(report.threads, 'thread')}")
    _input_shapes(report.input_shapes)
    if report.mix:
        _mix(report.mix)
    rows = [
        [*_tuned_kernel(kernel), _changes(kernel), _sources(kernel.sources[:1])]
        for kernel in report.kernels
    ]
    table([*_TUNING_TITLES, "Changed", "First node"], rows, _TUNING_TITLES[:-1])
    say(f"{_trials(report)} in {report.seconds:.0f} s; the records are in {report.records}")
    if report.withdrawn:
        say(f"withdrew {_count(report.withdrawn, 'kernel')} that won alone but not in the model")
    if report.race:
        say(report.verdict, "green" if report.race.is_gain else "")
    else:
        say("Stopped early. The same command goes on from here, and ends with the A/B.", "yellow")


def _mix(mix: MixReport) -> None:
    """Each cell is a layer's time in a precision, and the error that it alone then causes."""

    def cell(trial: LayerTrial | None) -> str:
        error = f", {trial.error:.1e}" if trial and trial.error is not None else ""
        return _time(trial.ms) + error if trial else ""

    tried = list(dict.fromkeys(name for layer in mix.layers for name in layer.trials))
    rows = [
        [
            _sources([layer.name]),
            _shape(layer.shape),
            layer.precision,
            _time(layer.float_ms),
            *(cell(layer.trials.get(name)) for name in tried),
        ]
        for layer in mix.layers
    ]
    table(["Layer", "Weights", "Chosen", "float32", *tried], rows, ["float32", *tried])
    say("")


def tuning_so_far(report: Report) -> Group:
    """One line for each kernel, as far as the screen goes."""
    clock = f"{report.stage}, {report.seconds:.0f} of {report.budget_seconds:.0f} s"
    lines = [f"{clock}: {_trials(report)}"]
    if report.untuned_ms and report.estimated_ms:
        times = f"{_time(report.untuned_ms)} untuned, about {_time(report.estimated_ms)} now"
        lines.append(f"{times}: {report.untuned_ms / report.estimated_ms - 1:+.1%}")
    shown = report.kernels[: max(shutil.get_terminal_size().lines - _LINES_BESIDE_KERNELS, 1)]
    rows = [[*_tuned_kernel(kernel), kernel.schedule] for kernel in shown]
    kernels = make_table([*_TUNING_TITLES, "Schedule"], rows, _TUNING_TITLES[:-1])
    kernels.expand, last = True, kernels.columns[-1]
    last.ratio, last.no_wrap, last.overflow = 1, True, "ellipsis"
    return Group(*map(Text, lines), *([kernels] if rows else []))


def _tuned_kernel(kernel: KernelReport) -> list[object]:
    gain = f"{kernel.speedup - 1:+.1%}" if kernel.choices else ""
    times = _time(kernel.default_ms), _time(kernel.best_ms)
    return [kernel.count, *times, gain, kernel.trials, _shape(kernel.shape)]


def _changes(kernel: KernelReport) -> str:
    return ", ".join(f"{question}={answer}" for question, answer in kernel.choices.items())


def _trials(report: Report) -> str:
    failed = f", {report.failures} failed" if report.failures else ""
    resumed = f", after {report.resumed_trials} on record" if report.resumed_trials else ""
    return f"{_count(report.trials, 'trial')}{failed}{resumed}"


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
    rows = [_compared(one.name, one) for one in result.outputs]
    continued = result.continued_outputs or ()
    if result.passed:
        rows += [_compared(f"{one.name} (second run)", one) for one in continued]
        rows += [_compared(f"{one.name} (flat input)", one) for one in result.flat_outputs or ()]
    table(["Output", "Difference", "Result"], rows, {"Difference"})
    if narrowing := result.narrowing:
        errors = ", ".join(f"{name} {error:.2g}" for name, error in narrowing.errors.items())
        say(f"relative error from the float model: {errors or 'no float output'}")
        causes = narrowing.layers[:_LAYERS_SHOWN]
        rows = [[_sources([x.name]), x.precision, f"{x.error:.1e}"] for x in causes]
        table(["Layer", "Precision", "Error alone"], rows, {"Error alone"})
    limit = f"{result.tolerance:g} of the largest value"
    theirs = f"{result.reference}'s"
    if not result.passed:
        complain(f"the answer differs from {theirs} (allowed: {limit})\n  {result.explanation}")
    elif any(one.allowance for one in (*result.outputs, *continued, *(result.flat_outputs or ()))):
        say(f"passed: every output is within {limit} in {theirs}, or its allowance", "green")
    else:
        say(f"passed: every output is within {limit} in {theirs}", "green")


def _compared(title: str, one: Comparison) -> list[str]:
    allowance = f" ({one.allowance} allows {one.allowed:.1e})" if one.allowance else ""
    return [title, f"{one.difference:.1e}", (one.problem or "agrees") + allowance]


def _machine(result: Benchmark | Profile) -> None:
    host = f"{result.cpu}, {_count(result.threads, 'thread')}"
    say(f"nnkiln on {result.device}; host: {host}" if result.device else host)


def benchmark(result: Benchmark) -> None:
    _machine(result)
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
    _machine(result)
    _input_shapes(result.input_shapes)
    rows = [
        [
            kernel.step,
            _time(kernel.median_ms),
            f"{kernel.share:.1%}",
            "" if kernel.gflops is None else f"{kernel.gflops:.1f}",
            "" if kernel.share_of_peak is None else f"{kernel.share_of_peak:.0%}",
            _shape(kernel.shape),
            f"{kernel.schedule} (host)"
            if result.device and kernel.place == "host"
            else kernel.schedule,
            _sources(kernel.sources),
        ]
        for kernel in result.kernels[:top]
    ]
    titles = ["Step", "Time", "Share", "GFLOP/s", "Peak", "Shape", "Schedule", "Nodes"]
    table(titles, rows, titles[:5])
    total = sum(kernel.median_ms for kernel in result.kernels)
    peak = f"; measured FMA peak: {result.peak_gflops:.0f} GFLOP/s" if result.peak_gflops else ""
    say(
        f"{_count(len(result.kernels), 'step')}: {_time(total)}; a whole call, not profiled: "
        f"{_time(result.latency_ms)}{peak}"
    )


def generation(result: Generation) -> None:
    """The text has been shown as it came."""
    stream("\n")
    if result.tokens_per_second:
        first = f"the first after {result.first_token_seconds:.2f} s"
        note(f"{result.tokens} tokens: {first}, then {result.tokens_per_second:.1f} a second")


def inspection(facts: LibraryFacts | ModelFacts) -> None:
    if isinstance(facts, LibraryFacts):
        _library(facts)
    else:
        opsets = ", ".join(f"{domain} {version}" for domain, version in facts.opsets.items())
        versions = f"; opsets: {opsets or 'none'}" if facts.format == "ONNX" else ""
        say(f"{facts.format} model, {_size(facts.bytes)}{versions}")
        if facts.signatures:
            say(f"signatures: {', '.join(facts.signatures)}")
        _ports(facts)
        table(["Operator", "Nodes"], facts.operators.items(), {"Nodes"})
        if facts.refusal:
            complain(facts.refusal)


def targets(found: Sequence[Target]) -> None:
    rows = [_cpu(target) if isinstance(target, Cpu) else _gpu(target) for target in found]
    table(["Target", "Machine", "Vector registers", "L1, L2 (KiB)", "Features"], rows)


def ndk(result: Ndk) -> None:
    say(f"wrote {result.include} and {result.lib} for {result.target}")
    say(f"build with: -I {result.include} -L {result.lib} {_NDK_LIBRARIES}")


def cache(facts: CacheFacts) -> None:
    if facts.folder is None:
        say("there is no cache, since there is no home folder; set NNKILN_CACHE_DIR")
        return
    if facts.removed_entries:
        say(f"removed {_count(facts.removed_entries, 'file')}, {_size(facts.removed_bytes)}")
    held = f"{_count(facts.entries, 'file')}, {_size(facts.bytes)}"
    say(f"{facts.folder}: {held} of at most {_size(facts.limit_bytes)}")


def _cpu(cpu: Cpu) -> list[str]:
    return [
        cpu.name,
        cpu.architecture,
        f"{cpu.vector_registers} of {8 * cpu.vector_bytes} bits",
        f"{cpu.l1_bytes >> 10}, {cpu.l2_bytes >> 10}",
        " ".join([level.name for level in cpu.levels] or cpu.features),
    ]


def _gpu(gpu: Gpu) -> list[str]:
    code = " ".join([*gpu.architectures, "ptx"]) if gpu.api == "cuda" else "OpenCL 1.2"
    return [gpu.name, gpu.host.architecture, "", "", f"{code}; host: {gpu.host.name}"]


def _library(facts: LibraryFacts) -> None:
    arena = _arena(facts.arena_bytes)
    say(f"library from nnkiln {facts.nnkiln_version}, ABI {facts.abi_version}")
    say(f"target: {facts.target} ({' '.join([facts.architecture, *facts.features])})")
    say(f"file: {_size(facts.bytes)}; weights: {_size(facts.weight_bytes)}; arena: {arena}")
    if facts.levels:
        say(f"levels: {', '.join(facts.levels)}")
    if facts.is_checked:
        say("checksums: they match")
    if facts.states:
        say(f"states: {len(facts.states)}, of which {facts.states_in_place} grow in place")
    for name, (low, high) in facts.ranges.items():
        say(f"{name}: from {low} to {high}")
    _ports(facts)
    if facts.device:
        _places(facts, facts.device.arena_bytes)
    else:
        table(["Schedule", "Steps"], facts.schedules.items(), {"Steps"})


def _places(facts: LibraryFacts, arena_bytes: int | None) -> None:
    counts = Counter((step.place, step.schedule) for step in facts.steps).most_common()
    rows = sorted(([*key, count] for key, count in counts), key=lambda row: str(row[0]))
    table(["Where", "Schedule", "Steps"], rows, {"Steps"})
    hosted, offloaded = (
        dict.fromkeys(x for step in facts.steps if step.place == place for x in step.sources)
        for place in ("host", "device")
    )
    say("")
    say(f"arena on the device: {_arena(arena_bytes)}")
    say(f"on the host: {', '.join(x for x in hosted if x not in offloaded) or 'no node'}")
    if shared := [source for source in hosted if source in offloaded]:
        say(f"partly on the host: {', '.join(shared)}")


def _arena(size: int | None) -> str:
    return "depends on the shapes" if size is None else _size(size)


def _ports(facts: LibraryFacts | ModelFacts) -> None:
    rows = [
        [role, port.name, port.dtype, "no rank" if port.shape is None else _shape(port.shape)]
        for role, ports in (
            ("input", facts.inputs),
            ("output", facts.outputs),
            ("state", facts.states),
        )
        for port in ports
    ]
    say("")
    table(["", "Name", "Type", "Shape"], rows)
    say("")
    for port in facts.outputs:
        if isinstance(port, LabelledPort):
            role = "indices into" if port.labels.use == "index" else "a column for each of"
            shown = ", ".join(map(repr, port.labels.values[:_LABELS_SHOWN]))
            rest = len(port.labels.values[_LABELS_SHOWN:])
            say(f"{port.name}: {role} {shown}" + (f" and {rest} more" if rest else ""))
    if facts.metadata:
        table(["Metadata", "Value"], ([key, _shortened(x)] for key, x in facts.metadata.items()))
        say("")


def _shortened(text: str) -> str:
    is_long = len(text) > _METADATA_SHOWN
    return f"{text[:_METADATA_SHOWN]}... ({len(text)} characters)" if is_long else text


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
