"""The forms that OpenHarmony's own clients send, against NumPy, and their refused neighbours."""

import warnings

import numpy as np
import pytest

import nnkiln
from nnkiln import nnrt
from nnkiln.nnrt import Op, QuantParam, ReturnCode, TensorType
from nnrt import window_oracle
from nnrt.harness import Case, Given, as_builder, as_model, check_cases, run
from nnrt.oracle_cases import INTEGERS, case, const
from nnrt.test_nnrt_ranking import largest

MATRIX = np.float32([[3, 9, 1, 4], [8, 2, 7, 5], [0, 6, 11, 10]])
PLACEHOLDER = QuantParam(0)


def finished(model, inputs, outputs):
    model.specify_inputs_and_outputs(inputs, outputs)
    model.finish()
    return model


def add_windowed(m, op, x, weights, **params):
    """Add an operation whose parameters are arrays, keyed by the tails of their kinds."""
    operands = [x, *(m.add_tensor(w.dtype, w.shape, data=w) for w in weights)]
    listed = [
        m.add_tensor(v.dtype, v.shape, data=v, kind=TensorType[f"{op}_{tail}"], quant=PLACEHOLDER)
        for tail, v in params.items()
    ]
    y = m.add_tensor("float32", [-1] * 4)
    m.add_operation(Op[op], listed, operands, [y])
    return y


def test_the_dtype_tells_a_pad_mode_from_a_list(tmp_path):
    rng, m = np.random.default_rng(0), nnrt.Model()
    image, *weights = (rng.normal(size=s).astype("f") for s in ((1, 6, 5, 2), (2, 3, 3, 1), 2))
    x, op = m.add_tensor("float32", image.shape), "DEPTHWISE_CONV2D_NATIVE"
    strides, pad = np.int64([2, 1]), np.int64([1, 0, 2, 1])
    outputs = [
        add_windowed(m, op, x, weights, STRIDES=strides, PAD=np.int8(0)),
        add_windowed(m, op, x, weights, PAD=np.int8([1])),
        add_windowed(m, "MAX_POOL", x, [], KERNEL_SIZE=np.int64([2, 3]), PAD_MODE=pad),
    ]
    expected = [
        window_oracle.compute(op, image, *weights, strides=strides, pad_mode=0),
        window_oracle.compute(op, image, *weights),
        window_oracle.max_pool(image, kernel_size=(2, 3), pad=pad),
    ]
    found = run(finished(m, [x], outputs), [image], tmp_path)
    for y, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(y, wanted.astype("f"), 1e-5, 1e-5, strict=True)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"PAD": np.int8(5)}, "parameter pad_mode is 5"),
        ({"PAD": np.int8([0] * 4)}, "pad_mode .* must hold one value"),
        ({"PAD": np.int64(0)}, r"pad .* must hold values of shape \[4\]"),
        ({"PAD": np.int32(0)}, "is int32; it must be int64"),
        ({"PAD": np.int8(0), "PAD_MODE": np.int8(1)}, "pad_mode .* is given twice"),
        ({"PAD": np.int8(0), "PAD_MODE": np.int64([0] * 4)}, "both given"),
    ],
)
def test_bad_padding(params, message):
    m = nnrt.Model()
    with pytest.raises(nnkiln.Error, match=message):
        add_windowed(m, "MAX_POOL", m.add_tensor("float32", [1, 2, 2, 1]), [], **params)


def test_an_invalid_parameter_comes_before_an_unsupported_one():
    b, sizes = nnkiln.Builder(), {"new_height": 2, "new_width": 2}
    x = b.input("x", "float32", [1, 1, 1, 1])
    with pytest.raises(nnkiln.Error, match="parameter exclude_outside") as caught:
        b.resize_bilinear(x, **sizes, preserve_aspect_ratio=True, exclude_outside=[1, 1])
    assert caught.value.code == ReturnCode.INVALID_PARAMETER


