"""What the user chooses about a compile. `nnkiln.compile` says what each option means."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..ir.problems import ScheduleOptions
from ..runtime.description import Description
from ..runtime.errors import Error, ReturnCode
from ..runtime.feeds import Feeds, Shapes
from ..runtime.loader import check_threads
from ..targets.catalog import resolve
from ..targets.cpu import Cpu
from ..targets.custom import customize_target, with_bfloat16
from ..targets.gpu import Gpu, Target, host_of
from ..toolchain.cc import find_driver

# `cc` is a path of one machine, and `records` and `threads` only say where tuning records are.
_RECORDED = (
    *("target", "mcpu", "mattr", "shapes", "output_names", "winograd", "precision"),
    *("signature", "weights", "state", "state_dtype", "typical_shapes", "smallest"),
    "work_group",
)


# By precision, what it needs and what has that.
_NEEDED = {
    "float16": ("tensor cores or Arm's float16 arithmetic", "'cuda' or 'aarch64-dotprod'"),
    "bfloat16": ("avx512bf16 or Arm's bf16", "a target that has it, as with mattr='+bf16'"),
    **dict.fromkeys(("int8", "mixed"), ("a CPU's integer kernels", "a CPU")),
}


def _is_state(given: object) -> bool:
    if isinstance(given, Mapping):
        return all(isinstance(name, str) for pair in given.items() for name in pair)
    return given is None or (isinstance(given, str) and given == "auto")


def split_target(text: str) -> dict[str, Any]:
    """Return the options for a target as a description names it: "aarch64 cortex-a76 +dotprod"."""
    name, *changes = text.split() or [text]
    options: dict[str, Any] = {"target": name}
    for word in changes:
        if word[0] in "+-":
            options.setdefault("mattr", []).append(word)
        else:
            options.setdefault("mcpu", word)
    return options


@dataclass(frozen=True)
class CompileOptions:
    target: str = "host"
    mcpu: str | None = None
    mattr: str | Sequence[str] | None = None
    cc: str | None = None
    shapes: Shapes | None = None
    output_names: Sequence[str] | None = None
    winograd: bool = True
    precision: str = "float32"
    records: str | os.PathLike[str] | None = None
    threads: int | None = None
    signature: str | None = None
    weights: str | None = None
    state: Mapping[str, str] | str | None = None
    state_dtype: str | None = None
    calibration: Feeds | None = None
    typical_shapes: Shapes | None = None
    smallest: bool = False
    cmake: bool = False
    work_group: int | None = None
    keeps_variables: bool = True  # if not, a TFLite model's variables are not made states
    tries_both_ranks: bool = True  # if not, a Squeeze without axes keeps every dynamic extent

    def __post_init__(self) -> None:
        if self.shapes is not None and not isinstance(self.shapes, Mapping):
            example = '{"ids": (1, "seq")}'
            raise Error(f"shapes is {self.shapes!r}; give them by input, such as {example}")
        if self.typical_shapes is not None and not isinstance(self.typical_shapes, Mapping):
            found = f"typical_shapes is {self.typical_shapes!r}"
            raise Error(f'{found}; give them by input, such as {{"ids": (1, 24)}}')
        if isinstance(names := self.output_names, str):
            raise Error(f"output_names is {names!r}; give a list, such as [{names!r}]")
        if not isinstance(self.signature, str | None):
            raise Error(f"signature is {self.signature!r}; give the name of one, or None")
        if self.precision not in ("float32", "float16", "bfloat16", "int8", "mixed"):
            allowed = "'float32', 'float16', 'bfloat16', 'int8' or 'mixed'"
            raise Error(f"precision is {self.precision!r}; give {allowed}")
        if self.calibration is not None and self.precision != "int8":
            found = f"calibration is given, but the precision is {self.precision!r}"
            raise Error(f"{found}; give precision='int8', or leave the calibration out")
        if self.weights not in (None, "int4", "int8", "float16", "bfloat16"):
            allowed = "'int4', 'int8', 'float16', 'bfloat16' or None"
            raise Error(f"weights is {self.weights!r}; give {allowed}")
        if not _is_state(self.state):
            example = '{"past": "present"}'
            raise Error(
                f"state is {self.state!r}; give 'auto', or by input the output that it becomes, "
                f"such as {example}"
            )
        if self.state_dtype not in (None, "float32", "float16"):
            raise Error(f"state_dtype is {self.state_dtype!r}; give 'float16', 'float32' or None")
        if self.work_group not in (None, 32, 64, 128, 256):
            raise Error(f"work_group is {self.work_group!r}; give 32, 64, 128, 256 or None")
        check_threads(self.threads)

    @classmethod
    def of_library(cls, description: Description) -> CompileOptions:
        """Return what a library was compiled with. Older ones name only their target."""
        recorded = description.document.get("options", split_target(description.target))
        return cls(**{key: recorded[key] for key in _RECORDED if key in recorded})

    def recorded(self) -> dict[str, Any]:
        """Return, in JSON's types, what goes into a library's description."""
        names = None if self.output_names is None else list(self.output_names)
        plain: dict[str, Any] = {
            "shapes": _plain(self.shapes),
            "typical_shapes": _plain(self.typical_shapes) or None,
            "smallest": bool(self.smallest),
            "work_group": self.work_group and int(self.work_group),
            "output_names": names,
            "winograd": bool(self.winograd),
        }
        if isinstance(self.state, Mapping):
            plain["state"] = dict(self.state)
        return {key: getattr(self, key) for key in _RECORDED} | plain

    @property
    def may_add_weights(self) -> bool:
        """Say whether speed is worth more float32 weights, which no option would narrow."""
        return self.precision == "float32" and self.weights is None and not self.smallest

    @property
    def for_schedules(self) -> ScheduleOptions:
        return ScheduleOptions(bool(self.winograd), self.precision, bool(self.smallest))

    def find_target(self) -> Target:
        named = resolve(self.target)
        driver = find_driver(self.cc, host_of(named))
        target = customize_target(named, self.mcpu, self.mattr, driver)
        if self.work_group:
            if isinstance(target, Cpu) or target.api != "opencl":
                raise Error(f"work_group is for OpenCL, but the target is {target.name!r}; omit it")
            target = replace(target, block_threads=int(self.work_group))
        if isinstance(target, Cpu) and self.precision in ("bfloat16", "mixed"):
            target = with_bfloat16(target, self.mcpu, self.mattr)
        if not _computes_in(target, self.precision):
            needed, example = _NEEDED[self.precision]
            raise Error(
                f"precision {self.precision!r} needs {needed}, which the target {target.name!r} "
                f"lacks; choose {example}, or leave the precision 'float32'",
                ReturnCode.UNSUPPORTED,
            )
        return target


def _computes_in(target: Target, precision: str) -> bool:
    if isinstance(target, Gpu):
        return precision == "float32" or (precision == "float16" and target.has_tensor_cores)
    return precision not in ("float16", "bfloat16") or precision in target.half_types


def _plain(shapes: Shapes | None) -> dict[str, list[int | str | None]]:
    return {
        name: [n if n is None or isinstance(n, str) else int(n) for n in shape]
        for name, shape in (shapes or {}).items()
    }
