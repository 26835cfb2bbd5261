"""Times tree ensembles against ONNX Runtime, on one row and on 10,000.

python -m benchmarks.trees [NAME...] [--threads 1 2] [--seconds 1]

XGBoost trains them here on seeded data, so nothing is downloaded.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

import nnkiln
from nnkiln.tools.peers import onnxruntime_session
from nnkiln.tools.timing import time_interleaved

_FEATURES = 40
_TRAINING_ROWS = 20_000
_BATCHES = (1, 10_000)
_BAGGING = {"subsample": 0.63, "colsample_bynode": 0.3, "eta": 1, "lambda": 0}
# By name: the rounds of boosting, and XGBoost's parameters.
MODELS: dict[str, tuple[int, dict[str, Any]]] = {
    "boosted-depth-3": (100, {"max_depth": 3}),
    "boosted-depth-6": (500, {"max_depth": 6, "eta": 0.1}),
    "boosted-leaf-wise": (200, {"max_depth": 0, "max_leaves": 63, "grow_policy": "lossguide"}),
    "boosted-5-classes": (100, {"max_depth": 6, "objective": "multi:softprob", "num_class": 5}),
    "one-tree": (1, {"max_depth": 12}),
    "forest-depth-10": (1, {"max_depth": 10, "num_parallel_tree": 100, **_BAGGING}),
    "forest-depth-24": (1, {"max_depth": 24, "num_parallel_tree": 50, **_BAGGING}),
}


def features(rows: int, seed: int) -> NDArray[np.float32]:
    """One value in fifty is missing."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, _FEATURES), np.float32)
    x[random.random(x.shape) < 0.02] = np.nan
    return x


def train(rounds: int, parameters: Mapping[str, Any]) -> onnx.ModelProto:
    xgboost = import_module("xgboost")
    x = features(_TRAINING_ROWS, seed=0)
    known = np.nan_to_num(x)
    y = np.sin(2 * known[:, :10]).sum(axis=1) + (known[:, 10:15] * known[:, 15:20]).sum(axis=1)
    classes = parameters.get("num_class", 1)
    if classes > 1:
        y = y.argsort().argsort() * classes // len(y)
    # Each node has a histogram, so with many bins a deep forest takes minutes and gigabytes.
    booster = xgboost.train(
        {"max_bin": 16, "nthread": 1, **parameters}, xgboost.DMatrix(x, y), rounds
    )
    learner = json.loads(booster.save_raw("json"))["learner"]
    return _as_onnx(learner["gradient_booster"]["model"], classes)


def _as_onnx(ensemble: Mapping[str, Any], classes: int) -> onnx.ModelProto:
    prefix = "class" if classes > 1 else "target"
    lists: dict[str, list[Any]] = defaultdict(list)
    for tree, target in zip(ensemble["trees"], ensemble["tree_info"], strict=True):
        left, values = tree["left_children"], tree["split_conditions"]
        leaves = [node for node, child in enumerate(left) if child < 0]
        lists["nodes_treeids"] += [tree["id"]] * len(left)
        lists["nodes_nodeids"] += range(len(left))
        lists["nodes_modes"] += ["LEAF" if child < 0 else "BRANCH_LT" for child in left]
        lists["nodes_featureids"] += tree["split_indices"]
        lists["nodes_values"] += values
        lists["nodes_truenodeids"] += [max(child, 0) for child in left]
        lists["nodes_falsenodeids"] += [max(child, 0) for child in tree["right_children"]]
        lists["nodes_missing_value_tracks_true"] += tree["default_left"]
        lists[f"{prefix}_treeids"] += [tree["id"]] * len(leaves)
        lists[f"{prefix}_nodeids"] += leaves
        lists[f"{prefix}_ids"] += [target] * len(leaves)
        lists[f"{prefix}_weights"] += [values[leaf] for leaf in leaves]
    attributes: dict[str, Any] = {"domain": "ai.onnx.ml", **lists}
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", classes])]
    if classes > 1:
        outputs.insert(0, helper.make_tensor_value_info("label", TensorProto.INT64, ["rows"]))
        attributes |= {"classlabels_int64s": range(classes), "post_transform": "SOFTMAX"}
    else:
        attributes["n_targets"] = 1
    kind = "TreeEnsembleClassifier" if classes > 1 else "TreeEnsembleRegressor"
    node = helper.make_node(kind, ["x"], [output.name for output in outputs], **attributes)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", _FEATURES])
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 3)]
    graph = helper.make_graph([node], "trees", [x], outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def _report(name: str, library: Path, thread_counts: list[int], seconds: float) -> None:
    model = train(*MODELS[name])
    nodes = next(len(x.ints) for x in model.graph.node[0].attribute if x.name == "nodes_nodeids")
    start = time.perf_counter()
    nnkiln.compile(model, library)
    compile_seconds = time.perf_counter() - start
    for threads, rows in product(thread_counts, _BATCHES):
        session = onnxruntime_session(model.SerializeToString(), threads)
        feed = {"x": features(rows, seed=1)}
        with nnkiln.load(library, threads) as net:
            calls = {"ours": partial(net.run, feed), "theirs": partial(session.run, None, feed)}
            np.testing.assert_allclose(calls["ours"]()[-1], calls["theirs"]()[-1], 1e-4, 1e-4)
            timings = time_interleaved(calls, seconds)
        ours, theirs = (1000 * timings[engine].median_ms for engine in calls)
        case = f"| {name} | {nodes:,} | {compile_seconds:.1f} | {threads} | {rows:,} |"
        print(f"{case} {ours:,.1f} | {theirs:,.1f} | {theirs / ours:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each engine and case")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(MODELS)}")
    times = "nnkiln (µs) | ONNX Runtime (µs) | Speed-up"
    print(f"| Model | Nodes | Compile (s) | Threads | Rows | {times} |\n{'|---' * 8}|")
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.names or MODELS:
            _report(name, Path(folder, f"{name}.so"), arguments.threads, arguments.seconds)


if __name__ == "__main__":
    main()
