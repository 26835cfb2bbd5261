"""Translating an ONNX model into a graph of core operators."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx

from ....ir.builder import GraphBuilder, current_builder, errors_from, translating
from ....ir.graph import Graph, Tensor
from ....ir.limits import MAX_OPEN_RANKS
from ....runtime.errors import Error
from ...options import CompileOptions
from ..common.custom import ONNX_OPERATORS
from ..common.dynamic_shapes import shortened
from ..common.external import Folder
from ..common.operands import RankFromInputError
from ..common.unsupported import unsupported
from .broadcasting import broadcast_operands, softmax_sources
from .class_labels import without_strings
from .custom import translate_custom
from .expansion import called_functions
from .four_bits import check_four_bits, refuse_four_bits, with_width
from .functions import Expansion, expand
from .inlining import opset_of
from .inputs import declared_ranks, output_labels, read_inputs
from .kinds import check_kinds
from .legacy import is_legacy, upgrade
from .metadata import read_metadata, read_origin
from .names import with_text_names
from .ordering import describe, needed_nodes, outer_names, reads
from .ranks import Values, Walk
from .reading import Bytes, damaged, initializers, inlined, read_model_and_data, read_tensor
from .registry import find_converter
from .schemas import find_schema, operator_name
from .subgraphs import Subgraph
from .support import require_supported, standard_opset
from .values import Value, as_tensor


def import_model(model: Path | onnx.ModelProto, options: CompileOptions) -> Graph:
    """Return a model's graph. Nodes that no output needs are not looked at."""
    label, folder = "the model", None
    data: dict[str, Bytes | None] = {}
    if not isinstance(model, onnx.ModelProto):
        label, folder = str(model), Folder(Path(model))
        model, data = read_model_and_data(Path(model))
    else:
        model = with_text_names(model)
    if not model.graph.output:
        raise damaged(f"{label} holds no ONNX graph with outputs")
    names = options.output_names
    outputs = [value.name for value in model.graph.output] if names is None else list(names)
    if not outputs:
        raise Error("the list of output names is empty; name at least one value")

    flat = inlined(model)
    # Once inlined, a name that a function lacks could pass for one of its caller's.
    for function in called_functions(model) if model.functions else ():
        with errors_from(f'function "{function.name}"'):
            needed_nodes(function.node, set(function.input), function.output)
    opset = standard_opset(flat)
    given = {*initializers(model.graph), *(value.name for value in model.graph.input)}
    nodes, classes = without_strings(needed_nodes(flat.graph.node, given, outputs), model.graph)
    require_supported(nodes, opset)
    inputs = read_inputs(model.graph, options.shapes or {})

    with GraphBuilder().active() as builder:
        builder.declare(inputs.values())
        if not options.tries_both_ranks:
            builder.open_ranks = MAX_OPEN_RANKS
        values: Values = {**inputs, **_weights(model.graph, nodes, outputs, folder, data)}
        try:
            _translate_nodes(nodes, values, outputs, opset, folder, declared_ranks(model.graph))
        except RankFromInputError as error:
            error.name_inputs(inputs)
            raise
    labels = {key: classes[name] for key, name in output_labels(outputs).items() if name in classes}
    results = {
        label: as_tensor(values[name], f'output "{name}"')
        for label, name in output_labels(outputs).items()
    }
    about = {"metadata": read_metadata(model), "origin": read_origin(model, [*inputs, *results])}
    return builder.finish(inputs, results, rounds_each_node=False, labels=labels, **about)


def _weights(
    graph: onnx.GraphProto,
    nodes: Sequence[onnx.NodeProto],
    outputs: Sequence[str],
    folder: Folder | None,
    data: dict[str, Bytes | None],
) -> dict[str, Tensor]:
    needed = _needed_names(nodes, outputs) - {name for node in nodes for name in node.output}
    return {
        name: read_tensor(stored, folder, f'initializer "{name}"', data.get(name))
        for name, stored in initializers(graph).items()
        if name in needed
    }


