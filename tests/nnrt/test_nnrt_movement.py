"""The operators that move data or make it from a shape, against NumPy."""

import itertools

import numpy as np
import pytest

import nnkiln
from nnkiln import nnrt
from nnrt.harness import DTYPES, Given, check_cases, random_array
from nnrt.oracle_cases import case, const


def to_batch(x, bh, bw):
    return np.concatenate([x[:, i::bh, j::bw] for i in range(bh) for j in range(bw)])


def to_depth(x, b):
    return np.concatenate([x[:, i::b, j::b] for i in range(b) for j in range(b)], -1)


def movements(rng, dtypes):
    """Yield each operator with its inputs, its outputs and its parameters."""

    def data(*shape):
        return random_array(rng, next(dtypes), shape)

    def extents(rank):
        return rng.choice([2, 3, 5, 9], rank).tolist()

    x = data(*extents(3))
    yield "RESHAPE", [x, const([0, 1, -1])], x.reshape(len(x), 1, -1), {}
    x = data(*extents(3))
    yield "FLATTEN", [x], x.reshape(-1, x.shape[-1]), {"axis": -1}
    x = data(3, 1, 2, 1)
    yield "SQUEEZE", [x], x[:, 0], {"axis": [-3]}
    x, perm = data(*extents(4)), rng.permutation(4) - 4 * rng.integers(2, size=4)
    yield "TRANSPOSE", [x, const(perm, "int64")], x.transpose(perm), {}
    x = data(9)
    yield "BROADCAST_TO", [x], np.broadcast_to(x, (2, 3, 9)), {"shape": [2, 3, 9]}
    x = data(*extents(2))
    yield "TILE", [x, const([2, 1, 3])], np.tile(x, (2, 1, 3)), {}
    x = data(*extents(3))
    yield "TILE", [x, const([3, 2])], np.tile(x, (2, 1, 3)), {"dims": [2, 0]}
    x = data(3, 19)
    xs = [x, x[:, :1].copy(), x[:, ::-2].copy()]
    yield "CONCAT", xs, np.concatenate(xs, -1), {"axis": -1}
    x = data(3, 2, 9)
    yield "UNSTACK", [x], [x[:, 0], x[:, 1]], {"axis": -2}
    x = data(2, 18)
    yield "SPLIT", [x], np.split(x, 2, 1), {"axis": 1}
    x = data(9, 3)
    yield "SPLIT", [x], np.split(x, [2]), {"size_splits": [2, -1]}
    x, pads = data(*extents(3)), rng.integers(0, 4, (3, 2))
    padded = np.pad(x, pads, constant_values=np.float32(2.75).astype(x.dtype))
    yield "PAD", [x, const(pads)], padded, {"constant_value": 2.75}
    for number, mode in (1, "reflect"), (2, "symmetric"):
        x = data(*extents(2))
        pads = [[n + number - 2, rng.integers(n)] for n in x.shape]
        yield "PAD", [x, const(pads)], np.pad(x, pads, mode), {"padding_mode": number}
    x = data()
    yield "FILL", [x, const([2, 9])], np.full((2, 9), x), {}
    x = data(2, 6, 9, 2)
    yield "SPACE_TO_DEPTH", [x], to_depth(x, 3), {"block_size": 3}
    x = data(2, 4, 6, 3)
    yield "DEPTH_TO_SPACE", [to_depth(x, 2)], x, {"block_size": 2}
    x = data(1, 4, 6, 3)
    by_channel = np.concatenate([to_depth(x[..., c : c + 1], 2) for c in range(3)], -1)
    yield "DEPTH_TO_SPACE", [by_channel], x, {"block_size": 2, "mode": 1}
    x, margins = data(2, 3, 4, 9), [[1, 2], [2, 0]]
    batched = to_batch(np.pad(x, [[0, 0], *margins, [0, 0]]), 2, 3)
    yield "SPACE_TO_BATCH_ND", [x], batched, {"block_shape": [2, 3], "paddings": margins}
    x = data(2, 6, 6, 3)
    params = {"block_size": [2, 3], "crops": margins}
    yield "BATCH_TO_SPACE_ND", [to_batch(x, 2, 3)], x[:, 1:-2, 2:], params
    x = data(4, 3, 19)
    yield "SLICE", [x, const([2, 1]), const([-1, 2])], x[1:3, :, 2:], {"axes": [-1, 0]}
    x = data(4, 5, 19)
    yield "CROP", [x, const([3, 2, 9])], x[:3, 2:4, 2:11], {"axis": -2, "offset": [2]}
    x, axis = data(*extents(3)), int(rng.integers(-3, 3))
    indices = rng.integers(-x.shape[axis], x.shape[axis], (2, 9))
    yield "GATHER", [x, indices, const(axis)], x.take(indices, axis), {}
    x, indices = data(3, 4, 9), rng.integers(-3, 3, (2, 5, 2), "int32")
    rows = Given(indices, dynamic=(0, 1))
    yield "GATHER_ND", [x, rows], x[indices[..., 0], indices[..., 1]], {}
    (on, off), indices = data(2), np.int64([[0, -1, 2**32], [4, 5, 2]])
    hot = np.where(indices[:, None] == np.arange(5)[:, None], on, off)
    yield "ONE_HOT", [indices, const(5), on, off], hot, {"axis": -2}


