"""Runs another program: never through a shell, and never leaving it behind."""

from __future__ import annotations

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import shortage_in

# For the helpers that a killed compiler had started, which hold its pipes until they end.
_HELPERS_SECONDS = 3.0
_NEARLY_FULL_BYTES = 1 << 20
_EXIT_STATUS_SCRIPT = Path(__file__).with_name("exit_status.py")


def run_tool(
    command: Sequence[str | Path],
    folder: Path | None = None,
    environment: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """Return how a program ended. Raise `OSError` if it cannot start."""
    # A process that ignores or handles SIGCHLD takes the status, and a failure would read as 0.
    if signal.getsignal(signal.SIGCHLD) != signal.SIG_DFL and sys.executable:
        return _run_through_script(command, folder, environment)
    return _run(command, folder, environment, subprocess.DEVNULL)


def _run_through_script(
    command: Sequence[str | Path], folder: Path | None, environment: Mapping[str, str] | None
) -> subprocess.CompletedProcess[str]:
    variables = dict(os.environ if environment is None else environment)
    request = json.dumps([list(command), variables, folder], default=str).encode() + b"\n"
    with tempfile.TemporaryFile(dir=folder) as messages:
        messages.write(request)
        messages.seek(0)
        helper: list[str | Path] = [sys.executable, "-I", "-S", _EXIT_STATUS_SCRIPT]
        done = _run(helper, None, None, messages.fileno())
        messages.seek(len(request))
        reply = json.loads(messages.read() or '{"status": 1}')
    if "errno" in reply:
        raise OSError(reply["errno"], os.strerror(reply["errno"]), str(command[0]))
    return subprocess.CompletedProcess(command, reply["status"], done.stdout, done.stderr)


def _run(
    command: Sequence[str | Path],
    folder: Path | None,
    environment: Mapping[str, str] | None,
    stdin: int,
) -> subprocess.CompletedProcess[str]:
    # With the signal blocked it can say that a file is too large, and does not die silently.
    with (
        blocking([signal.SIGXFSZ]),
        subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        ) as process,
    ):
        try:
            output, report = process.communicate()
        except BaseException:
            process.kill()
            process.wait()
            with suppress(subprocess.TimeoutExpired, ValueError):
                process.communicate(timeout=_HELPERS_SECONDS)
            raise
    return subprocess.CompletedProcess(command, process.returncode, output, report.strip())


@contextmanager
def blocking(signals: Iterable[int]) -> Iterator[None]:
    """Hold signals back from this thread, and from the children that it starts."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def raise_shortage(done: subprocess.CompletedProcess[str], folder: Path) -> None:
    """Raise the `OSError` that made a program fail in `folder`, if it ran out of something."""
    if done.returncode == 0:
        return
    if shortage := shortage_in(done.stderr, done.returncode):
        raise shortage
    # A program that writes through a mapping learns of a full disk by SIGBUS, and cannot say so.
    if (disk := shutil.disk_usage(folder)).total and disk.free < _NEARLY_FULL_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def ending(status: int) -> str:
    """Describe an exit status, in which a signal is negative."""
    return (signal.strsignal(-status) if status < 0 else None) or f"status {status}"
