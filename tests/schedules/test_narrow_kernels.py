"""Matmuls and lookups with narrow weights give the answers of the decoded matrix."""

import re
from dataclasses import replace

import numpy as np
import pytest

import nnkiln
from core_cases import HOST
from narrow_cases import FORMATS, NarrowCases, narrow_matrix
from nnkiln.compiler.build import lower
from nnkiln.compiler.codegen.kernels import build_kernels
from nnkiln.compiler.ops.linear import matmul
from nnkiln.compiler.ops.movement import transpose
from nnkiln.runtime.drivers import accelerators
from nnkiln.schedules.cpu import narrow_arithmetic
from nnkiln.targets.catalog import resolve
from targets.emulated import PROCESSORS, emulate, require_qemu

# Below, at and above the GEMM's first row count, a tile and a block.
ROWS = [{"m": m} for m in (0, 1, 2, 3, 4, 7, 13, 131, 263)]
SAMPLE = ["int4 by integers", "int4 with zeros by integers", "int8 by integers", "int4", "float16"]


def sweep(c, names, rows=("m",), schedules=("gemv", "gemm")):
    for name in names:
        c.lookup(*c.product(name, rows, 43, 200, *schedules))


def test_every_format(tmp_path):
    c = NarrowCases(tmp_path / "m.so")
    sweep(c, FORMATS)
    c.check(*ROWS)


def test_shapes(tmp_path):
    """Several slices of K, whole panels, one panel, batches, and fixed rows."""
    c = NarrowCases(tmp_path / "m.so")
    c.product("int4 by integers", ("m",), 64, 1120, "gemv", "gemm")
    c.product("float16", (2, "m"), 7, 1001, "gemv", "gemm")
    c.product("int8 by integers", (1,), 400, 64, "gemv")
    c.product("int4", (3, 5), 96, 64, "gemm")
    c.check({"m": 1}, {"m": 9})


@pytest.mark.parametrize("name", ["int4 by integers", "int8 with zeros by integers"])
def test_rounded_activations_are_close_and_keep_nan(name, tmp_path):
    c = NarrowCases(tmp_path / "m.so")
    matrix, values = narrow_matrix(c.rng, name, 64, 128)
    with c.case(name):
        x = c.input("m", 128)
        c.expect(matmul(x, transpose(matrix.decoded(), order=(1, 0))), None)
    x = c.random((6, 128)) * np.float32([[1], [1e30], [1e-25], [0], [1], [1]])
    x[4, 70], x[5, 3] = np.nan, np.inf
    with nnkiln.load(c.build()) as net:
        together, apart = net.run([x])[0], np.vstack([net.run([row[None]])[0] for row in x])
    expected = x[:4].astype(np.float64) @ values.T
    for found in together, apart:
        assert (abs(found[:4] - expected) <= 0.02 * abs(expected).max(1, keepdims=True)).all()
        assert np.isnan(found[4]).all() and not np.isfinite(found[5]).any()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["aarch64-dotprod", "aarch64", "riscv64-v", "x86-64-v2"])
def test_other_processors(target, tmp_path, monkeypatch):
    require_qemu(target, monkeypatch)
    c = NarrowCases(tmp_path / "m.so", resolve(target))
    sweep(c, FORMATS if target == "aarch64-dotprod" else SAMPLE)
    library = c.build()
    for m in 1, 9:
        values = {
            x: np.asarray(make(tuple(m if n == "m" else n for n in shape)), x.dtype)
            for x, (shape, make) in c._makers.items()
        }
        results = emulate(library, list(values.values()), PROCESSORS[target][0])
        for found, (_, oracle, operands, *_) in zip(results, c._expected.values(), strict=True):
            expected = oracle(*(values.get(x, x.data) for x in operands))
            assert abs(found - expected).max() <= 5e-5 * abs(expected).max()


@pytest.mark.slow
def test_sixteen_lanes_with_a_model_of_vpdpbusd(tmp_path, monkeypatch):
    """qemu has no AVX-512, so plain arithmetic stands in for the one instruction."""

    def vpdpbusd(name, dtype, acc, unsigned, signed):
        assert (unsigned.dtype, signed.dtype) == ("uint8", "int8")
        products = unsigned.cast("int32") * signed.cast("int32")
        return sum((products.shuffle(range(i, 64, 4)) for i in range(4)), acc)

    monkeypatch.setattr(narrow_arithmetic, "_call", vpdpbusd)
    monkeypatch.setattr(narrow_arithmetic, "UNSIGNED_BYTES", {(HOST.features[0], 64): ("model",)})
    cpu = replace(HOST, name="sixteen lanes", vector_bytes=64, vector_registers=32)
    c = NarrowCases(tmp_path / "m.so", cpu)
    names = [name for name in FORMATS if "by integers" in name]
    sweep(c, names, schedules=("gemv", "by int8 6x32"))
    c.check({"m": 1}, {"m": 13})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "instruction"),
    [
        ({"target": "x86-64-v3"}, "vpmaddubsw"),
        ({"target": "x86-64-v3", "mattr": "+avxvnni"}, "vpdpbusd.*ymm"),
        ({"target": "x86-64-v4"}, "vpmaddubsw.*zmm"),
        ({"target": "x86-64-v4", "mattr": "+avx512vnni"}, "vpdpbusd.*zmm"),
        ({"target": "aarch64-dotprod"}, r"sdot.*4b\[\d\]"),
    ],
)
def test_each_target_uses_its_instruction(options, instruction, tmp_path):
    b = nnkiln.Builder()
    weight = np.random.default_rng(0).standard_normal((128, 64), np.float32)
    b.output(b.matmul(b.input("x", "float32", ("m", 128)), weight), name="y")
    nnkiln.compile(b, tmp_path / "m.so", weights="int4", dump=tmp_path, **options)
    (assembly,) = tmp_path.glob("gemm*.s")
    assert len(re.findall(instruction, assembly.read_text())) >= 32


@pytest.mark.slow
def test_opencl(tmp_path):
    if "opencl" not in {found.api for found in accelerators()}:
        pytest.skip("there is no opencl device; Debian's pocl-opencl-icd is one")
    c = NarrowCases(tmp_path / "m.so", resolve("opencl"))
    sweep(c, ["int4 with zeros", "int8 by integers", "codebook", "bfloat16"], (5,), ["matmul"])
    c.check()


def test_a_record_cannot_swap_integer_activations_for_floats(tmp_path):
    c = NarrowCases(tmp_path / "m.so")
    c.product("int4 by integers", (1,), 64, 96, "gemv")
    lowerings = lower(c.graph(), c.cpu, c.options.for_schedules).lowerings
    asked = [replace(x, choices={"algorithm": "matmul"}) for x in lowerings]
    built = build_kernels(asked, c.cpu, lambda *_: None)
    assert {x.choices.taken.get("algorithm") for x in built} - {None} == {"narrow"}
