"""What a builder's signature can say, tried on an operator that says it all, both ways."""

from collections.abc import Sequence
from typing import Annotated

import pytest

import nnkiln
from nnkiln import nnrt
from nnkiln.compiler.frontends.nnrt import registry
from nnkiln.compiler.frontends.nnrt.operands import AnyData, Indices, tensor
from nnkiln.compiler.frontends.nnrt.parameters import (
    FromOutputs,
    OutputQuant,
    Parameter,
    at_least,
    one_of,
)
from nnkiln.compiler.frontends.nnrt.quantization import stored
from nnkiln.nnrt import Op, QuantParam, ReturnCode, TensorType


@pytest.fixture
def calls():
    return []


@pytest.fixture
def b(calls):
    """Stand in for SPLIT's builder, and return a Builder that has the stand-in."""
    before = dict(registry.BUILDERS)
    registry.BUILDERS.pop(Op.SPLIT, None)
    registry.parameter_keywords.cache_clear()

    class Extended(nnkiln.Builder):
        @registry.builds(Op.SPLIT, outputs=("ys...",), quantized=stored)
        def copies(
            self,
            x: AnyData,
            extra: Indices | None = None,
            *,
            axis: Annotated[int, Parameter("int64", at_least(0), supported=one_of(0, 1))],
            output_num: Annotated[int, Parameter("int64"), FromOutputs.COUNT] = 0,
            size_splits: Annotated[
                Sequence[int] | None, Parameter("int64", shape=(2, 2), excludes="output_num")
            ] = None,
            quant: OutputQuant = None,
        ):
            calls.append((extra and extra.dtype, axis, output_num, size_splits, quant))
            return [tensor(x)] * max(output_num, 1)

    yield Extended()
    registry.BUILDERS.clear()
    registry.BUILDERS.update(before)
    registry.parameter_keywords.cache_clear()


def test_by_name(b, calls):
    x, quant = b.input("x", "int8", [2]), QuantParam(0.5)
    assert len(b.copies(x, axis=1, output_num=3)) == 3
    (y,) = b.copies(x, extra=[1], axis=0, size_splits=[1, 2, 3, 4], quant=quant)
    assert y.quant == quant
    assert calls == [(None, 1, 3, None, None), ("int32", 0, 0, ((1, 2), (3, 4)), quant)]


@pytest.mark.parametrize(
    ("keywords", "message", "code"),
    [
        ({}, "parameter axis is missing", 2),
        ({"axis": -1}, "parameter axis is -1; it must be at least 0", 2),
        ({"axis": 2}, "parameter axis is 2, which is not supported; it must be 0 or 1", 10),
        ({"axis": 0, "size_splits": [1]}, r"must hold values of shape \[2, 2\]", 2),
        ({"axis": 0, "size_splits": [1] * 4, "output_num": 1}, "both given", 2),
        ({"axis": 0, "quant": 0.5}, "must be an nnrt.QuantParam", 2),
    ],
)
def test_refusals(b, keywords, message, code):
    with pytest.raises(nnkiln.Error, match=message) as caught:
        b.copies(b.input("x", "int8", [2]), **keywords)
    assert caught.value.code == ReturnCode(code)


@pytest.mark.usefixtures("b")
def test_model_fills_in_what_the_outputs_say(calls):
    m, quant = nnrt.Model(), QuantParam(0.5)
    x, *ys = (m.add_tensor("int8", [2]) for _ in range(3))
    axis = m.add_tensor("int64", data=1, kind=TensorType.SPLIT_AXIS)
    count = m.add_tensor("int64", data=3, kind=TensorType.SPLIT_OUTPUT_NUM)
    with pytest.raises(nnkiln.Error, match="parameter output_num is 3; it must be 0 or 2"):
        m.add_operation(Op.SPLIT, [axis, count], [x], ys)
    m.add_operation(Op.SPLIT, [axis], [x], ys)
    m.set_tensor_quant_params(ys[0], quant)
    m.specify_inputs_and_outputs([x], ys)
    m.finish()
    assert calls == [(None, 1, 2, None, quant)]
