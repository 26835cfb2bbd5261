"""Tuning records: a JSON Lines file of the configs that were tried, and how each fared."""

from __future__ import annotations

import json
import math
import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from ...runtime.errors import Error, ReturnCode
from ...runtime.resource_limits import usable_cores
from ...targets.cpu import Cpu
from ...targets.gpu import Gpu

FORMAT_VERSION = 1

# The last two had won alone. Then in the whole model one lost, and the other showed no gain.
Verdict = Literal["won", "lost", "failed", "withdrawn", "unproven"]
_LINES_NAMED = 5
_CHARACTERS_SHOWN = 40


class RecordWarning(UserWarning):
    """Some tuning records were skipped."""


@dataclass(frozen=True)
class Record:
    """One trial. Of those with the same config, the latest stands.

    `choices` has every knob, so that a kernel stays what was measured when a default changes.
    `changed` names those that were not the default's. `speedup` is over the default.
    """

    problem: str
    target: str
    threads: int
    choices: Mapping[str, str]
    changed: tuple[str, ...]
    verdict: Verdict
    speedup: float
    time: float  # in seconds since 1970

    @property
    def changes(self) -> dict[str, str]:
        return {knob: self.choices[knob] for knob in self.changed}

    def as_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **asdict(self)}


@dataclass(frozen=True)
class MixRecord:
    """The precision of each narrowed layer of one model, which `model` is the digest of."""

    model: str
    target: str
    threads: int
    tolerance: float
    layers: Mapping[str, Mapping[str, Any]]
    time: float

    def as_json(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, "kind": "mix", **asdict(self)}


def target_key(target: Cpu | Gpu) -> str:
    """Name a target. Machines differ, so "host" is followed by what this one is."""
    if isinstance(target, Cpu) and target.name.split()[0] == "host":
        return f"{target.name} {target.architecture} {target.mcpu} {target.vector_bytes * 8}-bit"
    return target.name


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    """Return the kernels' records in a file, and warn of the lines that are no records."""
    return [record for record in _read(path) if isinstance(record, Record)]


def read_mixes(path: str | os.PathLike[str]) -> list[MixRecord]:
    with warnings.catch_warnings(action="ignore", category=RecordWarning):  # `read_records` warns
        return [record for record in _read(path) if isinstance(record, MixRecord)]


def _read(path: str | os.PathLike[str]) -> list[Record | MixRecord]:
    try:
        content = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        message = f"cannot read the records {path}: {reason}; `nnkiln tune` writes them"
        raise Error(message, ReturnCode.INVALID_PATH) from None
    records: list[Record | MixRecord] = []
    skipped: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for number, line in enumerate(content.splitlines(), 1):
        # Joining files can leave a byte order mark anywhere, and two records on one line.
        joined = line.decode(errors="replace").replace("\ufeff", "")
        for text in joined.replace("}{", "}\n{").split("\n"):
            try:
                if text.strip():
                    records.append(_parse(text))
            except _BadLineError as error:
                skipped[error.kind].append((number, str(error)))
    for lines in skipped.values():
        numbers, reason = [number for number, _ in lines], lines[0][1]
        named = ", ".join(map(str, numbers[:_LINES_NAMED]))
        if len(numbers) > _LINES_NAMED:
            named += f" and {len(numbers) - _LINES_NAMED} more"
        warn(f"{path}: skipped {'lines' if len(numbers) > 1 else 'line'} {named}: {reason}")
    return records


def warn(message: str) -> None:
    warnings.warn(message, RecordWarning, stacklevel=4)


