"""Printing. Names come from other people's models, so all text is made inert on its way out."""

from __future__ import annotations

import io
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from rich import box
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bars
from rich.table import Table
from rich.text import Text

from ..runtime.text import inert
from ..tools.timing import Progress

_UNLIMITED_WIDTH = 10_000

# No thread redraws a display: one would disturb timings, and the compiler forks.
_LIVE: dict[str, Any] = {
    "auto_refresh": False,
    "transient": True,
    "redirect_stdout": False,
    "redirect_stderr": False,
}


def say(text: str, style: str = "") -> None:
    _console().print(Text(inert(text), style), soft_wrap=True)


def stream(text: str) -> None:
    """Add generated text to a line. It keeps its line breaks, and in a pipe all its characters."""
    if sys.stdout.isatty():
        text = "".join(c if c in "\n\t" else inert(c) for c in text)
    print(text, end="", file=_console().file, flush=True)


def note(text: str) -> None:
    _console(stderr=True).print(Text(inert(text), "dim"), soft_wrap=True)


def complain(message: str) -> None:
    """A line break in a name makes no line that could pass for another message."""
    whole_names = re.sub(r'"[^"]*"', lambda quoted: inert(quoted[0]), message)
    lines = "\n  ".join(inert(line.removeprefix("  ")) for line in whole_names.split("\n"))
    _console(stderr=True).print(Text.assemble(("error: ", "bold red"), lines), soft_wrap=True)


def table(
    titles: Sequence[str], rows: Iterable[Sequence[object]], numbers: Collection[str] = ()
) -> None:
    _console().print(make_table(titles, rows, numbers))


def make_table(
    titles: Sequence[str], rows: Iterable[Sequence[object]], numbers: Collection[str] = ()
) -> Table:
    """Set rows under `titles`. The columns named in `numbers` are set to the right."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in titles:
        numeric = title in numbers
        result.add_column(
            title, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold"
        )
    for row in rows:
        result.add_row(*(Text(inert(str(cell))) for cell in row))
    return result


@contextmanager
def progress_bar(shows_warnings: bool = True) -> Iterator[Progress]:
    """Show progress on standard error, if that is a terminal."""
    console = _console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bars = Bars(*columns, console=console, disable=not console.is_terminal, **_LIVE)
    task = bars.add_task("", total=1)

    def report(stage: str, done: int, total: int) -> None:
        bars.update(task, description=inert(stage), completed=done, total=total, refresh=True)

    with bars, _warnings_on(console) if shows_warnings else nullcontext():
        yield report


@contextmanager
def live_view() -> Iterator[Callable[[RenderableType], None]]:
    """Keep showing the latest picture on standard error, if that is a terminal."""
    console = _console(stderr=True)
    live = Live(console=console, **_LIVE)
    with live if console.is_terminal else nullcontext(), _warnings_on(console):
        yield lambda picture: live.update(picture, refresh=console.is_terminal)


@contextmanager
def _warnings_on(console: Console) -> Iterator[None]:
    """Print warnings as plain sentences, above whatever the console keeps redrawing."""

    def show(message: Warning | str, *source: object, **more: object) -> None:
        text = Text.assemble(("warning: ", "bold yellow"), inert(str(message)))
        console.print(text, soft_wrap=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def _console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper):  # its encoding may lack a name's letters
        stream.reconfigure(errors="backslashreplace")
    # In a pipe a row stays on one line, for grep.
    width = None if stream.isatty() else _UNLIMITED_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)
