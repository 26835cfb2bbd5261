"""Hands finished kernels to TVM's generators of CUDA C and OpenCL C."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import tvm

from ...targets.gpu import Gpu

_DEVICE_KERNEL = 2  # TVM's calling convention
_FIRST_WORDS = {"cuda": 'extern "C" __global__', "opencl": "__kernel"}


@cache
def preamble(gpu: Gpu) -> str:
    """Return what a translation unit needs once. TVM's own would need the toolkit's headers."""
    return Path(__file__).with_name(f"{gpu.api}_preamble.h").read_text()


def generate(functions: Mapping[str, Any], threads: Mapping[str, int], gpu: Gpu) -> str:
    """Return the source of these TIR functions, each a kernel named by its key, as in `threads`."""
    architecture = {"arch": gpu.architectures[0]} if gpu.architectures else {}
    target = tvm.target.Target({"kind": gpu.api, **architecture})
    attributes = {"target": target, "calling_conv": _DEVICE_KERNEL, "tirx.noalias": True}
    texts = []
    for name, function in functions.items():
        module = tvm.IRModule({name: function.with_attr({**attributes, "global_symbol": name})})
        text = tvm.get_global_func(f"target.build.{gpu.api}")(module, target).inspect_source()
        if gpu.api == "opencl":  # so that its compiler leaves registers for a whole work-group
            texts.append(f"__attribute__((reqd_work_group_size({threads[name]}, 1, 1))) ")
        texts.append(text[text.rindex(_FIRST_WORDS[gpu.api]) :])
    return "".join(texts)
