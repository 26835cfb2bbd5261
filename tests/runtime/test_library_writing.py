import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.compiler.link.library import write_library
from nnkiln.compiler.program.program import Failure, Step
from nnkiln.ir.checks import Check
from nnkiln.ir.symbolic import maximum, minimum, symbol
from nnkiln.runtime.description import evaluate, read_description
from nnkiln.runtime.dtypes import DTYPE_CODES
from nnkiln.runtime.errors import InternalError, ReturnCode
from nnkiln.targets import portable
from nnkiln.targets.features import PROBES
from nnkiln.toolchain import linker

from .programs import (
    ROWS,
    SCALE,
    copy_step,
    given,
    layer,
    program,
    result,
    scaling,
    temporary,
    weight,
)

A, B = symbol("a"), symbol("b")
SIZES = given("sizes", (0, A, B), "uint8")  # carries two extents and no data
X = np.ones((2, 4), np.float32)


def sizes(a, b):
    return [np.empty((0, a, b), np.uint8)]


def test_description(layer_library, build):
    description = read_description(layer_library)
    assert (description.abi_version, description.nnkiln_version) == (1, nnkiln.__version__)
    assert (description.target, description.architecture) == ("baseline", os.uname().machine)
    assert description.ranges == {"rows": (0, 100_000)}
    assert (description.weight_bytes, description.arena_bytes) == (64, None)
    step, symbols = description.steps[0], description.symbol_values([(7, 4), (7, 4)])
    assert (step.kernel, step.schedule) == ("scale_rows", "by rows")
    assert step.sources == ('node "scale" (Mul)',)
    assert [evaluate(item, symbols) for item in (*step.shape, step.flops)] == [7, 4, 28]
    assert read_description(build(layer(100))).arena_bytes == 1600


