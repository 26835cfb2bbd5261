"""Describes a model by index, as NNRt's `OH_NNModel` does."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ....ir.builder import errors_from
from ....ir.graph import Graph
from ....ir.limits import check_nodes
from ....ir.symbolic import Shape, format_shape, symbol
from ....runtime.errors import Error, ReturnCode
from ..common.cycles import cycle_text, depth_first
from ..common.input_shapes import Shapes
from . import families as families  # importing them registers the builders
from .arrays import DType, dtype_name, is_integer
from .descriptions import read_member, read_name, read_range, read_shape
from .devices import Device, find_device
from .enums import Format, Op, TensorType
from .parameters import FromOutputs
from .recipe import Constant, Expected, ModelInput, Operation, Recipe, unique_name
from .registry import BUILDERS, find_builder, parameter_keywords
from .values import QuantParam, check_fit, effective_quant, read_quant

Data: TypeAlias = ArrayLike | bytes | bytearray

_MAX_OPERANDS = 200  # NNRt's limit, on each side of an operation or a model


@dataclass(frozen=True)
class _Tensor:
    name: str | None
    dtype: str
    shape: tuple[int, ...]
    kind: TensorType
    ranges: Mapping[int, tuple[int, int]]
    data: NDArray[Any] | None = None
    quant: QuantParam | None = None

    def with_data(self, data: Data) -> _Tensor:
        if self.data is not None:
            raise Error("it already has data; data is set once")
        if -1 in self.shape:
            message = f"its shape is {format_shape(self.shape)}; only a fixed shape can have data"
            raise Error(message, ReturnCode.OPERATION_FORBIDDEN)
        wanted = f"{self.dtype}{format_shape(self.shape)}"
        if isinstance(data, bytes | bytearray):
            size = math.prod(self.shape) * np.dtype(self.dtype).itemsize
            if len(data) != size:
                raise Error(f"the data is {len(data)} bytes; {wanted} takes {size}")
            # Any byte but 0 is true, and kernels expect it to be 1.
            data = np.frombuffer(data, "uint8" if self.dtype == "bool" else self.dtype)
        if data is None:
            raise Error(f"the data is None; give the elements of {wanted}")
        try:
            return replace(self, data=np.asarray(data, self.dtype).reshape(self.shape).copy())
        except (TypeError, ValueError, OverflowError) as error:
            raise Error(f"the data does not fit {wanted}: {error}") from None

    def settled(self) -> _Tensor:
        """Check the quantisation, and drop it where it has no effect."""
        if self.kind != TensorType.TENSOR:
            return replace(self, quant=None)
        return replace(self, quant=effective_quant(self.quant, self.dtype, self.extents("", set())))

    def extents(self, name: str, taken: set[str]) -> Shape:
        """Return the shape, with a new symbol for each -1."""
        return tuple(
            symbol(unique_name(f"{name}_{axis}", taken)) if extent == -1 else extent
            for axis, extent in enumerate(self.shape)
        )


class Model:
    """Add tensors and operations, specify the inputs and outputs, and `finish`.

    A call that fails raises `nnkiln.Error` with NNRt's return code, and leaves the model as it
    was. `add_operation` checks counts and parameters; `finish` checks dtypes and shapes.
    """

    def __init__(self) -> None:
        self._tensors: list[_Tensor] = []
        self._operations: list[Operation] = []
        self._writers: dict[int, int] = {}  # from a tensor to the operation that writes it
        self._in_use: set[int] = set()
        self._inputs: tuple[int, ...] = ()
        self._outputs: tuple[int, ...] = ()
        self._recipe: Recipe | None = None

    @property
    def finished(self) -> bool:
        return self._recipe is not None

    def add_tensor(
        self,
        dtype: DType,
        shape: Sequence[int] = (),
        *,
        name: str | None = None,
        data: Data | None = None,
        kind: TensorType = TensorType.TENSOR,
        quant: QuantParam | None = None,
        format: Format = Format.NONE,
        ranges: Mapping[int, tuple[int, int]] | None = None,
    ) -> int:
        """Add an input, output, intermediate, constant or parameter, and return its index.

        An extent of -1 is dynamic. For a model's input, `ranges` gives by axis the least and the
        greatest value that the library accepts for one. `format` has no effect.
        """
        self._require_open("add a tensor")
        index = len(self._tensors)
        with errors_from(f"tensor {index}"):
            dtype = dtype_name(dtype)
            extents = read_shape(shape, dtype)
            read_member(Format, format, "format")
            limits = {}
            for axis, ends in (ranges or {}).items():
                if not is_integer(axis) or not 0 <= axis < len(extents) or extents[axis] != -1:
                    raise Error(f"there is a range for axis {axis!r}; only a -1 can have one")
                limits[axis] = read_range(ends, f"axis {axis}")
            name = None if name is None or name == "" else read_name(name)
            tensor = _Tensor(name, dtype, extents, read_member(TensorType, kind, "kind"), limits)
            tensor = replace(tensor, quant=read_quant(quant))
            tensor.settled()
            self._tensors.append(tensor if data is None else tensor.with_data(data))
        return index

    def set_tensor_data(self, index: int, data: Data) -> None:
        """Copy in a constant: bytes, or what `np.asarray(data, dtype).reshape(shape)` takes."""
        self._require_open("set a tensor's data")
        tensor = self._tensor(index)
        with errors_from(f"tensor {index}"):
            self._tensors[index] = tensor.with_data(data)

    def set_tensor_quant_params(self, index: int, quant: QuantParam) -> None:
        """Attach quantisation to a tensor, in place of any that it has.

        It has no effect on a parameter or a float tensor.
        """
        self._require_open("set a tensor's quantisation")
        tensor = self._tensor(index)
        with errors_from(f"tensor {index}"):
            if read_quant(quant) is None:
                raise Error("quant is None; it must be an nnrt.QuantParam")
            # The tensor may yet become a parameter, so `finish` checks its dtype and the scales.
            if tensor.kind == TensorType.TENSOR:
                check_fit(quant, tensor.dtype, tensor.extents("", set()))
            self._tensors[index] = replace(tensor, quant=quant)

    def set_tensor_type(self, index: int, kind: TensorType) -> None:
        """Say which parameter a tensor stands for."""
        self._require_open("set a tensor's type")
        tensor = self._tensor(index)
        with errors_from(f"tensor {index}"):
            kind = read_member(TensorType, kind, "kind")
            if index in self._in_use and kind != tensor.kind:
                raise Error(f"it is in use as {tensor.kind.name}; set its type before using it")
            self._tensors[index] = replace(tensor, kind=kind)

    def add_operation(
        self,
        op: Op,
        params: Sequence[int] | None = (),
        inputs: Sequence[int] = (),
        outputs: Sequence[int] = (),
    ) -> None:
        """Add an operation. The parameters must have their data; their order does not matter."""
        self._require_open("add an operation")
        position = len(self._operations)
        with errors_from(f"operation {position}"):
            op = read_member(Op, op, "op")
            check_nodes(position + 1)
        source = f"operation {position} ({op.name})"
        with errors_from(source):
            params = self._indices(() if params is None else params, "params")
            inputs, outputs = self._sides(inputs, outputs)
            declaration = find_builder(op)
            declaration.label_inputs(len(inputs))
            declaration.check_output_count(len(outputs))
            if declaration.are_swapped([self._tensors[index].dtype for index in inputs]):
                inputs = inputs[::-1]
            given = self._parameters(op, params)
            keywords = declaration.read_parameters(given)
            for keyword, mark in declaration.from_outputs.items():
                if mark is FromOutputs.COUNT:
                    if (count := keywords.get(keyword)) and count != len(outputs):
                        found = f"parameter {keyword} is {count}"
                        raise Error(f"{found}; it must be 0 or {len(outputs)}, the outputs' count")
                    keywords[keyword] = len(outputs)
            for index in outputs:
                if index in self._writers:
                    writer = self._operations[self._writers[index]].source
                    raise Error(f"tensor {index} is written by {writer}; add a new output tensor")
        x, y = (self._tensors[side[0]].shape for side in (inputs, outputs))
        keywords |= declaration.guess_parameters(source, given, x, y, stacklevel=2)
        self._operations.append(Operation(source, declaration, inputs, keywords, outputs))
        self._writers |= dict.fromkeys(outputs, position)
        self._in_use |= {*params, *inputs, *outputs}

    def specify_inputs_and_outputs(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Say, once, which tensors the compiled model takes and gives, in order."""
        self._require_open("specify its inputs and outputs")
        if self._inputs:
            message = "the model's inputs and outputs are already specified; that is done once"
            raise Error(message, ReturnCode.OPERATION_FORBIDDEN)
        with errors_from("the model's inputs and outputs"):
            inputs, outputs = self._sides(inputs, outputs)
            if (index := _repeated(inputs)) is not None:
                raise Error(f"inputs lists tensor {index} twice; list it once")
            for side in inputs, outputs:
                if name := _repeated(filter(None, (self._tensors[i].name for i in side))):
                    raise Error(f"two of them are named {name!r}; give each a name of its own")
        self._inputs, self._outputs = inputs, outputs
        self._in_use |= {*inputs, *outputs}

    def finish(self) -> None:
        """Check the whole model, and freeze it."""
        self._require_open("finish it again")
        for present, missing, remedy in (
            (self._tensors, "tensors", "add_tensor"),
            (self._operations, "operations", "add_operation"),
            (self._inputs, "inputs and outputs", "specify_inputs_and_outputs"),
        ):
            if not present:
                message = f"the model has no {missing}; call {remedy} before finish"
                raise Error(message, ReturnCode.OPERATION_FORBIDDEN)
        self._check_origins()
        recipe = self._write_recipe()
        recipe.graph()
        self._recipe = recipe

    def available_operations(self, device: Device | int = 0) -> list[bool]:
        """Say of each operation of a finished model, as they were added, if the device runs it."""
        if not self.finished:
            message = "the model is not finished; call finish before available_operations"
            raise Error(message, ReturnCode.OPERATION_FORBIDDEN)
        find_device(device)
        return [True] * len(self._operations)  # the CPU runs whatever `finish` accepts

    def graph(self, shapes: Shapes | None = None) -> Graph:
        """Return a finished model. `shapes` fixes or renames the inputs' dynamic extents."""
        if self._recipe is None:
            raise Error("the model is not finished; call finish first")
        return self._recipe.graph(shapes)

    def _require_open(self, action: str) -> None:
        if self.finished:
            message = f"the model is finished, so it is too late to {action}"
            raise Error(message, ReturnCode.OPERATION_FORBIDDEN)

    def _tensor(self, index: int) -> _Tensor:
        if not is_integer(index) or not 0 <= index < len(self._tensors):
            count = len(self._tensors)
            raise Error(f"there is no tensor {index!r}; the model has {count}, numbered from 0")
        return self._tensors[index]

    def _indices(self, indices: Any, role: str) -> tuple[int, ...]:
        try:
            listed = list(indices)
        except TypeError:
            raise Error(f"{role} is {indices!r}; it must be a list of tensor indices") from None
        for index in listed:
            self._tensor(index)
        return tuple(map(int, listed))

    def _sides(self, inputs: Any, outputs: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        inputs, outputs = self._indices(inputs, "inputs"), self._indices(outputs, "outputs")
        for role, side in ("inputs", inputs), ("outputs", outputs):
            if not 1 <= len(side) <= _MAX_OPERANDS:
                raise Error(f"got {len(side)} {role}; there must be 1 to {_MAX_OPERANDS}")
            for index in side:
                if (kind := self._tensors[index].kind) != TensorType.TENSOR:
                    raise Error(f"tensor {index} is {kind.name}; {role} must be of kind TENSOR")
        if both := set(inputs) & set(outputs):
            raise Error(f"tensor {min(both)} is an input and an output; it must be on one side")
        if (index := _repeated(outputs)) is not None:
            raise Error(f"outputs lists tensor {index} twice; list it once")
        return inputs, outputs

    def _parameters(self, op: Op, params: Sequence[int]) -> dict[str, NDArray[Any]]:
        declaration, keywords = BUILDERS[op], parameter_keywords(op)
        given: dict[str, NDArray[Any]] = {}
        for index in params:
            tensor = self._tensors[index]
            if tensor.kind not in keywords:
                raise declaration.unknown_parameter(f"{tensor.kind.name} (tensor {index})")
            keyword = declaration.keyword_meant(keywords[tensor.kind], tensor.dtype)
            role, dtype = (
                f"parameter {keyword} (tensor {index})",
                declaration.parameters[keyword].dtype,
            )
            if keyword in given:
                raise Error(f"{role} is given twice; give it once")
            if tensor.dtype != dtype:
                raise Error(f"{role} is {tensor.dtype}; it must be {dtype}")
            if tensor.data is None:
                raise Error(f"{role} has no data; set it before adding the operation")
            given[keyword] = tensor.data
        return given

    def _check_origins(self) -> None:
        """See that each tensor that is read gets its value in exactly one way."""
        readers = dict.fromkeys(self._outputs, "an output of the model")
        readers |= {i: f"read by {each.source}" for each in self._operations for i in each.inputs}
        for index, tensor in enumerate(self._tensors):
            origins = ["is an input of the model"] * (index in self._inputs)
            origins += ["has data"] * (tensor.data is not None)
            if index in self._writers:
                origins.append(f"is written by {self._operations[self._writers[index]].source}")
            if len(origins) > 1:
                raise Error(f"tensor {index} {' and '.join(origins)}; it must have one origin")
            if not origins and index in readers:
                raise Error(
                    f"tensor {index} is {readers[index]} but has no value; "
                    "give it data, write it with an operation, or make it an input of the model"
                )
            if tensor.ranges and index not in self._inputs:
                raise Error(f"tensor {index} has ranges; only an input of the model can have them")

    def _write_recipe(self) -> Recipe:
        tensors = []
        for index, tensor in enumerate(self._tensors):
            with errors_from(f"tensor {index}"):
                tensors.append(tensor.settled())
        taken = {tensor.name for tensor in tensors if tensor.name}
        names = {
            index: tensors[index].name or unique_name(f"tensor_{index}", taken)
            for index in (*self._inputs, *self._outputs)
        }
        recipe = Recipe(outputs={names[index]: index for index in self._outputs})
        symbols: set[str] = set()
        for index in self._inputs:
            tensor = tensors[index]
            shape = tensor.extents(names[index], symbols)
            recipe.inputs[names[index]] = ModelInput(index, tensor.dtype, shape, tensor.quant)
            recipe.ranges |= {str(shape[axis]): ends for axis, ends in tensor.ranges.items()}
        for index, tensor in enumerate(tensors):
            if tensor.data is not None:
                recipe.constants[index] = Constant(tensor.dtype, tensor.data, tensor.quant)
        for operation in self._in_order():
            outputs = (tensors[index] for index in operation.outputs)
            expected = tuple(Expected(t.dtype, t.shape, t.quant) for t in outputs)
            recipe.operations.append(replace(operation, expected=expected))
        return recipe

    def _in_order(self) -> list[Operation]:
        """Return the operations as they were added, but each after those that it reads."""
        waiting = [
            {self._writers[index] for index in operation.inputs if index in self._writers}
            for operation in self._operations
        ]
        readers = defaultdict(list)
        for position, writers in enumerate(waiting):
            for writer in writers:
                readers[writer].append(position)
        ready = [position for position, writers in enumerate(waiting) if not writers]
        order = []
        while ready:
            position = heapq.heappop(ready)
            order.append(self._operations[position])
            for reader in readers[position]:
                waiting[reader].remove(position)
                if not waiting[reader]:
                    heapq.heappush(ready, reader)
        if len(order) < len(waiting):
            _, cycle = depth_first(range(len(waiting)), lambda position: sorted(waiting[position]))
            sources = [self._operations[position].source for position in cycle]
            raise Error(
                f"{sources[0]} waits on a cycle: {cycle_text(sources)}; "
                "no operation may depend on its own output"
            )
        return order


def _repeated(items: Iterable[Any]) -> Any:
    """Return the first item that comes a second time, or None."""
    seen = set()
    for item in items:
        if item in seen:
            return item
        seen.add(item)
    return None
