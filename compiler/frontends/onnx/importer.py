"""Translating an ONNX model into a graph of core operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from ....runtime.errors import Error
from ...checks import Check, translating
from ...graph import Graph, Tensor
from ..custom import STANDARD_DOMAINS
from ..shapes import Shapes
from .custom import translate_custom
from .inputs import read_inputs
from .operands import RankFromInputError
from .ordering import describe, needed_nodes
from .reading import damaged, inlined, read_model, read_tensor
from .registry import find_converter, unsupported
from .schemas import find_schema
from .support import require_supported, standard_opset


def import_onnx(
    model: Path | onnx.ModelProto,
    shapes: Shapes | None = None,
    output_names: Sequence[str] | None = None,
) -> Graph:
    """Return a model's graph.

    `shapes` fixes or renames the inputs' dynamic extents. `output_names` are the values to compute
    in place of the model's outputs. Nodes that no output needs are not looked at.
    """
    label, folder = "the model", None
    if not isinstance(model, onnx.ModelProto):
        label, folder, model = str(model), Path(model).parent, read_model(Path(model))
    if not model.graph.output:
        raise damaged(f"{label} holds no ONNX graph with outputs")
    if model.graph.sparse_initializer:
        name = model.graph.sparse_initializer[0].values.name
        raise unsupported(f'initializer "{name}" is sparse; store it as a dense tensor')
    outputs = [v.name for v in model.graph.output] if output_names is None else list(output_names)
    if not outputs:
        raise Error("the list of output names is empty; name at least one value")

    flat = inlined(model)
    opset = standard_opset(flat)
    weights = {stored.name: stored for stored in model.graph.initializer}
    given = {*weights, *(value.name for value in model.graph.input)}
    nodes = needed_nodes(flat.graph.node, given, outputs)
    require_supported(nodes, opset)
    inputs = read_inputs(model.graph, shapes or {})

    needed = {*outputs, *(name for node in nodes for name in node.input)}
    values = dict(inputs)
    for name, stored in weights.items():
        if name in needed:
            values[name] = read_tensor(stored, folder, f'initializer "{name}"')
    checks: list[Check] = []
    for node in nodes:
        with translating(describe(node), checks):
            try:
                results = _translate(node, values, opset, folder)
            except RankFromInputError as error:
                error.name_inputs(inputs)
                raise
            for position, name in enumerate(node.output):
                if name and position < len(results):
                    values[name] = results[position]
                elif name and name in needed:
                    raise unsupported(
                        f'output {position} ("{name}") is not supported; export the model so that '
                        "nothing uses it"
                    )
    return Graph(inputs, {name: values[name] for name in outputs}, tuple(dict.fromkeys(checks)))


def _translate(
    node: onnx.NodeProto, values: Mapping[str, Tensor], opset: int, folder: Path | None
) -> Sequence[Tensor]:
    operands = [values[name] if name else None for name in node.input]
    if node.domain not in STANDARD_DOMAINS:
        return translate_custom(node, operands, folder)
    schema, convert = find_schema(node.op_type, opset), find_converter(node.op_type, opset)
    assert convert is not None
    schema.check_operands(node, operands)
    return convert(operands, schema.read_attributes(node, folder), len(node.output))
