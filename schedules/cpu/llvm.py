"""Hands finished kernels to TVM's LLVM code generator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm

from ...targets.cpu import Cpu

# Schedules have done their own unrolling and vectorising. Higher levels only build more slowly.
_OPTIMIZATION_LEVEL = 1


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
