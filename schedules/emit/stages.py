"""Decides which tensors of a computation are stored, and which are computed where they are read."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tvm import ir, te, tirx

from ...ir.symbolic import TYPICAL_EXTENT, Extent, estimate, product
from ...ir.te import Scalar, TensorRef, as_read, extent_of
from .values import item_bytes

_Read: TypeAlias = tuple[TensorRef, list[Scalar]]


@dataclass(frozen=True)
class Stage:
    tensor: TensorRef
    reduces: bool  # whether a reduction is computed as part of it
    widest_dtype: str
    reduction_length: Extent  # of its longest reduction
    looks_up_rows: bool  # whether data says where the rows that it reads are
    finds_index: bool  # whether a reduction carries more than a total, as an ArgMax does
    has_exponential: bool


@dataclass(frozen=True)
class Stages:
    """What to store, in order.

    Along the first `row_axes` axes every stage reads only its own row of the earlier stages, so
    all of them can be computed one row at a time.
    """

    stages: tuple[Stage, ...]
    row_axes: int


def find_stages(outputs: Sequence[TensorRef], stored: Collection[TensorRef]) -> Stages:
    """Store the outputs, and whatever it would be costly to compute again for each reader."""
    reads = _reads_by_tensor(outputs, stored)
    # For each tensor, the stages that would compute it, and whether they do so once per element.
    hosts: dict[TensorRef, dict[TensorRef, bool]] = {tensor: {} for tensor in reads}
    members: dict[TensorRef, list[TensorRef]] = {}
    logarithms, counts = _logarithms_of_totals(reads), _functions_of_extents(reads)
    for tensor in reversed(reads):
        found = hosts[tensor]
        if _is_reduction(tensor) or (tensor in logarithms and not _is_view(tensor)):
            stays = len(found) == 1 and all(found.values())
        else:
            stays = len(found) == 1 or _is_view(tensor) or tensor in counts
        if tensor in set(outputs) or not stays:
            found, members[tensor] = {tensor: True}, []
        size = product(tensor.shape)
        for host, once in found.items():
            members[host].append(tensor)
            for source, _ in reads[tensor]:
                if source in hosts:
                    same = not _is_reduction(tensor) and product(source.shape) == size
                    hosts[source][host] = hosts[source].get(host, True) and once and same
    stages = []
    for tensor in reversed(members):
        own_reads = [read for member in members[tensor] for read in reads[member]]
        looks_up = any(_is_row_lookup(indices) for _, indices in own_reads)
        # The tables of such a lookup are read once for each row, and not as vectors.
        dtypes = [x.dtype for x, _ in own_reads if not looks_up or x.shape[-1:] != (1,)]
        # Indices and masks are few beside the data, so a wide integer does not narrow the vectors.
        floats = [dtype for dtype in (tensor.dtype, *dtypes) if dtype.startswith("float")]
        widest = max(floats or [tensor.dtype, *dtypes], key=item_bytes)
        lengths = [_reduction_length(member) for member in members[tensor] if _is_reduction(member)]
        reduction_length = max(lengths, key=estimate, default=1)
        finds_index = any(_is_reduction(x) and len(x.body.source) > 1 for x in members[tensor])
        has_exponential = any(_calls(member, "tirx.exp") for member in members[tensor])
        traits = looks_up, finds_index, has_exponential
        stages.append(Stage(tensor, bool(lengths), widest, reduction_length, *traits))
    return Stages(tuple(stages), _row_axes(reads, members.keys()))


def _logarithms_of_totals(reads: dict[TensorRef, list[_Read]]) -> set[TensorRef]:
    """Return those, and what is made of them until it is broadcast, as in a log-softmax.

    They would cost more than the rest of each vector, and LLVM hoists no load past a store.
    """
    totals: set[TensorRef] = set()
    found: set[TensorRef] = set()
    for tensor, own in reads.items():
        alike = {x for x, _ in own if product(x.shape) == product(tensor.shape)}
        if _is_reduction(tensor) or alike & totals:
            totals.add(tensor)
            if _calls(tensor, "tirx.log") or alike & found:
                found.add(tensor)
    return found


def _functions_of_extents(reads: dict[TensorRef, list[_Read]]) -> set[TensorRef]:
    """Return the scalars that read no memory, such as a mean's divisor.

    As a stage, one would have no rows, and keep the others from going row by row.
    """
    found: set[TensorRef] = set()
    for tensor, own in reads.items():
        is_scalar = product(tensor.shape) == 1 and not _is_reduction(tensor)
        if is_scalar and all(source in found for source, _ in own):
            found.add(tensor)
    return found


def _calls(tensor: TensorRef, function: str) -> bool:
    return isinstance(tensor.body, ir.Call) and tensor.body.op.name == function


def _is_row_lookup(indices: Sequence[Scalar]) -> bool:
    from_data = [any(reads_in(index)) for index in indices]
    return any(from_data) and not from_data[-1]


def _is_reduction(tensor: TensorRef) -> bool:
    return isinstance(tensor.body, tirx.Reduce)


def _reduction_length(reduction: TensorRef) -> Extent:
    extents = (extent_of(axis.dom.extent) for axis in reduction.body.axis)
    return product(TYPICAL_EXTENT if extent is None else extent for extent in extents)


def _is_view(tensor: TensorRef) -> bool:
    return as_read(tensor.body) is not None or not any(reads_in(tensor.body))


def _reads_by_tensor(
    outputs: Sequence[TensorRef], stored: Collection[TensorRef]
) -> dict[TensorRef, list[_Read]]:
    """Return the reads in each computed tensor's rule. Tensors come after those that they read."""
    reads: dict[TensorRef, list[_Read]] = {}

    def visit(tensor: TensorRef) -> None:
        if tensor not in reads and tensor not in stored and isinstance(tensor.op, te.ComputeOp):
            found = list(reads_in(tensor.body))
            for source, _ in found:
                visit(source)
            reads[tensor] = found

    for output in outputs:
        visit(output)
    return reads


def reads_in(body: Scalar) -> Iterator[_Read]:
    pending, seen = [body], set()
    while pending:
        expr = pending.pop()
        if expr.__chandle__() not in seen:
            seen.add(expr.__chandle__())
            if read := as_read(expr):
                yield read
            pending += read[1] if read else _children(expr)


def _children(expr: Scalar) -> list[Any]:
    if isinstance(expr, ir.Call):
        return list(expr.args)
    if isinstance(expr, tirx.Reduce):
        return [*expr.source, *expr.init, expr.condition]
    if isinstance(expr, tirx.IntImm | tirx.FloatImm):
        return []
    fields = ("a", "b", "value", "body", "condition", "true_value", "false_value")
    return [getattr(expr, field) for field in fields if hasattr(type(expr), field)]


def _row_axes(reads: dict[TensorRef, list[_Read]], staged: Collection[TensorRef]) -> int:
    count = min(len(tensor.shape) for tensor in staged)
    leading = next(iter(staged)).shape
    downstream = set(staged)
    for tensor, found in reads.items():
        bound = [indices for source, indices in found if source in downstream]
        if not bound and tensor not in downstream:
            continue
        downstream.add(tensor)
        shape, axes = tensor.shape, tensor.axes
        count = min(count, len(shape), *map(len, bound))
        for axis in range(count):
            own = shape[axis] == 1 or all(at[axis].same_as(axes[axis]) for at in bound)
            if shape[axis] != leading[axis] or not own:
                count = axis
                break
    return count
