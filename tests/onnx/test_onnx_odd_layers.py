"""Sorts, transforms and norms at the sizes where their algorithms change."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from core_cases import HOST
from nnkiln.runtime.description import read_description
from nnkiln.tools.peers import onnxruntime_session

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).resolve().parents[2])
    from benchmarks.layers.graphs import Net
    from benchmarks.layers.windows import conv, features


def run(net, results, tmp_path, feeds=(), **options):
    path = nnkiln.compile(net.model(results), tmp_path / "m.so", **options)
    with nnkiln.load(path) as library:
        return [library.run(feed) for feed in feeds] if feeds else library.run(net.feed)


def assert_as_onnxruntime(net, results, tmp_path, **options):
    found = run(net, results, tmp_path, **options)
    session = onnxruntime_session(net.model([]).SerializeToString(), 1, optimise=False)
    for ours, theirs in zip(found, session.run(None, net.feed), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * np.abs(theirs).max())
    return read_description(tmp_path / "m.so")


def spectrum(x):
    sums = np.fft.fft(x[..., 0] + 1j * x[..., 1:].sum(-1, np.float64))
    return np.stack([sums.real, sums.imag], -1)


def test_a_transform_of_each_kind_of_fixed_length(tmp_path):
    net, shapes = Net(), [(2, 130, 2), (1, 131, 1), (1, 2 * 3 * 5 * 7 * 11 * 2, 1)]
    found = run(net, [net("DFT", net.input(*shape)) for shape in shapes], tmp_path)
    for ours, x in zip(found, net.feed.values(), strict=True):
        np.testing.assert_allclose(ours, spectrum(x), atol=1e-6 * np.abs(ours).max())
    assert not found[1][0, 0, 1] and not found[2][0, [0, 2310], 1].any()


def test_a_transform_of_any_dynamic_length(tmp_path):
    net = Net()
    y = net("DFT", net.input(2, 4, 2, dims=(2, "n", 2)))
    feeds = [[net.array(2, n, 2)] for n in (1, 2, 3, 5, 8, 9, 64, 127, 1000)]
    for (ours,), (x,) in zip(run(net, y, tmp_path, feeds), feeds, strict=True):
        np.testing.assert_allclose(ours, spectrum(x), atol=2e-7 * np.abs(ours).max())


def test_sorts_are_stable_for_every_kind_of_key(tmp_path):
    net, results, rng = Net(), [], np.random.default_rng(0)
    floats = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, *rng.normal(size=40)], 700)
    wide = rng.choice(rng.integers(-(2**63), 2**63, 90), 700)
    rows = floats.astype("float32"), floats, wide, wide.view("uint64"), wide.astype("int8")
    cases = [(x, *asked) for x in rows for asked in ((700, 0), (60, 1))] + [(rows[0], 3, 1)]
    for x, count, largest in cases:
        results.append(net.outputs(2, "TopK", net.given(x), [count], largest=largest)[1])
    for ours, (x, count, largest) in zip(run(net, results, tmp_path), cases, strict=True):
        ranks = np.unique(x, return_inverse=True)[1]
        np.testing.assert_array_equal(
            ours, np.argsort(-ranks if largest else ranks, stable=True)[:count]
        )


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_top_k_of_any_count_on_rows_that_rise_fall_tie_or_crowd(dtype, tmp_path):
    net, rng, n = Net(), np.random.default_rng(0), 3000
    crowded = np.where(np.arange(n) % 97, rng.integers(0, 50, n), rng.integers(-(2**63), 2**63, n))
    ends = rng.choice([-(2**63), 2**63 - 1], n)
    rows = (
        np.arange(n),
        -np.arange(n),
        np.zeros(n, int),
        rng.integers(-(10**6), 10**6, n),
        crowded,
        ends,
    )
    x = np.stack(rows).astype(dtype)
    found = net.outputs(2, "TopK", net.given(x), net.given(np.array([1])))[1]
    counts = 0, 2, 32, 33, 43, 128, 1000, 1957, n
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    results = run(net, found, tmp_path, [[x, np.array([count])] for count in counts])
    for (ours,), count in zip(results, counts, strict=True):
        np.testing.assert_array_equal(ours, np.argsort(-ranks, stable=True)[:, :count])


@pytest.mark.parametrize("dims", [(), ("n", "c", "h", "w")])
def test_a_transposed_convolution_ends_a_model_in_ragged_tiles(dims, tmp_path):
    net = Net()
    x = net.input(2, 20, 19, 23, dims=dims)
    y = net("ConvTranspose", x, net.weights(20, 21, 2, 3), strides=[2, 3])
    assert_as_onnxruntime(net, [y], tmp_path)


def test_llvm_finishes_arithmetic_on_repeated_bytes_for_avx512(tmp_path):
    net, results, expected = Net(), [], []
    for width, more in (6, 2), (3, 1):
        x = net.random.integers(0, 256, (960, width), "uint8")
        padded = net("Pad", net.given(x), [0, 0, 0, more], mode="edge")
        results.append(net("Add", padded, np.array(77, "uint8")))
        expected.append(np.pad(x, [(0, 0), (0, more)], "edge") + 77)
    model, library = tmp_path / "m.onnx", tmp_path / "m.so"
    model.write_bytes(net.model(results).SerializeToString())
    command = "compile", model, "-o", library, "--target", "x86-64-v4"
    subprocess.run([Path(sys.executable).with_name("nnkiln"), *command], check=True, timeout=60)
    if "avx512bw" in HOST.features:
        with nnkiln.load(library) as loaded:
            for ours, wanted in zip(loaded.run(net.feed), expected, strict=True):
                np.testing.assert_array_equal(ours, wanted)


def test_many_boxes_and_distinct_rows(tmp_path):
    net = Net()
    low = net.random.uniform(0, 200, (1, 900, 2))
    boxes = net.given(np.concatenate([low, low + 25], 2).astype("float32"))
    kept = net("NonMaxSuppression", boxes, net.input(1, 2, 900), [150], np.float32([0.3]))
    rows = net.outputs(4, "Unique", net.indices(5, 300, 3), axis=0)
    assert_as_onnxruntime(net, [kept, *rows], tmp_path)


@pytest.mark.parametrize("spelling", ["operator", "exported", "shuffle"])
def test_work_on_groups_of_channels_stays_channels_last(tmp_path, spelling):
    net, shape = Net(), [1, 48, 9, 11]
    x = features(net, *shape[1:])
    if spelling == "operator":
        x = net("GroupNormalization", x, net.array(48), net.array(48), num_groups=6)
    elif spelling == "exported":
        x = net("InstanceNormalization", net("Reshape", x, [1, 6, -1]), net.array(6), net.array(6))
    else:
        x = net("Transpose", net("Reshape", x, [1, 3, 16, 9, 11]), perm=[0, 2, 1, 3, 4])
    y = conv(net, net("Reshape", x, shape), 48, 32, (1, 1))
    steps = assert_as_onnxruntime(net, y, tmp_path).steps
    assert not any(list(step.shape) == shape for step in steps)


def test_columns_are_added_by_phase(tmp_path):
    net = Net()
    window = {"strides": [2, 3], "pads": [1, 2, 0, 1]}
    y = net("Col2Im", net.input(2, 3 * 3 * 5, 5 * 14), [10, 43], [3, 5], **window)
    assert_as_onnxruntime(net, y, tmp_path)


def test_many_tables_share_their_kernels(tmp_path):
    net = Net()
    rows = [net("Gather", net.array(50 + i, 16), net.indices(50 + i, 64)) for i in range(40)]
    scaled = [net("Mul", x, 1.5 + i) for i, x in enumerate(rows)]
    steps = assert_as_onnxruntime(net, net("Concat", *scaled, axis=1), tmp_path).steps
    assert len(steps) <= 3 * len(rows)
    assert len({step.kernel for step in steps}) <= 3
    with nnkiln.load(tmp_path / "m.so") as library, pytest.raises(nnkiln.Error) as refusal:
        library.run({**net.feed, "input7": np.full(64, 57)})
    assert "from -57 to 56, but is 57" in str(refusal.value)


def test_typical_shapes_choose_kernels_and_fix_nothing(tmp_path):
    def schedules(**options):
        net = Net()
        y = conv(net, net.input(1, 64, 9, 7, dims=("n", 64, "h", "w")), 64, 64, (3, 3))
        return " ".join(
            x.schedule for x in assert_as_onnxruntime(net, y, tmp_path, **options).steps
        )

    assert "winograd" in schedules()
    assert "winograd" not in schedules(typical_shapes=(1, 64, 1, 1))
    for shapes, message in [
        ({"image": (1, 64, 1, 1)}, '"image", which is no input'),
        ((1, 64, 1), "give 4 numbers"),
        ((1, 3, 8, 8), "axis 1 is fixed at 64"),
        ((1, 64, "h", 8), "whole number"),
    ]:
        with pytest.raises(nnkiln.Error, match=message):
            schedules(typical_shapes=shapes)


def test_a_slice_that_is_empty_at_the_guessed_size_is_copied_as_vectors(tmp_path):
    net = Net()
    y = net("Slice", net.input(2, 700, 3, dims=("a", "b", "c")), [300], [650], [1])
    assert_as_onnxruntime(net, y, tmp_path, dump=tmp_path / "dump")
    (code,) = (tmp_path / "dump").glob("*.tir")
    assert code.read_text().count("truncmod") < 16  # a gather would divide in each lane


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_integers_are_divided_exactly_by_a_scalar_of_either_kind(dtype, tmp_path):
    net, limits = Net(), np.iinfo(dtype)
    x = np.append(net.random.integers(limits.min, limits.max, 97), [limits.min, limits.max])
    divisors = [n for n in (1, -1, 7, -3, limits.max, limits.min) if n and n >= limits.min]
    given, arrays = net.given(x.astype(dtype)), [np.array(n, dtype) for n in divisors]
    results = [net("Div", given, y) for array in arrays for y in (array, net.given(array))]
    for ours, n in zip(run(net, results, tmp_path), np.repeat(divisors, 2), strict=True):
        np.testing.assert_array_equal(
            ours, (abs(x) // abs(n) * np.sign(x * np.sign(n))).astype(dtype)
        )


def test_running_totals_of_every_short_row(tmp_path):
    net = Net()
    results = [net("CumSum", net.input(2, 5, n), 1) for n in (2, 3, 7, 13, 16, 31, 33)]
    assert_as_onnxruntime(net, results, tmp_path)


def test_a_product_of_dynamic_columns_on_either_side_of_one_vector(tmp_path):
    net = Net()
    a, b = net.input(1, 1, dims=("m", "k")), net.input(1, 1, dims=("n", "k"))
    sizes = [(19, 130, n) for n in (5, 8, 9, 16, 17, 49, 64, 65)] + [(4, k, 50) for k in (2, 7, 8)]
    feeds = [[net.array(m, k), net.array(n, k)] for m, k, n in sizes]
    found = run(net, net("Gemm", a, b, transB=1), tmp_path, feeds)
    for (ours,), (x, y) in zip(found, feeds, strict=True):
        np.testing.assert_allclose(ours, x.astype("float64") @ y.T, atol=1e-5)


def test_few_columns_are_not_padded_to_a_wide_panel(tmp_path):
    net = Net()
    y = net("MatMul", net.input(17, 3000), net.weights(3000, 5))
    (step,) = assert_as_onnxruntime(net, y, tmp_path).steps
    assert f"x{max(HOST.vector_bytes // 4, 8)} " in step.schedule


def test_strided_convolutions_of_planes(tmp_path):
    net, results = Net(), []
    for inputs, size, strides in (2, (1, 1), [2, 3]), (9, (1, 2), [3, 3]), (1, (5, 5), [2, 2]):
        results.append(conv(net, net.input(2, inputs, 23, 150), inputs, 2, size, strides=strides))
    padded = {"strides": [2, 2], "pads": [1, 2, 3, 0]}
    results.append(conv(net, net.input(1, 3, 22, 150), 3, 1, (1, 1), **padded))
    results.append(conv(net, net.input(1, 24, 9, 10, 11), 24, 1, (1, 1, 1)))
    steps = assert_as_onnxruntime(net, results, tmp_path).steps
    assert all(step.schedule.endswith("planar") for step in steps)


@pytest.mark.parametrize("dims", [(), (2, "h", "w", 3)])
def test_few_channels_move_first_and_last(dims, tmp_path):
    net = Net()
    pixels = [net.input(2, 3, 5000, 3, dims=dims), net.input(2, 300, 20, 5)]
    results = [
        net("Transpose", x, perm=order) for x in pixels for order in ([0, 3, 1, 2], [3, 0, 1, 2])
    ]
    results.append(net("Transpose", net.input(7, 30, 4, 17), perm=[1, 2, 3, 0]))
    assert_as_onnxruntime(net, results, tmp_path)
