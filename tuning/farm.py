"""Runs trials on the workers of a Dask scheduler.

Trials are out-of-band calls to a named worker, not tasks: Dask would run a task that killed its
worker again on the next one, and beside other tasks.
"""

from __future__ import annotations

import asyncio
import hashlib
import io
import json
import logging
import pickle
import pkgutil
import re
import threading
import time
import zipfile
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..compiler.build import build_library
from ..compiler.driver import read_graph
from ..compiler.frontends.nnrt.builder import Builder
from ..compiler.passes.pipeline import simplify
from ..runtime.errors import Error, ReturnCode
from ..runtime.trial import Executable, Outcome, Trial
from ..targets.gpu import Target
from ..toolchain.folders import work_folder
from . import agent

T = TypeVar("T")

# How long a scheduler may take to answer, and a first or a restarted worker to appear.
PATIENCE_SECONDS = 10.0
SILENCE_SECONDS = 20.0  # after which a worker counts as lost
_WORKER_POLL_SECONDS = 0.25
_POLL_SECONDS = 0.01
# A slow board must import NumPy, and a GPU's driver must start.
_PROBE_SECONDS = 30.0
_SLOWEST_BYTES_A_SECOND = 1e6

_INSTALL = """
import sys, types
if name not in sys.modules:
    module = types.ModuleType(name)
    exec(source, vars(module))
    sys.modules[name] = module
"""


@dataclass(frozen=True)
class _Device:
    cores: int
    machine: str
    share: str  # of the machine. Workers with the same one would disturb each other's timings.


