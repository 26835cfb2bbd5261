"""`precision=`: its answers beside ONNX Runtime's float32 ones, its kernels, and its refusals."""

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import nnkiln
from core_cases import HOST
from nnkiln.cli.app import app
from nnkiln.runtime.description import read_description
from nnkiln.targets.emulation import load_or_emulate
from nnkiln.targets.host import host_features
from precision_models import convnet, error, images, outlier_mlp, rows
from small_models import model
from targets.emulated import require_qemu

X86 = pytest.mark.skipif(HOST.architecture != "x86_64", reason="these are x86 instructions")


def answers(source, library, feeds):
    session = onnxruntime.InferenceSession(source.SerializeToString())
    with load_or_emulate(library, 2) as net:
        return [net.run(feed)[0] for feed in feeds], [session.run(None, x)[0] for x in feeds]


def schedules(library):
    return [step.schedule for step in read_description(library).steps]


def count(library, *words):
    return sum(all(word in schedule for word in words) for schedule in schedules(library))


@pytest.fixture(scope="module")
def plain_int8(tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "mlp.so"
    return nnkiln.compile(outlier_mlp(), path, precision="int8")


def test_matmuls_need_no_data_and_take_any_rows(plain_int8):
    feeds = [rows(n, seed=n, outliers=1) for n in (1, 7, 50)]
    assert count(plain_int8, "matmul", "int8") == 2
    assert 1e-4 < error(*answers(outlier_mlp(), plain_int8, feeds)) < 0.03


def test_each_row_has_its_own_scale_and_keeps_a_nan(plain_int8):
    x = rows(8, outliers=1)["x"] * np.float32([1e-6, 1, 1e30, 0, 1, 1, 1, 1])[:, None]
    x[4, 5], x[5, 6], x[6], x[7] = np.nan, -np.inf, -np.abs(x[6]), 3
    (found,), (expected,) = answers(outlier_mlp(), plain_int8, [{"x": x}])
    assert not np.isfinite(found[4:6]).any()
    for row in 0, 1, 2, 3, 6, 7:
        assert error([found[row]], [expected[row]]) < 0.04


def test_calibration_moves_huge_channels_into_the_weights(plain_int8, tmp_path):
    calibration = (rows(40, seed) for seed in range(4))
    path = nnkiln.compile(
        outlier_mlp(), tmp_path / "m.so", precision="int8", calibration=calibration
    )
    plain, smoothed = (error(*answers(outlier_mlp(), x, [rows(30, 9)])) for x in (plain_int8, path))
    assert smoothed < 0.04 and smoothed < plain / 4


@pytest.mark.parametrize(
    "target",
    [
        "host",
        pytest.param("x86-64-v2", marks=[X86, pytest.mark.slow]),
        pytest.param("aarch64-dotprod", marks=pytest.mark.slow),
        "aarch64-i8mm",
    ],
)
@pytest.mark.slow
def test_convolutions_stay_in_bytes(target, tmp_path, monkeypatch):
    if "aarch64" in target:
        require_qemu(target, monkeypatch)
    options = {"precision": "int8", "calibration": images(8), "target": target}
    path = nnkiln.compile(convnet(), tmp_path / "m.so", **options)
    assert 1e-4 < error(*answers(convnet(), path, images(2, seed=1))) < 0.04
    assert count(path, "depthwise") == 1 and count(path, "conv", "int") == 6
    assert bool(count(path, "mmla")) == (target == "aarch64-i8mm")
    # The input is rounded, and nothing is converted between the layers. Arm shifts to signed bytes.
    assert count(path, "elementwise") <= 2 or "aarch64" in target


def test_without_calibration_convolutions_stay_float32(tmp_path):
    with pytest.warns(UserWarning, match="7 convolutions stay in float32; for int8, give calib"):
        path = nnkiln.compile(convnet(), tmp_path / "m.so", precision="int8")
    assert error(*answers(convnet(), path, images(1))) < 1e-5


def test_a_layer_that_would_be_no_faster_stays(tmp_path):
    source = model("g (float[1, 8] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=(8, 4))
    with pytest.warns(UserWarning, match="no float32 layer would be faster in int8"):
        path = nnkiln.compile(source, tmp_path / "m.so", precision="int8")
    assert error(*answers(source, path, [{"x": np.ones((1, 8), "f")}])) < 1e-6


HAS_BFLOAT16 = "avx512bf16" in host_features(HOST)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        pytest.param(
            {"precision": "bfloat16"},
            8e-3,
            marks=pytest.mark.skipif(not HAS_BFLOAT16, reason="this CPU lacks avx512bf16"),
        ),
        ({"precision": "bfloat16", "target": "aarch64-i8mm", "mattr": "+bf16"}, 8e-3),
        ({"precision": "float16", "target": "aarch64-dotprod"}, 3e-3),
    ],
    ids=["avx512bf16", "bfdot", "fmla"],
)
@pytest.mark.slow
def test_sixteen_bits(options, limit, tmp_path, monkeypatch):
    if "target" in options:
        require_qemu(options["target"], monkeypatch)
    text = """g (float[1, 22, 9, 9] image, float[n, 6002] x) => (float[1, m] y)
    <int64[2] flat = {1, -1}> {
        a = Conv<pads = [1, 1, 1, 1]>(image, filters)  b = MatMul(x, w)
        c = Reshape(a, flat)  d = Reshape(b, flat)  y = Concat<axis = 1>(c, d)
    }"""
    weight = np.random.default_rng(0).uniform(0, 1e-3, (6002, 45)).astype("f")
    source = model(text, filters=(37, 22, 3, 3), w=weight)
    path = nnkiln.compile(source, tmp_path / "m.so", **options)
    assert count(path, options["precision"]) == 2
    # A long sum of like terms, which would stall in float16.
    image = np.random.default_rng(1).standard_normal((1, 22, 9, 9), "f")
    found, expected = answers(source, path, [{"image": image, "x": np.full((11, 6002), 0.7, "f")}])
    for part in slice(0, 37 * 81), slice(37 * 81, None):
        assert 1e-6 < error([found[0][:, part]], [expected[0][:, part]]) < limit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bfloat16", "target": "x86-64-v4"}, "needs avx512bf16 or Arm's bf16"),
        ({"precision": "float16", "target": "aarch64"}, "Arm's float16 arithmetic"),
        ({"precision": "int8", "target": "opencl"}, "a CPU's integer kernels"),
        ({"calibration": []}, "give precision='int8'"),
        ({"precision": "mixed"}, "needs the records"),
    ],
)
def test_what_a_target_lacks_is_refused(options, message, tmp_path):
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.compile(outlier_mlp(), tmp_path / "m.so", **options)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "calibration data is empty"),
        ([{"x": np.ones((0, 96), "f")}], "calibration data is empty"),
        (rows(2), "one dict; give a list"),
        ([rows(2), {"x": np.ones((2, 95), "f")}], r'calibration feed 1: .*"x".*95'),
        ([{"z": np.ones((2, 96), "f")}], 'feed 0: input "x" is missing'),
        ([{"x": np.full((2, 96), np.nan, "f")}], 'input "x" has a NaN'),
        ([{"x": np.full((2, 96), 3e38, "f")}], "makes a NaN or an infinity in node"),
        ([np.ones((2, 96), "f")], "feed 0 is of the type ndarray"),
        ("absent", "no calibration file or folder absent"),
    ],
)
def test_bad_calibration_is_refused(calibration, message, tmp_path):
    with pytest.raises(nnkiln.Error, match=message):
        nnkiln.compile(outlier_mlp(), tmp_path / "m.so", precision="int8", calibration=calibration)


def test_files_and_folders_calibrate_alike_and_verify_names_the_worst_layer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(outlier_mlp(), "model.onnx")
    (tmp_path / "feeds").mkdir()
    for seed in range(2):
        np.savez(f"feeds/{seed}.npz", **rows(20, seed))
    built = []
    for words in ["feeds"], ["feeds/0.npz", "feeds/1.npz"]:
        command = ["compile", "model.onnx", "--precision", "int8", "--calibration", *words]
        assert CliRunner().invoke(app, command).exit_code == 0
        built.append((tmp_path / "model.so").read_bytes())
    assert built[0] == built[1]
    assert nnkiln.verify("model.onnx", "model.so", inputs=rows(20, 5)).passed

    nnkiln.compile("model.onnx", "model.so", precision="int8")
    result = nnkiln.verify("model.onnx", "model.so", inputs=rows(20, 5), tolerance=1e-3)
    measured = error(*answers(outlier_mlp(), "model.so", [rows(20, 5)]))
    assert result.narrowing.errors == {"y": pytest.approx(measured, rel=1e-3)}
    first, second = result.narrowing.layers
    assert '"a"' in first.name and first.error > 5 * second.error
    assert not result.passed and "without precision='int8'" in result.explanation
