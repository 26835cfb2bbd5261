from types import SimpleNamespace

import numpy as np
import pytest

import nnkiln
from nnkiln.runtime.description import TensorInfo
from nnkiln.runtime.feeds import make_feed, read_arrays, shapes_of, write_arrays

NAMES = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def text_model(**ranges):
    inputs = [TensorInfo(name, np.dtype("int64"), ("batch", "seq"), ()) for name in NAMES]
    return SimpleNamespace(inputs=inputs, ranges=ranges, states=())


def test_integers_are_valid_for_a_text_model():
    ids, mask, types, positions = make_feed(text_model()).values()
    assert ids.shape == (1, 64) and ids.dtype == np.int64
    assert 0 <= ids.min() < ids.max() < 100
    assert mask.all() and not types.any()
    assert positions.tolist() == [list(range(64))]


@pytest.mark.parametrize(
    ("ranges", "options", "shape"),
    [
        ({"seq": (1, 20), "batch": (2, 9)}, {}, (2, 20)),
        ({}, {"shapes": {"attention_mask": (3, "seq")}}, (3, 64)),
        ({}, {"inputs": {"input_ids": np.ones((2, 5), np.int64)}}, (2, 5)),
    ],
)
def test_one_choice_of_an_extent_holds_for_every_input(ranges, options, shape):
    assert shapes_of(make_feed(text_model(**ranges), **options)) == dict.fromkeys(NAMES, shape)


def test_extents_that_disagree_are_refused():
    with pytest.raises(nnkiln.Error, match='"seq" is 5 elsewhere'):
        make_feed(text_model(), shapes={"input_ids": (1, 5), "attention_mask": (1, 6)})


def test_arrays_of_any_name_survive_a_file(tmp_path):
    arrays = {"file": 1, "/layer/Add:0": 2, "allow_pickle": 3}
    write_arrays(tmp_path / "out", {name: np.array(value) for name, value in arrays.items()})
    assert read_arrays(tmp_path / "out") == arrays