def test_extent_arithmetic_is_pythons_with_zero_for_division_by_zero(build):
    extents = (A // B, A % B, (A - 7) // (B - 2) + 9, (A - 7) % (B - 2) + 9)
    extents += (minimum(A, B), maximum(A, 2 * B), A * A * B + 3)
    net = nnkiln.load(build(program([SIZES], [result("y", (0, *extents))], [])))
    for a in range(10):
        for b in range(6):
            plain = divmod(a, b) if b else (0, 0)
            signed = divmod(a - 7, b - 2) if b != 2 else (0, 0)
            expected = (0, *plain, signed[0] + 9, signed[1] + 9)
            expected += (min(a, b), max(a, 2 * b), a * a * b + 3)
            assert net.run(sizes(a, b))[0].shape == expected
            described = [evaluate(item, {"a": a, "b": b}) for item in net.outputs[0].extents]
            assert tuple(described) == expected


def test_impossible_sizes_are_errors(build):
    step = Step("nothing", (temporary((A, A, B - 1)),), 1, 1)
    net = nnkiln.load(build(program([SIZES], [result("y", (0,))], [step])))
    for a, b, code, message in [
        (2**32, 2, ReturnCode.INVALID_PARAMETER, rf'overflows .* "sizes" is \[0, {2**32}, 2\]'),
        (2**29, 2, ReturnCode.MEMORY_ERROR, f"cannot allocate {2**60} bytes"),
        (3, 0, ReturnCode.INVALID_PARAMETER, "too small"),
    ]:
        with pytest.raises(nnkiln.Error, match=message) as caught:
            net.run(sizes(a, b))
        assert caught.value.code == code
        assert net.run(sizes(2, 2))[0].shape == (0,)


def test_checks_print_their_values(build):
    checks = (
        Check(A % 2, "==", 0, ("cannot halve ", A)),
        Check(A, "<=", B + 1, (A, " is over ", B + 1, " by more than ", 0)),
    )
    net = nnkiln.load(build(program([SIZES], [], [], checks)))
    assert net.run(sizes(4, 3)) == []
    with pytest.raises(nnkiln.Error, match=r"^cannot halve 3$"):
        net.run(sizes(3, 3))
    with pytest.raises(nnkiln.Error, match=r"^6 is over 4 by more than 0$"):
        net.run(sizes(6, 3))


@pytest.mark.parametrize("dtype", DTYPE_CODES)
def test_a_failure_shows_its_evidence(build, dtype):
    kind = np.dtype(dtype).kind
    if kind in "iu":
        values = [np.iinfo(dtype).max, np.iinfo(dtype).min]
    else:
        values = [1, 0] if kind == "b" else [0.5, -1024, 2.0**-24, np.inf]
    trigger, x = given("trigger", (), "bool"), given("x", (ROWS,), dtype)
    flag = temporary((), "bool")
    failure = Failure(flag, ("one of ", ROWS, " is bad: "), x)
    step = Step("flag_if_first_is_set", (trigger, flag), 1, 1, failure=failure)
    net = nnkiln.load(build(program([trigger, x], [], [step])))
    with pytest.raises(nnkiln.Error) as caught:
        net.run([True, np.array(values, dtype)])
    shown = ", ".join(format(value, "d" if kind in "iub" else "g") for value in values)
    assert str(caught.value) == f"one of {len(values)} is bad: {shown}"
    assert caught.value.code == ReturnCode.FAILED
    with pytest.raises(nnkiln.Error, match="one of 100000 is bad"):
        net.run([True, np.ones(100_000, dtype)])
    assert net.run([False, np.array(values, dtype)]) == []


def test_a_kernels_status_ends_the_run_and_an_empty_step_is_skipped(build):
    net = nnkiln.load(build(program([SIZES], [], [Step("refuse", (), A, 10**9)])), threads=2)
    with pytest.raises(nnkiln.Error, match="step 0 returned 7"):
        net.run(sizes(50, 1))
    assert net.run(sizes(0, 1)) == []


def test_names_and_paths_stay_text(build, cc, tmp_path):
    name = 'a"b\\ */ /* %s%n ??/\n#error é\\'
    x, y = given(name, (symbol(name),)), result(name + "\0\ud800", (symbol(name),))
    checks = (Check(symbol(name), "<=", 2, (name,)),)
    folder = "a b,c;$(d) '\"é\n@"
    (tmp_path / folder).mkdir()
    path = build(program([x], [y], [copy_step(x, y)], checks), f"{folder}/-1 é.so")
    cc("-std=c99", "-Wall", "-Werror", "-fsyntax-only", "-xc", path.with_suffix(".h"))
    net = nnkiln.load(path)
    assert (net.inputs[0].shape, net.outputs[0].name) == ((name,), y.name)
    np.testing.assert_array_equal(net.run({name: SCALE[:2]})[0], SCALE[:2])
    with pytest.raises(nnkiln.Error) as caught:
        net.run({name: SCALE})
    assert str(caught.value) == name


def test_equal_weights_are_stored_once_whatever_their_strides(build):
    matrix = np.arange(35, dtype=np.int16).reshape(5, 7)
    arrays = [matrix, np.asfortranarray(matrix), matrix.astype(">i2"), matrix.T, matrix[:0]]
    outputs = [result(f"y{i}", array.shape, "int16") for i, array in enumerate(arrays)]
    path = build(program([], outputs, map(copy_step, map(weight, arrays), outputs)))
    assert read_description(path).weight_bytes == 2 * 128
    for found, expected in zip(nnkiln.load(path).run([]), arrays, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_library_is_small_reproducible_and_stands_alone(build, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    first, second = build(layer()), build(layer(), "elsewhere/model.so", header=False)
    assert first.read_bytes() == second.read_bytes()
    assert first.stat().st_size < 48_000  # 45 KB, nearly all of it the runtime
    assert [path.name for path in second.parent.iterdir()] == ["model.so"]
    tables = subprocess.check_output(["readelf", "-W", "-d", "--dyn-syms", first], text=True)
    assert set(re.findall(r"NEEDED.*\[(\w+)", tables)) <= {"libc", "libm", "libpthread"}
    exported = re.findall(r"(?:GLOBAL|WEAK) +\w+ +\d+ (\w+)", tables)
    assert sorted(exported) == ["nnkiln_get_model", "nnkiln_model_model"]


def test_a_failed_link_leaves_the_previous_files(build, tmp_path):
    build(scaling())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InternalError, match="absent_kernel"):
        build(program([], [], [Step("absent_kernel", (), 1, 1)]))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "message"), [("absent/m.so", "no folder"), ("", "is a folder"), ("m.h", "header")]
)
def test_bad_destinations(build, name, message):
    with pytest.raises(nnkiln.Error, match=message) as caught:
        build(scaling(), name)
    assert caught.value.code == ReturnCode.INVALID_PATH


