"""8-bit GEMMs are exact, in each arithmetic and at the ends of each range."""

import re
from dataclasses import replace

import numpy as np
import pytest

from core_cases import HOST, Cases, np_convolve, window
from nnkiln.compiler.codegen.kernels import build_kernels
from nnkiln.compiler.codegen.lowering import Lowering
from nnkiln.compiler.fusion.groups import fuse
from nnkiln.compiler.ops.convolution import channels_last
from nnkiln.compiler.ops.movement import transpose
from nnkiln.compiler.ops.quantized import integer_convolve, integer_matmul
from nnkiln.compiler.passes.pipeline import simplify
from nnkiln.ir.graph import Graph, Tensor, constant
from nnkiln.ir.problems import ScheduleOptions
from nnkiln.runtime.description import read_description
from nnkiln.schedules.cpu import arithmetic
from nnkiln.targets import portable
from targets.emulated import require_qemu

pytestmark = pytest.mark.usefixtures("graph_builder")

# The arithmetics in the name of a kernel. The byte layouts are forced, without their instructions.
ARITHMETICS = "words", "narrow", "int32", "uint8", "int8"


class IntegerCases(Cases):
    def __init__(self, path, cpu, operand, limit=128):
        super().__init__(path, cpu)
        self.operand, self.limit = operand, limit

    def extremes(self, shape, dtype, low=None, high=None):
        """Mostly the two ends, and a first and a last slice that are each one end throughout."""
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if low is None else (low, high)
        values = self.rng.integers(2 * low - high, 2 * high - low, shape).clip(low, high)
        if len(shape) > 1 and shape[0] > 2:
            values[0], values[-1] = low, high
        return values.astype(dtype)

    def activations(self, shape, dtype, zero):
        """A `zero` of None is known only at run time."""
        x = self.input(*shape, dtype=dtype, make=lambda sizes: self.extremes(sizes, dtype))
        return x, self.input(dtype=dtype) if zero is None else constant(np.array(zero, dtype))

    def weights(self, shape, dtype, zero):
        """Return filters along the first axis. A `zero` of None is one for each."""
        middle = 128 * (dtype == "uint8")
        data = self.extremes(shape, dtype, middle - self.limit, middle + min(self.limit, 127))
        each = (shape[0], *(1,) * (len(shape) - 1))
        return data, self.random(each, dtype) if zero is None else np.array(zero, dtype)

    def matmul(self, left, columns, x=("uint8", 3), w=("int8", 0), batch=()):
        with self.case(f"{left} {columns} {x} {w}", f"matmul {self.operand}"):
            a, a_zero = self.activations(left, *x)
            b, b_zero = self.weights((columns, left[-1], *batch), *w)
            b, b_zero = constant(b.T), constant(b_zero.T)
            self.expect(
                integer_matmul(a, a_zero, b, b_zero),
                lambda a, a_zero, b, b_zero: centred(a, a_zero) @ centred(b, b_zero),
                *(a, a_zero, b, b_zero),
            )

    def matmul_of_inputs(self, left, right, x=("uint8", 3), w=("int8", 0), order=None):
        with self.case(f"{left} {right} {x} {w} {order}", f"matmul {self.operand}"):
            (a, a_zero), (b, b_zero) = self.activations(left, *x), self.activations(right, *w)
            order = order or tuple(range(b.rank))
            self.expect(
                integer_matmul(a, a_zero, transpose(b, order=order), b_zero),
                lambda a, a_zero, b, b_zero: (
                    centred(a, a_zero) @ centred(b, b_zero).transpose(order)
                ),
                *(a, a_zero, b, b_zero),
            )

    def convolution(self, schedule, image, filters, shape, groups=1, **options):
        with self.case(f"{image} {filters} {shape} {groups} {options}", schedule):
            planar = options.get("planar", False)
            stored = (image[0], image[-1], *image[1:-1]) if planar else image
            x, x_zero = self.activations(stored, *options.get("x", ("uint8", 201)))
            size = (filters, *shape.size, image[-1] // groups)
            w, w_zero = map(constant, self.weights(size, *options.get("w", ("int8", 0))))
            order = channels_last(x) if planar else tuple(range(x.rank))
            self.expect(
                integer_convolve(transpose(x, order=order), x_zero, w, w_zero, shape, groups),
                lambda x, x_zero, w, w_zero: np_convolve(
                    centred(x, x_zero).transpose(order), centred(w, w_zero), shape, groups
                ),
                *(x, x_zero, w, w_zero),
            )


def centred(x, zero):
    return x.astype(np.int64) - zero


@pytest.fixture(params=ARITHMETICS)
def c(request, tmp_path, monkeypatch):
    name, path = request.param, tmp_path / "m.so"
    # The name keeps these kernels apart in the cache, and the small L2 gets K sliced.
    cpu = replace(HOST, name=name, l2_bytes=128 << 10)
    if name in ("words", "narrow") and cpu.architecture != "x86_64":
        pytest.skip("these are x86 instructions")
    for table in "UNSIGNED_BYTES", "SIGNED_BYTES", "AMX_BYTES":
        monkeypatch.setattr(arithmetic, table, {})
    if name == "words":
        return IntegerCases(path, cpu, "int16")
    if name == "narrow":
        return IntegerCases(path, cpu, "uint8", limit=64)
    forced = {(cpu.features[0], cpu.vector_bytes): ()}
    for table in "NARROW_BYTES", "WORDS":
        monkeypatch.setattr(arithmetic, table, {})
    if name != "int32":
        monkeypatch.setattr(arithmetic, f"{'UN' * (name == 'uint8')}SIGNED_BYTES", forced)
    return IntegerCases(path, cpu, name)


def test_each_arithmetic(c):
    c.matmul((1, 1), 1)
    c.matmul((7, 43), 17, ("int8", -128), ("uint8", None))
    c.matmul((3, 2519), 9, ("uint8", None), ("int8", -7))
    c.matmul((2, 3, 6), 5, ("int8", None), batch=(2,))
    c.matmul(("m", 5), 7, ("uint8", 255))
    direct = f"conv3x2 {c.operand}"
    c.convolution(direct, (1, 4, 3, 20), 7, window((3, 2), (2, 1), (1, 2), 1), x=("int8", 127))
    c.convolution("banded", (1, 4, 5, 3), 9, window((3, 3), 2, before=1), planar=True)
    c.convolution("banded", (2, 6, 6), 4, window((2,), 1, 2, 3), 2, w=("uint8", 128))
    c.convolution("conv", (1, 2, 2, 5), 3, window((2, 2), before=1), x=("uint8", None))
    c.check(*({"m": m} for m in range(19)))


def right_operands_that_are_inputs(c):
    c.matmul_of_inputs((17, 43), (43, 37), ("int8", None), ("uint8", None))
    c.matmul_of_inputs((9, 2520), (2520, 19), w=("int8", -128))
    c.matmul_of_inputs((2, 33, 64), (2, 70, 64), w=("uint8", 7), order=(0, 2, 1))
    c.matmul_of_inputs((12, 35), (21, 35), ("uint8", 255), order=(1, 0))
    c.matmul_of_inputs((2, "m", 36), (2, 36, 20))


def test_a_right_operand_that_is_an_input(c):
    if c.limit < 128:
        c.operand = "int16"  # only a constant is known to be narrow
    right_operands_that_are_inputs(c)
    c.matmul_of_inputs(("m", "k"), ("k", "n"), w=("uint8", None))
    c.check(
        *({"m": m, "k": k, "n": n} for m, k, n in [(1, 1, 1), (9, 0, 3), (7, 66, 50), (20, 7, 5)])
    )


def test_a_right_operand_that_is_an_input_with_this_processors_instructions(tmp_path):
    c = IntegerCases(tmp_path / "m.so", HOST, "")
    right_operands_that_are_inputs(c)
    c.check({"m": 1}, {"m": 41})


def test_other_schedules(tmp_path):
    cpu = replace(portable.X86_64_V2 if HOST.architecture == "x86_64" else HOST, l2_bytes=32 << 10)
    c, same = IntegerCases(tmp_path / "m.so", cpu, "int16"), window((3, 3), before=1)
    c.convolution("depthwise", (1, 3, 5, 9), 9, window((3, 3), 2, before=1), 9, w=("uint8", None))
    c.convolution("depthwise", (1, 4, 6), 6, window((3,), before=2), 3, x=("int8", None))
    c.convolution("conv2x2", (1, 2, 3, 2, 2), 3, window((2, 2, 2), before=1), w=("int8", 5))
    c.convolution("conv1x1", (1, 3, 4, 840), 23, window((1, 1), 2, before=1))
    if cpu.architecture == "x86_64":
        c.convolution("winograd2", (3, 7, 9, 50), 27, same, x=("uint8", None))
        c.convolution("winograd2", (3, 4, 4, 1826), 16, same, x=("uint8", 0))
        c.convolution("conv3x3", (3, 4, 4, 1900), 3, same, x=("uint8", 0))
    with c.case("weights and zero points by row that come at run time"):
        a, b = c.input(3, 9, dtype="int8"), c.input(9, 5, dtype="uint8")
        a_zero, b_zero = c.input(3, 1, dtype="int8"), c.input(5, dtype="uint8")
        c.expect(
            integer_matmul(a, a_zero, b, b_zero),
            lambda a, a_zero, b, b_zero: centred(a, a_zero) @ centred(b, b_zero),
            *(a, a_zero, b, b_zero),
        )
    c.check()


def test_words_stay_bytes_in_the_library(tmp_path):
    cpu = replace(portable.X86_64_V2, l2_bytes=128 << 10)
    if HOST.architecture != "x86_64":
        pytest.skip("these are x86 instructions")
    c = IntegerCases(tmp_path / "m.so", cpu, "int16")
    c.matmul(("m", 601), 200)
    c.convolution("conv1x1 int16", (1, 2, 3, 300), 130, window((1, 1)))
    c.check({"m": 1}, {"m": 30})
    assert read_description(c.path).weight_bytes < 1.1 * (601 * 200 + 300 * 130)


@pytest.mark.slow
def test_smmla_is_exact_at_every_ragged_edge(tmp_path, monkeypatch):
    require_qemu("aarch64-i8mm", monkeypatch)
    cpu = replace(portable.AARCH64_I8MM, l2_bytes=32 << 10)  # which gets K sliced
    c = IntegerCases(tmp_path / "m.so", cpu, "int8 mmla")
    c.matmul((7, 43), 17, ("int8", -128), ("uint8", None))
    c.matmul((3, 2520), 9, ("uint8", None), ("int8", -7))
    c.matmul(("m", 5), 39, ("uint8", 255))
    c.convolution("conv3x2 int8 mmla", (1, 4, 3, 24), 7, window((3, 2), (2, 1), (1, 2), 1))
    c.convolution("banded", (1, 4, 5, 3), 9, window((3, 3), 2, before=1), planar=True)
    c.convolution("banded", (2, 6, 20), 4, window((2,), 1, 2, 3), w=("uint8", 128))
    c.check_emulated({"m": 1}, {"m": 2}, {"m": 11})


@pytest.mark.skipif("amx-int8" not in HOST.features, reason="this CPU lacks AMX")
def test_amx_is_exact_at_every_ragged_edge(tmp_path):
    c = IntegerCases(tmp_path / "m.so", replace(HOST, l2_bytes=64 << 10), "uint8 amx")
    c.matmul((49, 43), 17, ("int8", -128))
    c.matmul((77, 2519), 45, ("uint8", None), ("int8", -7))
    c.matmul((2, 9, 64), 70, ("int8", None), batch=(2,))
    c.matmul(("m", 125), 97, ("uint8", 255))
    c.matmul((500, 64), 64)
    dilated = window((3, 2), (2, 1), (1, 2), 1)
    c.convolution("conv3x2 uint8 amx", (2, 9, 7, 20), 33, dilated, x=("int8", 127))
    c.convolution("conv3x3 uint8 amx", (1, "m", 5, 128), 32, window((3, 3), before=1), 2)
    c.convolution("conv1x1 uint8 amx", (1, 7, 7, 92), 12, window((1, 1), 2), planar=True)
    c.check(*({"m": m} for m in (1, 2, 15, 16, 17, 32, 33, 49, 300)))
    assert "amx-int8" in read_description(c.path).features


def test_a_library_needs_amx_only_if_it_uses_it(tmp_path):
    c = IntegerCases(tmp_path / "m.so", HOST, "")
    c.matmul((1, 64), 64)
    c.check()
    assert not any("amx" in name for name in read_description(c.path).features)


def extended(cpu, feature):
    return replace(cpu, features=(*cpu.features, feature))


def inner_loops(tmp_path, cpu, instruction):
    """Return the loops of a matmul and a convolution that use `instruction` and hold no other."""
    x, image = Tensor("uint8", (96, 256)), Tensor("uint8", (1, 12, 12, 64))
    zero, none = constant(np.uint8(3)), constant(np.int8(0))
    weight, filters = (constant(np.full(s, -128, np.int8)) for s in [(256, 192), (96, 3, 3, 64)])
    outputs = {
        "product": integer_matmul(x, zero, weight, none),
        "convolution": integer_convolve(image, zero, filters, none, window((3, 3), before=1)),
    }
    graph = simplify(Graph({"x": x, "image": image}, outputs))
    groups = fuse(graph, set(graph.outputs.values()))
    lowerings = [Lowering(group, (), ScheduleOptions(), {}) for group in groups]
    build_kernels(lowerings, cpu, lambda *_: None, tmp_path)
    texts = [path.read_text() for path in tmp_path.glob("*.s")]
    pattern = re.compile(r"^(\.LBB\w+):((?:(?!^\.LBB).)*?)\t\1$", re.MULTILINE | re.DOTALL)
    loops = [body for text in texts for _, body in pattern.findall(text) if instruction in body]
    assert len(loops) >= 2
    return loops


@pytest.mark.parametrize(
    ("cpu", "vector"),
    [
        (extended(portable.X86_64_V4, "avx512vnni"), "zmm"),
        (extended(portable.X86_64_V3, "avxvnni"), "ymm"),
    ],
)
def test_vnni_takes_activations_as_its_unsigned_operand(tmp_path, cpu, vector):
    for loop in inner_loops(tmp_path, cpu, "vpdpbusd"):
        assert not re.search(r"mm\d+, \S*\(%r[sb]p\)|\(%rsp\), %[yz]mm", loop), "a spill"
        broadcast = set()  # registers that hold four activations in each lane
        for name, operands in re.findall(r"^\t(?:\{vex\}\t)?(v\w+)\t([^#\n]*)", loop, re.MULTILINE):
            *sources, target = operands.strip().split(", ")
            if name == "vpdpbusd":
                signed, unsigned = sources
                assert vector in target and unsigned in broadcast and signed not in broadcast
            (broadcast.add if "broadcast" in name else broadcast.discard)(target)


def test_arm_uses_its_dot_product(tmp_path):
    for loop in inner_loops(tmp_path, extended(portable.AARCH64, "dotprod"), "sdot"):
        assert not re.search(r"\tst[rp]\t", loop), "a spill"
