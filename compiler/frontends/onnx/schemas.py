"""Holding a node to its operator's schema, so that converters see only well-formed ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto, defs

from ....ir.graph import DTYPES, Tensor
from ....runtime.errors import Error
from ..common.custom import STANDARD_DOMAINS
from ..common.external import Folder
from .four_bits import refuse_four_bits
from .reading import read_tensor

_ONNX_NAMES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class Input:
    name: str
    optional: bool
    dtypes: tuple[str, ...]
    variable: str | None  # inputs with the same type variable share a dtype


@dataclass(frozen=True)
class Schema:
    opset: int | None  # None if the schema is not ONNX's own
    inputs: tuple[Input, ...]
    most_inputs: int
    fewest_inputs: int
    most_outputs: int
    attributes: Mapping[str, int]
    required: tuple[str, ...]

    @property
    def _version(self) -> str:
        return "" if self.opset is None else f"in opset {self.opset} "

    def check_operands(self, node: onnx.NodeProto, operands: Sequence[Tensor | None]) -> None:
        if len(operands) > self.most_inputs:
            raise Error(f"it has {len(operands)} inputs; it takes at most {self.most_inputs}")
        if len(node.output) > self.most_outputs:
            raise Error(f"it has {len(node.output)} outputs; it gives at most {self.most_outputs}")
        first_of: dict[str, tuple[str, str]] = {}
        for position in range(max(len(operands), self.fewest_inputs)):
            formal = self.inputs[min(position, len(self.inputs) - 1)]
            operand = operands[position] if position < len(operands) else None
            if operand is None:
                if not formal.optional:
                    raise Error(f"input {position} ({formal.name}) is missing; it is required")
                continue
            found = f'input {formal.name} ("{node.input[position]}") is {operand.dtype}'
            if operand.dtype not in formal.dtypes:
                raise Error(f"{found}; {self._version}it must be {_either(formal.dtypes)}")
            if formal.variable:
                dtype, first = first_of.setdefault(formal.variable, (operand.dtype, found))
                if dtype != operand.dtype:
                    raise Error(f"{first} and {found}; cast them to one dtype")

    def read_attributes(self, node: onnx.NodeProto, folder: Folder | None) -> dict[str, Any]:
        """Return the attributes by name, with text as `str` and tensors as constants."""
        values: dict[str, Any] = {}
        for attribute in node.attribute:
            name = attribute.name
            if name not in self.attributes:
                known = ", ".join(sorted(self.attributes)) or "none"
                raise Error(f"it has the attribute {name}; {self._version}it takes {known}")
            if attribute.ref_attr_name or attribute.type != self.attributes[name]:
                found, wanted = _kind(attribute.type), _kind(self.attributes[name])
                raise Error(f"the attribute {name} is of type {found}; it must hold {wanted}")
            if attribute.type == AttributeProto.TENSOR:
                values[name] = read_tensor(attribute.t, folder, f"the attribute {name}")
                if node.op_type != "Constant":
                    refuse_four_bits(values[name], f"the attribute {name}")
            elif attribute.type == AttributeProto.STRING:
                values[name] = attribute.s.decode(errors="replace")
            else:
                values[name] = onnx.helper.get_attribute_value(attribute)
        for name in self.required:
            if name not in values:
                raise Error(f"the attribute {name} is missing; it is required")
        return values


# The operators that contrib.py declares, by name.
DECLARED: dict[str, Schema] = {}


def operator_name(node: onnx.NodeProto) -> str:
    """One from outside the standard domain goes by its domain too, as "ai.onnx.ml.Scaler"."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def definition(name: str, opset: int) -> Any:  # onnx's stubs leave out that enums are numbers
    """Return ONNX's own schema, or None. Of another domain's operator, it is the latest."""
    domain, _, op_type = name.rpartition(".")
    if domain:
        return defs.get_schema(op_type, domain) if defs.has(op_type, domain) else None
    return defs.get_schema(op_type, opset) if defs.has(op_type, opset) else None


@cache
def find_schema(name: str, opset: int) -> Schema:
    schema = definition(name, opset)
    if schema is None:
        return DECLARED[name]
    inputs = tuple(
        Input(
            formal.name,
            formal.option == defs.OpSchema.FormalParameterOption.Optional,
            tuple(d for d in DTYPES if f"tensor({_ONNX_NAMES.get(d, d)})" in formal.types),
            formal.type_str if formal.is_homogeneous else None,
        )
        for formal in schema.inputs
    )
    return Schema(
        opset,
        inputs,
        schema.max_input,
        schema.min_input,
        schema.max_output,
        {name: int(attribute.type) for name, attribute in schema.attributes.items()},
        tuple(name for name, attribute in schema.attributes.items() if attribute.required),
    )


def _kind(code: int) -> str:
    return str(AttributeProto.AttributeType.Name(code))


def _either(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"one of {', '.join(names)}"
