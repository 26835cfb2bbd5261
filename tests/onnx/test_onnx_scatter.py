"""The scatter operators. ONNX's reference is the oracle, as it has the newest reductions."""

import numpy as np


def test_each_reduction_with_repeated_indices(sketch):
    m = sketch(29)

    def values(dtype, *shape):
        return m.input(m.rng.integers(-4, 5, shape).astype(dtype))

    indices = m.input(m.rng.integers(-3, 3, (3, 6, 11)), name="indices")
    fewer = m.input(m.rng.integers(-3, 3, (2, 4, 6)).astype(np.int32))
    rows = m.input(m.rng.integers(-3, 3, (2, 4, 1)))
    for reduction, dtype in ("none", "f2"), ("mul", "i4"), ("add", "?"):
        x, updates = values(dtype, 3, 4, 11), values(dtype, 3, 6, 11)
        m.ScatterElements(x, indices, updates, axis=1, reduction=reduction)
    m.ScatterElements(values("f4", 3, 4, 3), fewer, values("f4", 2, 4, 6), axis=-1, reduction="max")
    m.ScatterND(values("f4", 3, 1100), rows, values("f4", 2, 4, 1100), reduction="min")
    m.ScatterND(values("f4", 3, 2), rows, values("f4", 2, 4, 2), reduction="mean")
    m.check(reference=True)
    m.check_fails({"indices": np.full((3, 6, 11), 4)}, "from -4 to 3, but is 4")


def test_a_mean_survives_a_sum_that_overflows(sketch):
    m = sketch(29)
    top, indices = 2**63 - 1, np.int64([0, 0, 1, 2])
    x, updates = m.input([top, -top, 5]), m.input([top, top - 3, -top - 1, -8])
    m.ScatterElements(x, indices, updates, reduction="mean")
    large = np.float32([3e38, 1, 2, 3])
    m.ScatterElements(m.input(large), indices, large, reduction="mean")
    m.check(reference=True)


def test_caches(sketch):
    m = sketch(29)
    cache = m.input(m.normal(2, 3, 5, 4), [2, 3, "room", 4])
    update = m.input(m.normal(2, 3, 2, 4), [2, 3, "new", 4], "update")
    m.TensorScatter(cache, update, m.input([3, 0], name="starts"))
    m.TensorScatter(cache, update, m.input([4, -2]), mode="circular")
    m.check({"update": m.normal(2, 3, 0, 4)}, reference=True)
    m.check_fails({"starts": np.int64([4, 0])}, "from 0 to 3, but is 4")
