"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from .....ir.checks import require_at_most, require_equal, shape_text
from .....ir.graph import Tensor
from .....ir.operator import from_known, normalize_axis, number
from .....ir.symbolic import Extent, maximum
from .....runtime.errors import Error
from ....ops.arranging import select
from ....ops.movement import narrow, pad, replaced, reshape, slice_axis, squeeze, transpose
from ....ops.requirements import as_scalar, require_rank, require_shape
from ...common.control_flow import Iteration, RanksDifferError, repeat
from ...common.dynamic_shapes import inputs_behind, is_from_data, named
from ...common.operands import known_count, known_extents, known_flag
from ..flattening import Step, choose_values, repeat_appending
from ..ordering import reads
from ..ranks import TwoRanksError, as_assumed
from ..registry import converter
from ..subgraphs import Subgraph
from ..values import TensorSequence, Value, as_tensor


@converter("If")
def if_else(
    condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph, output_count: int
) -> Sequence[Value]:
    for branch in then_branch, else_branch:
        branch.require_counts(0, output_count)
    flag = as_assumed(known_flag(condition, "the condition"))
    try:
        return choose_values(
            flag, lambda: then_branch()[:output_count], lambda: else_branch()[:output_count]
        )
    except RanksDifferError as error:
        leaves = inputs_behind(condition)
        remedy = "" if leaves else "; fix the extents that the condition tests with --shape"
        demands = (
            ("the condition is true; it must be false",),
            ("the condition is false; it must be true",),
        )
        raise TwoRanksError(f"{error}{remedy}", leaves, flag, demands) from None


@converter("Loop")
def loop(
    max_iterations: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Value,
    body: Subgraph,
) -> list[Value]:
    """As in ONNX Runtime, the body's condition counts even if the node is given none."""
    body.require_counts(2 + len(initial), 1 + len(initial))

    def iteration(index: Extent, carried: Sequence[Value]) -> Step:
        given = from_known(index, "int64"), number(True, "bool")
        goes_on, *results = body(*map(_as_declared, given, body.inputs), *carried)
        flag = known_flag(as_tensor(goes_on, "the body's condition"), "the body's condition")
        rows = [as_tensor(row, "a scan output") for row in results[len(carried) :]]
        return results[: len(carried)], rows, flag

    limit = None
    if max_iterations:
        (limit,) = known_extents(as_scalar(max_iterations, "M"), "M")
        limit = named([maximum(limit, 0)], "limit")[0] if is_from_data(limit) else limit
    starts = known_flag(condition, "the condition") if condition else 1
    sequences = [i for i, x in enumerate(initial) if isinstance(x, TensorSequence)]
    appended = [i for i in sequences if _only_appends(body, i)]
    last, stacks = repeat_appending(limit, starts, initial, iteration, appended)
    return [*last, *stacks]


def _only_appends(body: Subgraph, position: int) -> bool:
    """Say whether a carried sequence gets one tensor at its end, and nothing else reads it."""
    name, outputs = body.inputs[2 + position].name, [value.name for value in body.proto.output]
    inserts = 0
    for node in body.proto.node:
        if name not in reads(node):
            continue
        is_insert = node.op_type == "SequenceInsert" and not any(node.input[2:])
        is_alone = sum(name in reads(other) for other in body.proto.node) == 1
        if not (is_insert or node.op_type == "Identity") or not is_alone or name in outputs:
            return False
        name, inserts = next(iter(node.output), ""), inserts + is_insert
    is_read = any(name in reads(node) for node in body.proto.node)
    is_result = outputs[1 + position] == name and outputs.count(name) == 1
    return inserts == 1 and is_result and not is_read


def _as_declared(scalar: Tensor, value: onnx.ValueInfoProto) -> Tensor:
    return reshape(scalar, shape=(1,) * len(value.type.tensor_type.shape.dim))