class _BadLineError(ValueError):
    """Lines of one `kind` share a warning, which has the first one's message."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind or message


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value <= sys.float_info.max


def _are_texts(values: Iterable[object]) -> bool:
    return all(isinstance(value, str) for value in values)


# What each field must be.
_FIELDS: Mapping[str, tuple[str, Callable[[Any], bool]]] = {
    "version": (str(FORMAT_VERSION), lambda x: x == FORMAT_VERSION),
    "problem": ("text", lambda x: isinstance(x, str)),
    "target": ("text", lambda x: isinstance(x, str)),
    "threads": ("a whole number from 1 up", lambda x: _is_amount(x) and x == int(x) > 0),
    "choices": ("an object of texts", lambda x: isinstance(x, dict) and _are_texts(x.values())),
    "changed": ("a list of texts", lambda x: isinstance(x, list) and _are_texts(x)),
    "verdict": (f"one of {', '.join(get_args(Verdict))}", lambda x: x in get_args(Verdict)),
    "speedup": ("a finite number from 0 up", _is_amount),
    "time": ("a finite number from 0 up", _is_amount),
}
_MIX_FIELDS = {
    **{name: _FIELDS[name] for name in ("version", "target", "threads", "time")},
    "model": _FIELDS["target"],
    "tolerance": _FIELDS["speedup"],
    "layers": (
        "an object of objects",
        lambda x: isinstance(x, dict) and all(isinstance(layer, dict) for layer in x.values()),
    ),
}


def _parse(text: str) -> Record | MixRecord:
    try:
        entry = json.loads(text)
    except (ValueError, RecursionError):
        raise _BadLineError("torn, or not JSON; a line holds one whole object, in UTF-8") from None
    if not isinstance(entry, dict):
        raise _BadLineError("not a tuning record; a line holds one object, in braces")
    if _is_amount(version := entry.get("version")) and version != FORMAT_VERSION:
        raise _BadLineError(f"not of version {FORMAT_VERSION}, which this nnkiln reads")
    is_mix = entry.get("kind") == "mix"
    for name, (wanted, is_valid) in (_MIX_FIELDS if is_mix else _FIELDS).items():
        if not is_valid(entry.get(name)):
            found = _shown(entry[name]) if name in entry else "missing"
            raise _BadLineError(f"not a tuning record: {name} is {found}; give {wanted}", name)
    if is_mix:
        return MixRecord(**{name: entry[name] for name in _MIX_FIELDS if name != "version"})
    if unknown := [name for name in entry["changed"] if name not in entry["choices"]]:
        found = f"changed has {_shown(unknown[0])}"
        raise _BadLineError(f"not a tuning record: {found}; name only keys of choices", "keys")
    entry |= {"threads": int(entry["threads"]), "changed": tuple(entry["changed"])}
    return Record(**{name: entry[name] for name in _FIELDS if name != "version"})


def _shown(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."


def append_records(path: Path, records: Iterable[Record | MixRecord]) -> None:
    """Add to a file in one write, so that runs which share it do not mix their lines."""
    lines = "".join(json.dumps(record.as_json()) + "\n" for record in records)
    try:
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write((f"\n{lines}" if is_torn else lines).encode())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise Error(f"cannot write the records {path}: {reason}", ReturnCode.INVALID_PATH) from None


def standing(records: Iterable[Record]) -> list[Record]:
    """Return the latest record of each config, whatever order files were joined in."""
    latest = {
        (record.problem, record.target, record.threads, frozenset(record.choices.items())): record
        for record in sorted(records, key=lambda record: record.time)
    }
    return list(latest.values())


def records_for(
    path: str | os.PathLike[str], target: Cpu | Gpu, threads: int | None
) -> list[Record]:
    """Return the standing records for a target and threads, and warn if that leaves any out.

    With no `threads`, take the count in the file that is nearest to the cores here.
    """
    records, key = read_records(path), target_key(target)
    ours = [record for record in records if record.target == key]
    if others := sorted({record.target for record in records} - {key}):
        found = ", ".join(map(repr, others))
        warn(f"{path}: skipped {len(records) - len(ours)} records for {found}, not {key!r}")
    counts, cores = sorted({record.threads for record in ours}), usable_cores()
    if threads is None:
        threads = min(counts, key=lambda n: abs(math.log(n) - math.log(cores)), default=cores)
    if counts and threads not in counts:
        found = " and ".join(map(str, counts))
        warn(f"{path}: skipped {len(ours)} records for threads={found}, not {threads}")
    return standing(record for record in ours if record.threads == threads)
