"""Builds a model one operator at a time, by name, with shapes inferred."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from ....ir.builder import GraphBuilder, errors_from
from ....ir.graph import FLOATS, Graph, Tensor
from ....ir.limits import check_nodes
from ....ir.symbolic import Extent, symbol, symbols
from ....runtime.errors import Error, ReturnCode
from ..common.custom import CustomOperator
from ..common.input_shapes import Shapes
from .applications import declare_application
from .arrays import DType, dtype_name, is_integer, natural_dtype, to_array
from .declaration import Declaration
from .descriptions import read_name, read_range, read_shape
from .families import Operators
from .operands import Input, Operand
from .parameters import FromOutputs
from .recipe import Constant, ModelInput, Operation, Recipe, unique_name
from .values import QuantParam, Value, check_scales, effective_quant


class Builder(Operators):
    """A model under construction, with a method for each NNRt operator.

        b = nnkiln.Builder()
        x = b.input("x", "float32", ("batch", 4))
        b.output(b.stack([x, b.pow(x, 2.0)], axis=1), name="y")
        nnkiln.compile(b, "model.so")

    An operand may be a number, a list or an array, which becomes a constant with the dtype of the
    operator's other data. A call that fails leaves the model as it was.
    """

    def __init__(self) -> None:
        self._recipe = Recipe()
        self._numbers: dict[Value, int] = {}
        self._unnamed_extents: set[str] = set()
        self._extents: set[str] = set()  # named or not
        # This one only infers shapes. `graph` replays the recipe in another.
        self._graph_builder = GraphBuilder(variables=self._recipe.variables)

    def input(
        self,
        name: str,
        dtype: DType,
        shape: Sequence[int | str],
        *,
        ranges: Mapping[str, tuple[int, int]] | None = None,
        quant: QuantParam | None = None,
    ) -> Value:
        """Add an input.

        A string in `shape` names a dynamic extent, which is the same wherever the name is used;
        -1 is one that is tied to no other. `ranges` gives, by name, the least and the greatest
        value that the library accepts.
        """
        with errors_from(f'input "{name}"'):
            if read_name(name) in self._recipe.inputs:
                raise Error("there is already an input of this name; choose another")
            dtype = dtype_name(dtype)
            given = read_shape(shape, dtype, named=True)
            names = {extent for extent in given if isinstance(extent, str)}
            if clashes := names & self._unnamed_extents:
                raise Error(f"{min(clashes)!r} is the name of an earlier -1; choose another")
            limits = {
                key: self._read_range(key, ends, names) for key, ends in (ranges or {}).items()
            }
            own = set(names)
            labels = [
                unique_name(f"{name}_{axis}", own, self._extents) if extent == -1 else extent
                for axis, extent in enumerate(given)
            ]
            extents = tuple(symbol(n) if isinstance(n, str) else n for n in labels)
            quant = effective_quant(quant, dtype, extents)
        self._extents |= own
        self._graph_builder.symbol_names |= own
        self._unnamed_extents |= own - names
        self._recipe.ranges |= limits
        value = Value(Tensor(dtype, extents), quant)
        self._recipe.inputs[name] = ModelInput(self._add(value), dtype, extents, quant)
        return value

    def constant(
        self,
        data: ArrayLike | Extent | Sequence[Extent],
        dtype: DType | None = None,
        *,
        quant: QuantParam | None = None,
    ) -> Value:
        """Add a copy of `data`. An array keeps its dtype; Python's numbers are int32 or float32."""
        role = "the constant"
        name = natural_dtype(data, role) if dtype is None else dtype_name(dtype)
        given = self._read_constant(data, name, role, quant)
        with self._graph_builder.active():
            value = given.value({})
        self._recipe.constants[self._add(value)] = given
        return value

    def apply(self, operator: CustomOperator, /, *operands: Operand, **attributes: Any) -> Any:
        """Add an operator from `nnkiln.operator`. Return its `Value`, or a tuple of several."""
        if not isinstance(operator, CustomOperator):
            raise Error(f"the operator is {operator!r}; decorate a function with @nnkiln.operator")
        results = self._call(declare_application(operator, attributes), [operands], {})
        return results[0] if len(results) == 1 else tuple(results)

    def output(self, value: Value, name: str | None = None) -> None:
        """Make a value the model's next output, which is `output_0` and so on without a name."""
        outputs = self._recipe.outputs
        if name is None:
            name = unique_name(f"output_{len(outputs)}", set(), outputs)
        with errors_from(f'output "{name}"'):
            if read_name(name) in outputs:
                raise Error("there is already an output of this name; choose another")
            outputs[name] = self._number(value, "the value")

    def graph(self, shapes: Shapes | None = None) -> Graph:
        """Return the model as it is now. `shapes` fixes or renames the inputs' dynamic extents."""
        if not self._recipe.outputs:
            message = "the model has no outputs; name one with Builder.output"
            raise Error(message, ReturnCode.OPERATION_FORBIDDEN)
        return self._recipe.graph(shapes)

    def _call(
        self, declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Value]:
        source = f"operation {len(self._recipe.operations)} ({declaration.name})"
        with errors_from(source):
            check_nodes(len(self._recipe.operations) + 1)
            given = _gather_operands(declaration, args, kwargs)
            keywords = _read_keywords(declaration, kwargs)
            labels = declaration.label_inputs(len(given))
            constants = self._read_literals(given, labels)
        first = constants[0].data.shape if 0 in constants else given[0].shape
        stated = [keyword for keyword, value in kwargs.items() if value is not None]
        keywords |= declaration.guess_parameters(source, stated, first, None, stacklevel=3)
        operation = Operation(source, declaration, (), keywords)
        with self._graph_builder.active():
            literals = {i: literal.value({}) for i, literal in constants.items()}
            operands = [literals.get(i, operand) for i, operand in enumerate(given)]
            results = operation.apply(operands)
        for i, literal in constants.items():
            self._recipe.constants[self._add(operands[i])] = literal
        inputs = tuple(self._numbers[operand] for operand in operands)
        outputs = tuple(map(self._add, results))
        self._recipe.operations.append(replace(operation, inputs=inputs, outputs=outputs))
        return results

    def _read_literals(
        self, given: Sequence[Any], labels: Sequence[tuple[str, Input]]
    ) -> dict[int, Constant]:
        """Return, by position, the constants for the operands that are not values."""
        peers, natural = [], {}
        for i, (operand, (name, declared)) in enumerate(zip(given, labels, strict=True)):
            if not isinstance(operand, Value):
                natural[i] = natural_dtype(operand, f"input {name}")
                continue
            self._number(operand, f"input {name}")
            if declared.shared:
                # Beside a quantised tensor, a number means a real number and not a stored one.
                peers.append("float32" if operand.quant else operand.dtype)
        shared = [dtype for i, dtype in natural.items() if labels[i][1].shared]
        peers += [dtype for dtype in shared if dtype in FLOATS] + shared
        constants = {}
        for i, own in natural.items():
            name, declared = labels[i]
            choices = [peers[0]] if declared.shared else [own]
            if own in FLOATS and not declared.shared:
                choices = [peer for peer in peers[:1] if peer in FLOATS] + choices
            choices += ["int64", "float32", *declared.dtypes]
            dtype = next(choice for choice in choices if choice in declared.dtypes)
            constants[i] = self._read_constant(given[i], dtype, f"input {name}")
        return constants

    def _read_constant(
        self, data: Any, dtype: str, role: str, quant: QuantParam | None = None
    ) -> Constant:
        array = to_array(data, dtype, role)
        quant = effective_quant(quant, dtype, array.shape)
        held = symbols(*array.ravel()) if array.dtype == object else ()
        if foreign := {found.name for found in held} - self._extents:
            raise Error(f"{role} holds {min(foreign)}; use only extents of this Builder's inputs")
        return Constant(dtype, array, quant)

    def _read_range(self, extent: str, ends: Any, names: set[str]) -> tuple[int, int]:
        if extent not in names:
            raise Error(f"there is a range for {extent!r}; the shape must name that extent")
        limits = read_range(ends, extent)
        earlier = self._recipe.ranges.get(extent, limits)
        if earlier != limits:
            raise Error(
                f"the range of {extent} is {limits} here and {earlier} before; give it once"
            )
        return limits

    def _add(self, value: Value) -> int:
        return self._numbers.setdefault(value, len(self._numbers))

    def _number(self, value: object, role: str) -> int:
        if not isinstance(value, Value) or value not in self._numbers:
            raise Error(
                f"{role} is {value!r}, which this Builder did not make; use one that it did"
            )
        return self._numbers[value]


