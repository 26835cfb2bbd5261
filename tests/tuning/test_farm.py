"""Real schedulers and workers, on loopback. The workers can import neither TVM nor nnkiln."""

import dataclasses
import json
import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from dask import config
from distributed import Client, Security

import nnkiln
from nnkiln.runtime.errors import ReturnCode
from nnkiln.runtime.trial import Executable, Trial
from nnkiln.targets.catalog import resolve
from nnkiln.tuning import farm as farm_module
from nnkiln.tuning.farm import Farm

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
X = np.linspace(-1, 1, 64, dtype=np.float32)


class Cluster:
    def __init__(self, folder, protocol, options):
        self.folder, self.options = folder, [*LOOPBACK, "--protocol", protocol, *options]
        self.processes, self.python = [], bare_python(folder / "device")
        file = folder / "scheduler.json"
        self.scheduler = self.start("scheduler", "--port", "0", "--scheduler-file", file)
        until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]

    def start(self, role, *arguments):
        command = [self.python, "-m", f"distributed.cli.dask_{role}", *self.options, *arguments]
        with (self.folder / f"{role}.log").open("ab") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, start_new_session=True
            )
        self.processes.append(process)
        return process

    def add_workers(self, count, security=None):
        with Client(self.address, security=security, set_as_default=False) as client:
            wanted = len(client.nthreads()) + count
            options = ["--no-nanny", "--nthreads", "4", "--local-directory", self.folder]
            workers = [self.start("worker", self.address, *options) for _ in range(count)]
            client.wait_for_workers(wanted, timeout=120)
        return workers


@contextmanager
def running(folder, protocol="tcp", options=()):
    cluster = Cluster(folder, protocol, options)
    try:
        yield cluster
    finally:
        for process in cluster.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def bare_python(folder):
    """Make an environment with all our packages but the compiler's."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search("tvm|nnkiln|onnx|ziglang|scipy|\\.pth$", entry.name):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def trial_process(worker):
    (child,) = psutil.Process(worker.pid).children()
    return child


@pytest.fixture(scope="module")
def trial(tmp_path_factory):
    b = nnkiln.Builder()
    b.output(b.relu(b.input("x", "float32", X.shape)), name="y")
    executable = Executable(
        nnkiln.compile(b, tmp_path_factory.mktemp("relu") / "m.so").read_bytes()
    )
    return Trial(executable, executable, executable, {"x": X}, 1, 0, 60, screens=False)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running(tmp_path_factory.mktemp("farm")) as cluster:
        (cluster.worker,) = cluster.add_workers(1)
        yield cluster


@pytest.fixture
def farm(cluster):
    farm = Farm(cluster.address, resolve("host"))
    yield farm
    farm.close()


def test_a_device_needs_neither_tvm_nor_nnkiln(cluster, farm, trial):
    for module in ("tvm", "nnkiln"):
        command = [cluster.python, "-c", f"import {module}"]
        done = subprocess.run(command, cwd=cluster.folder, capture_output=True, text=True)
        assert "ModuleNotFoundError" in done.stderr
    outcome = farm.submit(trial).result()
    assert outcome.failure is None and len(outcome.candidate) == len(outcome.incumbent) > 0
    assert (farm.slots, farm.is_this_machine) == (1, True)


def test_every_port_is_on_loopback(cluster, farm):
    processes = [psutil.Process(p.pid) for p in cluster.processes if p.poll() is None]
    connections = [c for p in [*processes, psutil.Process()] for c in p.net_connections()]
    assert {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_a_crash_or_a_hang_costs_one_trial(cluster, farm, trial):
    hung = farm.submit(dataclasses.replace(trial, seconds=1e6, limit_seconds=0.2)).result()
    assert "time limit" in hung.failure and not hung.is_lost
    assert farm.submit(trial).result().failure is None

    doomed = start_endless(cluster, farm, trial)
    trial_process(cluster.worker).send_signal(signal.SIGSEGV)
    assert "Segmentation fault" in doomed.result().failure and not doomed.result().is_lost
    assert farm.submit(trial).result().failure is None


def start_endless(cluster, farm, trial):
    """Return once a worker's process has begun the trial."""
    future = farm.submit(dataclasses.replace(trial, seconds=1e6))
    until(lambda: running_trials(cluster))
    return future


def running_trials(cluster):
    with suppress(FileNotFoundError):
        return list(cluster.folder.glob("dask-*/*/nnkiln-*/nnkiln-*/*.so"))
    return []


def test_a_worker_runs_one_trial_at_a_time_even_for_two_tuners(cluster, farm, trial):
    other, slow = Farm(cluster.address, resolve("host")), dataclasses.replace(trial, seconds=0.1)
    try:
        futures = [one.submit(slow) for one in (farm, other, farm, other)]
        most = 0
        while not all(future.done() for future in futures):
            most = max(most, len({file.parent for file in running_trials(cluster)}))
            time.sleep(0.02)
    finally:
        other.close()
    assert most == 1 and [future.result().failure for future in futures] == [None] * 4


