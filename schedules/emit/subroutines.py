"""Functions that kernels call, so that code which many of them need is built and stored once."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tvm import ir, tirx

from ...ir.symbolic import Extent, Symbol, at_most, lift
from ...ir.te import int64
from ...targets.cpu import Cpu
from .kernel import Kernel
from .memory import Memory
from .values import Value


class Subroutine(ABC):
    """A frozen dataclass, whose fields say all that its code depends on.

    It has a kernel's signature. Its arguments are a kernel's extents, and its caller lends scratch.
    """

    name: ClassVar[str]
    parameters: ClassVar[tuple[Symbol, ...]]

    @property
    def scratch_bytes(self) -> int:
        return 0

    @abstractmethod
    def emit(self, kernel: Kernel, *arguments: Extent) -> None: ...

    def symbol(self, cpu: Cpu) -> str:
        return f"{self.name}_{hashlib.sha256(f'{self} {cpu}'.encode()).hexdigest()[:12]}"

    def function(self, cpu: Cpu) -> Any:
        kernel = Kernel(cpu, self.parameters)
        self.emit(kernel, *map(lift, self.parameters))
        assert at_most(kernel.scratch_bytes, self.scratch_bytes) and not kernel.subroutines
        return kernel.function()

    def call(self, kernel: Kernel, arguments: Sequence[Extent | Value]) -> None:
        table = Memory.scratch(kernel, "int64", (len(self.parameters),))
        for position, (_, x) in enumerate(zip(self.parameters, arguments, strict=True)):
            table.store(position, x if isinstance(x, Value) else kernel.index_value(x))
        pointer = ir.Call("tirx.reinterpret", [table.start], ret_ty="handle")
        scratch = kernel.scratch_address(self.scratch_bytes).astype(kernel.address_dtype)
        operands = pointer, pointer, scratch, int64(0), int64(0)
        kernel.emit(tirx.Evaluate(tirx.call_extern("int32", self.symbol(kernel.cpu), *operands)))
        kernel.subroutines[self] = None
