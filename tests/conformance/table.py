"""Writes the table of results in docs/onnx.md."""

import re
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

import onnx

from nnkiln.compiler.frontends.onnx.support import supported_operators

from .judging import VERDICTS

PAGE = Path(__file__).parents[2] / "docs" / "onnx.md"
_BEGIN, _END = "<!-- written by `make conformance` -->", "<!-- end -->"


def write_table(judged):
    section = f"{_BEGIN}\n{_text(judged)}\n{_END}"
    pattern = f"{re.escape(_BEGIN)}.*?{re.escape(_END)}"
    page, count = re.subn(pattern, lambda _: section, PAGE.read_text(), flags=re.DOTALL)
    assert count == 1, f"{PAGE} must have one section from {_BEGIN} to {_END}"
    PAGE.write_text(page)


def _text(judged):
    totals, by_operator = defaultdict(Counter), defaultdict(Counter)
    for case, outcome in judged:
        totals[case.is_plain][outcome.verdict] += 1
        if case.is_plain:
            by_operator[case.operator][outcome.verdict] += 1
    share = totals[True]["pass"] / totals[True].total()
    operators = sorted(by_operator.items())
    listed = [f"{name}\0({by_operator[name]['pass']})" for _, name in supported_operators()]
    lines = [
        textwrap.fill(f"{', '.join(listed)}.", 100).replace("\0", " "),
        "",
        *_heading(f"Cases in onnx {onnx.__version__}"),
        _row(f"On plain numeric tensors: {share:.1%} pass", totals[True]),
        _row("With other types", totals[False]),
        "",
        "Of the former, these operators have cases that do not pass:",
        "",
        *_heading("Operator"),
        *(_row(name, counts) for name, counts in operators if counts["pass"] < counts.total()),
    ]
    return "\n".join(lines)


def _heading(title):
    names = " | ".join(verdict.capitalize() for verdict in VERDICTS)
    return f"| {title} | {names} |", "|---|" + "--:|" * len(VERDICTS)


def _row(label, counts):
    return f"| {label} | {' | '.join(str(counts[verdict]) for verdict in VERDICTS)} |"
