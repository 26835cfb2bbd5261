"""Convolution, pooling, resizing and matrix products, on drawn geometry, against NumPy."""

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import nnkiln
from nnkiln import nnrt
from nnrt import harness, window_oracle
from nnrt.harness import Case, Given

TOLERANCES = {"float16": 4e-3, "float32": 3e-5, "float64": 1e-12}
CONVOLUTIONS = ["CONV2D", "DEPTHWISE_CONV2D_NATIVE", "CONV2D_TRANSPOSE"]
CASES_PER_LIBRARY = 8

static_and_dynamic = pytest.mark.parametrize(
    "dynamic", [False, (0, 1, 2)], ids=["static", "dynamic"]
)


def make_case(op, shapes, params, dtype="float32", dynamic=False, const=True):
    rng = np.random.default_rng(0)
    arrays = [harness.random_array(rng, dtype, shape) for shape in shapes]
    expected = window_oracle.compute(op, *arrays, **params).astype(dtype)
    inputs = [Given(arrays[0], dynamic=dynamic), *(Given(x, const) for x in arrays[1:])]
    name = f"{op} {shapes} {params} {dtype} dynamic={dynamic} const={const}"
    tolerance = TOLERANCES.get(dtype, 0)
    outputs = [Given(expected, dynamic=dynamic)]
    return Case(name, op, inputs, outputs, params, rtol=tolerance, atol=tolerance)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@st.composite
def paddings(draw, most):
    """Draw no parameter, a pad_mode or a pad, and return it with what it adds to each axis."""
    pad = tuple(draw(st.integers(0, n)) for n in np.repeat(most, 2).tolist())
    params = draw(st.sampled_from([{"pad": pad}, {"pad_mode": 0}, {"pad_mode": 1}, {}]))
    return params, np.add(pad[::2], pad[1::2]) * ("pad" in params)


