"""Reading the attributes of both generations of tree ensembles into a `Forest` that is sound."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ....ir.graph import Tensor
from ....runtime.errors import Error
from ...ops.tree_tables import Array, Branches, Forest, Mode, Votes
from ..common.cycles import cycle_text, depth_first

_LEAF = -1
_MODES = {b"LEAF": _LEAF} | {f"BRANCH_{m.name}".encode(): m for m in Mode if m != Mode.MEMBER}


def attribute_array(attributes: Mapping[str, Any], name: str, dtype: str = "int64") -> Array:
    """Return a list or a tensor as a vector, which is empty if the attribute is left out."""
    value = attributes.get(f"{name}_as_tensor", attributes.get(name, ()))
    if isinstance(value, Tensor):
        assert value.data is not None
        return value.data.ravel()
    return np.array(value, dtype)


class _Columns:
    """Attributes that each have as many elements as the one named first."""

    def __init__(self, attributes: Mapping[str, Any], first: str) -> None:
        self._attributes, self._first = attributes, first
        self.length = len(attributes.get(first, ()))

    def read(self, name: str, dtype: str = "int64") -> Array:
        column = attribute_array(self._attributes, name, dtype)
        if len(column) != self.length:
            found = f"{name} has {len(column)} elements and {self._first} has {self.length}"
            raise Error(f"{found}; they must have as many")
        return column

    def nan_is_true(self) -> Array:
        name = "nodes_missing_value_tracks_true"
        return self.read(name) != 0 if self._attributes.get(name) else np.zeros(self.length, bool)


def read_by_ids(attributes: Mapping[str, Any], prefix: str, target_count: int) -> Forest:
    """Read the first generation, whose nodes have ids and whose votes' names have `prefix`."""
    nodes = _Columns(attributes, "nodes_treeids")
    trees, ids = nodes.read("nodes_treeids"), nodes.read("nodes_nodeids")
    if not nodes.length:
        raise Error("nodes_treeids is empty; there must be at least one tree")
    find = _finder(trees, ids)
    modes = _named_modes(nodes.read("nodes_modes", "object"))
    is_leaf = modes == _LEAF
    inner = np.flatnonzero(~is_leaf)
    references = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)

    def children(name: str) -> Array:
        return references[find(trees[inner], nodes.read(name)[inner], name)]

    branches = Branches(
        features=nodes.read("nodes_featureids")[inner],
        modes=modes[inner],
        thresholds=nodes.read("nodes_values", "float32")[inner],
        if_true=children("nodes_truenodeids"),
        if_false=children("nodes_falsenodeids"),
        nan_is_true=nodes.nan_is_true()[inner],
        members={},
    )
    # A tree's root is the first of its nodes in the lists.
    roots = references[np.sort(np.unique(trees, return_index=True)[1])]

    listed = _Columns(attributes, f"{prefix}_treeids")
    name = f"{prefix}_nodeids"
    voters = references[find(listed.read(f"{prefix}_treeids"), listed.read(name), name)]
    counts = voters < 0  # old converters also gave weights to branches, which no runtime reads
    targets = _in_range(listed.read(f"{prefix}_ids"), target_count, f"{prefix}_ids")
    weights = listed.read(f"{prefix}_weights", "float32")
    votes = Votes(~voters[counts], targets[counts], weights[counts])

    def name_of(branch: int) -> str:
        return f"node {ids[inner[branch]]} of tree {trees[inner[branch]]}"

    order = _checked_order(roots, branches, name_of)
    return Forest(roots, branches, order, int(is_leaf.sum()), votes, target_count)


