"""Hands finished kernels to TVM's LLVM code generator."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import tvm
from tvm import tirx

from ...targets.cpu import Cpu
from ...toolchain.forking import memory_file
from ..emit.values import Value, vector_type

# Schedules have done their own unrolling and vectorising. Higher levels only build more slowly.
_OPTIMIZATION_LEVEL = 1
# TVM adds these to every module, where optimising them takes as long as a small kernel does.
_UNOPTIMIZED_CONVERSIONS = "".join(
    f"{name},noinline\n{name},optnone\n" for name in ("__truncsfhf2", "__extendhfsf2")
)
# Strength reduction takes a fifth of LLVM's time, and unrolling a tenth. `minsize` would save more,
# but it also keeps the 64-bit divisions that are slow on older processors.
_PLAIN_LOOPS = (
    "-disable-lsr:bool=true",
    "-unroll-threshold-default:uint=0",
    "-scev-cheap-expansion-budget:uint=0",  # for a trip count, without which none is part unrolled
)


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


@contextmanager
def quicker_options(cpu: Cpu, has_hot_loops: bool) -> Iterator[list[str]]:
    """Yield options of LLVM's that spare it needless work. They hold while the block lasts."""
    options = [] if has_hot_loops else list(_PLAIN_LOOPS)
    with os.fdopen(memory_file(), "w") as file:
        if cpu.converts_float16:
            file.write(_UNOPTIMIZED_CONVERSIONS)
            file.flush()
            options.append(f"-forceattrs-csv-path:string=/proc/self/fd/{file.fileno()}")
        yield options


def generate(functions: Mapping[str, Any], cpu: Cpu, options: Sequence[str] = ()) -> Any:
    """Return the `tvm.runtime.Module` of these TIR functions, each exported under its key."""
    settings = {"opt-level": _OPTIMIZATION_LEVEL, "cl-opt": list(options)}
    target = tvm.target.Target(cpu.llvm_options() | settings)
    module = tvm.IRModule(
        {
            name: function.with_attr({"global_symbol": name, "target": target})
            for name, function in functions.items()
        }
    )
    return tvm.get_global_func("target.build.llvm")(module, target)
