"""How a core operator is defined: one function that checks its operands and states its result.

    @operator(Kind.INDEX)
    def reverse(x: Tensor) -> Tensor:
        (n,) = x.shape
        return compute(x.shape, x.dtype, lambda i: x[to_tir(n - 1) - i])

Positional parameters are tensors, and keyword-only ones are attributes: hashable values whose
`repr` says all about them. Calling the operator adds a node to a graph. The rule given to `compute`
runs later, as a `te.compute`, when a kernel is built. An operator called inside a definition
becomes part of that definition and adds no node.
"""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Generic, ParamSpec, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from tvm import te, tirx

from ..runtime.errors import Error
from . import limits, scalar
from .builder import current_builder, translating
from .graph import INTEGERS, Node, Tensor, constant
from .problems import Problem
from .symbolic import Atom, Expr, Extent, Shape, Symbol, TooManyTermsError, format_shape, terms
from .te import Scalar, TeTensor, dtype_of, int64, to_tir

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])

# Shapes, axes and paddings are at most this long. Longer integer tensors are data.
MAX_SHAPE_TENSOR_SIZE = 64
# A model that holds its extents in int32 is taken to have none above this.
_LARGE_EXTENT = 2**30


class Kind(Enum):
    """How an operator reads its operands, which decides what it can be fused with."""

    ELEMENTWISE = "the element at the same position of each operand, with broadcasting"
    VIEW = "one element, found by index arithmetic alone; free to repeat in every reader"
    INDEX = "a few elements, from anywhere"
    REDUCTION = "every element along some axes, which keep their place in the result"
    ANCHOR = "each element many times; it gets a kernel, with element-wise work after it fused in"
    OPAQUE = "in any other way; it gets kernels of its own"


@dataclass(eq=False, repr=False)
class Computed(Tensor):
    """A tensor inside a definition, whose elements can be read."""

    build: Callable[[], TeTensor] | None = None

    @cached_property
    def expression(self) -> TeTensor:
        assert self.build is not None
        return self.build()

    def __getitem__(self, indices: Any) -> Scalar:
        indices = indices if isinstance(indices, tuple | list) else (indices,)
        return self.expression(*(as_index(index) for index in indices))


def compute(
    shape: Sequence[Extent], dtype: str, rule: Callable[..., Scalar], tag: str = ""
) -> Tensor:
    """Define a tensor by the rule that gives the element at any indices."""

    def build() -> TeTensor:
        result = te.compute([to_tir(extent) for extent in shape], lambda *at: rule(*at), tag=tag)
        assert dtype_of(result.op.body[0]) == dtype, f"a rule for {dtype} gave {result.dtype}"
        return result

    return Computed(dtype, tuple(shape), build=build)


def expression(tensor: Tensor) -> TeTensor:
    """Return the `te.Tensor` of an operand. Like reading elements, this must wait for a rule."""
    assert isinstance(tensor, Computed)
    return tensor.expression


def reduce_axis(extent: Extent) -> Any:
    return te.reduce_axis((int64(0), to_tir(extent)), "k")


