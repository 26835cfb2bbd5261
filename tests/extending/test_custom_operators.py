"""Operators made from ordinary te and topi code, against NumPy."""

import functools

import numpy as np
import onnx
import pytest
from onnx import helper
from tvm import te, tirx, topi

import nnkiln
from nnkiln.nnrt import ReturnCode

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 5, 19), dtype="float32")
ODD = np.float32([[np.nan, -1, 2, np.inf] * 4 + [0, 1, 2]] * 4 + [[-np.inf] * 19])
WHOLE = np.int32([7, -7, 7, -(2**31), 5, -9, 0, 3, 11])
DIVISORS = np.int32([2, 2, -2, -1, 0, 0, 0, -1, 4])
PICKS = np.int32([3, 0, -4, 99, 4])


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def moments(x):
    k = te.reduce_axis((0, x.shape[1]))
    pair = te.comm_reducer(
        lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda s, t: (tirx.const(0, s), tirx.const(0, t))
    )
    return te.compute([x.shape[0]], lambda i: pair((x[i, k], x[i, k] * x[i, k]), axis=k))


def prefix_sums(x):
    k = te.reduce_axis((0, x.shape[1]))
    return te.compute(x.shape, lambda i, j: te.sum(x[i, k], axis=k, where=k <= j))


def window(x):
    padded, k = topi.nn.pad(x, (0, 1)), te.reduce_axis((-1, 2))
    return te.compute(x.shape, lambda i, j: te.sum(padded[i, j + k + 1], axis=k))


def reflect(x):
    return te.compute(x.shape, lambda i, j: x[i, te.if_then_else(j < 2, 2 - j, j - 2)])


