"""Changes that suit any format: to bytes, numbers, lists, arrays and JSON."""

import copy
import math

import numpy as np

_EDGES = [2**n + step for n in (7, 8, 15, 16, 20, 31, 32, 40, 62, 63) for step in (-1, 0)]
_FLOATS = [0.0, -0.0, 0.5, 1.0, -1.0, 2.5, 1e-45, 1e-30, 1e9, 1e19, 3e38, -3e38]
_FLOATS += [math.inf, -math.inf, math.nan]
TEXTS = ["", " ", "x", "0", "-1", "1e9", "a.b", "n + 1", "../x", "/", "\0", "é\n", "%s", "w" * 5000]


def integer(rng, old=0, dtype="int64"):
    """Return one that is small, near to `old` or at an edge, and that fits `dtype`."""
    small, edge = rng.randint(-4, 9), rng.choice(_EDGES)
    value = rng.choice([0, 1, -1, small, small, old + 1, old - 1, 2 * old, -old, edge, -edge])
    limits = np.iinfo(dtype)
    return min(max(value, limits.min), limits.max)


def real(rng):
    return rng.choice(_FLOATS)


def changed_list(rng, items, new):
    """Return a list with other items, or another length. `new(old)` makes an item."""
    items = list(items)
    if not items:
        return [new(None) for _ in range(rng.choice([1, 2, 4]))]
    i, j = rng.randrange(len(items)), rng.randrange(len(items))
    match rng.randrange(12):
        case 0:
            del items[i]
        case 1:
            items.insert(i, copy.deepcopy(items[j]))
        case 2:
            items.append(new(items[i]))
        case 3:
            items[i], items[j] = items[j], items[i]
        case 4:
            items = items[: rng.choice([0, 1, i])]
        case 5:
            items = [new(items[i])] * len(items)
        case 6:
            items = copy.deepcopy(items) * rng.choice([2, 2, 40 // len(items) + 1])
        case _:
            items[i] = new(items[i])
    return items


def changed_shape(rng, shape):
    """Return one that an array can have."""
    shape = changed_list(rng, shape, lambda old: rng.choice([0, 1, 1, 2, 3, (old or 0) + 1]))
    return shape if math.prod(n or 1 for n in shape) < 1 << 16 and len(shape) <= 64 else []


def changed_array(rng, array):
    if rng.random() < 0.3 or not array.size:
        source = array if array.size else np.ones(1, array.dtype)
        return np.resize(source, changed_shape(rng, array.shape))
    flat, kind = array.flatten(), array.dtype.kind
    where = slice(None) if rng.random() < 0.2 else rng.randrange(flat.size)
    if kind in "iu":
        flat[where] = integer(rng, int(flat[where].flat[0]), array.dtype)
    else:
        flat[where] = rng.random() < 0.5 if kind == "b" else real(rng)
    return flat.reshape(array.shape)


def changed_bytes(rng, content, regions=None):
    """Flip, cut, splice or overwrite, inside one of the `regions` if they are given."""
    data = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        if not data:
            break
        at = rng.choice(rng.choice(regions or [range(len(data))])) % len(data)
        other, length = rng.randrange(len(data)), rng.choice([1, 2, 4, 8, 64])
        match rng.randrange(12):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = data[other : other + length]
            case 3:
                data[at : at + length] = data[other : other + length]
            case 4 | 5 | 6:
                width = rng.choice([1, 2, 4, 4, 8])
                at -= at % width
                value = integer(rng, data[at], f"i{width}")
                data[at : at + width] = value.to_bytes(width, "little", signed=True)
            case 7:
                data[at] = rng.randrange(256)
            case _:
                data[at] ^= 1 << rng.randrange(8)
    return bytes(data)


def changed_json(rng, value):
    """Return a document with a change at any depth."""
    if isinstance(value, dict) and value and rng.random() < 0.95:
        key = rng.choice(list(value))
        rest = {name: item for name, item in value.items() if name != key}
        if rng.random() < 0.1:
            return rest | rng.choice([{}, {rng.choice(TEXTS): value[key]}])
        return value | {key: changed_json(rng, value[key])}
    if isinstance(value, list) and rng.random() < 0.85:
        return changed_list(rng, value, lambda old: changed_json(rng, old))
    if isinstance(value, str) and rng.random() < 0.5:
        return changed_bytes(rng, value.encode(errors="replace")).decode(errors="surrogateescape")
    nested = 0
    for _ in range(rng.choice([1, 3, 300])):
        nested = ["add", nested, 1]
    numbers = [integer(rng), integer(rng), real(rng), 10**400, -(10**400)]
    return rng.choice([None, True, [], {}, [value], {"a": value}, nested, *numbers, *TEXTS[:8]])
