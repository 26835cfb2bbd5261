"""STRIDED_SLICE against NumPy's own indexing."""

import numpy as np
import pytest

import nnkiln
from nnrt.harness import DTYPES, Case, Given, check_cases, random_array

MASKS = ["ellipsis_mask", "new_axis_mask", "shrink_axis_mask", "begin_mask", "end_mask"]


def encode(index, rng):
    """Return the lists and masks of a NumPy index, with noise wherever they must be ignored."""
    begin, end = rng.integers(-9, 9, (2, len(index))).tolist()
    strides = rng.choice([-2, -1, 1, 3], len(index)).tolist()
    masks = dict.fromkeys(MASKS, 0)
    for i, item in enumerate(index):
        if isinstance(item, slice):
            strides[i] = item.step or 1
            for bounds, bound, mask in (begin, item.start, MASKS[3]), (end, item.stop, MASKS[4]):
                masks[mask] |= (bound is None) << i
                bounds[i] = bounds[i] if bound is None else bound
            continue
        deciding = 0 if item is ... else 1 if item is None else 2
        masks[MASKS[deciding]] |= 1 << i
        for outranked in MASKS[deciding + 1 :]:
            masks[outranked] |= int(rng.integers(2)) << i
        if isinstance(item, int):
            begin[i] = item
    return (begin, end, strides), masks


def random_index(rng, shape):
    def bound():
        return None if rng.random() < 0.4 else int(rng.integers(-9, 9))

    def item(extent):
        if rng.random() < 0.2:
            return int(rng.integers(-extent, extent))
        while True:
            found = slice(bound(), bound(), int(rng.choice([-3, -2, -1, 1, 1, 2, 3])))
            if range(extent)[found] or rng.random() < 0.1:
                return found

    index = [item(extent) for extent in shape]
    if rng.random() < 0.5:
        first, last = sorted(rng.integers(0, len(shape) + 1, 2))
        index[first:last] = [...]
    else:
        del index[rng.integers(1, len(shape) + 1) :]
    for _ in range(rng.integers(3)):
        index.insert(rng.integers(len(index) + 1), None)
    return tuple(index)


@pytest.mark.slow
@pytest.mark.parametrize(("way", "dynamic"), [("model", True), ("builder", False)])
def test_strided_slice_with_every_mask_and_dtype(way, dynamic, tmp_path):
    rng, cases = np.random.default_rng(int(dynamic)), []
    for i, dtype in enumerate(DTYPES * 3):
        x = random_array(rng, dtype, rng.integers(1, 8, 1 + i % 4))
        index = random_index(rng, x.shape)
        lists, masks = encode(index, rng)
        operands = [Given(np.array(v, ["int32", "int64"][i % 2]), const=True) for v in lists]
        inputs, y = (
            [Given(x, dynamic=dynamic), *operands],
            Given(np.array(x[index]), dynamic=dynamic),
        )
        cases.append(Case(f"{dtype}{x.shape}[{index}]", "STRIDED_SLICE", inputs, [y], masks))
    assert all(any(case.params[mask] for case in cases) for mask in MASKS)
    check_cases(cases, way, tmp_path)


def test_strided_slice_is_right_at_every_extent(tmp_path):
    rng, far = np.random.default_rng(0), 2**63 - 1
    s = np.s_
    indices = [s[2:5], s[-3:], s[::-1], s[4:0:-2], s[-2:-7:-3], s[1:-1:2], s[-far - 1 : far]]
    indices += [s[far : -far - 1 : -1], s[::far], s[:: -far - 1]]
    b = nnkiln.Builder()
    x = b.input("x", "int32", ["n"])
    for index in indices:
        lists, masks = encode([index], rng)
        b.output(b.strided_slice(x, *lists, **masks))
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        for n in [*range(10), 67]:
            found = network.run([np.arange(n, dtype="int32")])
            assert [y.tolist() for y in found] == [list(range(n))[index] for index in indices]


def test_strided_slice_takes_bounds_from_shapes(tmp_path):
    b = nnkiln.Builder()
    x, other = b.input("x", "int32", ["n"]), b.input("other", "bool", ["m"])
    b.output(b.strided_slice(x, [1], b.shape(other), [1]))
    b.output(b.strided_slice(x, [other.shape[0] - 3], [0], [1], shrink_axis_mask=1))
    with nnkiln.load(nnkiln.compile(b, tmp_path / "model.so")) as network:
        data = np.arange(10, 15, dtype="int32")
        for m in range(8):
            sliced, picked = network.run([data, np.zeros(m, bool)])
            assert (sliced.tolist(), picked.tolist()) == (data[1:m].tolist(), data[m - 3])
        for n, m in (5, 8), (2, 0):
            with pytest.raises(nnkiln.Error, match=rf"STRIDED_SLICE\): begin\[0\] is {m - 3} on"):
                network.run([data[:n], np.zeros(m, bool)])


@pytest.mark.parametrize(
    ("lists", "masks", "message"),
    [
        (([0], [1, 1], [1]), {}, "hold 1, 2 and 1 values; they must have one length"),
        (([0] * 3, [1] * 3, [1] * 3), {}, "index 3 axes; x has only 2"),
        (([[0]], [1], [1]), {}, r"input begin has shape \[1, 1\]; it must be a flat list"),
        (([2], [3], [1]), {"shrink_axis_mask": 1}, r"begin\[0\] is 2 .* from -2 to 1"),
        (([-3], [3], [1]), {"shrink_axis_mask": 1}, r"begin\[0\] is -3 .* from -2 to 1"),
        (([0, 0], [1, 1], [1, 1]), {"ellipsis_mask": 3}, "ellipsis_mask is 3; .* power of two"),
        (([0], [1], [1]), {"end_mask": -1}, "parameter end_mask is -1; it must be at least 0"),
        (([0.5], [1], [1]), {}, r"input begin is \[0.5\], which int64 cannot hold"),
    ],
)
def test_strided_slice_refusals(lists, masks, message):
    b = nnkiln.Builder()
    with pytest.raises(nnkiln.Error, match=message):
        b.strided_slice(b.input("x", "float32", (2, 3)), *lists, **masks)


def test_strided_slice_needs_constant_bounds():
    b = nnkiln.Builder()
    x, end = b.input("x", "float32", ["n"]), b.input("end", "int32", [1])
    with pytest.raises(nnkiln.Error, match="input end is not known until the run"):
        b.strided_slice(x, [0], end, [1])
    with pytest.raises(nnkiln.Error, match=r"input strides is \[n\]; it must not hold a dynamic"):
        b.strided_slice(x, [0], [1], b.shape(x))
