"""`nnkiln.operator`: an operator of one's own, for `Builder` and for ONNX models."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any, overload

from ....ir.graph import Tensor
from ....runtime.errors import Error
from ...ops.custom import Trace, trace_function

STANDARD_DOMAINS = ("", "ai.onnx")

# By ONNX domain and operator type. A later registration replaces an earlier one.
ONNX_OPERATORS: dict[tuple[str, str], CustomOperator] = {}


class CustomOperator:
    """A TE function that `nnkiln.operator` has marked. Calling it calls the function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise Error(f'got {function!r}; decorate a function, and give a name as onnx="..."')
        self.function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        update_wrapper(self, function, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def trace(self, operands: Sequence[Tensor | None], attributes: Mapping[str, Any]) -> Trace:
        """Run the function on placeholders. An operand that is left out is None."""
        signature = inspect.signature(self.function)
        try:
            signature.bind(*operands, **attributes)
        except TypeError as error:
            raise Error(f"{error}; {self.name} takes {', '.join(signature.parameters)}") from None

        def call(*tensors: Any) -> Any:
            given = iter(tensors)
            return self(*(None if x is None else next(given) for x in operands), **attributes)

        return trace_function(self.name, call, [x for x in operands if x is not None])


@overload
def operator(function: Callable[..., Any], /, *, onnx: str | None = None) -> CustomOperator: ...


@overload
def operator(*, onnx: str | None = None) -> Callable[[Callable[..., Any]], CustomOperator]: ...


def operator(function: Callable[..., Any] | None = None, /, *, onnx: str | None = None) -> Any:
    """Make a function of `te.Tensor`s into an operator for `Builder.apply`.

        @nnkiln.operator(onnx="com.example.Swish")
        def swish(x, *, beta=1.0):
            return te.compute(x.shape, lambda *i: x[i] * te.sigmoid(beta * x[i]))

    Positional parameters are operands, and keyword-only ones are attributes. With `onnx`, which is
    a domain and an operator type, it also stands for such nodes in ONNX models.
    """
    if function is None:
        return partial(operator, onnx=onnx)
    custom = CustomOperator(function)
    if onnx is not None:
        domain, _, op_type = onnx.rpartition(".") if isinstance(onnx, str) else ("", "", "")
        if domain in STANDARD_DOMAINS or not op_type:
            example = 'a domain of your own and a type, such as "com.example.Swish"'
            raise Error(f"onnx is {onnx!r}; it must be {example}")
        ONNX_OPERATORS[domain, op_type] = custom
    return custom