def test_quantisation_has_no_effect_on_floats_and_parameters(tmp_path):
    m = nnrt.Model()
    x, y = (m.add_tensor("float32", [3, 4], quant=QuantParam(0.2, 300)) for _ in range(2))
    term = m.add_tensor("float32", [], data=-4.03, quant=PLACEHOLDER)
    relu, axis = m.add_tensor("int8", data=1), m.add_tensor("int64", data=1)
    z = m.add_tensor("float32", [3, 8])
    # OpenHarmony's tests attach it before they say that the tensor is a parameter.
    for index, quant in (relu, PLACEHOLDER), (axis, QuantParam(0.2)), (z, QuantParam([1, 2])):
        m.set_tensor_quant_params(index, quant)
    m.set_tensor_type(relu, TensorType.ADD_ACTIVATIONTYPE)
    m.set_tensor_type(axis, TensorType.CONCAT_AXIS)
    m.add_operation(Op.ADD, [relu], [x, term], [y])
    m.add_operation(Op.CONCAT, [axis], [y, x], [z])
    (found,) = run(finished(m, [x], [z]), [MATRIX], tmp_path)
    expected = np.hstack([np.maximum(MATRIX - np.float32(4.03), 0), MATRIX])
    np.testing.assert_array_equal(found, expected, strict=True)

    b = nnkiln.Builder()
    assert b.input("x", "float16", [2], quant=QuantParam(0.2)).quant is None
    assert b.constant([0.5], quant=PLACEHOLDER).quant is None


@pytest.mark.parametrize(
    ("dtype", "quant", "message"),
    [("int8", PLACEHOLDER, "positive and finite"), ("int64", QuantParam(1), "cannot be quantised")],
)
def test_integer_data_needs_true_quantisation(dtype, quant, message):
    m = nnrt.Model()
    x, y = m.add_tensor(dtype, [2]), m.add_tensor(dtype, [2])
    m.set_tensor_quant_params(x, quant)
    m.add_operation(Op.ABS, [], [x], [y])
    with pytest.raises(nnkiln.Error, match=f"tensor 0: .*{message}"):
        finished(m, [x], [y])
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.Builder().input("x", dtype, [2], quant=quant)


def test_a_result_cannot_have_a_scale_of_0():
    b = nnkiln.Builder()
    with pytest.raises(nnkiln.Error, match="positive and finite"):
        b.quant_dtype_cast([1.0], src_t=11, dst_t=2, quant=PLACEHOLDER)


def test_other_forms_of_results_and_operands(tmp_path):
    whole, flags = np.int64([0, 2**32, -3, 2**24 + 1]), np.array([True, True, False, False])
    with np.errstate(divide="ignore"):
        inverses = (1 / flags).astype("f")
    cases = [
        case("REDUCE_SUM", [MATRIX, const([0, 1])], MATRIX.sum().reshape(1)),
        case("ARG_MAX", [MATRIX[0]], np.int32([MATRIX[0].argmax()])),
        case("RANK", [MATRIX], np.int32([MATRIX.ndim])),
        case("RANK", [MATRIX], np.float32([MATRIX.ndim])),
        case("FLATTEN", [MATRIX], MATRIX.ravel(), dynamic=True),
        case("UNSTACK", [MATRIX], np.split(MATRIX, 4, -1), axis=-1),
        case("UNSTACK", [MATRIX], np.split(MATRIX, 3)),
        case("UNSTACK", [MATRIX[0]], np.split(MATRIX[0], 4)),
        case("ASSERT", [MATRIX, [True]], MATRIX, summarize=2**46),
        case("ASSERT", [[True], [False]], np.array([False])),
        case("LOGICAL_NOT", [whole], np.logical_not(whole)),
        case("LOGICAL_AND", [whole, flags], np.logical_and(whole, flags)),
        case("LOGICAL_OR", [np.int32([[0], [6]]), whole], np.logical_or([[0], [6]], whole)),
        case("MINIMUM", [flags, flags[:, None]], np.minimum(flags, flags[:, None])),
        case("MAXIMUM", [flags, flags[:, None]], np.maximum(flags, flags[:, None])),
        case("COS", [whole], np.cos(whole).astype("f")),
        case("SIN", [flags], np.sin(flags.astype("f"))),
        case("RECIPROCAL", [flags], inverses),
    ]
    check_cases(cases, "model", tmp_path)


@pytest.mark.parametrize(
    ("op", "operands", "dtype", "shapes"),
    [
        ("RANK", [MATRIX], "int32", [[2]]),
        ("RANK", [MATRIX], "int32", [[1, 1]]),
        ("RANK", [MATRIX], "float64", [[1]]),
        ("FLATTEN", [MATRIX], "float32", [[11]]),
        ("FLATTEN", [MATRIX], "float32", [[4, 3]]),
        ("UNSTACK", [MATRIX], "float32", [[4, 1]] * 3),
        ("REDUCE_SUM", [MATRIX, const([0])], "float32", [[1, 4]]),
        ("COS", [np.int32([1])], "int32", [[1]]),
    ],
)
def test_any_other_declaration_is_refused(op, operands, dtype, shapes):
    with pytest.raises(nnkiln.Error, match=r"output 0 .* is declared as"):
        as_model([case(op, operands, [np.zeros(shape, dtype) for shape in shapes])])


