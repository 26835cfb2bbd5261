"""Hands finished kernels to TVM's LLVM code generator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import tirx

from ...targets.cpu import Cpu
from ..emit.values import Value, vector_type

# Schedules have done their own unrolling and vectorising. Higher levels only build more slowly.
_OPTIMIZATION_LEVEL = 1


# TVM cannot name LLVM's bfloat type, so this function, which is inlined, casts the operands.
_WITH_BFLOAT16_OPERANDS = """
declare {floats} @{name}({floats}, {pairs}, {pairs})
define {floats} @kiln_bfloat16_pairs({floats} %acc, {floats} %a, {floats} %b) alwaysinline {{
  %left = bitcast {floats} %a to {pairs}
  %right = bitcast {floats} %b to {pairs}
  %sum = call {floats} @{name}({floats} %acc, {pairs} %left, {pairs} %right)
  ret {floats} %sum
}}
"""


def call_on_bfloat16_pairs(name: str, acc: Value, a: Value, b: Value) -> Value:
    """Call an intrinsic. Each lane of `a` and `b` is two bfloat16."""
    k, width = acc.kernel, acc.width
    types = {"floats": f"<{width} x float>", "pairs": f"<{2 * width} x bfloat>"}
    k.llvm_imports.add(_WITH_BFLOAT16_OPERANDS.format(name=name, **types))
    operands = (x.broadcast(width).expr for x in (acc, a, b))
    call = tirx.call_pure_extern(vector_type("float32", width), "kiln_bfloat16_pairs", *operands)
    return k.hold(call, "float32", width)


def generate(functions: Mapping[str, Any], cpu: Cpu) -> Any:
    """Return the `tvm.runtime.Module` of these TIR functions, each exported under its key."""
    target = tvm.target.Target({**cpu.llvm_options(), "opt-level": _OPTIMIZATION_LEVEL})
    module = tvm.IRModule(
        {
            name: function.with_attr({"global_symbol": name, "target": target})
            for name, function in functions.items()
        }
    )
    return tvm.get_global_func("target.build.llvm")(module, target)
