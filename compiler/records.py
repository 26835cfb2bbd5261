"""Tuning records: a JSON Lines file of answers to the schedules' questions, and how each fared."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from ..runtime.cores import usable_cores
from ..runtime.errors import Error, ReturnCode
from ..targets.cpu import Cpu
from ..targets.gpu import Gpu

FORMAT_VERSION = 1

# The last two had won alone. Then in the whole model one lost, and the other showed no gain.
Verdict = Literal["won", "lost", "failed", "withdrawn", "unproven"]
_LINES_NAMED = 5


class RecordWarning(UserWarning):
    """Some tuning records were skipped."""


@dataclass(frozen=True)
class Record:
    """One trial. Of those with the same answers, the latest stands.

    `choices` has every answer, so that a kernel stays what was measured when a default changes.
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
        return {question: self.choices[question] for question in self.changed}


def target_key(target: Cpu | Gpu) -> str:
    """Name a target. Machines differ, so "host" is followed by what this one is."""
    if isinstance(target, Cpu) and target.name.split()[0] == "host":
        return f"{target.name} {target.architecture} {target.mcpu} {target.vector_bytes * 8}-bit"
    return target.name


def read_records(path: str | os.PathLike[str]) -> list[Record]:
    """Return the records in a file, and warn of the lines that are none."""
    try:
        content = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        message = f"cannot read the records {path}: {reason}; `nnkiln tune` writes them"
        raise Error(message, ReturnCode.INVALID_PATH) from None
    records: list[Record] = []
    skipped: dict[str, list[int]] = defaultdict(list)
    for number, line in enumerate(content.splitlines(), 1):
        # Joining files can leave a byte order mark anywhere, and two records on one line.
        joined = line.decode(errors="replace").replace("\ufeff", "")
        for text in joined.replace("}{", "}\n{").split("\n"):
            try:
                records += [_parse(text)] if text.strip() else []
            except ValueError as error:
                skipped[str(error)].append(number)
    for reason, numbers in skipped.items():
        named = ", ".join(map(str, numbers[:_LINES_NAMED]))
        more = f" and {len(numbers) - _LINES_NAMED} more" * (len(numbers) > _LINES_NAMED)
        warn(f"{path}: skipped line{'s' * (len(numbers) > 1)} {named}{more}: {reason}")
    return records


def warn(message: str) -> None:
    warnings.warn(message, RecordWarning, stacklevel=3)


def _parse(text: str) -> Record:
    try:
        entry = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("torn, or not JSON") from None
    if isinstance(entry, dict) and entry.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"not of version {FORMAT_VERSION}, which this nnkiln reads")
    match entry:
        case {
            "version": int(),
            "problem": str(),
            "target": str(),
            "threads": int(threads),
            "choices": dict(choices),
            "changed": list(changed),
            "verdict": "won" | "lost" | "failed" | "withdrawn" | "unproven",
            "speedup": int(speedup) | float(speedup),
            "time": int(time) | float(time),
        } if (
            all(isinstance(text, str) for text in (*choices.values(), *changed))
            and choices.keys() >= set(changed)
            and threads > 0
            and all(0 <= number < math.inf for number in (speedup, time))
        ):
            values: dict[str, Any] = {field.name: entry[field.name] for field in fields(Record)}
            return Record(**{**values, "changed": tuple(changed)})
    raise ValueError("not a tuning record")


def append_records(path: Path, records: Iterable[Record]) -> None:
    """Add to a file in one write, so that runs which share it do not mix their lines."""
    lines = "".join(json.dumps({"version": FORMAT_VERSION, **asdict(r)}) + "\n" for r in records)
    try:
        with path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            is_torn = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * is_torn + lines.encode())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise Error(f"cannot write the records {path}: {reason}", ReturnCode.INVALID_PATH) from None


def standing(records: Iterable[Record]) -> list[Record]:
    """Return the latest record of each set of answers, whatever order files were joined in."""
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