@st.composite
def convolutions(draw, op, dynamic):
    size, strides = np.array(draw(pairs(1, 4))), np.array(draw(pairs(1, 3)))
    dilation = draw(st.just((1, 1)) | pairs(1, 3))
    params, padding = draw(paddings((3, 3)))
    group = draw(st.sampled_from([1, 1, 2, 3]))
    depth, outputs = (draw(st.sampled_from([1, 2, 5, 16])) for _ in range(2))
    if op == "DEPTHWISE_CONV2D_NATIVE":
        group, depth, outputs = depth, 1, draw(st.integers(1, 2))
    else:
        params["group"] = group
    if op == "CONV2D_TRANSPOSE":
        size = strides * draw(pairs(1, 2)) if draw(st.booleans()) else size
        params["output_paddings"] = tuple(draw(st.integers(0, int(n) - 1)) for n in strides)
        least = -(-(padding - (size - 1) * dilation) // strides) + 1
    else:
        least = (size - 1) * dilation + 1 - padding if params.get("pad_mode") != 0 else 1
    image = np.maximum(least, 1) + np.array(draw(pairs(0, 6)))
    params |= {"strides": tuple(strides.tolist()), "dilation": dilation}
    params["activation_type"] = draw(st.integers(0, 2))
    x = (draw(st.integers(1, 2)), *image.tolist(), group * depth)
    shapes = [x, (group * outputs, *size.tolist(), depth), (group * outputs,)]
    dtype = draw(st.sampled_from(["float32", "float32", "float16", "float64"]))
    return make_case(op, shapes, params, dtype, dynamic, const=draw(st.integers(0, 3)) < 3)


@st.composite
def pools(draw, dynamic):
    op, size = draw(st.sampled_from(["AVG_POOL", "MAX_POOL"])), draw(pairs(1, 4))
    params, padding = draw(paddings(np.subtract(size, 1)))
    params |= {"kernel_size": size, "strides": draw(pairs(1, 4))}
    params |= {"round_mode": draw(st.integers(0, 1)), "activation_type": draw(st.integers(0, 2))}
    image = np.maximum(size - padding, 1) + draw(pairs(0, 7))
    x = (draw(st.integers(1, 2)), *image.tolist(), draw(st.sampled_from([1, 3, 8, 19])))
    return make_case(op, [x], params, draw(st.sampled_from(list(TOLERANCES))), dynamic)


def check_drawn(cases, directory):
    # Hypothesis starts with the simplest list, whose cases are all alike.
    @seed(0)
    @settings(
        max_examples=2,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.tuples(*[cases] * CASES_PER_LIBRARY))
    def check(drawn):
        harness.check_cases(drawn, "model", directory)

    check()


@pytest.mark.slow
@static_and_dynamic
@pytest.mark.parametrize("op", CONVOLUTIONS)
def test_convolution_geometry(op, dynamic, tmp_path):
    check_drawn(convolutions(op, dynamic), tmp_path)


@pytest.mark.slow
@static_and_dynamic
def test_pool_geometry(dynamic, tmp_path):
    check_drawn(pools(dynamic), tmp_path)


def test_corners(tmp_path):
    image, beyond = (2, 4, 5, 3), {"kernel_size": (2, 2), "pad": (0, 4, 1, 2), "strides": (2, 1)}
    cases = [
        make_case("AVG_POOL", [image], beyond),
        make_case("MAX_POOL", [image], beyond | {"round_mode": 1}, "int16"),
        make_case("AVG_POOL", [image], {"global_pool": True}, "float16", dynamic=True),
        make_case("MAX_POOL", [image], {"global_pool": True, "kernel_size": (9, 9)}, "uint8"),
        make_case("CONV2D", [image, (2, 2, 2, 3), (2,)], {"pad_mode": 2}),
        make_case("CONV2D_TRANSPOSE", [image, (3, 4, 4, 1), (3,)], {"group": 3, "strides": (2, 2)}),
    ]
    for mode, (dtype, sizes) in enumerate(zip(TOLERANCES, [(7, 2), (1, 9), (4, 11)], strict=True)):
        params = {"new_height": sizes[0], "new_width": sizes[1], "coordinate_transform_mode": mode}
        cases += [make_case("RESIZE_BILINEAR", [image], params, dtype, d) for d in (False, (1, 2))]
    harness.check_cases(cases, "builder", tmp_path)


def test_matrix_products(tmp_path):
    both = {"transpose_a": True, "transpose_b": True, "activation_type": 2}
    cases = [
        make_case("MATMUL", [(2, 1, 5, 3), (4, 7, 5)], both, "float16", const=False),
        make_case("MATMUL", [(2, 3, 5), (5, 17)], {}, "float64", dynamic=True),
        make_case("FULL_CONNECTION", [(3, 4, 5), (7, 10), (7,)], {}, dynamic=True),
        make_case("FULL_CONNECTION", [(3, 4, 5), (2, 20)], {"axis": 1}, "float16", dynamic=True),
        make_case("FULL_CONNECTION", [(3, 4), (2, 1), (2,)], {"axis": 2}, "float64", const=False),
    ]
    a = np.arange(-6, 6, dtype="int32").reshape(3, 4)
    cases.append(Case("int32", "MATMUL", [Given(a), Given(a.T.copy())], [Given(a @ a.T)]))
    harness.check_cases(cases, "builder", tmp_path)


def test_an_infinity_reaches_only_its_own_window_of_a_transposed_convolution(tmp_path):
    x, weight = np.ones((1, 4, 4, 2), "float32"), np.ones((2, 3, 3, 2), "float32")
    x[0, 1, 2, 0] = np.inf
    arrays, params = [x, weight, np.zeros(2, "float32")], {"strides": (2, 2)}
    expected = window_oracle.conv2d_transpose(*arrays, **params).astype("float32")
    assert np.isinf(expected).sum() == 18
    inputs = [Given(array, const=array is not x) for array in arrays]
    case = Case("infinity", "CONV2D_TRANSPOSE", inputs, [Given(expected)], params)
    harness.check_cases([case], "builder", tmp_path)


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.mark.parametrize(
    ("method", "operands", "params", "message"),
    [
        ("conv2d", [ones(2, 1, 1, 4), ones(3)], {}, r"bias is \[3\]; it must be \[2\]"),
        ("conv2d", [ones(2, 6, 1, 4), ones(2)], {}, "the window needs at least 6"),
        ("conv2d", [ones(3, 1, 1, 2), ones(3)], {"group": 2}, "divide 3 output channels"),
        ("conv2d", [ones(2, 1, 1, 4), ones(2)], {"pad": [0] * 4, "pad_mode": 0}, "both given"),
        ("depthwise_conv2d_native", [ones(6, 1, 1, 1), ones(6)], {}, "must divide weight's 6"),
        ("depthwise_conv2d_native", [ones(4, 1, 1, 2), ones(4)], {}, "last extent must be 1"),
        ("conv2d_transpose", [ones(2, 1, 1, 3), ones(2)], {}, "weight needs 3"),
        ("conv2d_transpose", [ones(2, 1, 1, 4), ones(2)], {"pad": [3] * 4}, "leave at least 1"),
        ("conv2d_transpose", [ones(2, 1, 1, 4), ones(2)], {"output_paddings": [1, 0]}, "stride"),
        ("max_pool", [], {}, "kernel_size is missing"),
        ("avg_pool", [], {"kernel_size": [2, 2], "pad": [2, 0, 0, 0]}, "only padding"),
        ("full_connection", [ones(2, 3)], {}, "rows of weight's 3"),
        ("full_connection", [ones(2, 4)], {"axis": 2}, "from axis 2 on"),
        ("full_connection", [ones(2, 4)], {"use_axis": True}, "axis is 0"),
        ("full_connection", [ones(2, 4)], {"has_bias": True}, "there is no bias"),
        ("matmul", [ones(4)], {}, "input b is float32"),
    ],
)
def test_refusals(method, operands, params, message):
    b = nnkiln.Builder()
    with pytest.raises(nnkiln.Error, match=message) as caught:
        getattr(b, method)(b.input("x", "float32", (1, 5, 5, 4)), *operands, **params)
    assert caught.value.code == nnrt.ReturnCode.INVALID_PARAMETER


def test_dynamic_extents_are_checked_in_the_run(tmp_path):
    b = nnkiln.Builder()
    b.output(
        b.depthwise_conv2d_native(b.input("x", "float32", [-1] * 4), ones(4, 2, 2, 1), ones(4))
    )
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        for channels in 1, 2, 4:
            (y,) = network.run([ones(1, 2, 3, channels)])
            np.testing.assert_array_equal(y, 5 * ones(1, 1, 2, 4), strict=True)
        for shape, message in ((1, 2, 3, 3), "must divide"), ((1, 1, 3, 4), "needs at least 2"):
            with pytest.raises(nnkiln.Error, match=message):
                network.run([ones(*shape)])
