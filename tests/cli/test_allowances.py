"""`verify` passes good models that magnify rounding, fails bad ones, and finds the node."""

import numpy as np
import pytest

import nnkiln
from nnkiln.compiler import driver
from nnkiln.tools import allowances
from small_models import model as small_model
from tflite_files import File, options

from .networks import save

WIDTH = 256


def miscompile(monkeypatch, wrong):
    """Make every compile read the file `wrong`, and return the list of their options."""
    read_graph, seen = driver.read_graph, []

    def read(_, options):
        seen.append(options)
        return read_graph(wrong, options)

    monkeypatch.setattr(driver, "read_graph", read)
    return seen


def quantised(form, error=1.0):
    """Three layers. The scale of the second one's weights is multiplied by `error`."""
    layer = {
        "qdq": """q# = QuantizeLinear(x#, step, zero)  d# = DequantizeLinear(q#, step, zero)
            f# = DequantizeLinear(w#, scale#)  x@ = MatMul(d#, f#)""",
        "operator": """q# = QuantizeLinear(x#, step, zero)
            p# = QLinearMatMul(q#, step, zero, w#, scale#, none, step, zero)
            x@ = DequantizeLinear(p#, step, zero)""",
        "dynamic": """q#, s#, z# = DynamicQuantizeLinear(x#)  p# = MatMulInteger(q#, w#, z#)
            c# = Cast<to = 1>(p#)  t# = Mul(s#, scale#)  m# = Mul(c#, t#)  x@ = Tanh(m#)""",
    }[form]
    layers = " ".join(layer.replace("#", str(i)).replace("@", str(i + 1)) for i in range(3))
    weights = {"step": np.float32(0.0371), "zero": np.uint8(128), "none": np.int8(0)}
    generator = np.random.default_rng(0)
    for i in range(3):
        weights[f"w{i}"] = generator.integers(-127, 128, (WIDTH, WIDTH), np.int8)
        weights[f"scale{i}"] = np.float32(0.00083 * (error if i == 1 else 1))
    ports = f"(float[1024, {WIDTH}] x0) => (float[1024, {WIDTH}] x3)"
    return small_model(f"g {ports} {{ {layers} }}", **weights)


@pytest.mark.parametrize(
    "form", ["qdq", *(pytest.param(x, marks=pytest.mark.slow) for x in ("operator", "dynamic"))]
)
def test_a_good_quantised_model_passes_and_a_scale_1_percent_off_fails(form, tmp_path):
    model = save(quantised(form), tmp_path / "model.onnx")
    assert nnkiln.verify(model).passed
    wrong = nnkiln.compile(quantised(form, 1.01), tmp_path / "wrong.so")
    assert not nnkiln.verify(model, wrong).passed


def test_the_allowance_is_named_and_a_given_tolerance_has_none(command, tmp_path):
    model = save(quantised("qdq"), tmp_path / "model.onnx")
    command("compile", model)
    assert f"{allowances.SPREAD} allows" in command("verify", model, "model.so").stdout
    command("verify", model, "model.so", "--tolerance", "1e-4", status=1)
    assert not nnkiln.verify(model, "model.so", tolerance=1e-4).passed


@pytest.mark.parametrize(
    ("dtype", "gain", "error"), [("float", 3000.3, 1.0001), ("float16", 1.37, 1.02)]
)
def test_float_models_that_magnify_rounding(dtype, gain, error, tmp_path):
    def model(gain):
        text = f"""g ({dtype}[64, 64] x) => ({dtype}[64, 64] y) {{
            a = MatMul(x, w)  b = Mul(a, gain)  y = Sin(b)
        }}"""
        kind = np.float16 if dtype == "float16" else np.float32
        weight = np.random.default_rng(0).uniform(-0.3, 0.3, (64, 64))
        return small_model(text, w=kind(weight), gain=kind(gain))

    path = save(model(gain), tmp_path / "model.onnx")
    assert nnkiln.verify(path).passed
    assert not nnkiln.verify(path, nnkiln.compile(model(gain * error), tmp_path / "m.so")).passed


