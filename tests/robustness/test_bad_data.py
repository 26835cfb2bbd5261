"""Whatever numbers a run is given, it ends in a defined answer or an error, and the next works."""

import numpy as np
import pytest
from tvm import te

import nnkiln
from core_cases import Cases
from fences import fenced_builds
from nnkiln.compiler.ops import elementwise as e
from nnkiln.compiler.ops.arithmetic import divide
from nnkiln.compiler.ops.guards import gather
from nnkiln.ir.graph import INTEGERS, constant
from small_models import model

LOWEST, HIGHEST = -(2**63), 2**63 - 1
# Some of these are in range once they are cut to 32 bits, or added to an extent.
FAR = (2**31, -(2**31), 2**32, 2**32 + 1, 1 - 2**32, 2**40, LOWEST, LOWEST + 1, HIGHEST)
FLOATS = [
    np.nan,
    np.inf,
    -np.inf,
    -0.9,
    -1,
    200.7,
    300,
    -4e4,
    3e9,
    -3e9,
    2.0**63,
    1e19,
    -1e19,
    1e30,
]


def loaded(source, tmp_path):
    with fenced_builds():
        return nnkiln.load(nnkiln.compile(source, tmp_path / "m.so"))


def test_operators_refuse_an_index_out_of_range(tmp_path):
    text = """indices (float[3, n] x, float[1, 1, 3, 5] image, int64[3, 1] a, int64[3, 2] b,
        int64[3, 1] c, int64[3, 2] d, int64[3] f, int64[3] g, int64[1] h, int64[1] k)
        => (elements, rows, scattered, placed, reversed, loss, aligned, best) {
        elements = GatherElements<axis = 1>(x, a)
        rows = GatherND(x, b)
        scattered = ScatterElements<axis = 1>(x, c, column)
        placed = ScatterND(x, d, line)
        reversed = ReverseSequence<batch_axis = 0, time_axis = 1>(x, f)
        loss = NegativeLogLikelihoodLoss(x, g)
        aligned = RoiAlign<sampling_ratio = 1>(image, box, h)
        best, places = TopK(x, k)
    }"""
    weights = {"column": (3, 1), "line": (3,), "box": np.float32([[0, 0, 2, 2]])}
    x = np.arange(15, dtype="f").reshape(3, 5)
    # For each input: the node that reads it, its shape, and the nearest values that are wrong.
    readers = {
        "a": ("elements", (3, 1), (5, -6)),
        "b": ("rows", (3, 2), (5, -6)),
        "c": ("scattered", (3, 1), (5, -6)),
        "d": ("placed", (3, 2), (5, -6)),
        "f": ("reversed", (3,), (6, -1)),
        "g": ("loss", (3,), (5, -6)),
        "h": ("aligned", (1,), (1, -1)),
        "k": ("best", (1,), (6, -1)),
    }
    good = {name: np.zeros(shape, np.int64) for name, (_, shape, _) in readers.items()}
    good |= {"x": x, "image": x[None, None], "k": np.int64([2])}
    with loaded(model(text, **weights), tmp_path) as network:
        before = [y.copy() for y in network.run(good)]
        for name, (node, _, near) in readers.items():
            for value in *near, *FAR:
                bad = good[name].copy()
                bad.flat[-1] = value
                with pytest.raises(nnkiln.Error, match=f'"{node}"|overflows 64 bits'):
                    network.run(good | {name: bad})
        with pytest.raises(nnkiln.Error, match=r"out of range|must be from"):
            network.run(good | {"x": x[:, :0]})
        for found, wanted in zip(network.run(good), before, strict=True):
            np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(before[0], x[:, :1])


def test_narrow_and_unsigned_indices_and_those_cast_from_floats(tmp_path):
    c = Cases(tmp_path / "m.so")
    table, dtypes = constant(np.arange(200)), ("int8", "uint8", "uint64", "float32")
    for dtype in dtypes:
        with c.case(dtype):
            indices = c.input(2, dtype=dtype)
            whole = e.cast(indices, dtype="int64") if dtype == "float32" else indices
            c.expect(gather(table, whole, 0), None)
    good = [np.int8([-128, 127]), np.uint8([0, 199]), np.uint64([0, 199]), np.float32([-1.5, 3.9])]
    bad = [(1, 200), (1, 255), (2, 2**63), (2, 2**64 - 1), *((3, x) for x in (*FLOATS[:3], 1e19))]
    with nnkiln.load(c.build()) as network:
        for position, value in bad:
            inputs = [*good[:position], np.full(2, value, dtypes[position]), *good[position + 1 :]]
            with pytest.raises(nnkiln.Error, match=f"{dtypes[position]}: an index is out of range"):
                network.run(inputs)
        assert np.array(network.run(good)).tolist() == [[72, 127], [0, 199], [0, 199], [199, 3]]


