"""Matmul, on the tiled GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ...ir.problems import Matmul
from ...ir.symbolic import Extent, Shape, broadcast_indices, product, ravel, unravel
from ...ir.te import TensorRef
from ..emit.values import Value, Variable
from .builder import GpuKernelBuilder
from .evaluator import ThreadEvaluator
from .gemm import Fetch, multiply
from .memory import QUAD
from .tiles import Gemm


def schedule(problem: Matmul, builder: GpuKernelBuilder) -> None:
    multiply(builder, "matmul", _Matrices(problem))


def centred(evaluator: ThreadEvaluator, x: Value, zero: TensorRef | None) -> Value:
    return x if zero is None else x.cast("int32") - evaluator.read(zero, ()).cast("int32")


@dataclass(frozen=True)
class _Matrices:
    problem: Matmul
    filter_groups = None
    left_run = QUAD

    @cached_property
    def gemm(self) -> Gemm:
        *batch, rows, columns = self.problem.result.shape
        # Against a single matrix, the batches are only more rows.
        if product(self.right.shape[:-2]) == 1:
            batch, rows = [], product(batch) * rows
        k_size = self.right.shape[-2]
        return Gemm(product(batch), rows, columns, k_size, self.problem.result.dtype)

    @property
    def right(self) -> TensorRef:
        return self.problem.b

    def left_row(self, evaluator: ThreadEvaluator, batch: Extent, row: Extent) -> Fetch:
        a = self.problem.a
        start = broadcast_indices(a.shape[:-1], self.result_indices(batch, row, 0)[:-1])

        def fetch(first: Extent, registers: Sequence[Variable]) -> None:
            for offset, register in enumerate(registers):
                value = evaluator.read(a, (*start, first + offset))
                register.set(centred(evaluator, value, self.problem.zero))

        return fetch

    def right_matrix(self, batch: Extent) -> Extent:
        return ravel(self.right_indices(batch, 0, 0)[:-2], self.right.shape[:-2])

    def right_indices(self, batch: Extent, k_index: Extent, column: Extent) -> Shape:
        at = unravel(batch, self.problem.result.shape[:-2])
        return (*broadcast_indices(self.right.shape[:-2], at), k_index, column)

    def result_indices(self, batch: Extent, row: Extent, column: Extent) -> Shape:
        shape = self.problem.result.shape
        if self.gemm.batches == 1:
            return (*unravel(row, shape[:-1]), column)
        return (*unravel(batch, shape[:-2]), row, column)
