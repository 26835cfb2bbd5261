"""Users' tuning records are stored under these keys, so a key that changes orphans them."""

from typing import get_args

import pytest

from nnkiln.ir.problems import Problem

from .record_keys import MODELS, keys, lowerings, released_keys


@pytest.mark.parametrize("name", MODELS)
def test_a_released_key_still_names_its_kernel(name, tmp_path):
    assert keys(name, tmp_path) == released_keys(name)


def test_every_kind_of_problem_has_a_key(graph_builder, tmp_path):
    computations = [x.computation() for name in MODELS for x in lowerings(name, tmp_path)]
    assert {type(x.problem) for x in computations} == {*get_args(Problem), type(None)}
    assert any(x.feeders for x in computations)