@dataclass(frozen=True, eq=False)
class Operator(Generic[Parameters, Result]):
    """A core operator.

    `move` is the NumPy form of an operator that only moves data, and `on_extents` gives one
    element of an integer operator on extents, or None if that cannot be told before the run.
    `problem` makes, from the result, operands and attributes, what a schedule needs to know.
    """

    name: str
    kind: Kind
    define: Callable[Parameters, Result]
    move: Callable[..., NDArray[Any]] | None = None
    on_extents: Callable[..., Extent | None] | None = None
    problem: Callable[..., Problem] | None = None
    is_random: bool = False  # so its nodes are neither computed ahead of a run nor merged

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        builder = current_builder()
        if builder.is_defining:
            return self.define(*args, **kwargs)
        with _inside_definition():
            defined = self.define(*args, **kwargs)
        operands = cast(tuple[Tensor, ...], args)
        builder.budget.spend_operation()
        if isinstance(defined, Tensor) and defined in operands:
            return defined
        for result in _as_tuple(defined):
            limits.check_inner_rank(result.rank)
            limits.check_size(result.shape, "the result")
        if isinstance(defined, Tensor) and (folded := self._fold(operands, kwargs, defined)):
            return cast(Result, folded)
        node = Node(self, operands, kwargs, builder.source)
        node.outputs = tuple(Tensor(t.dtype, t.shape, node) for t in _as_tuple(defined))
        return cast(Result, node.output if isinstance(defined, Tensor) else node.outputs)

    def _fold(
        self, operands: tuple[Tensor, ...], attributes: dict[str, Any], result: Tensor
    ) -> Tensor | None:
        """Evaluate now what needs no arithmetic, or only arithmetic on extents."""
        values = [known_value(operand) for operand in operands]
        arrays = [value for value in values if value is not None]
        size = result.size
        if len(arrays) < len(values) or not fits_in_array(result.shape):
            return None
        assert isinstance(size, int)
        if self.move:
            # A large broadcast or padding is cheaper to compute than to store and read.
            if size > max(2 * sum(array.size for array in arrays), 1 << 16):
                return None
            return self._move(operands, arrays, attributes, result)
        exact = all(t.dtype in ("bool", *INTEGERS) for t in (*operands, result))
        if not self.on_extents or not exact or size > MAX_SHAPE_TENSOR_SIZE:
            return None
        shape = cast(tuple[int, ...], result.shape)
        columns = [np.broadcast_to(array, shape).ravel().tolist() for array in arrays]
        pairs = zip(operands, columns, strict=True)
        if any(may_wrap(element, x.dtype) for x, column in pairs for element in column):
            return None
        rows = zip(*columns, strict=True)
        elements = [self.element(row, attributes, result.dtype) for row in rows]
        if any(element is None or may_wrap(element, result.dtype) for element in elements):
            return None
        return from_known(np.array(elements, object).reshape(shape), result.dtype)

    def _move(
        self,
        operands: tuple[Tensor, ...],
        arrays: Sequence[NDArray[Any]],
        attributes: dict[str, Any],
        result: Tensor,
    ) -> Tensor | None:
        assert self.move is not None
        budget, size = current_builder().budget, cast(int, result.bytes)
        # An element of `extents` is a branch in its kernel, so those stay few.
        has_extents = any(array.dtype == object for array in arrays)
        is_long = has_extents and cast(int, result.size) > limits.MAX_RUN_TIME_EXTENTS
        if is_long or size > budget.room(operands):
            return None
        try:
            moved = self.move(*arrays, **attributes)
        except (TypeError, IndexError):  # an attribute is a dynamic extent, or an axis is empty
            return None
        if not any(x.size >= np.size(moved) and np.may_share_memory(x, moved) for x in arrays[:1]):
            budget.spend_bytes(size)
        return budget.folded(from_known(moved, result.dtype))

    def element(
        self, row: Sequence[Extent], attributes: Mapping[str, Any], dtype: str
    ) -> Extent | None:
        """Return an element of the result by `on_extents`, or None to leave it to the run."""
        assert self.on_extents is not None
        try:
            element = self.on_extents(*row, **attributes)
        except TooManyTermsError:
            return None
        return element if _fits(element, dtype) else None

    def __repr__(self) -> str:
        return self.name


def operator(
    kind: Kind,
    *,
    move: Callable[..., NDArray[Any]] | None = None,
    problem: Callable[..., Problem] | None = None,
) -> Callable[[Callable[Parameters, Result]], Operator[Parameters, Result]]:
    """Make a definition into a core operator."""
    return lambda define: Operator(define.__name__, kind, define, move=move, problem=problem)


def express(node: Node, operands: Sequence[Tensor]) -> tuple[Computed, ...]:
    """Return a node's results as tensor expressions of `operands`, which must be `Computed`."""
    with _inside_definition(), translating(node.source):
        results = _as_tuple(node.operator.define(*operands, **node.attributes))
        for result in results:
            expression(result)
    return cast(tuple[Computed, ...], results)


def placeholder(tensor: Tensor) -> Computed:
    shape = [to_tir(extent) for extent in tensor.shape]
    return Computed(tensor.dtype, tensor.shape, build=lambda: te.placeholder(shape, tensor.dtype))


def number(value: Any, dtype: str, shape: Shape = ()) -> Tensor:
    """Return a tensor that holds one number throughout, in a definition or outside one."""
    if current_builder().is_defining:
        return compute(shape, dtype, lambda *_: scalar.constant(value, dtype))
    with _fitting(value, dtype):
        return constant(np.full(cast(tuple[int, ...], shape), value, dtype))


@contextmanager
def _fitting(value: Any, dtype: str) -> Iterator[None]:
    try:
        yield
    except (OverflowError, ValueError):
        shown = reprlib.repr(value.tolist() if isinstance(value, np.ndarray) else value)
        remedy = "use a wider dtype, or a smaller value"
        raise Error(f"{shown} does not fit in {dtype}; {remedy}") from None


