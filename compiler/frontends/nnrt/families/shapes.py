"""Operators that read shapes, or arrange data in new ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from .....ir.checks import require_equal
from .....ir.graph import DTYPES, Tensor
from .....ir.limits import check_parts
from .....ir.operator import from_known, normalize_axes, normalize_axis
from .....ir.symbolic import Extent, format_shape
from .....runtime.errors import Error
from ....ops import arranging, movement
from ....ops.elementwise import cast
from ....ops.requirements import non_negative, require_shape
from ..enums import Op, PaddingMode
from ..operands import (
    AnyData,
    ConstIndices,
    Input,
    Operand,
    extents,
    integer,
    integers,
    known,
    tensor,
)
from ..parameters import (
    Float,
    FromOutputs,
    Int,
    IntList,
    OutputCount,
    OutputQuant,
    Parameter,
    at_least,
    one_of,
)
from ..quantization import kept, kept_or_requantized, stored, stored_number
from ..registry import Family, builds

TwoOrMore = Annotated[Sequence[Operand], Input(DTYPES, at_least=2)]

_PAD_MODES: dict[int, movement.PadMode] = {
    PaddingMode.CONSTANT: "constant",
    PaddingMode.REFLECT: "reflect",
    PaddingMode.SYMMETRIC: "symmetric",
}


def _as_float(rank: Tensor, _: Mapping[str, Any]) -> Tensor:
    """A `Model` may declare the result as float32, which is what MindSpore Lite gives."""
    return cast(rank, dtype="float32")


def _as_vector(matrix: Tensor, _: Mapping[str, Any]) -> Tensor:
    """A `Model` may declare the result as a vector of all the elements."""
    return movement.reshape(matrix, shape=(matrix.size,))


def _with_axis(part: Tensor, keywords: Mapping[str, Any]) -> Tensor:
    """A `Model` may declare a result with the axis still there, and an extent of 1."""
    return movement.expand_dims(part, [keywords["axis"]])


class Shaping(Family):
    @builds(Op.SHAPE, quantized=stored)
    def shape(self, x: AnyData) -> Tensor:
        """Return the extents of `x`, as int32. The result may serve as a constant operand."""
        return arranging.shape_as_int32(tensor(x))

    @builds(Op.RANK, quantized=stored, variant=_as_float)
    def rank(self, x: AnyData) -> Tensor:
        """Return the number of axes of `x`, as an int32 scalar."""
        return from_known(tensor(x).rank, "int32")

    @builds(Op.RESHAPE, quantized=kept)
    def reshape(self, x: AnyData, shape: ConstIndices) -> Tensor:
        """Give `x` a new shape. One -1 takes what is left, and a 0 copies the extent there."""
        resolved = movement.resolve_shape(tensor(x), extents(shape, "shape"))
        return movement.reshape(tensor(x), shape=resolved)

    @builds(Op.FLATTEN, quantized=kept, variant=_as_vector)
    def flatten(self, x: AnyData, *, axis: Int = 1) -> Tensor:
        """Return a matrix: the axes before `axis` make its rows, and the others its columns."""
        return arranging.flatten(tensor(x), axis)

    @builds(Op.EXPAND_DIMS, quantized=kept)
    def expand_dims(self, x: AnyData, axis: ConstIndices) -> Tensor:
        """Insert an extent of 1 at one `axis`, which counts in the result."""
        return movement.expand_dims(tensor(x), [integer(axis, "axis")])

    @builds(Op.UNSQUEEZE, quantized=kept)
    def unsqueeze(self, x: AnyData, *, axis: Int) -> Tensor:
        """Insert an extent of 1 at `axis`, which counts in the result."""
        return movement.expand_dims(tensor(x), [axis])

    @builds(Op.SQUEEZE, quantized=kept)
    def squeeze(self, x: AnyData, *, axis: IntList | None = None) -> Tensor:
        """Remove the axes that `axis` lists, whose extents must be 1.

        Without `axis`, every fixed 1 goes, and each dynamic extent must be at least 2.
        """
        if axis is None:
            return arranging.squeeze_all(tensor(x))
        return movement.squeeze(tensor(x), axis)

    @builds(Op.TRANSPOSE, quantized=kept)
    def transpose(self, x: AnyData, perm: ConstIndices) -> Tensor:
        """Reorder the axes: axis `i` of the result is axis `perm[i]` of `x`."""
        order = normalize_axes(integers(perm, "perm"), tensor(x).rank, "input perm")
        return movement.transpose(tensor(x), order=order)

    @builds(Op.BROADCAST_TO, quantized=kept)
    def broadcast_to(
        self,
        x: AnyData,
        *,
        shape: Annotated[Sequence[int], Parameter("int64", at_least(1), shape=(-1,))],
    ) -> Tensor:
        """Repeat `x` along new leading axes and along its fixed extents of 1, to give `shape`."""
        return movement.broadcast_to(tensor(x), shape=tuple(shape))

    @builds(Op.TILE, quantized=kept)
    def tile(
        self,
        x: AnyData,
        multiples: ConstIndices,
        *,
        dims: Annotated[Sequence[int] | None, Parameter("int64", at_least(0), shape=(-1,))] = None,
    ) -> Tensor:
        """Repeat axis `dims[i]` `multiples[i]` times.

        Without `dims`, there is a multiple for each axis, and any more come first and add axes.
        """
        data, counts = tensor(x), non_negative(extents(multiples, "multiples"), "input multiples")
        if dims is None:
            return arranging.tile(data, counts)
        if len(dims) != len(counts):
            found = f"input multiples is {format_shape(counts)}"
            raise Error(f"{found} and parameter dims is {list(dims)}; they must have one length")
        by_axis = dict(zip(normalize_axes(dims, data.rank, "parameter dims"), counts, strict=True))
        return arranging.tile(data, [by_axis.get(axis, 1) for axis in range(data.rank)])

    @builds(Op.CONCAT, quantized=kept_or_requantized)
    def concat(self, xs: TwoOrMore, *, axis: Int = 0, quant: OutputQuant = None) -> Tensor:
        """Join tensors along `axis`. They must agree on every other axis."""
        parts = [tensor(x) for x in xs]
        return movement.concat(*parts, axis=normalize_axis(axis, parts[0].rank))

    @builds(Op.STACK, quantized=kept)
    def stack(self, xs: TwoOrMore, *, axis: Int = 0) -> Tensor:
        """Join tensors of one shape along a new `axis`, which counts in the result."""
        return movement.stack([tensor(x) for x in xs], axis)

    @builds(Op.UNSTACK, outputs=("ys...",), quantized=kept, variant=_with_axis)
    def unstack(self, x: AnyData, *, axis: Int = 0, count: OutputCount = None) -> list[Tensor]:
        """Return a tensor for each position along `axis`, without that axis.

        If its extent is dynamic, a `Builder` needs `count`, the number of results.
        """
        data = tensor(x)
        axis = normalize_axis(axis, data.rank)
        extent = data.shape[axis]
        if count is not None:
            wanted = f"; it must be {count}, the number of outputs"
            extent = require_equal(extent, count, f"axis {axis} has extent ", extent, wanted)
        if not isinstance(extent, int):
            raise Error(f"axis {axis} has the dynamic extent {extent}; give count")
        check_parts(extent, f"the extent of axis {axis}")
        return [movement.squeeze(movement.narrow(data, axis, i, 1), [axis]) for i in range(extent)]

    @builds(Op.SPLIT, outputs=("ys...",), quantized=kept)
    def split(
        self,
        x: AnyData,
        *,
        axis: Int = 0,
        output_num: Annotated[int, Parameter("int64", at_least(0)), FromOutputs.COUNT] = 0,
        size_splits: IntList | None = None,
    ) -> list[Tensor]:
        """Cut `axis` into parts of `size_splits`, of which the last may be -1 for the rest.

        Without sizes there are `output_num` equal parts. An `output_num` of 0 stands for the
        number of outputs, which a `Builder` takes from `size_splits`.
        """
        axis = normalize_axis(axis, tensor(x).rank)
        extent = tensor(x).shape[axis]
        if not size_splits:
            if not output_num:
                raise Error("the number of parts is not known; give output_num or size_splits")
            check_parts(output_num, "parameter output_num")
            return arranging.split_evenly(tensor(x), axis, output_num)
        found = f"parameter size_splits is {list(size_splits)}"
        if output_num not in (0, len(size_splits)):
            raise Error(f"{found}; it must hold {output_num} sizes, one for each output")
        *others, last = size_splits
        if any(size < 1 for size in others) or (last < 1 and last != -1):
            raise Error(f"{found}; each size must be at least 1, but the last may be -1")
        rest: Extent = extent - sum(others) if last == -1 else last
        return arranging.split(tensor(x), axis, (*others, rest), "the parts of size_splits")

    @builds(Op.PAD, quantized=kept)
    def pad(
        self,
        x: AnyData,
        paddings: ConstIndices,
        *,
        constant_value: Float = 0.0,
        padding_mode: Annotated[int, Parameter("int32", one_of(*PaddingMode))] = 0,
    ) -> Tensor:
        """Add `paddings[i] = [before, after]` elements to each axis `i`, as `np.pad` does.

        Mode 0 writes `constant_value`, cast to the dtype of `x` or quantised as `x` is. Mode 1
        (reflect) mirrors without the edge, so it adds less than the extent on a side. Mode 2
        (symmetric) mirrors with the edge, and adds at most the extent.
        """
        require_shape(tensor(paddings), (tensor(x).rank, 2), "input paddings")
        before, after = (tuple(side) for side in known(paddings).T.tolist())
        mode = _PAD_MODES[padding_mode]
        value = stored_number(
            constant_value if mode == "constant" else 0, x, "parameter constant_value"
        )
        return movement.pad(tensor(x), before=before, after=after, mode=mode, value=value)
