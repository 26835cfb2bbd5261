"""Users' tuning records are stored under these keys, so a key that changes orphans them."""

import re
from typing import get_args

import pytest

from nnkiln.ir.problems import Problem

from .record_keys import MODELS, keys, lowerings, released_keys

# Kernels that no longer exist, so that their records have nothing left to tune: the steps of an
# index's check, a change of layout after a convolution, and a product of bytes widened to int32.
MERGED = {
    "transformer_layer": r"\[(bool.*|int64\[1,1\].*|.* less .*|.* guard .*)",
    "nnrt_integers": r"dot\(int32.*|\[int8.* cast subtract -> int32.*",
    "windows": r"\[float32\[\?,\?,\?,16\]\] transpose.*",
}


@pytest.mark.parametrize("name", MODELS)
def test_a_released_key_still_names_its_kernel(name, tmp_path):
    orphans = released_keys(name) - keys(name, tmp_path)
    assert orphans == {
        key for key in released_keys(name) if re.fullmatch(MERGED.get(name, ""), key)
    }


def test_every_kind_of_problem_has_a_key(graph_builder, tmp_path):
    computations = [x.computation() for name in MODELS for x in lowerings(name, tmp_path)]
    assert {type(x.problem) for x in computations} == {*get_args(Problem), type(None)}
    assert any(x.feeders for x in computations)