def test_the_cache_keeps_nothing_of_a_model(build, tmp_path, monkeypatch):
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path / "cache"))

    def cached_bytes():
        return sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*"))

    build(scaling())
    before = cached_bytes()
    data, y = np.arange(250_000), result("y", (250_000,), "int64")
    build(program([], [y], [copy_step(weight(data), y)]))
    assert cached_bytes() - before < 20_000


def compile_kernel(source, target, folder):
    (folder / "kernel.c").write_text(source)
    return {"kernel": linker.compile_entry(folder / "kernel.c", target)}


def test_kernels_may_call_compiler_rt(baseline, tmp_path):
    source = "int kernel(void **b) { *(double *)b[1] = *(__int128 *)b[0]; return 0; }"
    x, y = given("x", (2,), "int64"), result("y", (), "float64")
    converting = program([x], [y], [Step("kernel", (x, y), 1, 1)])
    objects = compile_kernel(source, baseline, tmp_path)
    path = write_library(converting, objects, tmp_path / "model.so", baseline)
    assert nnkiln.load(path).run([np.array([0, 3])]) == [3.0 * 2**64]


def test_a_library_for_another_architecture_is_described_but_not_loaded(baseline, tmp_path):
    target = portable.AARCH64 if baseline.architecture == "x86_64" else portable.X86_64_V3
    objects = compile_kernel("int kernel(void) { return 0; }", target, tmp_path)
    step = Step("kernel", (weight(SCALE),), 1, 1)
    path = write_library(program([], [], [step]), objects, tmp_path / "model.so", target)
    assert read_description(path).features == target.features
    with pytest.raises(
        nnkiln.Error, match=f"{target.architecture}, but .* {baseline.architecture}"
    ):
        nnkiln.load(path)


def test_the_feature_check_agrees_with_linux(build, baseline):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    probes = PROBES[baseline.architecture]
    present = tuple(name for name, probe in probes.items() if probe.flag in flags)
    net = nnkiln.load(build(scaling(), target=replace(baseline, features=present)))
    np.testing.assert_array_equal(net.run([X])[0], X * SCALE)
    for absent in probes.keys() - present:
        path = build(scaling(), target=replace(baseline, features=(*present, absent)))
        with pytest.raises(nnkiln.Error, match=f"this CPU lacks {absent},") as caught:
            nnkiln.load(path)
        assert caught.value.code == ReturnCode.UNSUPPORTED


def test_the_linker_never_sees_the_weights(build, monkeypatch):
    link, sizes = linker.link, []

    def measured(objects, *rest):
        sizes.append(sum(path.stat().st_size for path in objects))
        link(objects, *rest)

    monkeypatch.setattr(linker, "link", measured)
    data, y = np.arange(250_000), result("y", (250_000,), "int64")
    path = build(program([], [y], [copy_step(weight(data), y)]))
    assert sizes[0] < data.nbytes / 10
    # strip lays the file out again from its tables, so they must all agree.
    assert not subprocess.run(["readelf", "-a", path], capture_output=True, check=True).stderr
    subprocess.run(["strip", path, "-o", path.with_name("stripped.so")], check=True)
    for library in path, path.with_name("stripped.so"):
        np.testing.assert_array_equal(nnkiln.load(library).run([])[0], data)