def immediate(tensor: Tensor) -> Tensor:
    """Return a constant of one element as an expression, so that kernels need not load it."""
    assert tensor.data is not None
    with _inside_definition():
        return number(tensor.data.item(), tensor.dtype, tensor.shape)


@operator(Kind.INDEX)
def extents(*, values: Shape, shape: Shape, dtype: str) -> Tensor:
    """A tensor whose elements are extents, such as the shape of a dynamic input."""

    def element(*at: Scalar) -> Scalar:
        position = int64(0)
        for index, extent in zip(at, shape, strict=True):
            position = position * to_tir(extent) + index
        result = to_tir(values[0])
        for i, value in enumerate(values[1:], 1):
            result = tirx.Select(tirx.EQ(position, int64(i)), to_tir(value), result)
        return scalar.cast(result, dtype)

    return compute(shape, dtype, element)


def known_value(tensor: Tensor) -> NDArray[Any] | None:
    """Return a constant's array, an object array of extents, or None for what is not known yet."""
    if node := tensor.made_by(extents):
        return np.array(node.attributes["values"], object).reshape(node.attributes["shape"])
    return tensor.data


def fits_in_array(shape: Shape) -> bool:
    """Say whether NumPy can have this shape, given the memory."""
    fixed = [extent for extent in shape if isinstance(extent, int)]
    return len(fixed) == len(shape) <= limits.MAX_RANK and not limits.has_too_many_elements(fixed)


def from_known(values: Any, dtype: str) -> Tensor:
    """Return the tensor that holds numbers or extents, given as an array or nested sequences."""
    array = values if isinstance(values, np.ndarray) else np.array(values, object)
    if array.dtype != object or all(isinstance(v, int | np.generic) for v in array.ravel()):
        with _fitting(array, dtype):
            return constant(array, dtype)
    flat = tuple(v.item() if isinstance(v, np.generic) else v for v in array.ravel())
    return extents(values=flat, shape=array.shape, dtype=dtype)


def require_dtype(tensor: Tensor, allowed: Sequence[str], role: str = "the input") -> None:
    if tensor.dtype not in allowed:
        raise Error(f"{role} is {tensor.dtype}; it must be one of {', '.join(allowed)}")


def common_dtype(*tensors: Tensor) -> str:
    dtypes = list(dict.fromkeys(tensor.dtype for tensor in tensors))
    if len(dtypes) > 1:
        raise Error(f"the operands are {' and '.join(dtypes)}; cast them to one dtype")
    return dtypes[0]


def normalize_axis(axis: int, rank: int, name: str = "axis") -> int:
    """Count a negative axis from the end."""
    if not -rank <= axis < rank:
        allowed = f"it must be from {-rank} to {rank - 1}" if rank else "a scalar has no axes"
        raise Error(f"{name} is {axis} for a rank of {rank}; {allowed}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int, name: str = "axis") -> tuple[int, ...]:
    limits.check_inner_rank(rank)
    result = tuple(normalize_axis(axis, rank, name) for axis in axes)
    if len(set(result)) < len(result):
        raise Error(f"{name} is {format_shape(axes)}; it must name each axis at most once")
    return result


def _inside_definition() -> AbstractContextManager[None]:
    return current_builder().setting(is_defining=True)


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else result


def as_index(index: Any) -> Scalar:
    if isinstance(index, tirx.IterVar):
        return index.var
    return to_tir(index) if isinstance(index, Extent) else scalar.cast(index, "int64")


def may_wrap(element: Extent, dtype: str) -> bool:
    """Say whether a formula may leave int32. Formulas do not wrap, so a kernel must compute it."""
    return dtype == "int32" and isinstance(element, Expr) and _magnitude(element) >= 2**31


def _magnitude(value: Extent) -> int:
    """Return a bound on the absolute value, for extents of at most `_LARGE_EXTENT`."""

    def of(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return 2**63 if atom.signed else _LARGE_EXTENT
        if atom.function == "div":
            return _magnitude(atom.left)
        if atom.function == "mod":
            return _magnitude(atom.right)
        return max(_magnitude(atom.left), _magnitude(atom.right))

    return sum(abs(factor) * math.prod(map(of, monomial)) for monomial, factor in terms(value))


def _fits(element: Extent | None, dtype: str) -> bool:
    if not isinstance(element, int):
        return element is not None and dtype in ("int32", "int64") and limits.is_short(element)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= element <= high
