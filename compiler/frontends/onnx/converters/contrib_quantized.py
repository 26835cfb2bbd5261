"""What ONNX Runtime's quantiser writes beside the standard operators.

A QLinear operator is its float one between DequantizeLinear and QuantizeLinear, as in QDQ form.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from .....ir.graph import FLOATS, Tensor
from .....ir.operator import normalize_axis, number
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops import qlinear
from ....ops.arithmetic import affine
from ....ops.broadcasting import stretched, stretched_to
from ....ops.movement import concat, reshape, transpose
from ....ops.qlinear import Product, QuantizedTensor
from ....ops.quantized import BYTES, dequantize, quantize
from ....ops.reduction import widened
from ....ops.requirements import as_scalar, require_rank, require_shape
from ..contrib import WINDOW, contrib
from .activations import leaky_relu
from .contrib_fused import with_bias
from .convolution import from_core, to_core
from .norms import softmax, softmax_from_axis
from .pools import average_pool, global_average_pool, max_pool
from .quantized import (
    along,
    dequantize_linear,
    dynamic_quantize_linear,
    matmul_integer,
    qlinear_conv,
    quantize_linear,
)
from .recurrent import lstm

_LEVELS = (*BYTES, "int16", "uint16")
_UNARY = "X:T X_scale:float32 X_zero_point:T? Y_scale:float32 Y_zero_point:T?"
_BINARY = (
    "A:T A_scale:float32 A_zero_point:T? B:T B_scale:float32 B_zero_point:T? "
    "C_scale:float32 C_zero_point:T?"
)
_POOL = f"{WINDOW} kernel_shape:INTS ceil_mode:INT?"

contrib("QuantizeLinear", "x:T1 y_scale:T1 y_zero_point:T2?", "axis:INT?", T1=FLOATS, T2=_LEVELS)(
    quantize_linear
)
contrib(
    "DequantizeLinear",
    "x:T1 x_scale:T2 x_zero_point:T1?",
    "axis:INT?",
    T1=(*_LEVELS, "int32"),
    T2=FLOATS,
)(dequantize_linear)


def _parameters(scale: Tensor, zero: Tensor | None, dtype: str) -> tuple[Tensor, Tensor]:
    offset = number(0, dtype) if zero is None else as_scalar(zero, "a zero point")
    return as_scalar(scale, "a scale"), offset


def _real(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantize(x, *_parameters(scale, zero, x.dtype))


def _unary(
    function: Callable[..., Tensor],
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Tensor:
    if channels_last:
        require_rank(x, 3)
    y = function(_real(from_core(x) if channels_last else x, x_scale, x_zero), **attributes)
    return quantize(to_core(y) if channels_last else y, *_parameters(y_scale, y_zero, x.dtype))


def _binary(
    function: Callable[..., Tensor],
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
) -> Tensor:
    y = function(*stretched([_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)]))
    return quantize(y, *_parameters(y_scale, y_zero, a.dtype))


def _softmax(x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    return softmax(x, axis=axis) if opset >= 13 else softmax_from_axis(x, axis=axis)


contrib("QLinearAdd", _BINARY, T=BYTES)(partial(_binary, e.add))
contrib("QLinearMul", _BINARY, T=BYTES)(partial(_binary, e.multiply))
for _op_type, _function, _attributes in (
    ("QLinearAveragePool", average_pool, f"{_POOL} channels_last:INT? count_include_pad:INT?"),
    ("QLinearGlobalAveragePool", global_average_pool, "channels_last:INT?"),
    ("QLinearLeakyRelu", leaky_relu, "alpha:FLOAT?"),
    ("QLinearSigmoid", e.sigmoid, ""),
    ("QLinearSoftmax", _softmax, "axis:INT? opset:INT"),
):
    contrib(_op_type, _UNARY, _attributes, T=BYTES)(partial(_unary, _function))


@contrib(
    "QLinearWhere",
    "condition:bool X:T x_scale:float32 x_zero_point:T Y:T y_scale:float32 y_zero_point:T "
    "z_scale:float32 z_zero_point:T",
    T=BYTES,
)
def qlinear_where(condition: Tensor, *operands: Tensor) -> Tensor:
    return _binary(lambda a, b: e.where(*stretched([condition, a, b])), *operands)


@contrib(
    "QLinearConcat",
    "Y_scale:float32 Y_zero_point:T inputs:V*",
    "axis:INT",
    T=BYTES,
    V=(*BYTES, "float32"),
)
def qlinear_concat(y_scale: Tensor, y_zero: Tensor, *operands: Tensor, axis: int) -> Tensor:
    dtypes = [y_zero.dtype, "float32", y_zero.dtype]
    if [x.dtype for x in operands] != dtypes * (len(operands) // 3):
        found = ", ".join(x.dtype for x in operands)
        wanted = f"a tensor, its scale and its zero point: {', '.join(dtypes)}"
        raise Error(f"the inputs after the first two are {found}; each three must be {wanted}")
    parameters = _parameters(y_scale, y_zero, y_zero.dtype)
    starts = range(0, len(operands), 3)
    parts = [quantize(_real(*operands[i : i + 3]), *parameters) for i in starts]
    return concat(*parts, axis=normalize_axis(axis, parts[0].rank))


@contrib(
    "QLinearConv",
    "x:T1 x_scale:float32 x_zero_point:T1 w:T2 w_scale:float32 w_zero_point:T2 "
    "y_scale:float32 y_zero_point:T3 B:int32?",
    f"{WINDOW} channels_last:INT? dilations:INTS? group:INT? kernel_shape:INTS?",
    T1=BYTES,
    T2=BYTES,
    T3=BYTES,
)
def qlinear_conv_in_either_layout(
    x: Tensor, *operands: Any, channels_last: int = 0, **attributes: Any
) -> Tensor:
    require_rank(x, 3)
    y = qlinear_conv(from_core(x) if channels_last else x, *operands, **attributes)
    return to_core(y) if channels_last else y


@contrib("NhwcMaxPool", "x:T", f"{_POOL} dilations:INTS?", T=BYTES)
def channels_last_max_pool(x: Tensor, **attributes: Any) -> Tensor:
    require_rank(x, 3)
    return to_core(max_pool(from_core(x), output_count=1, **attributes)[0])


@contrib(
    "QGemm",
    "A:TA a_scale:float32 a_zero_point:TA B:TB b_scale:float32 b_zero_point:TB C:int32? "
    "y_scale:float32? y_zero_point:TY?",
    "alpha:FLOAT? transA:INT? transB:INT?",
    TA=BYTES,
    TB=BYTES,
    TY=BYTES,
)
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Tensor:
    if (y_scale is None) != (y_zero is None):
        raise Error("it must have both of y_scale and y_zero_point, or neither")
    require_rank(a, 2, "A", exact=True)
    require_rank(b, 2, "B", exact=True)
    a = transpose(a, order=(1, 0)) if trans_a else a
    b = transpose(b, order=(1, 0)) if trans_b else b
    left = QuantizedTensor(a, *_parameters(affine(a_scale, alpha, 0), a_zero, a.dtype))
    right = QuantizedTensor(b, along(b, b_scale, 1, "b_scale"), along(b, b_zero, 1, "b_zero_point"))
    c = c and stretched_to(c, (a.shape[0], b.shape[1]), "C")
    total = Product(qlinear.matmul, left, right, 1).accumulate(c)
    if y_scale is None or y_zero is None:
        return total.real()
    return qlinear.requantize(total, *_parameters(y_scale, y_zero, y_zero.dtype), "even")


@contrib(
    "MatMulIntegerToFloat",
    "A:T1 B:T2 a_scale:T3 b_scale:T3 a_zero_point:T1? b_zero_point:T2? bias:T3?",
    T1=BYTES,
    T2=BYTES,
    T3=FLOATS,
)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a, b = stretched([a, b], kept=2)
    total = matmul_integer(a, b, a_zero, b_zero)

    def lined_up(scale: Tensor, role: str) -> Tensor:
        if scale.size == 1:
            return widened(as_scalar(scale, role))
        return widened(stretched_to(scale, total.shape, role))

    scale = e.multiply(lined_up(a_scale, "a_scale"), lined_up(b_scale, "b_scale"))
    real = e.multiply(e.cast(total, dtype=scale.dtype), scale)
    return e.cast(with_bias(real, bias), dtype=a_scale.dtype)


@contrib(
    "DynamicQuantizeMatMul", "A:float32 B:T b_scale:float32 b_zero_point:T? bias:float32?", T=BYTES
)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    levels, a_scale, a_zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(levels, b, a_scale, b_scale, a_zero, b_zero, bias)


@contrib(
    "DynamicQuantizeLSTM",
    "X:float32 W:T R:T B:float32? sequence_lens:int32? initial_h:float32? initial_c:float32? "
    "P:float32? W_scale:float32 W_zero_point:T R_scale:float32 R_zero_point:T",
    "activation_alpha:FLOATS? activation_beta:FLOATS? activations:STRINGS? clip:FLOAT? "
    "direction:STRING? hidden_size:INT? input_forget:INT?",
    3,
    T=BYTES,
)
def dynamic_quantize_lstm(
    x: Tensor, input_weight: Tensor, hidden_weight: Tensor, *operands: Any, **attributes: Any
) -> tuple[Tensor, ...]:
    """ONNX Runtime also rounds the hidden state to 8 bits in each step. Here it stays a float."""
    *optional, input_scale, input_zero, hidden_scale, hidden_zero = operands
    return lstm(
        dequantize(*dynamic_quantize_linear(x)),
        _lstm_weight(input_weight, input_scale, input_zero, "W"),
        _lstm_weight(hidden_weight, hidden_scale, hidden_zero, "R"),
        *optional,
        **attributes,
    )


def _lstm_weight(weight: Tensor, scale: Tensor, zero: Tensor, role: str) -> Tensor:
    """It is stored transposed, with parameters for each direction or for each column of each."""
    require_rank(weight, 3, role, exact=True)
    directions, _, columns = weight.shape

    def lined_up(parameter: Tensor, name: str) -> Tensor:
        is_by_column = parameter.rank > 1
        require_shape(parameter, (directions, columns) if is_by_column else (directions,), name)
        return reshape(parameter, shape=(directions, columns if is_by_column else 1, 1))

    parameters = lined_up(scale, f"{role}_scale"), lined_up(zero, f"{role}_zero_point")
    return dequantize(transpose(weight, order=(0, 2, 1)), *parameters)
