"""The farm's end on a Dask worker: passes each trial to a child process, one at a time.

The worker is sent this file's text, and the child a zip file with the loader. So nothing of ours
is installed there, and the top of this file may import only the standard library.
"""

from __future__ import annotations

import asyncio
import dataclasses
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

# A child holds memory, and perhaps a GPU, which a finished run should give back.
_IDLE_SECONDS = 30


def machine() -> str:
    """Return a name that containers and aliases of one running machine share."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return os.uname().nodename


class _Child:
    def __init__(self, loader: bytes, parent_folder: str) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="nnkiln-", dir=parent_folder)
        folder = Path(self._folder.name).absolute()
        (folder / "loader.zip").write_bytes(loader)
        search = [str(folder / "loader.zip"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._log = folder / "errors.txt"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "nnkiln.tuning.agent"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(search), "TMPDIR": str(folder)},
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, trial: bytes) -> str:
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            self._process.stdin.write(trial)
            self._process.stdin.flush()
        reply = self._process.stdout.readline().decode()
        return reply if reply.endswith("\n") else _failure(self._exit_reason())

    def _exit_reason(self) -> str:
        status = self._process.wait()
        if status == -signal.SIGALRM:
            return "it did not end within its time limit"
        if status < 0:
            return f"its process died ({signal.strsignal(-status)})"
        lines = self._log.read_text(errors="replace").splitlines()
        return f"its process died ({lines[-1] if lines else f'status {status}'})"

    def stop(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._process:  # closes the pipes
            self._folder.cleanup()


class _Agent:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: _Child | None = None
        self._idle: threading.Timer | None = None

    def run(self, trial: bytes, loader: bytes, folder: str) -> str:
        with self._lock:
            if self._idle:
                self._idle.cancel()
            if self._child and not self._child.is_alive:
                self._stop_child()
            try:
                self._child = self._child or _Child(loader, folder)
            except OSError as error:
                return _failure(f"it cannot start a process: {error}", is_lost=True)
            reply = self._child.ask(trial)
            self._idle = threading.Timer(_IDLE_SECONDS, self._on_idle)
            self._idle.daemon = True
            self._idle.start()
            return reply

    def _on_idle(self) -> None:
        with self._lock:
            self._stop_child()

    def _stop_child(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None


_AGENT = _Agent()


async def run(trial: bytes, loader: bytes, dask_worker: Any) -> str:
    """Return, as JSON, the outcome of a pickled trial. The worker keeps up its heartbeat."""
    return await asyncio.to_thread(_AGENT.run, trial, loader, dask_worker.local_directory)


def _failure(reason: str, is_lost: bool = False) -> str:
    return json.dumps({"outcome": {"failure": reason, "is_lost": is_lost}})


def _serve() -> None:
    from ..runtime.resource_limits import usable_cores
    from ..runtime.trial import run_trial

    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a GPU's driver may print
    # The alarm ends a hang even if the worker is gone, or the hang is in C.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    device = {
        "cores": usable_cores(),
        "machine": machine(),
        "share": f"{sorted(os.sched_getaffinity(0))} {os.environ.get('CUDA_VISIBLE_DEVICES')}",
    }
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        trial = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_REAL, trial.limit_seconds)
        outcome = dataclasses.asdict(run_trial(trial))
        signal.setitimer(signal.ITIMER_REAL, 0)
        del trial
        print(json.dumps({"outcome": outcome, "device": device}), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
