"""Matrix multiplication."""

from __future__ import annotations

from typing import Annotated

from .....ir.checks import require_equal, shape_text
from .....ir.graph import NUMBERS, Tensor
from .....ir.symbolic import product
from .....runtime.errors import Error
from ....ops import qlinear
from ....ops.movement import reshape, transpose
from ....ops.requirements import require_rank
from ..enums import Op
from ..operands import Input, Numbers, Operand, quant_of, tensor
from ..parameters import Activation, Flag, OutputQuant, Parameter
from ..products import Factor, biased_product
from ..quantization import stored
from ..registry import Family, builds


class Matrices(Family):
    @builds(Op.MATMUL, quantized=stored)
    def matmul(
        self,
        a: Numbers,
        b: Numbers,
        *,
        transpose_a: Flag = False,
        transpose_b: Flag = False,
        activation_type: Activation = 0,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return `a @ b`. Each flag first swaps the last two axes of its operand.

        Ranks are at least 2, and the leading axes broadcast. Plain integers wrap. Quantised tensors
        are summed in int32; `a` may have a scale for each row of the result, and `b` and the output
        one for each column.
        """
        left, right = _matrix(a, "a", transpose_a), _matrix(b, "b", transpose_b)
        rows = Factor("a", left, quant_of(a), left.rank - 2)
        columns = Factor("b", right, quant_of(b), right.rank - 1)
        return biased_product(qlinear.matmul, rows, columns, None, activation_type, quant)

    @builds(Op.FULL_CONNECTION, quantized=stored)
    def full_connection(
        self,
        x: Numbers,
        weight: Numbers,
        bias: Annotated[Operand, Input(NUMBERS, shared=False)] | None = None,
        *,
        axis: Annotated[int | None, Parameter("int64", when_absent=0)] = None,
        activation_type: Activation = 0,
        has_bias: Flag | None = None,
        use_axis: Annotated[bool | None, Parameter("bool", when_absent=False)] = None,
        quant: OutputQuant = None,
    ) -> Tensor:
        """Return `x.reshape(-1, K) @ weight.T + bias`, for `weight [O, K]` and `bias [O]`.

        With `axis`, from 1 to the rank, the axes from there on hold the `K` elements, and those
        before it stay. `has_bias` and `use_axis`, if given, must agree with what else is given.
        Quantisation is as for CONV2D.
        """
        data = tensor(x)
        require_rank(tensor(weight), 2, "input weight", exact=True)
        if has_bias is not None and has_bias != (bias is not None):
            given = "is no" if bias is None else "is a"
            raise Error(f"parameter has_bias is {has_bias}, but there {given} bias; leave it out")
        if axis is not None and use_axis is False:
            raise Error("parameter axis is given, but use_axis is False; leave one of them out")
        if (use_axis or axis is not None) and not 1 <= (axis or 0) <= data.rank:
            raise Error(f"parameter axis is {axis or 0}; for {data} it must be 1 to {data.rank}")
        k = tensor(weight).shape[1]
        rows = data.shape[:axis] if axis else (data.size // k if k != 0 else 0,)
        found = ("input x is ", *shape_text(data.shape), "; it must hold rows of weight's ", k)
        if axis:
            require_equal(product(data.shape[axis:]), k, *found, f" from axis {axis} on")
        else:
            require_equal(product(rows) * k, data.size, *found, " elements")
        left = Factor("x", reshape(data, shape=(*rows, k)), quant_of(x))
        right = Factor("weight", _matrix(weight, "weight", True), quant_of(weight), 1)
        return biased_product(qlinear.matmul, left, right, bias, activation_type, quant)


def _matrix(operand: Operand, name: str, is_transposed: bool) -> Tensor:
    x = tensor(operand)
    require_rank(x, 2, f"input {name}")
    return transpose(x, order=(*range(x.rank - 2), x.rank - 1, x.rank - 2)) if is_transposed else x
