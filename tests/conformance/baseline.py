"""The recorded result of a whole run, which CI holds each change to."""

import json
from pathlib import Path

FILE = Path(__file__).with_name("baseline.json")


def summary(judged):
    """How many cases there are, and the verdict of each that does not pass."""
    verdicts = {case.name: outcome.verdict for case, outcome in judged}
    not_passing = {name: verdict for name, verdict in verdicts.items() if verdict != "pass"}
    return {"cases": len(verdicts), "not_passing": not_passing}


def write_baseline(judged):
    FILE.write_text(json.dumps(summary(judged), indent=2, sort_keys=True) + "\n")


def read_baseline():
    return json.loads(FILE.read_text())


def regressions(judged, baseline):
    found, lines = summary(judged), []
    if found["cases"] < baseline["cases"]:
        lines.append(f"{found['cases']} cases ran, but {baseline['cases']} are recorded")
    for name, verdict in found["not_passing"].items():
        recorded = baseline["not_passing"].get(name, "pass")
        if verdict != recorded or verdict in ("wrong", "crash"):
            lines.append(f"{name}: {verdict}, but the recorded verdict is {recorded}")
    return lines
