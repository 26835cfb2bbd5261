"""A classifier's strings and maps, as numbers.

A string becomes its index in a list of labels, and a map the row of its values. The labels go into
the library's description. Strings may be moved and picked, but not computed with.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from ....ir.builder import errors_from
from ....runtime.description import Labels
from ..common.unsupported import unsupported
from .ordering import describe, reads
from .schemas import operator_name

# By classifier, the attribute for labels that are integers.
_CLASSIFIERS = {
    "ai.onnx.ml.LinearClassifier": "classlabels_ints",
    "ai.onnx.ml.SVMClassifier": "classlabels_ints",
    "ai.onnx.ml.TreeEnsembleClassifier": "classlabels_int64s",
}
_PICKERS = ("ai.onnx.ml.ArrayFeatureExtractor", "Gather")
# By a label's use, the operators whose result has the labels of their first input.
_KEEPERS = {
    "index": ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", *_PICKERS),
    "column": ("Identity", "Cast", "ai.onnx.ml.Normalizer"),
    "key": ("Identity",),
}


def without_strings(
    nodes: Sequence[onnx.NodeProto], graph: onnx.GraphProto
) -> tuple[list[onnx.NodeProto], dict[str, Labels]]:
    """Return nodes that have indices in place of strings, and the labels of values by name."""
    picked = {name for x in nodes if operator_name(x) in _PICKERS for name in x.input[:1]}
    labels: dict[str, Labels] = {}
    result = []
    for stored in graph.initializer:
        if stored.data_type == TensorProto.STRING and stored.name in picked:
            labels[stored.name], indices = _indexed(stored.string_data)
            value = helper.make_tensor("", TensorProto.INT64, [len(indices)], indices)
            value.dims[:] = stored.dims
            result.append(helper.make_node("Constant", [], [stored.name], value=value))
    for node in nodes:
        with errors_from(describe(node)):
            result.append(_rewritten(node, labels) if node.input and node.output else node)
    return result, labels


def as_array(answer: Any, labels: Labels | None) -> NDArray[Any]:
    """Turn an output of ONNX Runtime, which may hold dicts or strings, into the library's."""
    if labels is not None and labels.use == "key":
        rows = [[row[label] for label in labels.values] for row in answer]
        return np.array(rows, np.float32).reshape(len(rows), len(labels.values))
    if labels is not None and labels.use == "index":
        positions = {label: position for position, label in enumerate(labels.values)}
        indices = [positions[label] for label in answer.ravel()]
        return np.array(indices, np.int64).reshape(answer.shape)
    return np.asarray(answer)


def _rewritten(node: onnx.NodeProto, labels: dict[str, Labels]) -> onnx.NodeProto:
    """Add the labels of the node's results to `labels`."""
    name, given = operator_name(node), labels.get(node.input[0])
    attributes = {attribute.name: attribute for attribute in node.attribute}
    casts_to_string = name == "Cast" and any(x.i == TensorProto.STRING for x in node.attribute)
    if given and given.use == "index" and casts_to_string:
        name, node = "Identity", helper.make_node("Identity", node.input, node.output, node.name)
    is_kept = given is not None and name in _KEEPERS[given.use]
    for value in reads(node)[is_kept:]:
        if value in labels and labels[value].use != "column":
            kind = "strings" if labels[value].use == "index" else "maps"
            remedy = "end the model there with output_names"
            raise unsupported(f'"{value}" holds {kind}, which can only be outputs; {remedy}')
    if given and is_kept:
        labels[node.output[0]] = given
    elif name == "ai.onnx.ml.ZipMap":
        labels[node.output[0]] = Labels(_classes(attributes, "classlabels_int64s"), "key")
    elif name in _CLASSIFIERS:
        return _classifier(node, attributes, labels)
    elif name == "ai.onnx.ml.LabelEncoder" and "values_strings" in attributes:
        default = attributes["default_string"].s if "default_string" in attributes else b"_Unused"
        labels[node.output[0]], indices = _indexed([*attributes["values_strings"].strings, default])
        numbers = {"values_int64s": indices[:-1], "default_int64": indices[-1]}
        return _replacing(node, ("values_strings", "default_string"), numbers)
    return node


def _classifier(
    node: onnx.NodeProto, attributes: Mapping[str, onnx.AttributeProto], labels: dict[str, Labels]
) -> onnx.NodeProto:
    integers = _CLASSIFIERS[operator_name(node)]
    classes = _classes(attributes, integers)
    has_pairs = "vectors_per_class" in attributes and "prob_a" not in attributes
    if len(node.output) > 1 and not (has_pairs and len(classes) > 2):
        labels[node.output[1]] = Labels(classes, "column")
    if "classlabels_strings" not in attributes:
        return node
    numbers = {}
    if strings := attributes["classlabels_strings"].strings:
        labels[node.output[0]], numbers[integers] = _indexed(strings)
    return _replacing(node, ("classlabels_strings",), numbers)


def _classes(attributes: Mapping[str, onnx.AttributeProto], integers: str) -> tuple[int | str, ...]:
    absent = onnx.AttributeProto()
    strings = attributes.get("classlabels_strings", absent).strings
    return tuple(_texts(strings) or attributes.get(integers, absent).ints)


def _texts(strings: Iterable[bytes]) -> list[str]:
    return [string.decode(errors="backslashreplace") for string in strings]


def _indexed(strings: Iterable[bytes]) -> tuple[Labels, list[int]]:
    """Return the distinct strings, and the index of each string among them."""
    texts = _texts(strings)
    positions = {text: position for position, text in enumerate(dict.fromkeys(texts))}
    return Labels(tuple(positions), "index"), [positions[text] for text in texts]


def _replacing(
    node: onnx.NodeProto, removed: Sequence[str], added: Mapping[str, Any]
) -> onnx.NodeProto:
    numbers = {name: value for name, value in added.items() if value != []}
    copy = helper.make_node(node.op_type, node.input, node.output, node.name, **numbers)
    copy.domain = node.domain
    copy.attribute.extend(x for x in node.attribute if x.name not in (*removed, *added))
    return copy