def read_by_positions(attributes: Mapping[str, Any], target_count: int) -> Forest:
    """Read TreeEnsemble, which lists branches and leaves apart."""
    nodes, leaves = _Columns(attributes, "nodes_featureids"), _Columns(attributes, "leaf_targetids")

    def children(side: str) -> Array:
        name, is_leaf = f"nodes_{side}nodeids", nodes.read(f"nodes_{side}leafs") != 0
        positions = nodes.read(name)
        _in_range(positions[is_leaf], leaves.length, name)
        _in_range(positions[~is_leaf], nodes.length, name)
        return np.where(is_leaf, ~positions, positions)

    modes = _in_range(nodes.read("nodes_modes").astype(np.int64), len(Mode), "nodes_modes")
    branches = Branches(
        features=nodes.read("nodes_featureids"),
        modes=modes,
        thresholds=nodes.read("nodes_splits"),
        if_true=children("true"),
        if_false=children("false"),
        nan_is_true=nodes.nan_is_true(),
        members=_members(attribute_array(attributes, "membership_values", "float32"), modes),
    )
    roots = _in_range(attribute_array(attributes, "tree_roots"), nodes.length, "tree_roots")
    if not len(roots):
        raise Error("tree_roots is empty; there must be at least one tree")
    targets = _in_range(leaves.read("leaf_targetids"), target_count, "leaf_targetids")
    votes = Votes(np.arange(leaves.length), targets, leaves.read("leaf_weights"))
    order = _checked_order(roots, branches, "node {}".format)
    return Forest(roots, branches, order, leaves.length, votes, target_count)


def _in_range(values: Array, count: int, name: str) -> Array:
    if len(wrong := values[(values < 0) | (values >= count)]):
        raise Error(f"{name} holds {wrong[0]}; it must be at least 0 and less than {count}")
    return values


def _named_modes(names: Array) -> Array:
    try:
        return np.array([_MODES[name] for name in names], np.int64)
    except KeyError as error:
        found, known = error.args[0].decode(errors="replace"), b", ".join(_MODES).decode()
        raise Error(f"nodes_modes holds {found!r:.40}; it must be one of {known}") from None


def _finder(trees: Array, ids: Array) -> Callable[[Array, Array, str], Array]:
    """Return a function from the ids of trees and nodes to positions in the lists of nodes."""
    known_trees, known_ids = np.unique(trees), np.unique(ids)

    def keys_of(trees: Array, ids: Array) -> Array:
        return known_trees.searchsorted(trees) * len(known_ids) + known_ids.searchsorted(ids)

    keys, positions, uses = np.unique(keys_of(trees, ids), return_index=True, return_counts=True)
    if len(twice := positions[uses > 1]):
        found = f"tree {trees[twice[0]]} has node {ids[twice[0]]} twice"
        raise Error(f"{found}; each node of a tree must have an id of its own")

    def find(wanted_trees: Array, wanted_ids: Array, name: str) -> Array:
        found = positions.take(keys.searchsorted(keys_of(wanted_trees, wanted_ids)), mode="clip")
        if len(lost := np.flatnonzero((trees[found] != wanted_trees) | (ids[found] != wanted_ids))):
            node = f"node {wanted_ids[lost[0]]} of tree {wanted_trees[lost[0]]}"
            raise Error(f"{name} names {node}; it must be in nodes_nodeids and nodes_treeids")
        return found

    return find


def _members(values: Array, modes: Array) -> dict[int, Array]:
    """A NaN ends each set. That of the last may be left out."""
    owners = np.flatnonzero(modes == Mode.MEMBER).tolist()
    sets = [part for part in np.split(values, np.flatnonzero(np.isnan(values)) + 1) if len(part)]
    if len(sets) < len(owners):
        found = f"membership_values has {len(sets)} sets for {len(owners)} nodes of BRANCH_MEMBER"
        raise Error(f"{found}; each must have one, ended by a NaN")
    return dict(zip(owners, sets, strict=False))


def _checked_order(roots: Array, branches: Branches, name_of: Callable[[int], str]) -> list[int]:
    """Return the branches that the roots lead to, each after its children."""
    _in_range(branches.features, 2**31, "nodes_featureids")
    if_true, if_false = branches.if_true.tolist(), branches.if_false.tolist()

    def children(branch: int) -> list[int]:
        return [child for child in (if_true[branch], if_false[branch]) if child >= 0]

    order, cycle = depth_first(roots[roots >= 0].tolist(), children)
    if cycle:
        text = cycle_text([name_of(branch) for branch in cycle])
        raise Error(f"its nodes form a cycle ({text}); every path must end in a leaf")
    return order
