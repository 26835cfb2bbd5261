"""A long run: python -m tests.mutation --cases N --seed S. It fails if it finds anything."""

import argparse
import shutil
import sys
import tempfile
import time
from collections import Counter, defaultdict
from itertools import takewhile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # as pytest does, for the tests' shared modules

from .campaign import READERS, Campaign

_NUMBERS_SHOWN = 5


def parse():
    parser = argparse.ArgumentParser("python -m tests.mutation", description=__doc__)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop early")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--whole", type=float, default=0.02, help="the share to compile and run")
    parser.add_argument("--only", type=int, nargs="+", metavar="CASE", help="repeat these cases")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="save the findings' files")
    return parser.parse_args()


def main(options, folder):
    campaign = Campaign(folder, options.seed, options.readers, options.whole)
    end = time.monotonic() + options.seconds
    numbers = takewhile(lambda _: time.monotonic() < end, options.only or range(options.cases))
    counts, findings = defaultdict(Counter), defaultdict(list)
    for number, outcome in campaign.run(numbers):
        counts[campaign.reader(number)][outcome.verdict] += 1
        if outcome.verdict != "finding":
            continue
        if options.only or not findings[outcome.kind]:
            print(f"case {number}: {outcome.kind}\n{outcome.detail}", flush=True)
        findings[outcome.kind].append(number)
        if options.keep and (path := campaign.path(number)).exists():
            options.keep.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, options.keep / f"{options.seed}-{number}{path.suffix}")
    for reader, verdicts in counts.items():
        print(f"{reader}: {', '.join(f'{n} {verdict}' for verdict, n in sorted(verdicts.items()))}")
    for kind, cases in sorted(findings.items()):
        print(f"{len(cases)} times {kind}: --only {' '.join(map(str, cases[:_NUMBERS_SHOWN]))}")
    return bool(findings)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="nnkiln-mutation-") as name:
        sys.exit(main(parse(), Path(name)))