def as_integer(x, dtype):
    bits = 32 if np.can_cast(dtype, "int32") else 64
    end = 2 ** (64 if dtype == "uint64" else bits - 1)
    whole = int(x) if -(2 ** (bits - 1)) <= x < end else -(2 ** (bits - 1))
    return np.uint64(whole % 2**64).astype(dtype)


def test_a_float_that_does_not_fit_an_integer_has_one_result_everywhere(tmp_path):
    c = Cases(tmp_path / "m.so")
    pairs = [("float32", dtype) for dtype in INTEGERS]
    for source, dtype in *pairs, ("float16", "int32"), ("float64", "uint64"):
        with c.case(f"{source} to {dtype}"), np.errstate(over="ignore"):
            # Each value is in a whole vector, and some are in the ragged one too.
            values = np.resize(np.array(FLOATS, source), 75)
            wanted = np.array([as_integer(x, dtype) for x in values.tolist()])
            c.expect(e.cast(c.given(values), dtype=dtype), lambda wanted=wanted: wanted)
    with c.case("a number that LLVM sees"):
        x = c.given(np.int32([0, 1]))
        chosen = e.where(e.equal(x, constant(0, "int32")), *(constant(v, "f") for v in (1e20, 7)))
        c.expect(e.cast(chosen, dtype="int32"), lambda: np.int32([-(2**31), 7]))
    c.check()


def test_a_zero_divisor_at_any_place(tmp_path):
    c, dtypes = Cases(tmp_path / "m.so"), ("int16", "uint8", "uint32")
    for dtype in dtypes:
        with c.case(dtype):
            c.expect(divide(constant(100, dtype), c.input("n", dtype=dtype)), None)
    good = [np.arange(1, 36, dtype=dtype) for dtype in dtypes]
    with nnkiln.load(c.build()) as network:
        for position, dtype in enumerate(dtypes):
            for place in range(35):
                inputs = [x.copy() for x in good]
                inputs[position][place] = 0
                with pytest.raises(nnkiln.Error, match=f"{dtype}: integer division by zero"):
                    network.run(inputs)
        np.testing.assert_array_equal(network.run(good), [100 // x for x in good])


def test_division_that_decides_a_shape(tmp_path):
    text = """shapes (float[n] x, int64[1] a, int64[1] b) => (y, z) <int64[1] one = {1}> {
        share = Div(a, b)  y = ConstantOfShape(share)
        size = Shape(x)  less = Sub(size, one)  rest = Mod(size, less)  z = ConstantOfShape(rest)
    }"""
    with loaded(model(text), tmp_path) as network:

        def shapes(n, a, b):
            return [y.shape for y in network.run([np.ones(n, "f"), np.int64([a]), np.int64([b])])]

        for *given, complaint in [
            (3, 6, 0, '"share".*division by zero'),
            (1, 6, 2, '"rest".*division by zero'),
            (3, LOWEST, -1, "negative|overflows"),
            (3, HIGHEST, 1, "may hold at most"),
        ]:
            with pytest.raises(nnkiln.Error, match=complaint):
                shapes(*given)
        assert shapes(3, -7, -2) == [(3,), (1,)]
        assert shapes(0, 0, 5) == [(0,), (0,)]


def test_division_of_constants(tmp_path):
    text = "constants () => (y, z) { y = Div(a, b)  z = Mod(a, b) }"
    with pytest.raises(nnkiln.Error, match="division by zero"):
        loaded(model(text, a=np.int64([1, 2]), b=np.int64([1, 0])), tmp_path)
    with loaded(model(text, a=np.int64([LOWEST]), b=np.int64([-1])), tmp_path) as network:
        assert [y.tolist() for y in network.run([])] == [[LOWEST], [0]]


def test_shifts_and_casts_in_an_operator_of_your_own(tmp_path):
    @nnkiln.operator
    def rules(table, amounts, places):
        def each(rule):
            return te.compute(amounts.shape, rule)

        return (
            each(lambda i: (table[1] - 9) >> amounts[i]),
            each(lambda i: table[table[1] << amounts[i]]),
            each(lambda i: table[places[i].astype("int32")]),
        )

    arrays = np.arange(5, dtype="i"), np.int32([1, 32, 33, -1]), np.float32([np.nan, 1e20, 3, 9])
    b = nnkiln.Builder()
    for y in b.apply(rules, *(b.input(f"x{i}", x.dtype, x.shape) for i, x in enumerate(arrays))):
        b.output(y)
    with loaded(b, tmp_path) as network:
        found = [y.tolist() for y in network.run(arrays)]
    assert found == [[-4, -1, -1, -1], [2, 0, 0, 0], [0, 0, 3, 4]]