def _gather_operands(
    declaration: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Return the operands in order, whether they were given by position or by name."""
    names = list(declaration.inputs)
    variadic = declaration.inputs[names[0]].at_least is not None
    if len(args) > len(names):
        wanted = f"one list, {names[0]}" if variadic else ", ".join(names)
        raise Error(f"got {len(args)} positional arguments; it takes {wanted}, and then keywords")
    if repeated := [name for name in names[: len(args)] if name in kwargs]:
        raise Error(f"input {repeated[0]} is given by position and by name; give it once")
    given = [*args, *(kwargs.get(name) for name in names[len(args) :])]
    while given and given[-1] is None:
        given.pop()
    if not variadic or not given:
        return given
    if not isinstance(given[0], Sequence):
        raise Error(f"input {names[0]} is one {type(given[0]).__name__}; it must be a list")
    return list(given[0])


def _read_keywords(declaration: Declaration, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    known = {*declaration.inputs, *declaration.parameters, *declaration.from_outputs}
    if unknown := [keyword for keyword in kwargs if keyword not in known]:
        raise declaration.unknown_parameter(unknown[0])
    keywords = declaration.read_parameters({k: v for k, v in kwargs.items() if v is not None})
    for keyword, mark in declaration.from_outputs.items():
        if keyword in declaration.parameters:
            continue
        value = keywords[keyword] = kwargs.get(keyword)
        if value is None:
            continue
        if mark is FromOutputs.QUANT:
            if not isinstance(value, QuantParam):
                raise Error(f"{keyword} is {value!r}; it must be an nnrt.QuantParam")
            check_scales(value)
        elif not (is_integer(value) and value > 0):
            raise Error(f"{keyword} is {value!r}; it must be a positive int")
    return keywords
