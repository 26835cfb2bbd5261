"""Every operator against LiteRT, many to a model."""

import re
from pathlib import Path

import numpy as np
import pytest

import nnkiln
from nnkiln.compiler.frontends.tflite.importer import CONVERTERS
from tflite_families import FLOAT_FAMILIES, movement, other_quantised, quantised_products
from tflite_files import File, options
from tflite_stateful import FAMILIES


@pytest.mark.parametrize("family", FLOAT_FAMILIES)
def test_float_and_integer_operators(family, tmp_path):
    family(f := File())
    assert f.differences(f.compile(tmp_path)) == []


def test_moving_quantised_data_is_exact(tmp_path):
    movement(f := File(), "int8", (0.1, -3))
    assert f.differences(f.compile(tmp_path)) == []


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantised_products_are_xnnpacks_to_the_bit(dtype, tmp_path):
    quantised_products(f := File(), dtype)
    library = f.declare_shapes().compile(tmp_path)
    assert f.differences(library, "AUTO") == []
    assert f.differences(library, steps=1) == []


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_other_quantised_operators_are_within_a_step(dtype, tmp_path):
    other_quantised(f := File(), dtype)
    assert f.differences(f.compile(tmp_path), steps=1) == []


def test_quantised_accumulators_do_not_overflow(tmp_path):
    f, one, cases = File(), (1.0, 0), [(40_000, 0), (1, 2**31 - 1)]
    for k, bias in cases:
        full = np.full((1, k), 255)
        operands = [f.input(full, "uint8", one), f.constant(full, "uint8", one), [bias]]
        f.case("FULLY_CONNECTED", operands, options("FullyConnected"), quant=(2.0**24, 0))
    with nnkiln.load(f.compile(tmp_path)) as net:
        found = [y.item() for y in net.run(list(f.feed.values()))]
    assert found == [round((k * 255**2 + bias) / 2**24) for k, bias in cases]


def test_every_operator_is_tested_and_documented():
    f = File()
    for family in (*FLOAT_FAMILIES, *FAMILIES):
        family(f)
    tested = {code.builtinCode for code in f.model.operatorCodes}
    assert len(tested) + len(["DENSIFY", "QUANTIZE"]) == len(CONVERTERS)
    manual = (Path(__file__).parents[2] / "docs" / "tflite.md").read_text()
    listed = manual.split("## Operators")[1].split("\n\n")[1]
    assert re.findall(r"\w+", listed) == sorted(CONVERTERS)