@converter("Scan", since=9)
def scan(
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    states, sequences = _divided(operands, num_scan_inputs, body)
    axes = _one_each(scan_input_axes, len(sequences), "scan_input_axes")
    axes = [normalize_axis(axis, x.rank) for axis, x in zip(axes, sequences, strict=True)]
    length = _common_extent(sequences, axes, "length")
    backward = _one_each(scan_input_directions, len(sequences), "scan_input_directions")
    last, stacks = _scan(body, states, list(zip(sequences, axes, backward, strict=True)), length)
    axes = _one_each(scan_output_axes, len(stacks), "scan_output_axes")
    backward = _one_each(scan_output_directions, len(stacks), "scan_output_directions")
    results = list(last)
    for stack, axis, is_reversed in zip(stacks, axes, backward, strict=True):
        order = list(range(1, stack.rank))
        order.insert(normalize_axis(axis, stack.rank), 0)
        turned = slice_axis(stack, 0, None, None, -1) if is_reversed else stack
        results.append(transpose(turned, order=tuple(order)))
    return results


@converter("Scan")
def scan_batches(
    lengths: Tensor | None,
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> Sequence[Tensor]:
    """Every operand has a batch axis first. Outputs are 0 beyond a sequence's length."""
    states, sequences = _divided(operands, num_scan_inputs, body)
    for x in operands:
        require_rank(x, 2 if x in sequences else 1)
    batch = _common_extent(operands, [0] * len(operands), "batch size")
    longest = _common_extent(sequences, [1] * len(sequences), "length")
    backward = _one_each(directions, len(sequences), "directions")
    if lengths:
        require_shape(lengths, (batch,), "sequence_lens")

    def item(index: Extent, _: Sequence[Tensor]) -> Iteration:
        def own(x: Tensor) -> Tensor:
            return select(x, 0, index, "the item")

        length = known_count(own(lengths), "sequence_lens") if lengths else longest
        require_at_most(length, longest, "sequence_lens holds ", length, "; the most is ", longest)
        scanned = [(own(x), 0, way) for x, way in zip(sequences, backward, strict=True)]
        last, stacks = _scan(body, list(map(own, states)), scanned, length)
        return Iteration((), [*last, *(_filled_up(stack, longest) for stack in stacks)])

    return repeat(batch, 1, (), item)[1]


def _filled_up(stack: Tensor, length: Extent) -> Tensor:
    none = (0,) * stack.rank
    after = replaced(none, 0, length - stack.shape[0])
    return pad(stack, before=none, after=after, mode="constant", value=0)


def _scan(
    body: Subgraph,
    states: Sequence[Tensor],
    sequences: Sequence[tuple[Tensor, int, int]],
    length: Extent,
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Each sequence comes with its axis, and whether it is read backward."""

    def iteration(index: Extent, carried: Sequence[Tensor]) -> Iteration:
        rows = [
            squeeze(narrow(x, axis, length - 1 - index if backward else index, 1), [axis])
            for x, axis, backward in sequences
        ]
        results = [as_tensor(x, "an output of the body") for x in body(*carried, *rows)]
        return Iteration(results[: len(carried)], results[len(carried) :])

    return repeat(length, 1, states, iteration)[:2]


def _divided(
    operands: Sequence[Tensor], count: int, body: Subgraph
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if not 1 <= count <= len(operands):
        raise Error(f"num_scan_inputs is {count}; it must be from 1 to {len(operands)}")
    body.require_counts(len(operands), len(operands) - count)
    return operands[:-count], operands[-count:]


def _one_each(values: Sequence[int], count: int, name: str) -> list[int]:
    if values and len(values) != count:
        raise Error(f"{name} is {list(values)}; it must hold {count} numbers")
    return list(values) or [0] * count


def _common_extent(xs: Sequence[Tensor], axes: Sequence[int], role: str) -> Extent:
    extents = tuple(x.shape[axis] for x, axis in zip(xs, axes, strict=True))
    common = extents[0]
    for extent in extents[1:]:
        message = (f"the inputs' {role}s are ", *shape_text(extents), "; they must be equal")
        common = require_equal(common, extent, *message)
    return common
