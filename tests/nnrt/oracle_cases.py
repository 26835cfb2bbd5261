"""Makes cases from NumPy's answers, and the awkward values that go into them."""

import numpy as np

from nnrt.harness import DTYPES, Case, Given, random_array

FLOATS = [dtype for dtype in DTYPES if "float" in dtype]
INTEGERS = [dtype for dtype in DTYPES if "int" in dtype]
NUMBERS = INTEGERS + FLOATS
# A few units in the last place of each, relative and near 1.
TOLERANCE = {"float16": 2e-3, "float32": 3e-6, "float64": 1e-13}


def const(values, dtype="int32"):
    return Given(np.array(values, dtype), const=True)


def case(op, inputs, expected, dynamic=False, exact=False, **params):
    """`dynamic` hides the extents of the inputs that are plain arrays, and of the outputs."""
    given = [x if isinstance(x, Given) else Given(np.asarray(x), dynamic=dynamic) for x in inputs]
    results = expected if isinstance(expected, list) else [expected]
    outputs = [Given(np.asarray(y), dynamic=dynamic) for y in results]
    shown = [x.array.tolist() if x.const else f"{x.array.dtype}{x.array.shape}" for x in given]
    tolerance = 0 if exact else TOLERANCE.get(outputs[0].array.dtype.name, 0)
    name = f"{op}{shown} {params} {dynamic=}"
    return Case(name, op, given, outputs, params, rtol=tolerance, atol=tolerance)


def extremes(dtype):
    """Return a dtype's limits and special values, then ordinary ones: 19, to leave a tail."""
    if dtype == "bool":
        return np.arange(19) % 3 == 0
    if dtype in FLOATS:
        top = np.finfo(dtype).max
        special = [np.nan, np.inf, -np.inf, top, -top, 0.0, -0.0, 0.5, -0.5, 1, 2.5, -3, 7, -20]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        special = [low, low + 1, high, high - 1, high // 2 + 1, 0, 1, 2, 7]
        special += [-1, -7] if low else []
    ordinary = random_array(np.random.default_rng(0), dtype, 19 - len(special))
    return np.concatenate([np.array(special, dtype), ordinary])


def in_float64(function, *arrays):
    """Apply a function to floats in float64 and round once, or to other arrays as they are."""
    dtype = arrays[0].dtype
    with np.errstate(all="ignore"):
        result = np.asarray(
            function(*(x.astype(float) if dtype.kind == "f" else x for x in arrays))
        )
        return result if result.dtype == bool else result.astype(dtype)


def some(dtypes, turn, count):
    """Return `count` of the dtypes. Successive turns cover all, at a kernel for each."""
    return [dtypes[(turn * count + i) % len(dtypes)] for i in range(min(count, len(dtypes)))]
