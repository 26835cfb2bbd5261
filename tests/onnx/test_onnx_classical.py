"""Trees, SVMs, label encoders and a classifier's labels, held to ONNX Runtime."""

from collections import defaultdict

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import nnkiln
from nnkiln.compiler.driver import read_graph
from nnkiln.compiler.frontends.onnx.class_labels import as_array
from nnkiln.runtime.description import Labels
from nnkiln.tools.inspection import inspect

ML = {"domain": "ai.onnx.ml"}
MODES = [f"BRANCH_{mode}" for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
# Features and thresholds are both from here, so they are often equal.
LEVELS = [-np.inf, -2, -1, -0.0, 0, 0.5, 1, 2, np.inf]


@pytest.fixture
def classical(sketch):
    def make(version=3):
        m = sketch()
        plain = m.model

        def model(outputs=None):
            result = plain(outputs)
            result.opset_import.append(helper.make_opsetid("ai.onnx.ml", version))
            return result

        m.model = model
        return m

    return make


def rows(m, count, dtype=np.float32):
    return m.rng.choice([*LEVELS, np.nan], (count, 4)).astype(dtype)


def trees(m, prefix, targets, *, count=3, depth=3, modes=MODES, missing=(0, 1), lowest=-1):
    """Return the attributes of random trees. `targets` says which a tree's leaves vote for."""
    nodes, votes = [], []

    def grow(tree, levels):
        node = [tree, sum(other[0] == tree for other in nodes), "LEAF", 0, 0.0, 0, 0, 0]
        nodes.append(node)
        if levels:
            test = str(m.rng.choice(modes)), int(m.rng.integers(4)), float(m.rng.choice(LEVELS))
            children = grow(tree, m.rng.integers(levels) // 2), grow(tree, levels - 1)
            node[2:] = *test, *m.rng.permutation(children).tolist(), int(m.rng.choice(missing))
        else:
            votes.extend(
                (tree, node[1], i, m.rng.uniform(lowest, 1 / count)) for i in targets(tree)
            )
        return node[1]

    for tree in range(count):
        grow(tree, depth)
    names = "treeids nodeids modes featureids values truenodeids falsenodeids"
    keys = [f"nodes_{name}" for name in (*names.split(), "missing_value_tracks_true")]
    keys += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = [*zip(*nodes, strict=True), *zip(*votes, strict=True)]
    return dict(zip(keys, map(list, columns), strict=True)) | ML


def test_regressors_for_each_mode_aggregate_and_count_of_rows(classical):
    m = classical()
    x, doubles = m.input(rows(m, 301), ("n", 4)), m.input(rows(m, 20, np.float64))
    for mode, missing in zip(MODES * 2, [(0,)] * 6 + [(1,)] * 6, strict=True):
        forest = trees(m, "target", lambda _: [0], modes=[mode], missing=missing)
        m.TreeEnsembleRegressor(x, n_targets=1, **forest)
    deep = trees(m, "target", lambda _: [0], count=19, depth=14)
    m.TreeEnsembleRegressor(x, n_targets=1, base_values=[3.0], **deep)
    for aggregate in "SUM", "AVERAGE", "MIN", "MAX":
        forest = trees(m, "target", lambda tree: [tree, tree + 1])
        m.TreeEnsembleRegressor(doubles, n_targets=5, aggregate_function=aggregate, **forest)
    m.check(*({x: rows(m, count)} for count in (1, 7, 8, 128)))


def test_classifiers_of_two_classes_and_more(classical):
    m = classical()
    x = m.input(rows(m, 50))
    for voted, lowest, base, transform in [
        ([0], 0, [], "NONE"),
        ([0], -1, [], "NONE"),
        ([0], -1, [0.5], "LOGISTIC"),
        ([0], 0, [], "LOGISTIC"),
        ([0], -1, [0.5, 0.25], "SOFTMAX"),
        ([1], -1, [], "LOGISTIC"),
        ([0, 1], -1, [], "SOFTMAX"),
        ([0, 1], -1, [0.5, 0.25], "NONE"),
    ]:
        forest = trees(m, "class", lambda _, voted=voted: voted, lowest=lowest)
        options = {"post_transform": transform} | ({"base_values": base} if base else {})
        m.TreeEnsembleClassifier(x, classlabels_int64s=[5, 7], outputs=2, **options, **forest)
    labels = {"classlabels_int64s": [4, 9, 2, 6], "outputs": 2}
    for transform, lowest in ("NONE", -1), ("SOFTMAX_ZERO", -1), ("PROBIT", 0.05):
        forest = trees(m, "class", lambda tree: [tree + 1], lowest=lowest)
        m.TreeEnsembleClassifier(x, post_transform=transform, **labels, **forest)
    m.check(atol=1e-4)


def test_the_second_generation_with_sets(classical):
    m = classical(5)
    for dtype in np.float32, np.float64:
        x = m.input(np.ceil(rows(m, 200, dtype)))  # ONNX Runtime finds 0.5 in a set that has 0
        lists, count = defaultdict(list), 70
        modes = m.rng.choice([0, 1, 2, 3, 4, 5, 6, 6, 6], count).astype(np.uint8)
        for node in range(count):
            for side, child in ("true", 2 * (node % 7) + 1), ("false", 2 * (node % 7) + 2):
                lists[f"nodes_{side}leafs"].append(int(child > 6))
                leaf = node // 7 * 8 + child - 7
                lists[f"nodes_{side}nodeids"].append(leaf if child > 6 else node // 7 * 7 + child)
        sets = [[*m.rng.permutation([-2, -1, 0, 1, 2])[: 1 + i % 4], np.nan] for i in range(count)]
        m.TreeEnsemble(
            x,
            n_targets=2,
            tree_roots=range(0, count, 7),
            nodes_modes=numpy_helper.from_array(modes),
            nodes_featureids=m.rng.integers(4, size=count).tolist(),
            nodes_splits=numpy_helper.from_array(m.rng.choice(LEVELS, count).astype(dtype)),
            nodes_missing_value_tracks_true=m.rng.integers(2, size=count).tolist(),
            membership_values=numpy_helper.from_array(
                np.concatenate(sets[: (modes == 6).sum()]).astype(dtype)
            ),
            leaf_targetids=m.rng.integers(2, size=80).tolist(),
            leaf_weights=numpy_helper.from_array(m.normal(80).astype(dtype)),
            **lists,
            **ML,
        )
    m.check()


def test_support_vector_machines(classical):
    m = classical()
    x = m.random(40, 3)

    def numbers(count):
        return m.normal(count).tolist()

    for kernel, counts, has_probabilities, transform in [
        ("RBF", [2, 3, 1, 2], True, "NONE"),
        ("LINEAR", [3, 2], True, "NONE"),
        ("POLY", [2, 3, 2], False, "NONE"),
        ("SIGMOID", [3, 2], False, "LOGISTIC"),
    ]:
        classes, total = len(counts), sum(counts)
        pairs = classes * (classes - 1) // 2
        shared = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], **ML}
        shared["support_vectors"] = numbers(3 * total)
        m.SVMRegressor(x, n_supports=total, coefficients=numbers(total), rho=[0.2], **shared)
        if has_probabilities:
            shared |= {"prob_a": numbers(pairs), "prob_b": numbers(pairs)}
        shared |= {"coefficients": numbers((classes - 1) * total), "rho": numbers(pairs)}
        shared |= {"classlabels_ints": [8, 3, 5, 1][:classes], "post_transform": transform}
        m.SVMClassifier(x, vectors_per_class=counts, outputs=2, **shared)
    linear = {"rho": [0.1], "kernel_params": [0.0, 0.0, 0.0], **ML}
    m.SVMRegressor(x, coefficients=numbers(3), one_class=1, **linear)
    m.SVMClassifier(x, coefficients=numbers(6), classlabels_ints=[4, 2], outputs=2, **linear)
    m.check(atol=1e-4)


def test_label_encoders_and_trees_on_integers(classical):
    m = classical(4)
    whole, real = m.input(m.rng.integers(-3, 9, (9, 4))), m.input(rows(m, 9))
    m.LabelEncoder(whole, keys_int64s=[7, -2, 3, 0, 3], values_floats=m.normal(5).tolist(), **ML)
    m.LabelEncoder(whole, keys_int64s=[1], values_int64s=[5], default_int64=9, **ML)
    m.LabelEncoder(real, keys_floats=[0.5, np.nan, 0.0], values_int64s=[1, 2, 3], **ML)
    forest = trees(m, "class", lambda _: [0, 1, 2])
    m.TreeEnsembleClassifier(whole, classlabels_int64s=[0, 1, 2], outputs=2, **forest)
    m.check()


def test_strings_and_maps_become_arrays_with_labels(classical):
    m, names = classical(), ("pear", "äpple", "fig")
    forest = trees(m, "class", lambda _: [0, 1, 2])
    x = m.input(rows(m, 30))
    label, scores = m.TreeEnsembleClassifier(x, classlabels_strings=names, outputs=2, **forest)
    best = m.ArgMax(scores, axis=1)
    m.graph.initializer.append(numpy_helper.from_array(np.array(names, object), "classes"))
    expected = {
        m.Identity(m.Cast(label, to=TensorProto.STRING)): Labels(names, "index"),
        m.ZipMap(m.Cast(scores, to=1), classlabels_strings=names, **ML): Labels(names, "key"),
        m.ZipMap(scores, classlabels_int64s=[9, 2, 4], **ML): Labels((9, 2, 4), "key"),
        m.Identity(scores): Labels(names, "column"),
        m.Reshape(m.ArrayFeatureExtractor("classes", best, **ML), [-1]): Labels(names, "index"),
        m.LabelEncoder(best, keys_int64s=[0, 1], values_strings=["a", "a"], **ML): Labels(
            ("a", "_Unused"), "index"
        ),
    }
    model = m.model(list(expected))
    answers = onnxruntime.InferenceSession(model.SerializeToString()).run(None, m.feeds)
    with nnkiln.load(nnkiln.compile(model, m.folder / "model.so")) as net:
        assert {output.name: output.labels for output in net.outputs} == expected
        results = net.run(m.feeds)
    assert [port.labels for port in inspect(m.folder / "model.so").outputs] == [*expected.values()]
    assert [names[index] for index in results[0]] == answers[0].tolist()
    assert dict(zip((9, 2, 4), results[2][0], strict=True)) == pytest.approx(answers[2][0])
    for ours, answer, labels in zip(results, answers, expected.values(), strict=True):
        np.testing.assert_allclose(ours, as_array(answer, labels), atol=1e-6, strict=True)

    with pytest.raises(nnkiln.Error, match="holds strings, which can only be outputs"):
        read_graph(m.model([m.Cast(label, to=TensorProto.INT64)]))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("nodes_truenodeids", 0, "form a cycle .node 0 of tree 0"),
        ("nodes_falsenodeids", 1000, "nodes_falsenodeids names node 1000 of tree 0"),
        ("nodes_nodeids", 1, "tree 0 has node 1 twice"),
        ("nodes_featureids", -1, "nodes_featureids holds -1"),
        ("nodes_featureids", 4, "the input has 4 features; the trees read 5"),
        ("nodes_modes", "BRANCH", "nodes_modes holds 'BRANCH'"),
        ("nodes_values", None, "nodes_values has .* they must have as many"),
        ("target_ids", 1, "target_ids holds 1; it must be at least 0 and less than 1"),
        ("target_treeids", -5, "target_nodeids names node .* of tree -5"),
    ],
)
def test_a_damaged_tree_is_refused(classical, name, value, message):
    m = classical()
    forest = trees(m, "target", lambda _: [0])
    forest[name][:1] = [] if value is None else [value]
    m.TreeEnsembleRegressor(m.random(2, 4), n_targets=1, **forest)
    with pytest.raises(nnkiln.Error, match=message):
        read_graph(m.model())
