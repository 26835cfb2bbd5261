"""python -m tests.conformance [OPERATOR ...] [-k PATTERN] [--log FILE] [--write-table | --check]"""

import argparse
import json
import re
import sys
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from .baseline import read_baseline, regressions, write_baseline
from .cases import all_modules, load_cases
from .judging import VERDICTS, Outcome, judge_apart
from .table import write_table


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance")
    parser.add_argument("operators", nargs="*", help="as ONNX spells them; by default all")
    parser.add_argument("-k", default="", help="only cases whose name matches this expression")
    parser.add_argument("-x", help="no cases whose name matches this expression")
    parser.add_argument("-v", action="store_true", help="show passes, and messages in full")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--log", type=Path, help="add outcomes here, and skip the cases it has")
    parser.add_argument("--retry", action="store_true", help="of those, skip only the passes")
    parser.add_argument("--seconds", type=float, help="stop after about this long")
    whole = parser.add_mutually_exclusive_group()
    whole.add_argument("--write-table", action="store_true", help="update docs and baseline.json")
    whole.add_argument("--check", action="store_true", help="fail if worse than baseline.json")
    options = parser.parse_args()
    if (options.write_table or options.check) and (options.operators or options.k or options.x):
        parser.error("--write-table and --check take all the cases; choose none")
    return options


def read_log(path):
    rows = map(json.loads, path.read_text().splitlines()) if path and path.exists() else ()
    return {name: Outcome(**fields) for name, fields in rows}


def show(case, outcome, verbose):
    if verbose or outcome.verdict in ("wrong", "crash") or (outcome.detail and case.is_plain):
        lines = outcome.detail.splitlines()
        brief = " ".join(lines[-3:] if outcome.verdict == "crash" else lines)[:240]
        print(
            f"{outcome.verdict:12}{case.name}  {outcome.detail if verbose else brief}", flush=True
        )


def main():
    options, start = parse(), time.monotonic()
    cases = [
        case
        for case in load_cases(all_modules())
        if (not options.operators or case.operator in options.operators)
        and re.search(options.k, case.name)
        and not (options.x and re.search(options.x, case.name))
    ]
    if not cases:
        sys.exit("no case matches")
    outcomes = read_log(options.log)
    if options.retry:
        outcomes = {name: found for name, found in outcomes.items() if found.verdict == "pass"}
    for case, outcome in judge_apart([c for c in cases if c.name not in outcomes], options.jobs):
        outcomes[case.name] = outcome
        show(case, outcome, options.v)
        if options.log:
            with options.log.open("a") as log:
                print(json.dumps([case.name, asdict(outcome)]), file=log)
        if options.seconds and time.monotonic() - start > options.seconds:
            break

    judged = [(case, outcomes[case.name]) for case in cases if case.name in outcomes]
    for label, is_plain in ("plain numeric tensors", True), ("other types", False):
        counts = Counter(outcome.verdict for case, outcome in judged if case.is_plain == is_plain)
        print(f"{label}: " + ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))
    if len(judged) < len(cases):
        sys.exit(f"{len(cases) - len(judged)} cases are still to run")
    if options.write_table:
        write_table(judged)
        write_baseline(judged)
    if options.check and (worse := regressions(judged, read_baseline())):
        sys.exit("\n".join(worse))
    return any(outcome.verdict in ("wrong", "crash") for _, outcome in judged)


sys.exit(main())
