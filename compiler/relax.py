"""`nnkiln.to_relax`: a model as a Relax module, with a PrimFunc for each core operator."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import tvm_ffi
from tvm import ir, relax, s_tir, te, tirx

from ..ir import scalar
from ..ir.builder import GraphBuilder
from ..ir.checks import Check, Message
from ..ir.graph import Graph, Node, Tensor
from ..ir.operator import express, placeholder
from ..ir.symbolic import Extent, as_atom, symbol, symbols
from ..ir.te import Scalar, dtype_of, spelled, to_tir
from ..runtime.errors import Error, ReturnCode
from ..runtime.feeds import AnyShapes, by_input
from .driver import AnyModel, read_graph
from .ops.guards import guard
from .options import CompileOptions
from .passes.pipeline import simplify

IRModule: TypeAlias = Any  # a tvm.IRModule


def to_relax(
    model: AnyModel,
    *,
    shapes: AnyShapes | None = None,
    output_names: Sequence[str] | None = None,
    signature: str | None = None,
    checks: bool = True,
) -> IRModule:
    """Return a `tvm.IRModule` whose "main" stock TVM compiles.

    "main" takes the inputs in order, and returns the output, or a tuple if there are several.

    Args:
        model, shapes, output_names, signature: As for `nnkiln.compile`.
        checks: Whether "main" asserts what a library checks as it runs: ties and ranges of
            extents, indices and divisors. Without them it is a pure function of one dataflow
            block, and bad input may make it read outside a tensor or, in a scatter, write there.
    """
    options = CompileOptions(
        shapes=by_input(shapes),
        output_names=output_names,
        signature=signature,
        keeps_variables=False,
    )
    graph = read_graph(model, options)
    if graph.sync_points:  # perhaps only a branch between the ranks of a Squeeze
        with suppress(Error):
            graph = read_graph(model, replace(options, tries_both_ranks=False))
    if graph.sync_points and (node := graph.sync_points[0].node):
        raise Error(
            f"{node.source}: data decides an extent, a branch or a loop here, which `to_relax` "
            "cannot express; use `nnkiln.compile`, or end the model before it with output_names",
            ReturnCode.UNSUPPORTED,
        )
    with GraphBuilder.for_rewriting(graph).active():
        return _Writer(simplify(graph), checks).module()


class _Writer:
    def __init__(self, graph: Graph, checks: bool) -> None:
        self._graph, self._checks = graph, checks
        self._builder = relax.BlockBuilder()
        self._extents = {found: tirx.Var(found.name, "int64") for found in graph.symbols}
        self._values = {t: relax.Var(name, self._type(t)) for name, t in graph.inputs.items()}

    def module(self) -> IRModule:
        graph, builder = self._graph, self._builder
        checks = [*_range_checks(graph), *graph.checks] if self._checks else []
        # Nothing in a dataflow block may have an effect, so each guard starts a new one.
        blocks: list[list[Node]] = [[]]
        for node in graph.nodes:
            if node.operator.is_random:
                message = f"{node.source}: Relax has no random numbers; make them an input"
                raise Error(message, ReturnCode.UNSUPPORTED)
            if self._checks and node.operator is guard:
                blocks.append([])
            blocks[-1].append(node)
        with builder.function(
            "main", list(self._values.values()), pure=not checks and len(blocks) == 1
        ):
            for check in checks:
                relation = tirx.EQ if check.relation == "==" else tirx.LE
                holds = relation(self._extent(check.left), self._extent(check.right))
                self._assert(holds, check.message)
            for position, nodes in enumerate(blocks):
                if position:
                    self._assert_guard(nodes[0])
                self._write_block(nodes)
            results = [self._value(tensor) for tensor in graph.outputs.values()]
            builder.emit_func_output(results[0] if len(results) == 1 else relax.Tuple(results))
        return builder.finalize()

    def _write_block(self, nodes: Sequence[Node]) -> None:
        graph, builder, inside = self._graph, self._builder, set(nodes)
        with builder.dataflow():
            for node in nodes:
                call = self._call(node)
                if len(node.outputs) > 1:
                    call = builder.emit(call)
                for i, tensor in enumerate(node.outputs):
                    escapes = tensor in graph.results or not inside.issuperset(
                        graph.readers[tensor]
                    )
                    emit = builder.emit_output if escapes else builder.emit
                    value = relax.TupleGetItem(call, i) if len(node.outputs) > 1 else call
                    self._values[tensor] = emit(value)

    def _call(self, node: Node) -> Any:
        if node.operator is guard:
            return self._value(node.inputs[0])
        operands = {tensor: placeholder(tensor) for tensor in node.inputs}
        results = express(node, [operands[tensor] for tensor in node.inputs])
        # A PrimFunc learns an extent from a shape only where it stands alone.
        listed = [extent for tensor in (*node.inputs, *node.outputs) for extent in tensor.shape]
        alone = {as_atom(extent) for tensor in node.inputs for extent in tensor.shape}
        passed = sorted((symbols(*listed) | node.symbols) - alone, key=repr)
        function = te.create_prim_func(
            [
                *(operand.expression for operand in operands.values()),
                *(to_tir(symbol(found.name)) for found in passed),
                *(result.expression for result in results),
            ],
            "int64",
        )
        function = tvm_ffi.structural_map(function, (ir.Call, _with_libm_fmod))
        # The variables of `to_tir` are shared, and in a module each function must have its own.
        function = s_tir.renew_defs(function.without_attr("global_symbol"))
        arguments = [*map(self._value, operands), *(self._extents[found] for found in passed)]
        types = list(map(self._type, node.outputs))
        name = self._builder.add_func(function, node.operator.name)
        return relax.call_tir(name, arguments, types if len(types) > 1 else types[0])

    def _assert_guard(self, node: Node) -> None:
        failed, evidence = map(self._value, node.inputs[1:])
        message = (f"{node.source}: ", *node.attributes["message"])
        self._assert(relax.op.logical_not(failed), message, evidence)

    def _assert(self, holds: Any, message: Message, *evidence: Any) -> None:
        text = "".join(map(str, message)).replace("{", "{{").replace("}", "}}")
        self._builder.emit(relax.op.assert_op(holds, list(evidence), text + "{}" * len(evidence)))

    def _value(self, tensor: Tensor) -> Any:
        if tensor not in self._values:
            self._values[tensor] = relax.const(np.array(tensor.data, order="C"), tensor.dtype)
        return self._values[tensor]

    def _type(self, tensor: Tensor) -> Any:
        return relax.TensorType(list(map(self._extent, tensor.shape)), tensor.dtype)

    def _extent(self, extent: Extent) -> Scalar:
        return spelled(extent, self._extents)


def _with_libm_fmod(call: Scalar) -> Scalar:
    """Stock TVM has no lowering of `tirx.fmod` for a CPU."""
    if not isinstance(call.op, ir.Op) or call.op.name != "tirx.fmod":
        return call
    name, dtype = ("fmod", "float64") if dtype_of(call) == "float64" else ("fmodf", "float32")
    result = tirx.call_pure_extern(dtype, name, *(scalar.cast(x, dtype) for x in call.args))
    return scalar.cast(result, dtype_of(call))


def _range_checks(graph: Graph) -> list[Check]:
    checks = []
    for name, (low, high) in graph.ranges.items():
        message = (f"the extent {name} must be from {low} to {high}",)
        checks += [
            Check(low, "<=", symbol(name), message),
            Check(symbol(name), "<=", high, message),
        ]
    return checks