def movement_cases(start, dynamic):
    dtypes = itertools.islice(itertools.cycle(DTYPES), start, None)
    for op, inputs, expected, params in movements(np.random.default_rng(start), dtypes):
        yield case(op, inputs, expected, dynamic, exact=True, **params)


@pytest.mark.slow
@pytest.mark.parametrize(("way", "dynamic"), [("model", True), ("builder", False)])
def test_movement_of_every_dtype(way, dynamic, tmp_path):
    check_cases(list(movement_cases(5 * dynamic, dynamic)), way, tmp_path)


def test_constants(tmp_path):
    x, low, high = np.zeros(1, bool), -(2**31), 2**31 - 1
    cases = [
        case("RANGE", [x], np.int32([low, -1, high - 1]), start=low, limit=high, delta=high),
        case("RANGE", [x], np.int32([7]), start=7, limit=0, delta=-(2**63)),
    ]
    for dtype in DTYPES:
        params = {"data_type": nnrt.DataType[dtype.upper()], "value": [2.75]}
        cases.append(case("CONSTANT_OF_SHAPE", [const([3])], np.full(3, 2.75, dtype), **params))
    check_cases(cases, "model", tmp_path)


def test_shapes_that_follow_an_input(tmp_path):
    b = nnkiln.Builder()
    x = b.input("x", "int32", ["n"])
    (n,) = x.shape
    b.output(b.fill(7, b.shape(x)))
    b.output(b.reshape(b.tile(x, [n]), [n, -1]))
    b.output(b.one_hot(x, n, 1, 0))
    b.output(b.pad(x, [[n - 2, 1]]))
    b.output(b.slice(x, [1], [n - 2]))
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        for size in 2, 3, 18:
            data = np.arange(size, dtype="int32")
            expected = [np.full(size, 7), np.tile(data, (size, 1)), np.eye(size)]
            expected += [np.pad(data, (size - 2, 1)), data[1:-1]]
            assert [y.tolist() for y in network.run([data])] == [y.tolist() for y in expected]
        with pytest.raises(nnkiln.Error, match=r"\(PAD\): the padding of axis 0 is -1"):
            network.run([np.int32([0])])


def test_an_index_out_of_range_fails_the_run(tmp_path):
    b = nnkiln.Builder()
    x = b.input("x", "float32", (2, 3))
    b.output(b.gather(x, b.input("columns", "int64", [1]), 1))
    b.output(b.gather_nd(x, b.input("cell", "int64", [2])))
    bad = [("GATHER", [3], [0, 0]), ("GATHER", [-(2**63)], [0, 0]), ("GATHER_ND", [0], [0, 3])]
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        for op, columns, cell in bad:
            with pytest.raises(nnkiln.Error, match=rf"\({op}\): an index is out of") as caught:
                network.run([np.zeros((2, 3), "float32"), np.int64(columns), np.int64(cell)])
            assert caught.value.code == nnrt.ReturnCode.FAILED


@pytest.mark.parametrize(
    ("extent", "operation", "message"),
    [
        (3, lambda b, x: b.gather(x, [0, 3], 0), "from -3 to 2, but is 3"),
        (3, lambda b, x: b.gather_nd([1, 2], [[-3]]), "from -2 to 1, but is -3"),
        (-1, lambda b, x: b.gather(x, 3, 0), "from -3 to 2, but is 3"),
        (3, lambda b, x: b.div(x, [1, 0, 1]), "division by zero"),
    ],
)
def test_a_bad_constant_fails_the_run_and_not_the_build(extent, operation, message, tmp_path):
    b = nnkiln.Builder()
    b.output(operation(b, b.input("x", "int32", [extent])))
    network = nnkiln.load(nnkiln.compile(b, tmp_path / "model.so"))
    with network, pytest.raises(nnkiln.Error, match=message) as caught:
        network.run([np.int32([1, 2, 3])])
    assert caught.value.code == nnrt.ReturnCode.FAILED


