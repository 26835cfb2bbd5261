"""Libraries that mix the host and an OpenCL device."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from typer.testing import CliRunner

import nnkiln
from nnkiln import nnrt
from nnkiln.cli.app import app
from nnkiln.nnrt import DataType
from nnkiln.runtime.errors import ReturnCode

WEIGHT = np.random.default_rng(0).standard_normal((8, 8), np.float32)
WIDE = 1024  # parts of this size are computed straight into a concatenation


def mixed():
    """Sorting has no GPU schedule, so values cross both ways, and both sides write `joined`."""
    b = nnkiln.Builder()
    x, picks = b.input("x", "float32", ("rows", 8)), b.input("picks", "int64", (3,))
    wide = b.input("wide", "float32", (2, WIDE))
    y = b.relu(b.matmul(x, WEIGHT))
    b.output(y, name="y")
    largest, _ = b.top_k(b.gather(y, picks, 0), 2, axis=1)
    b.output(b.add(largest, 1.0), name="largest")
    precise = b.cast(b.sqrt(b.abs(b.cast(wide, DataType.FLOAT64))), DataType.FLOAT32)
    b.output(b.concat([b.neg(wide), precise, b.square(wide)], axis=1), name="joined")
    return b


def mixed_inputs(rows):
    rng = np.random.default_rng(rows)
    x, wide = (rng.standard_normal(shape, np.float32) for shape in ((rows, 8), (2, WIDE)))
    return [x, rng.integers(-rows, rows, 3), wide]


def check_mixed(run, rows):
    x, picks, wide = inputs = mixed_inputs(rows)
    y = np.maximum(x @ WEIGHT, 0)
    joined = np.concatenate([-wide, np.sqrt(abs(wide)), wide * wide], 1)
    answers = [y, 1 - np.sort(-y[picks])[:, :2], joined]
    for found, expected in zip(run(inputs), answers, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("opencl")
    return nnkiln.compile(mixed(), folder / "mixed.so", target="opencl", dump=folder)


def test_values_cross_between_host_and_device_at_any_shape(library, opencl):
    with nnkiln.load(library, device=opencl.number) as net:
        assert net.device_name == opencl.name
        for rows in (5, 5, 3000, 1, 5):
            check_mixed(net.run, rows)


def test_threads_run_at_once(library, opencl):
    with nnkiln.load(library) as net, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: check_mixed(net.run, i % 5 + 1), range(40)))


def test_each_step_is_timed_in_order(library, opencl):
    with nnkiln.load(library) as net:
        spans = net.profile(mixed_inputs(5))
    moments = [moment for span in spans for moment in span]
    assert len(spans) == len(net.description.steps) and moments == sorted(moments)
    steps = zip(net.description.steps, spans, strict=True)
    assert any(end > start for step, (start, end) in steps if step.place == "device")


def test_inspect_says_where_each_step_runs(library):
    facts = nnkiln.inspect(library)
    places = {
        name: {step.place for step in facts.steps if any(name in x for x in step.sources)}
        for name in ("MATMUL", "TOP_K", "GATHER")
    }
    # The indices come from an input, so they are checked before the device is asked.
    assert places == {"MATMUL": {"device"}, "TOP_K": {"host"}, "GATHER": {"host", "device"}}
    assert facts.device.api == "opencl"
    assert any("__kernel" in file.read_text() for file in library.parent.glob("*.cl"))


def test_the_commands_take_a_gpu_library(library, opencl):
    def command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.stdout

    assert "TOP_K" in command("inspect", library).partition("on the host:")[2]
    timing = ("--seconds", 0.01, "--shape", "x=5000x8")
    assert json.loads(command("bench", library, *timing, "--json"))["device"] == opencl.name
    assert "upload" in command("profile", library, *timing)


def test_a_guard_on_the_device_costs_no_round_trip(opencl, tmp_path):
    b = nnkiln.Builder()
    table, where = b.input("table", "int32", ("rows",)), b.input("where", "float32", (2,))
    divisors = b.gather(table, b.cast(b.floor(where), DataType.INT64), 0)
    b.output(b.div(np.int32([60]), divisors))
    with nnkiln.load(nnkiln.compile(b, tmp_path / "guarded.so", target="opencl")) as net:
        schedules = [step.schedule for step in net.description.steps]
        assert [schedules.count(name) for name in ("upload", "download", "check")] == [1, 1, 2]
        values = np.int32([2, 0, 5])
        for table, where, code, message in [
            (values, [0, 2**40], ReturnCode.FAILED, f"from -3 to 2, but is {2**40}"),
            (values, [0, 1], ReturnCode.FAILED, "division by zero"),
            (values[:0], [0, 0], ReturnCode.INVALID_PARAMETER, "its axis is empty"),
        ]:
            with pytest.raises(nnkiln.Error, match=message) as caught:
                net.run([table, np.float32(where)])
            assert caught.value.code == code
        assert net.run([values, np.float32([-1, 0])])[0].tolist() == [12, 30]


def test_exhausted_device_memory_is_survived(opencl, tmp_path):
    b = nnkiln.Builder()
    x = b.input("x", "float32", ("n", 1))
    b.output(b.add(x, b.reshape(x, [1, -1])))
    with nnkiln.load(nnkiln.compile(b, tmp_path / "hungry.so", target="opencl")) as net:
        with pytest.raises(nnkiln.Error, match="device memory") as caught:
            net.run([np.ones((1 << 20, 1), np.float32)])
        assert caught.value.code == ReturnCode.MEMORY_ERROR
        assert net.run([np.ones((3, 1), np.float32)])[0].tolist() == [[2] * 3] * 3


def test_a_missing_device_is_an_error(library, opencl, monkeypatch, tmp_path):
    with pytest.raises(nnkiln.Error, match="no device 64") as caught:
        nnkiln.load(library, device=64)
    assert caught.value.code == ReturnCode.UNAVAILABLE_DEVICE
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    program = """
import sys, nnkiln
print([device.target for device in nnkiln.nnrt.devices()].count("opencl"))
try: nnkiln.load(sys.argv[1])
except nnkiln.Error as error: print(error.code.name, error)
"""
    done = subprocess.run([sys.executable, "-c", program, library], capture_output=True, text=True)
    assert done.stdout.startswith("0\nUNAVAILABLE_DEVICE OpenCL has no device"), done.stderr


def test_nnrt_compiles_for_the_device_and_caches_it(library, opencl, tmp_path):
    cpu, *others = nnrt.devices()
    device = next(device for device in others if device.target == "opencl")
    assert opencl.name in device.name
    nnrt.Compilation(mixed(), device=device, cache_dir=tmp_path, float16=True).build()
    net = nnrt.Compilation(device=device.id, cache_dir=tmp_path).build().load()
    assert net.device_name == opencl.name
    check_mixed(net.run, 4)
    for wrong in (
        lambda: nnrt.Compilation(device=cpu, cache_dir=tmp_path).build(),
        lambda: nnrt.Compilation.from_library(library, device=cpu),
    ):
        with pytest.raises(nnkiln.Error) as caught:
            wrong()
        assert caught.value.code == ReturnCode.INVALID_FILE