def test_later_operations_see_a_scalar_as_it_is_declared():
    m = nnrt.Model()
    x, rank, pair = (m.add_tensor("int32", shape) for shape in ([4], [1], [2]))
    m.add_operation(Op.RANK, [], [x], [rank])
    m.add_operation(Op.CONCAT, [], [rank, rank], [pair])
    (y,) = finished(m, [x], [pair]).graph().outputs.values()
    assert y.shape == (2,)


def test_top_k_takes_any_integer(tmp_path):
    expected, quant = list(largest(MATRIX, 2, 1)), QuantParam(0.5, 3)
    cases = [case("TOP_K", [MATRIX, const(2, dtype)], expected, axis=1) for dtype in INTEGERS]
    inputs = [Given(MATRIX.astype("int8"), quant=quant), const(2, "int8")]
    outputs = [Given(expected[0].astype("int8"), quant=quant), Given(expected[1])]
    cases.append(Case("quantised", "TOP_K", inputs, outputs, {"axis": 1}))
    check_cases(cases, "model", tmp_path)
    inputs[1].quant = quant
    with pytest.raises(nnkiln.Error, match="counts are not supported"):
        as_model(cases[-1:])


def test_top_k_reads_k_in_each_run(tmp_path):
    b = nnkiln.Builder()
    values, indices = b.top_k(b.input("x", "float32", [-1, 4]), b.input("k", "int16", [1]), axis=1)
    b.output(b.neg(values))
    b.output(indices)
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        for k in 2, 0, 4, 1:
            found, wanted = network.run([MATRIX, np.int16([k])]), largest(MATRIX, k, 1)
            np.testing.assert_array_equal(found[0], -wanted[0], strict=True)
            np.testing.assert_array_equal(found[1], wanted[1], strict=True)
        for k in -1, 5:
            with pytest.raises(nnkiln.Error, match=rf"input k is \[?{k}") as caught:
                network.run([MATRIX, np.int16([k])])
            assert caught.value.code == ReturnCode.FAILED


@pytest.mark.filterwarnings("error:.*TOP_K")
def test_top_k_ranks_the_last_axis_if_only_that_gives_the_declared_shape():
    row = MATRIX[:1]
    model, arrays = as_model([case("TOP_K", [row, np.int8(2)], list(largest(row, 2, 1)))])
    with nnrt.Executor(nnrt.Compilation(model).build(), threads=1) as executor:
        for found, wanted in zip(executor.run_sync(arrays), largest(row, 2, 1), strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
        with pytest.raises(nnkiln.Error, match=r"declared as float32\[1, 2\], .* float32\[1, 3\]"):
            executor.run_sync([*arrays[:-1], np.array(3, "int8")])


@pytest.mark.parametrize("way", ["model", "builder"])
def test_top_k_warns_once_that_it_ranks_axis_0(way, tmp_path):
    unstated = case("TOP_K", [MATRIX, const(2)], list(largest(MATRIX, 2, 0)))
    with pytest.warns(UserWarning, match=r"operation 0 \(TOP_K\): .* axis 0 is ranked") as caught:
        check_cases([unstated], way, tmp_path)
    (warning,) = (each for each in caught if "TOP_K" in str(each.message))
    assert warning.filename.endswith("harness.py")


@pytest.mark.parametrize("build", [as_model, as_builder])
def test_top_k_is_quiet_when_the_axis_is_beyond_doubt(build):
    stated = case("TOP_K", [MATRIX, const(2)], list(largest(MATRIX, 2, 0)), axis=0)
    vector = case("TOP_K", [MATRIX[0], const(2)], list(largest(MATRIX[0], 2, 0)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        build([stated, vector])
    assert [each for each in caught if "TOP_K" in str(each.message)] == []


def test_a_transposed_weight_in_mindspores_layout(tmp_path):
    rng, b = np.random.default_rng(1), nnkiln.Builder()
    image, theirs = (rng.normal(size=shape).astype("f") for shape in ((1, 2, 2, 3), (3, 2, 2, 5)))
    x, bias = b.input("x", "float32", image.shape), np.zeros(5, "f")
    with pytest.raises(nnkiln.Error, match="CONV2D_TRANSPOSE"):
        b.conv2d_transpose(x, theirs, bias, strides=(2, 2))
    b.output(b.conv2d_transpose(x, theirs.transpose(3, 1, 2, 0), bias, strides=(2, 2)))
    expected = np.einsum("nijc,cpqo->nipjqo", image, theirs).reshape(1, 4, 4, 5)
    np.testing.assert_allclose(run(b, [image], tmp_path)[0], expected, 1e-5, 1e-5)
