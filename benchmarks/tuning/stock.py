"""Tunes one layer with stock MetaSchedule, in a process of its own.

It has its default search and XGBoost cost model, and every doubt is settled in its favour: it may
repack the weights for free, its imports are sped up and not on the clock, and the batch that is
under way when the time is up still counts.
"""

from __future__ import annotations

import inspect
import json
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import tvm
from tvm import te
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

from nnkiln.targets.host import detect_host

from .layers import LAYERS, Layer

_STOCK_BATCH = 64
_SECONDS_A_TRIAL = 2  # roughly; a budget that is too short for a stock batch gets a smaller one
_BUILD_TIMEOUT = 120
_TIME_IS_UP = "the time is up"  # only the text of an exception gets through TVM


def import_intrinsics() -> None:
    """Left to itself, this import spends half a minute in `inspect`, in every build process."""
    real = inspect.getmodule
    with mock.patch.object(inspect, "getmodule", lambda o, file=None: None if file else real(o)):
        import_module("tvm.s_tir.tensor_intrin")


def _function(layer: Layer) -> Any:
    x, weight = (
        te.placeholder([tvm.tirx.const(n, "int64") for n in array.shape], "float32", name)
        for array, name in zip(layer.operands(), ("x", "weight"), strict=True)
    )
    function = te.create_prim_func([x, weight, layer.tensor_expression(x, weight)])
    return function.with_attr("layout_free_buffers", [1])


def _stop_at(deadline: float) -> Any:
    def apply(self: object, *batch: object) -> None:
        if time.perf_counter() >= deadline:
            raise RuntimeError(_TIME_IS_UP)

    base = meta_schedule.measure_callback.PyMeasureCallback
    return derived_object(type("Deadline", (base,), {"apply": apply}))()


def tune(layer: Layer, seconds: float, threads: int, folder: Path) -> None:
    """Write the best kernel as whole.so, and as timed.so without its repacking of the weights."""
    import_intrinsics()
    import_module("xgboost")
    function = _function(layer)
    target = tvm.target.Target({**detect_host().llvm_options(), "num-cores": threads})
    builder = meta_schedule.builder.LocalBuilder(
        timeout_sec=_BUILD_TIMEOUT, initializer=import_intrinsics
    )
    runner = meta_schedule.runner.LocalRunner()
    database = meta_schedule.database.JSONDatabase(work_dir=str(folder))
    start = time.perf_counter()
    try:
        meta_schedule.tune_tir(
            function,
            target,
            str(folder),
            max_trials_global=1 << 30,
            num_trials_per_iter=max(2, min(_STOCK_BATCH, int(seconds / _SECONDS_A_TRIAL))),
            builder=builder,
            runner=runner,
            database=database,
            measure_callbacks=[
                *meta_schedule.MeasureCallback.create("default"),
                _stop_at(start + seconds),
            ],
            num_tuning_cores="logical",
            seed=0,
        )
    except RuntimeError as error:
        if _TIME_IS_UP not in str(error):
            raise
    effort = {"seconds": time.perf_counter() - start, "trials": len(database)}
    best = meta_schedule.tir_integration.compile_tir(database, function, target).mod
    timed = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(best)
    for name, module in (("whole", best), ("timed", timed)):
        tvm.tirx.build(module, target).export_library(str(folder / f"{name}.so"))
    weight = meta_schedule.arg_info.ArgInfo.from_prim_func(timed["main"])[1]
    packed = [int(extent) for extent in weight.shape]
    (folder / "stock.json").write_text(json.dumps({**effort, "packed_shape": packed}))


if __name__ == "__main__":
    name, budget, count, destination = sys.argv[1:]
    tune(LAYERS[name], float(budget), int(count), Path(destination))