def _needed_names(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> set[str]:
    return {*outputs, *(name for node in nodes for name in reads(node))}


def _translate_nodes(
    nodes: Sequence[onnx.NodeProto],
    values: Values,
    outputs: Sequence[str],
    opset: int,
    folder: Folder | None,
    ranks: Mapping[str, int],
) -> None:
    """Add the nodes' results to `values`."""
    current_builder().budget.spend_nodes(len(nodes))
    needed, before_softmax = _needed_names(nodes, outputs), softmax_sources(nodes)

    def translate(node: onnx.NodeProto, known: Values) -> None:
        with translating(describe(node)):
            operands = [known[name] if name else None for name in node.input]
            check_four_bits(node, operands)
            results = _translate(node, known, opset_of(node, opset), folder, before_softmax)
            for position, name in enumerate(node.output):
                if name and position < len(results):
                    result = results[position]
                    if isinstance(result, Tensor):
                        result = with_width(shortened(result), node, operands)
                    known[name] = result
                elif name and name in needed:
                    raise unsupported(
                        f'output {position} ("{name}") is not supported; export the model so that '
                        "nothing uses it"
                    )

    Walk(nodes, outputs, translate, ranks).run(values)
    for name in outputs:
        refuse_four_bits(values[name], f'output "{name}"')


def _translate_graph(
    outer: Mapping[str, Value],
    opset: int,
    folder: Folder | None,
    graph: onnx.GraphProto,
    inputs: Mapping[str, Value],
) -> list[Value]:
    """Return the outputs of a node's graph. One that is never called may hold any operator."""
    values = {**{name: outer[name] for name in outer_names(graph)}, **inputs}
    outputs = [value.name for value in graph.output]
    nodes = needed_nodes(graph.node, {*values, *initializers(graph)}, outputs)
    require_supported(nodes, opset)
    values |= _weights(graph, nodes, outputs, folder, {})
    _translate_nodes(nodes, values, outputs, opset, folder, declared_ranks(graph))
    return [values[name] for name in outputs]


def _translate(
    node: onnx.NodeProto,
    values: Mapping[str, Value],
    opset: int,
    folder: Folder | None,
    before_softmax: Collection[str] = (),
) -> Sequence[Value]:
    given = [values[name] if name else None for name in node.input]
    if (node.domain, node.op_type) in ONNX_OPERATORS:
        tensors = [None if x is None else as_tensor(x, "an input") for x in given]
        return translate_custom(node, tensors, folder)
    name = operator_name(node)
    schema, convert = find_schema(name, opset), find_converter(name, opset)
    operands = check_kinds(node, given, schema, name)
    attributes = schema.read_attributes(node, folder)
    if operands is not None and is_legacy(node, opset):
        return _translate_function(node, upgrade(node, operands, opset), values, folder)
    for key, value in attributes.items():
        if isinstance(value, onnx.GraphProto):
            attributes[key] = Subgraph(key, value, partial(_translate_graph, values, opset, folder))
    if operands is None:
        assert convert is not None
        return convert(given, attributes, len(node.output))
    if convert:
        return convert(
            broadcast_operands(node, operands, before_softmax), attributes, len(node.output)
        )
    return _translate_function(node, expand(node, operands, name, opset), values, folder)


def _translate_function(
    node: onnx.NodeProto, body: Expansion, outer: Mapping[str, Value], folder: Folder | None
) -> Sequence[Value]:
    """The body's nodes and errors go by the name of the model's own node."""
    values = {name: outer[name] for name in reads(node) if name}
    outputs = [name for name in node.output if name]
    parts = needed_nodes(body.nodes, values, outputs)
    require_supported(parts, body.opset)
    for part in parts:
        values.update(zip(part.output, _translate(part, values, body.opset, folder), strict=False))
    # Nothing reads what stands in the place of an output that is left out.
    return [values[name or outputs[0]] for name in node.output]
