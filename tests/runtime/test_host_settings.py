"""A library follows its process's limits, and its answers do not follow its float modes."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.runtime import resource_limits
from nnkiln.runtime.errors import ReturnCode
from nnkiln.toolchain.linker import RUNTIME_SOURCES

from .programs import SCALE, scaling

CORES = len(os.sched_getaffinity(0))
SWAP = int(Path("/proc/meminfo").read_text().partition("SwapTotal:")[2].split()[0])
GROUPS = {
    "cpu.max": "max 100000",
    "memory.max": "max",
    "pod/cpu.max": "150000 100000",
    "pod/app/cpu.max": "25600000 100000",
    "small/memory.max": "100000000",
    "cpu/cpu.cfs_quota_us": "-1",
    "cpu/cpu.cfs_period_us": "100000",
    "cpu/job/cpu.cfs_quota_us": "20000",
    "cpu/job/cpu.cfs_period_us": "100000",
    "memory/job/memory.limit_in_bytes": "100000000",
}


@pytest.fixture
def library(build):
    return build(scaling())


@pytest.fixture
def host(cc, library, tmp_path):
    source = Path(__file__).with_name("host_state.c")
    cc("-I", RUNTIME_SOURCES, source, library, "-lm", "-ldl", "-o", tmp_path / "host")
    return tmp_path / "host"


def test_rounding_and_traps_change_nothing_and_flushing_reaches_every_thread(host):
    subprocess.run([host], check=True, timeout=60)


def test_c_and_python_keep_to_cgroups_of_both_versions(host, library, tmp_path, monkeypatch):
    root, membership = tmp_path / "sys/fs/cgroup", tmp_path / "proc/self/cgroup"
    for path, text in {membership: "", **{root / k: v for k, v in GROUPS.items()}}.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    monkeypatch.setattr(resource_limits, "ROOT", root)
    monkeypatch.setattr(resource_limits, "MEMBERSHIP", membership)
    short = ReturnCode.SUCCESS if SWAP else ReturnCode.MEMORY_ERROR
    for groups, threads, code in [
        ("0::/pod/app", 1, ReturnCode.SUCCESS),
        ("0::/small/absent", CORES, short),
        ("5:cpuset:/pod\n4:cpuacct,cpu:/job\n3:memory:/job\nnonsense", 1, short),
        ("5:cpuset:/job\n0::/", CORES, ReturnCode.SUCCESS),
    ]:
        membership.write_text(groups + "\n")
        printed = subprocess.check_output([host], env={"MOCK_ROOT": str(tmp_path)}, timeout=60)
        assert printed.split() == [b"%d" % min(threads, 256), b"%d" % code]
        with nnkiln.load(library) as net:
            assert net.threads == threads
            if code:
                with pytest.raises(nnkiln.Error, match="cannot allocate 134217728") as caught:
                    net.run([np.zeros((8 << 20, 4), "f")])
                assert caught.value.code == code
            np.testing.assert_array_equal(net.run([np.ones((1, 4), "f")])[0], [SCALE])


def test_c_and_python_keep_to_the_affinity_mask(host, library, tmp_path):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert nnkiln.load(library).threads == 1
        printed = subprocess.check_output([host], env={"MOCK_ROOT": str(tmp_path)}, timeout=60)
    finally:
        os.sched_setaffinity(0, cores)
    assert printed.split() == [b"1", b"0"]