CASES = {
    "stages": (
        lambda x, y: topi.sigmoid(x * y) + x * 2,
        lambda x, y: 1 / (1 + np.exp(-x * y)) + 2 * x,
        X,
        Y,
    ),
    "broadcast": (topi.subtract, np.subtract, X, Y[0]),
    "column": (topi.multiply, np.multiply, X, Y[:, :1]),
    "relu keeps NaN": (topi.nn.relu, lambda x: np.maximum(x, 0), ODD),
    "min keeps NaN": (topi.minimum, np.minimum, X, ODD),
    "max of infinities": (lambda x: topi.max(x, 1), lambda x: x.max(1), ODD),
    "isinf": (topi.isinf, np.isinf, ODD),
    "softmax": (topi.nn.softmax, softmax, X),
    "sum of all": (topi.sum, np.sum, X),
    "argmax": (lambda x: topi.argmax(x, 1), lambda x: x.argmax(1), X),
    "matmul": (lambda x, y: topi.matmul(x, y, transp_b=True), lambda x, y: x @ y.T, X, Y),
    "tuple reduction": (moments, lambda x: (x.sum(1), (x * x).sum(1)), X),
    "where": (prefix_sums, lambda x: x.cumsum(1), X),
    "window": (window, lambda x: np.float32([np.convolve(row, [1, 1, 1], "same") for row in x]), X),
    "reshape": (lambda x: topi.reshape(x, (x.shape[1], x.shape[0])), lambda x: x.reshape(19, 5), X),
    "concatenate": (lambda x, y: topi.concatenate([x, y], 0), lambda x, y: np.vstack([x, y]), X, Y),
    "flip": (lambda x: topi.flip(x, 1), lambda x: x[:, ::-1], X),
    "chosen index": (reflect, lambda x: x[:, abs(np.arange(19) - 2)], X),
    "int32 axes": (
        lambda x: te.compute((4, 9), lambda i, j: x[i + 1, 2 * j + i // 2] + j),
        lambda x: np.float32([[x[i + 1, 2 * j + i // 2] + j for j in range(9)] for i in range(4)]),
        X,
    ),
    "extent as data": (
        lambda x: te.compute(x.shape, lambda i, j: x[i, j] / x.shape[1].astype("float32")),
        lambda x: x / 19,
        X,
    ),
    "shape alone": (lambda x: topi.full_like(x, 3), lambda x: np.full_like(x, 3), X),
    "indices are clamped": (
        lambda x, at: te.compute((at.shape[0], x.shape[1]), lambda i, j: x[at[i], j]),
        lambda x, at: x.take(at, 0, mode="clip"),
        X,
        PICKS,
    ),
    "division": (
        lambda a, b: (topi.floor_divide(a, b), topi.floor_mod(a, b)),
        np.divmod,
        WHOLE,
        DIVISORS,
    ),
    "mixed outputs": (
        lambda x: (x, topi.exp(x), topi.sum(x, 0), x),
        lambda x: (x, np.exp(x), x.sum(0), x),
        X,
    ),
    "two bodies": (
        lambda x: te.compute(x.shape, lambda *i: (x[i] + 1, x[i] > 0)),
        lambda x: (x + 1, x > 0),
        X,
    ),
}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def run(model, arrays, directory, **options):
    with nnkiln.load(nnkiln.compile(model, directory / "model.so", **options)) as network:
        return network.run(arrays)


@pytest.mark.parametrize("dynamic", [False, True])
def test_ordinary_expressions(dynamic, tmp_path):
    b, arrays, expected = nnkiln.Builder(), [], []
    for name, (function, oracle, *given) in CASES.items():
        operands = [
            b.input(f"{name} {i}", x.dtype, [f"n{n}" if dynamic and n > 1 else n for n in x.shape])
            for i, x in enumerate(given)
        ]
        arrays += given
        for result in as_tuple(b.apply(nnkiln.operator(function), *operands)):
            b.output(result)
        with np.errstate(all="ignore"):
            expected += [(name, y) for y in as_tuple(oracle(*given))]
    for found, (name, y) in zip(run(b, arrays, tmp_path), expected, strict=True):
        if y.dtype.kind == "f":
            np.testing.assert_allclose(found, y, 1e-5, 1e-5, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(found, y, err_msg=name, strict=True)


@nnkiln.operator(onnx="com.example.Leak")
def leak(x, bias=None, *, slope=0.5):
    y = te.compute(x.shape, lambda *i: te.max(x[i], x[i] * slope))
    return y if bias is None else y + bias


def onnx_model(nodes, shape, **weights):
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_empty_tensor_value_info("y")],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.example", 1)]
    return helper.make_model(graph, opset_imports=opsets)


def test_an_onnx_node_fuses_into_a_convolution(tmp_path):
    x, w, bias = (
        RNG.standard_normal(s, "float32") for s in [(2, 3, 4, 5), (8, 3, 1, 1), (8, 1, 1)]
    )
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], "convolution"),
        helper.make_node("Leak", ["c", "b"], ["z"], "leak", domain="com.example", slope=0.25),
        helper.make_node("Transpose", ["z"], ["y"], perm=[0, 2, 3, 1]),
    ]
    model = onnx_model(nodes, x.shape, w=w, b=bias)
    with nnkiln.load(nnkiln.compile(model, tmp_path / "model.so")) as network:
        c = np.einsum("nchw,oc->nhwo", x, w[..., 0, 0])
        np.testing.assert_allclose(
            network.run([x])[0], np.maximum(c, c / 4) + bias.ravel(), 1e-5, 1e-5
        )
        sources = [step.sources for step in network.description.steps]
    assert sources[-1] == ('node "convolution" (Conv)', 'node "leak" (Leak)')


@pytest.mark.parametrize(
    ("node", "text"),
    [
        ({"op_type": "Other"}, '@nnkiln.operator(onnx="com.example.Other")'),
        ({"alpha": 1.0}, "'alpha'; leak takes x, bias, slope"),
        ({"outputs": ["z", "y"]}, "it has 2 outputs; leak gives 1"),
    ],
)
def test_onnx_nodes_that_do_not_fit(node, text, tmp_path):
    usual = {"op_type": "Leak", "inputs": ["x", ""], "outputs": ["y"], "domain": "com.example"}
    with pytest.raises(nnkiln.Error) as caught:
        nnkiln.compile(onnx_model([helper.make_node(**usual | node)], [2]), tmp_path / "model.so")
    assert text in str(caught.value)


def test_kernels_are_vectorised_and_shared_by_equal_functions(tmp_path):
    b = nnkiln.Builder()
    for name in "ab":
        b.output(b.apply(leak, b.input(name, "float32", (64,))))
    nnkiln.compile(b, tmp_path / "model.so", dump=tmp_path)
    (kernel,) = tmp_path.glob("*.tir")
    assert "float32x" in kernel.read_text()


def test_a_long_chain_of_stages(tmp_path):
    @nnkiln.operator
    def chain(x):
        return topi.flip(functools.reduce(lambda y, _: y + 1, range(100), x), 0)

    b = nnkiln.Builder()
    b.output(b.apply(chain, b.input("x", "float32", (2,))))
    assert run(b, [np.float32([0, 1])], tmp_path)[0].tolist() == [101, 100]


def test_an_edited_function_gets_a_new_kernel(tmp_path):
    for factor in 1.0, 1 + 2.0**-52, np.inf, -np.inf:
        b = nnkiln.Builder()
        scaled = nnkiln.operator(lambda x, factor=factor: x * tirx.const(factor, "float64"))
        b.output(b.apply(scaled, b.input("x", "float64", (1,))))
        assert run(b, [np.ones(1)], tmp_path)[0].tolist() == [factor]


def test_a_function_is_fixed_when_it_is_applied(tmp_path):
    b, factors = nnkiln.Builder(), []
    x, scaled = b.input("x", "float32", ("n",)), nnkiln.operator(lambda x: x * factors[-1])
    for factor in 2.0, 3.0:
        factors.append(factor)
        b.output(b.apply(scaled, x))
    assert np.ravel(run(b, [np.ones(1, "float32")], tmp_path)).tolist() == [2, 3]
    with pytest.raises(nnkiln.Error, match="no longer does"):
        b.graph({"x": (1,)})


def test_shapes_can_be_fixed_and_constants_fold(tmp_path):
    b = nnkiln.Builder()
    b.output(b.apply(leak, b.input("x", "float32", ("n", 19)), b.apply(leak, Y[0]), slope=0.0))
    (y,) = run(b, [X], tmp_path, shapes={"x": X.shape})
    np.testing.assert_allclose(y, np.maximum(X, 0) + np.maximum(Y[0], Y[0] / 2), 1e-6)


def test_dynamic_reads_are_checked_by_the_library(tmp_path):
    b = nnkiln.Builder()
    add = nnkiln.operator(lambda x, y: te.compute(x.shape, lambda i: x[i] + y[i + 1]))
    b.output(b.apply(add, b.input("x", "float32", ["n"]), b.input("y", "float32", ["m"])))
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        np.testing.assert_array_equal(network.run([X[0, 1:], Y[0]])[0], X[0, 1:] + Y[0, 1:])
        assert network.run([X[0, :0], Y[0, :0]])[0].shape == (0,)
        with pytest.raises(nnkiln.Error, match='"input 1" is read from 1 to 19, but its extent is'):
            network.run([X[0], Y[0]])


def triangle(x):
    def total(i):
        k = te.reduce_axis((0, i))
        return te.sum(x[k], axis=k)

    return te.compute(x.shape, total)


UNSUPPORTED, INVALID = ReturnCode.UNSUPPORTED, ReturnCode.INVALID_PARAMETER


@pytest.mark.parametrize(
    ("function", "code", "text"),
    [
        (lambda x: te.compute(x.shape, lambda i: x[i - 1]), INVALID, "read from -1 to 2"),
        (lambda x: te.compute([5], lambda i: x[i]), INVALID, "read from 0 to 4"),
        (lambda x: x + te.placeholder([4]), INVALID, "pass it as an operand"),
        (lambda x: te.compute([4], lambda i: x[i] + te.var("v", "float32")), INVALID, "variable v"),
        (lambda x: None, INVALID, "returned NoneType"),
        (lambda x: x.nothing, INVALID, "raised AttributeError"),
        (lambda x, y: x, INVALID, "takes x, y"),
        (lambda x: te.compute([te.var("v")], lambda i: x[0]), UNSUPPORTED, "shape of"),
        (lambda x: topi.cast(x, "bfloat16"), UNSUPPORTED, "is bfloat16"),
        (topi.sort, UNSUPPORTED, "ExternOp"),
        (triangle, UNSUPPORTED, "where="),
        (lambda x: te.compute([4], lambda i: tirx.popcount(i)), UNSUPPORTED, "calls popcount"),
    ],
)
def test_what_cannot_be_compiled_is_refused_at_once(function, code, text):
    b = nnkiln.Builder()
    with pytest.raises(nnkiln.Error, match=r"^operation 0 \(") as caught:
        b.apply(nnkiln.operator(function), b.input("x", "float32", [4]))
    assert (caught.value.code, text in str(caught.value)) == (code, True), caught.value


def test_misuse_of_the_decorator():
    for name in "Relu", "ai.onnx.Relu", "com.example.":
        with pytest.raises(nnkiln.Error, match="a domain of your own"):
            nnkiln.operator(topi.exp, onnx=name)
    with pytest.raises(nnkiln.Error, match="onnx="):
        nnkiln.operator("com.example.Exp")
    with pytest.raises(nnkiln.Error, match="decorate"):
        nnkiln.Builder().apply(topi.exp, 1.0)