def test_a_plain_float_model_is_held_to_the_tolerance(tmp_path):
    text = "g (float[8, 64] x) => (float[8, 64] y) { a = MatMul(x, w)  y = Mul(a, gain) }"
    right, wrong = (small_model(text, w=(64, 64), gain=np.float32(n)) for n in (1.3, 1.3002))
    library = nnkiln.compile(wrong, tmp_path / "wrong.so")
    (output,) = nnkiln.verify(save(right, tmp_path / "model.onnx"), library).outputs
    assert output.problem and output.allowance is None


def test_a_fault_that_only_a_flat_input_shows(tmp_path, monkeypatch):
    text = """g (float[64] x) => (float[64] y) {
        high = ReduceMax(x)  gaps = Sub(high, x)  range = ReduceMax(gaps)
        divisor = Add(range, tiny)  ratios = Div(gaps, divisor)  y = Exp(ratios)
    }"""
    right, wrong = (
        save(small_model(text, tiny=np.float32(n)), tmp_path / f"{n}.onnx") for n in (1e-9, 0)
    )
    miscompile(monkeypatch, wrong)
    result = nnkiln.verify(right)
    assert "on a flat input" in result.outputs[0].problem
    assert 'the first to make a NaN is node "ratios" (Div)' in result.explanation


def test_the_node_at_which_the_error_jumps_is_found_in_three_compiles(tmp_path, monkeypatch):
    def chain(errors):
        nodes = " ".join(f"x{i + 1} = Mul(x{i}, w{i})" for i in range(60))
        weights = {f"w{i}": np.full(8, 1.01 * errors.get(i, 1), "f") for i in range(60)}
        return small_model(f"g (float[8] x0) => (float[8] x60) {{ {nodes} }}", **weights)

    right = save(chain({}), tmp_path / "right.onnx")
    seen = miscompile(monkeypatch, save(chain({9: 1.0003, 40: 1.2}), tmp_path / "wrong.onnx"))
    result = nnkiln.verify(right)
    assert result.node == "x41" and "the error jumps from 3.0e-04" in result.explanation
    assert len(seen) == 1 + 3


def int16_model(error=1.0):
    f = File()
    x = f.input((16, 32), "int16", (1 / 32768, 0))
    weight = f.constant((32, 32), "int8", (0.003 * error, 0))
    bias = f.constant((32,), "int64", (0.003 * error / 32768, 0))
    x = f.op("FULLY_CONNECTED", [x, weight, bias], options("FullyConnected"), quant=(2**-13, 0))
    x = f.op("TANH", [x], quant=(1 / 32768, 0))
    weight = f.constant((32, 32), "int8", (0.003, 0))
    x = f.op("FULLY_CONNECTED", [x, weight, None], options("FullyConnected"), quant=(2**-12, 0))
    f.output(f.op("SOFTMAX", [x], options("Softmax", beta=8.0), quant=(1 / 32768, 0)))
    return f.declare_shapes()


def test_an_int16_model_is_held_to_its_distance_from_the_float_answer(tmp_path):
    model = int16_model().save(tmp_path / "right.tflite")
    result = nnkiln.verify(model)
    assert result.passed and result.outputs[0].allowance == allowances.FLOAT
    assert not nnkiln.verify(model, int16_model(1.01).compile(tmp_path)).passed


def test_litert_reads_the_weights_itself(tmp_path):
    """Beside float data it takes uint8 weights as signed, whatever we make of them."""
    levels = File().draw((4, 16), "int8")

    def product(*weight):
        f = File()
        operands = [f.input((2, 16)), f.constant(*weight), None]
        f.output(f.op("FULLY_CONNECTED", operands, options("FullyConnected")))
        return f.declare_shapes()

    model = product(levels.view("uint8"), "uint8", (0.01, 0)).save(tmp_path / "hybrid.tflite")
    for reading, passes in (levels, True), (levels.view("uint8"), False), (levels * 1.001, False):
        assert nnkiln.verify(model, product(reading * 0.01).compile(tmp_path)).passed == passes