def test_quantised_data_is_padded_and_joined_by_its_real_values(tmp_path):
    fine, coarse = nnrt.QuantParam(0.5, -10), nnrt.QuantParam(1.0, 3)
    b = nnkiln.Builder()
    x, y = b.input("x", "int8", [2], quant=fine), b.input("y", "int8", [1], quant=coarse)
    image = b.reshape(x, [1, 1, 2, 1])
    b.output(b.pad(x, [[1, 0]], constant_value=2.2))
    b.output(b.pad(x, [[0, 1]], constant_value=-np.inf))
    b.output(b.space_to_batch_nd(image, block_shape=[1, 1], paddings=[[0, 0], [1, 0]]))
    b.output(b.concat([x, x]))
    b.output(b.concat([x, y], quant=coarse))
    b.output(b.where([False, True], x, y, quant=fine))
    b.output(b.less(x, y))
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        found = [z.ravel().tolist() for z in network.run([np.int8([0, 20]), np.int8([10])])]
    assert found[:4] == [[-6, 0, 20], [0, 20, -128], [-10, 0, 20], [0, 20, 0, 20]]
    assert found[4:] == [[8, 18, 10], [4, 20], [True, False]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.flatten(x, axis=3), "axis is 3 .* from -2 to 2"),
        (lambda b, x: b.transpose(x, [0]), "must name each of 2 axes once"),
        (lambda b, x: b.tile(x, [2]), "a number for each axis"),
        (lambda b, x: b.tile(x, [2, -1]), "multiples .* none may be negative"),
        (lambda b, x: b.tile(x, [2], dims=[0, 1]), "must have one length"),
        (lambda b, x: b.split(x), "give output_num or size_splits"),
        (lambda b, x: b.split(x, axis=1, output_num=2), r"\(3\) must be a multiple of 2"),
        (lambda b, x: b.split(x, size_splits=[-1, 1]), "the last may be -1"),
        (lambda b, x: b.split(x, size_splits=[3, -1]), "none may be negative"),
        (lambda b, x: b.unstack(x, count=3), "it must be 3, the number of outputs"),
        (lambda b, x: b.unstack(b.input("y", "bool", ["n"])), "dynamic extent n; give count"),
        (lambda b, x: b.pad(x, [1, 1]), r"paddings is \[2\]; it must be \[2, 2\]"),
        (lambda b, x: b.pad(x, [[2, 0], [0, 0]], padding_mode=1), "allows at most 1"),
        (lambda b, x: b.pad(x, [[1, 0], [0, 0]], constant_value=-1), "uint8 cannot hold"),
        (lambda b, x: b.fill(x, [2]), "input value .* must hold one number"),
        (lambda b, x: b.range(x, start=3, limit=3), "at least one element"),
        (lambda b, x: b.range(x, limit=2**31 + 1), "int32 must hold every element"),
        (lambda b, x: b.space_to_depth(x, block_size=2), "its rank must be 4"),
        (lambda b, x: b.slice(x, [1], [2]), "begin and size reach 3 on axis 0; x has only 2"),
        (lambda b, x: b.slice(x, [3], [-1]), "begin and size reach 3"),
        (lambda b, x: b.slice(x, [-1], [1]), "input begin .* none may be negative"),
        (lambda b, x: b.slice(x, [0], [-2]), "input size holds -2"),
        (lambda b, x: b.crop(x, [1]), "an extent for each axis"),
        (lambda b, x: b.crop(x, [2, 3], offset=[1]), "offset and shape reach 3"),
        (lambda b, x: b.crop(x, [1, 1], axis=1, offset=[0, 0]), r"offset is \[0, 0\]"),
        (lambda b, x: b.gather_nd(x, [0, 0, 0]), "from 1 to 2"),
        (lambda b, x: b.one_hot([0], [2, 2], 1, 0), "input depth .* must hold one number"),
    ],
)
def test_refusals(build, message):
    b = nnkiln.Builder()
    with pytest.raises(nnkiln.Error, match=message):
        build(b, b.input("x", "uint8", (2, 3)))


def test_a_sequence_longer_than_its_table_of_positions_is_told_the_limit(tmp_path):
    b = nnkiln.Builder()
    x = b.input("x", "float32", ["length"])
    b.output(b.add(x, b.strided_slice(np.float32([1, 2, 3]), [0], [x.shape[0]], [1])))
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        assert network.run([np.float32([5, 5])])[0].tolist() == [6, 7]
        with pytest.raises(nnkiln.Error, match="length is 4, and this model takes at most 3"):
            network.run([np.zeros(4, "float32")])