@dataclass(frozen=True)
class _ByName:
    """Unpickles as what `name` names. Pickled code would need our version of Python there."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.name,)


class Farm:
    """The `Devices` that are the workers at `address` which can run code for `target`.

    Workers may come and go. All state belongs to one thread, which runs Dask's client.
    """

    def __init__(self, address: str, target: Target) -> None:
        if not isinstance(address, str) or not address.strip():  # Dask would start a cluster
            raise Error(f"the scheduler is {address!r}; give an address, such as tcp://host:8786")
        try:
            from distributed import Client
        except ImportError as error:
            message = f'a scheduler needs Dask ({error}); run: pip install "nnkiln[tune]"'
            raise Error(message, ReturnCode.UNSUPPORTED) from None
        self.slots, self.cores, self.is_this_machine = 1, 0, False
        self._address, self._target = address, target.name
        self._probe, self._loader = _probe(target), _loader()
        self._module = f"nnkiln_agent_{hashlib.sha256(self._loader).hexdigest()[:16]}"
        self._client: Any = None
        self._heartbeats: dict[tuple[str, float], float] = {}  # each latest, and when we saw it
        self._listed: set[str] = set()
        self._admitted: dict[str, _Device] = {}  # the one that has waited longest first
        self._refused: dict[str, str] = {}  # with the reason
        self._examining: dict[str, asyncio.Task[None]] = {}
        self._busy: set[_Device] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="farm", daemon=True)
        self._thread.start()
        try:
            self._start(self._open(Client)).result()
        except BaseException:
            self.close()
            raise

    def submit(self, trial: Trial) -> Future[Outcome]:
        return self._start(self._run(trial))

    def close(self) -> None:
        if self._loop.is_closed():
            return
        # Dask and asyncio would print a traceback for each wait that closing cuts short.
        self._loop.set_exception_handler(lambda loop, context: None)
        log = logging.getLogger("distributed.client")
        log.disabled, was_disabled = True, log.disabled
        try:
            self._start(self._close()).result()
        finally:
            log.disabled = was_disabled
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _open(self, client_type: Any) -> None:
        try:
            self._client = client_type(
                self._address, asynchronous=True, set_as_default=False, timeout=PATIENCE_SECONDS
            )
            await self._client
        except Exception as error:  # Dask has many ways to refuse an address or a certificate
            raise self._unreachable(error) from None
        await self._poll_workers()
        self._watch = asyncio.create_task(self._watch_workers())
        await self._await_workers()
        if self._examining:
            await asyncio.wait(self._examining.values(), timeout=PATIENCE_SECONDS / 2)
            await self._await_workers()
        self.cores = min(device.cores for device in self._admitted.values())

    async def _close(self) -> None:
        if self._client is not None:
            with suppress(Exception):
                await asyncio.wait_for(self._client.close(), 2)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=1)

    async def _watch_workers(self) -> Error:
        """Return only when the scheduler is gone."""
        while True:
            await asyncio.sleep(_WORKER_POLL_SECONDS)
            try:
                await self._poll_workers()
            except Error as error:
                return error

    def _check_scheduler(self) -> None:
        if self._watch.done():
            raise self._watch.result()
        if self._client.status != "running":
            raise self._unreachable(ConnectionError("it has closed the connection"))

    async def _poll_workers(self) -> None:
        try:
            # A whole model on its way through the scheduler can hold up the answer.
            asking = self._client.scheduler.identity(n_workers=-1)
            workers = (await asyncio.wait_for(asking, _PROBE_SECONDS))["workers"]
        except Exception as error:
            raise self._unreachable(error) from None
        # Dask takes five minutes to give up on a device that has frozen or lost its power.
        now, beats = time.monotonic(), [(w, facts["last_seen"]) for w, facts in workers.items()]
        self._heartbeats = {beat: self._heartbeats.get(beat, now) for beat in beats}
        self._listed = {
            worker for (worker, _), at in self._heartbeats.items() if now - at < SILENCE_SECONDS
        }
        self._admitted = {w: device for w, device in self._admitted.items() if w in self._listed}
        self._refused = {w: reason for w, reason in self._refused.items() if w in self._listed}
        for worker in self._listed - {*self._admitted, *self._refused, *self._examining}:
            self._examining[worker] = asyncio.create_task(self._examine(worker))
        self._count()

    def _count(self) -> None:
        devices = set(self._admitted.values())
        self.slots = max(len(devices), 1)
        self.is_this_machine = agent.machine() in {device.machine for device in devices}

    async def _examine(self, worker: str) -> None:
        """Admit a worker that runs a small library. That tests its CPU, libc and GPU at once."""
        names = {"name": self._module, "source": Path(agent.__file__).read_text()}
        try:
            await self._call(worker, PATIENCE_SECONDS, exec, _INSTALL, names)
            reply = await self._send(worker, self._probe)
        except (ConnectionError, Error) as error:
            self._refused[worker] = str(error)
            # It may only have been slow, or busy for someone else.
            self._loop.call_later(PATIENCE_SECONDS, lambda: self._refused.pop(worker, None))
        else:
            if failure := reply["outcome"]["failure"]:
                self._refused[worker] = re.sub(r"^cannot use \S+: |; .*", "", failure)
            elif (device := _Device(**reply["device"])).cores < self.cores:
                self._refused[worker] = f"it has {device.cores} cores, not {self.cores}"
            else:
                self._admitted[worker] = device
                self._count()
        finally:
            del self._examining[worker]

    async def _await_workers(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            self._check_scheduler()
            if self._admitted:
                return
            all_unfit = self._refused and not self.cores
            if not self._examining and (all_unfit or time.monotonic() > deadline):
                raise self._no_worker()
            if time.monotonic() > deadline + _PROBE_SECONDS:
                raise self._no_worker()
            await asyncio.sleep(_POLL_SECONDS)

    async def _run(self, trial: Trial) -> Outcome:
        while True:
            await self._await_workers()
            if free := [w for w, device in self._admitted.items() if device not in self._busy]:
                break
            await asyncio.sleep(_POLL_SECONDS)
        worker = free[0]
        self._admitted[worker] = device = self._admitted.pop(worker)
        self._busy.add(device)
        try:
            return Outcome(**(await self._send(worker, trial))["outcome"])
        except ConnectionError as error:
            self._admitted.pop(worker, None)  # until it passes its examination again
            return Outcome(failure=f"the worker {worker} was lost: {error}", is_lost=True)
        finally:
            self._busy.remove(device)

    async def _send(self, worker: str, trial: Trial) -> Any:
        data = pickle.dumps(trial, protocol=5)
        seconds = trial.limit_seconds + PATIENCE_SECONDS + len(data) / _SLOWEST_BYTES_A_SECOND
        function = _ByName(f"{self._module}:run")
        return json.loads(await self._call(worker, seconds, function, data, self._loader))

    async def _call(self, worker: str, seconds: float, function: object, *arguments: object) -> Any:
        """Raise `ConnectionError` as soon as the worker is known to be of no use."""
        call = asyncio.ensure_future(self._client.run(function, *arguments, workers=[worker]))
        deadline = time.monotonic() + seconds
        try:
            while not call.done():
                self._check_scheduler()
                if worker not in self._listed:
                    raise ConnectionError("it has left, or gone silent")
                if time.monotonic() > deadline:
                    raise ConnectionError(f"it did not answer within {seconds:.0f} s")
                await asyncio.wait([call], timeout=_WORKER_POLL_SECONDS)
        finally:
            call.cancel()
        if error := call.exception():
            raise ConnectionError(_first_line(error))
        return call.result()[worker]

    def _unreachable(self, error: Exception) -> Error:
        cause = f": {_first_line(error.__cause__)}" if error.__cause__ else ""
        return Error(
            f"cannot reach the scheduler at {self._address} ({_first_line(error)}{cause}); check "
            "that `dask scheduler` runs there, and for a tls:// address Dask's TLS settings",
            ReturnCode.CONNECTION_EXCEPTION,
        )

    def _no_worker(self) -> Error:
        reasons = "".join(f"\n  {worker}: {why}" for worker, why in sorted(self._refused.items()))
        return Error(
            f"the scheduler at {self._address} has no worker that can run the target "
            f"{self._target!r}; start `dask worker {self._address}` on such a device, or name "
            f"the workers' own target{reasons}",
            ReturnCode.UNAVAILABLE_DEVICE,
        )


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


def _probe(target: Target) -> Trial:
    builder, x = Builder(), np.zeros(16, np.float32)
    builder.output(builder.relu(builder.input("x", "float32", x.shape)), name="y")
    with work_folder() as folder:
        library = build_library(simplify(read_graph(builder)), target, folder / "probe.so")
        executable = Executable(library.read_bytes())
    return Trial(
        executable,
        executable,
        executable,
        {"x": x},
        threads=1,
        seconds=0,
        limit_seconds=_PROBE_SECONDS,
        screens=False,
    )


def _loader() -> bytes:
    """Return a zip file of all that a device needs from this package."""
    root, data = Path(__file__).parent.parent, io.BytesIO()
    files = [root / "__init__.py", Path(agent.__file__), *sorted(root.glob("runtime/**/*.py"))]
    texts = {str(file.relative_to(root)): file.read_bytes() for file in files}
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in {**texts, "tuning/__init__.py": b""}.items():
            # With no date in it, the same sources make the same archive.
            archive.writestr(zipfile.ZipInfo(f"nnkiln/{name}"), text, zipfile.ZIP_DEFLATED)
    return data.getvalue()
