"""How a builder is written: one method, whose signature declares the operator.

    class Arithmetic(Family):
        @builds(Op.POW)
        def pow(self, x: Numbers, exponent: Numbers, *, scale: Float = 1.0) -> Tensor:
            '''Return `(scale * x) ** exponent`.'''
            return power(affine(tensor(x), scale, 0), tensor(exponent))

Positional arguments are operands (see `operands`), and keyword-only ones are parameters (see
`parameters`). Every check of counts, dtypes, sizes and ranges comes from there, and is made before
the body runs. The body checks shapes and calls core operators. It runs again whenever the input
shapes are overridden, so it has no effects and does not use `self`.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_origin, get_type_hints

from ....ir.graph import NUMPY_DTYPES, Tensor
from ....ir.operator import known_value, require_dtype
from ....ir.symbolic import Shape
from ....runtime.errors import Error
from .operands import Input
from .parameters import FromOutputs, Parameter
from .quantization import QuantRule
from .values import Value

Marker = TypeVar("Marker")

# Given a result and the keywords, returns its elements with another dtype or rank.
Variant: TypeAlias = Callable[[Tensor, Mapping[str, Any]], Tensor]


@dataclass(frozen=True)
class Declaration:
    """An operator: its builder, and all that the builder's signature says."""

    name: str
    build: Callable[..., Tensor | Sequence[Tensor]]
    inputs: Mapping[str, Input]
    parameters: Mapping[str, Parameter]
    from_outputs: Mapping[str, FromOutputs]
    defaults: Mapping[str, Any]  # of the inputs and keywords that are not required
    outputs: tuple[str, ...]  # a lone name that ends in "..." stands for one output or more
    quantized: QuantRule
    variant: Variant | None = None  # another form in which a `Model` may declare a result
    either_order: bool = False  # a `Model` may swap the two operands, if their dtypes show it

    @property
    def variadic_output(self) -> bool:
        return self.outputs[0].endswith("...")

    def label_inputs(self, count: int) -> list[tuple[str, Input]]:
        """Check the number of operands, and return each one's name and declaration."""
        names = list(self.inputs)
        first = self.inputs[names[0]]
        if first.at_least is not None:
            if count < first.at_least:
                raise Error(f"got {_count(count, 'input')}; it takes at least {first.at_least}")
            return [(f"{names[0]}[{i}]", first) for i in range(count)]
        least = sum(name not in self.defaults for name in names)
        if not least <= count <= len(names):
            wanted = f"{least} to {len(names)}" if least < len(names) else least
            raise Error(f"got {_count(count, 'input')}; it takes {wanted}: {', '.join(names)}")
        return list(self.inputs.items())[:count]

    def check_output_count(self, count: int) -> None:
        if not self.variadic_output and count != len(self.outputs):
            wanted = f"{len(self.outputs)}: {', '.join(self.outputs)}"
            raise Error(f"got {_count(count, 'output')}; it has {wanted}")

    def are_swapped(self, dtypes: Sequence[str]) -> bool:
        """Say whether operands of these dtypes fit only in the opposite order."""

        def fit(order: Sequence[str]) -> bool:
            pairs = zip(order, self.inputs.values(), strict=True)
            return all(dtype in declared.dtypes for dtype, declared in pairs)

        return self.either_order and not fit(dtypes) and fit(dtypes[::-1])

    def keyword_meant(self, keyword: str, dtype: str) -> str:
        """Return the parameter that a tensor of `dtype` stands for, if its kind is `keyword`'s."""
        meant = (k for k, p in self.parameters.items() if (p.also_as, p.dtype) == (keyword, dtype))
        return next(meant, keyword)

    def unknown_parameter(self, name: str) -> Error:
        known = ", ".join(self.parameters) or "none"
        return Error(f"{name} is not one of its parameters; it takes {known}")

    def read_parameters(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Check the parameters that were given, and return the values of all."""
        values = {}
        # What is invalid comes before what is not supported, since NNRt has a code only for that.
        in_turn = sorted(self.parameters.items(), key=lambda item: item[1].supported is not None)
        for keyword, parameter in in_turn:
            if keyword not in given and keyword not in self.defaults:
                raise Error(f"parameter {keyword} is missing; it has no default")
            if keyword in given and parameter.excludes in given:
                raise Error(
                    f"parameters {keyword} and {parameter.excludes} are both given; give one"
                )
            value = given[keyword] if keyword in given else self.defaults[keyword]
            values[keyword] = None if value is None else parameter.read(keyword, value)
        return values

    def guess_parameters(
        self, source: str, given: Container[str], x: Shape, y: Shape | None, stacklevel: int
    ) -> dict[str, int]:
        """Return the values that depend on shapes. `stacklevel` is the caller's, for a warning."""
        values = {}
        for keyword, parameter in self.parameters.items():
            if parameter.guess and keyword not in given:
                guess = parameter.guess(x, y)
                if guess.doubt:
                    warnings.warn(f"{source}: {guess.doubt}", stacklevel=stacklevel + 1)
                values[keyword] = guess.value
        return values

    def run(self, operands: Sequence[Value], keywords: Mapping[str, Any]) -> Sequence[Tensor]:
        """Check the operands, and call the builder."""
        labels = self.label_inputs(len(operands))
        shared: dict[str, str] = {}
        for (name, declared), operand in zip(labels, operands, strict=True):
            allowed = [dtype for dtype in declared.dtypes if dtype in NUMPY_DTYPES]
            require_dtype(operand.tensor, allowed, f"input {name}")
            if declared.const and known_value(operand.tensor) is None:
                raise Error(f"input {name} is not known until the run; it must be a constant")
            if declared.shared:
                shared.setdefault(operand.dtype, f"input {name} is {operand.dtype}")
        if len(shared) > 1:
            raise Error(f"{' and '.join(shared.values())}; cast them to one dtype")
        arguments = [operands] if labels[0][1].at_least is not None else operands
        results = self.build(None, *arguments, **keywords)
        return [results] if isinstance(results, Tensor) else results


def declare(
    name: str, method: Callable[..., Any], outputs: tuple[str, ...], quantized: QuantRule
) -> Declaration:
    """Read an operator's declaration from its builder's signature."""
    hints = get_type_hints(method, include_extras=True)
    _, *arguments = inspect.signature(method).parameters.values()

    def marked(kind: type[Marker]) -> dict[str, Marker]:
        found = ((a.name, marker) for a in arguments for marker in _markers(hints[a.name]))
        return {key: marker for key, marker in found if isinstance(marker, kind)}

    inputs, parameters, from_outputs = marked(Input), marked(Parameter), marked(FromOutputs)
    for argument in arguments:
        place = parameters | from_outputs if argument.kind is argument.KEYWORD_ONLY else inputs
        if argument.name not in place:
            raise TypeError(f"{name}: {argument.name} is not declared as an operand or a keyword")
    if len(inputs) > 1 and any(declared.at_least is not None for declared in inputs.values()):
        raise TypeError(f"{name}: a sequence of operands must be the only operand")
    defaults = {a.name: a.default for a in arguments if a.default is not a.empty}
    return Declaration(name, method, inputs, parameters, from_outputs, defaults, outputs, quantized)


def _markers(hint: Any) -> list[Any]:
    """Return the metadata of `Annotated[T, ...]` or of `Annotated[T, ...] | None`."""
    if get_origin(hint) is Annotated:
        return list(hint.__metadata__)
    return [marker for part in get_args(hint) for marker in _markers(part)]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