@pytest.mark.slow
def test_tuning_goes_on_when_one_of_two_workers_is_killed(cluster, tmp_path):
    (victim,), weight = cluster.add_workers(1), np.float32(np.arange(96 * 96) % 7).reshape(96, 96)
    b = nnkiln.Builder()
    b.output(b.matmul(b.input("x", "float32", (48, 96)), weight), name="y")
    records, reports = tmp_path / "records.jsonl", []

    def follow(report):
        reports.append(report)
        if report.trials >= 2 and victim.poll() is None:
            os.killpg(victim.pid, signal.SIGKILL)
            victim.wait()
        if report.trials >= 6:
            raise KeyboardInterrupt  # a count of trials does not depend on the machine's speed

    with pytest.raises(KeyboardInterrupt):
        nnkiln.tune(b, records, 100, threads=1, scheduler=cluster.address, progress=follow)
    assert victim.returncode == -signal.SIGKILL and reports[-1].failures <= 1
    assert len({str(json.loads(line)["choices"]) for line in records.read_text().splitlines()}) >= 5

    report = nnkiln.tune(b, records, 0.5, threads=1, scheduler=cluster.address)
    assert report.stage == "done" and report.resumed_trials >= 5
    x = np.float32(np.arange(48 * 96) % 5).reshape(48, 96)
    with nnkiln.load(nnkiln.compile(b, tmp_path / "m.so", records=records)) as net:
        np.testing.assert_array_equal(net.run([x])[0], x @ weight)


def test_a_worker_that_freezes_in_a_trial_costs_that_trial(cluster, farm, trial, monkeypatch):
    doomed = start_endless(cluster, farm, trial)
    monkeypatch.setattr(farm_module, "SILENCE_SECONDS", 1.0)
    cluster.worker.send_signal(signal.SIGSTOP)
    try:
        assert doomed.result().is_lost and "was lost" in doomed.result().failure
    finally:
        monkeypatch.undo()
        trial_process(cluster.worker).kill()
        cluster.worker.send_signal(signal.SIGCONT)
    assert farm.submit(trial).result().failure is None  # it is taken back


def test_workers_of_another_target_are_refused_with_the_reason(cluster):
    other = "aarch64" if os.uname().machine == "x86_64" else "x86-64-v2"
    with pytest.raises(nnkiln.Error, match=f"no worker that can run the target '{other}'") as found:
        Farm(cluster.address, resolve(other))
    assert re.search(r"tcp://127.0.0.1:\d+: it is for \w+, but this machine is", str(found.value))
    assert found.value.code == ReturnCode.UNAVAILABLE_DEVICE


def test_a_scheduler_that_cannot_be_reached_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(farm_module, "PATIENCE_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        closed = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        for address in (closed, "tcp://127.0.0.1:port", closed.replace("tcp", "pigeon")):
            with pytest.raises(nnkiln.Error, match="cannot reach the scheduler at") as found:
                Farm(address, resolve("host"))
            assert found.value.code == ReturnCode.CONNECTION_EXCEPTION
    with pytest.raises(nnkiln.Error, match="give an address"):
        Farm("", resolve("host"))
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(nnkiln.Error, match=r"nnkiln\[tune\]"):
        Farm(closed, resolve("host"))


@pytest.mark.slow
def test_tls_follows_dasks_settings_until_worker_and_scheduler_are_killed(
    tmp_path, trial, monkeypatch, caplog
):
    keys, certificate, key = Security.temporary(), tmp_path / "cert.pem", tmp_path / "key.pem"
    certificate.write_text(keys.tls_client_cert)
    key.write_text(keys.tls_client_key)
    options = ["--tls-ca-file", certificate, "--tls-cert", certificate, "--tls-key", key]
    settings = {"ca-file": certificate, "client.cert": certificate, "client.key": key}
    with running(tmp_path, "tls", options) as cluster:
        with pytest.raises(nnkiln.Error, match="TLS settings"):
            Farm(cluster.address, resolve("host"))
        with config.set({f"distributed.comm.tls.{k}": str(v) for k, v in settings.items()}):
            with monkeypatch.context() as patch, pytest.raises(nnkiln.Error, match="dask worker"):
                patch.setattr(farm_module, "PATIENCE_SECONDS", 1.0)
                Farm(cluster.address, resolve("host"))
            (worker,) = cluster.add_workers(1, keys)
            farm = Farm(cluster.address, resolve("host"))
        try:
            assert farm.submit(trial).result().failure is None
            doomed = start_endless(cluster, farm, trial)
            worker.kill()
            assert doomed.result().is_lost
            cluster.scheduler.kill()
            with pytest.raises(nnkiln.Error, match="cannot reach the scheduler"):
                farm.submit(trial).result()
        finally:
            farm.close()
    assert "Traceback" not in caplog.text
