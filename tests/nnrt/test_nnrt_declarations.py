"""The enumerations and the builders' signatures, against data/operators.json."""

import inspect

import pytest

import nnkiln
from nnkiln import nnrt
from nnkiln.compiler.frontends.nnrt.registry import BUILDERS, parameter_keywords
from nnrt import harness

each_builder = pytest.mark.parametrize(
    "op", list(BUILDERS), ids=lambda op: f"{harness.family(op.name)}-{op.name}"
)
ENUMS = {
    "fuse_type": nnrt.FuseType,
    "pad_mode": nnrt.PadMode,
    "round_mode": nnrt.RoundMode,
    "eltwise_mode": nnrt.EltwiseMode,
    "padding_mode": nnrt.PaddingMode,
    "coordinate_transform_mode": nnrt.CoordinateTransformMode,
    "depth_to_space_mode": nnrt.DepthToSpaceMode,
    "norm_region": nnrt.NormRegion,
    "data_type": nnrt.DataType,
}


def numbers(enum):
    return {name: int(member) for name, member in enum.__members__.items()}


def test_operator_numbers():
    assert numbers(nnrt.Op) == {name: entry["id"] for name, entry in harness.OPERATORS.items()}
    assert len(nnrt.Op) == 108


def test_tensor_type_numbers():
    params = [p for entry in harness.OPERATORS.values() for p in entry["params"]]
    expected = {p["tensor_type"].removeprefix("OH_NN_"): p["tensor_type_id"] for p in params}
    assert numbers(nnrt.TensorType) == expected | {"TENSOR": 0, "LAYER_NORM_ELEMENTWISE_AFFINE": 69}


@pytest.mark.parametrize("name", harness.SIGNATURES["enums"])
def test_parameter_enum_numbers(name):
    expected = {key.upper(): value for key, value in harness.SIGNATURES["enums"][name].items()}
    assert numbers(ENUMS[name]) == expected | ({"UNKNOWN": 0} if name == "data_type" else {})


@each_builder
def test_builder_has_a_documented_method(op):
    method = getattr(nnkiln.Builder, harness.method_name(op.name))
    assert method.__wrapped__ is BUILDERS[op].build
    assert inspect.getdoc(method)


@each_builder
def test_operands(op):
    declaration, entry = BUILDERS[op], harness.OPERATORS[op.name]
    assert [
        (name, name in declaration.defaults, declared.const, declared.at_least)
        for name, declared in declaration.inputs.items()
    ] == [(x["name"], x["optional"], x["const"], x.get("min_count")) for x in entry["inputs"]]
    outputs = tuple(y["name"] + "..." * y["variadic"] for y in entry["outputs"])
    assert declaration.outputs == outputs


@each_builder
def test_parameters(op):
    declaration, params = BUILDERS[op], harness.OPERATORS[op.name]["params"]
    assert parameter_keywords(op) == {p["tensor_type_id"]: p["keyword"] for p in params}
    for p in params:
        name = p["keyword"]
        declared = declaration.parameters[name]
        assert (declared.dtype, list(declared.shape)) == (p["dtype"], p.get("shape", [])), name
        assert (name not in declaration.defaults) == p["required"], name
        if not p["required"]:
            default = declaration.defaults[name]
            default = declared.when_absent if default is None else default
            assert (list(default) if isinstance(default, tuple) else default) == p["default"], name
        if isinstance(p["allowed"], list):
            for value in p["allowed"]:
                assert declared.read(name, value) == value
            with pytest.raises(nnkiln.Error, match=name):
                declared.read(name, 99)
