"""Times a transformer's feed-forward block with one level of Strassen's algorithm, and without.

The sums of the weights' quarters are made beforehand. "Products alone" leaves out every addition,
so it gives a wrong answer and the most that any fusion of them could gain.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import nnkiln
from nnkiln.tools.timing import Call, time_interleaved

from .layers.graphs import Net
from .report import markdown_table

# Tokens, features and hidden units: ViT-Base, and MiniLM at two lengths.
_BLOCKS = ((198, 768, 3072), (128, 384, 1536), (512, 384, 1536))


def _plain(net: Net, x: str, weight: NDArray[Any]) -> str:
    return net("MatMul", x, weight)


def _seven(weight: NDArray[Any]) -> list[NDArray[Any]]:
    (e, f), (g, h) = (np.hsplit(half, 2) for half in np.vsplit(weight, 2))
    return [e + h, e, f - h, g - e, h, e + f, g + h]


def _strassen(net: Net, x: str, weight: NDArray[Any]) -> str:
    halves = net.outputs(2, "Split", x, axis=0, num_outputs=2)
    (a, b), (c, d) = (net.outputs(2, "Split", half, axis=1, num_outputs=2) for half in halves)
    add, sub = partial(net, "Add"), partial(net, "Sub")
    lefts = add(a, d), add(c, d), a, d, add(a, b), sub(c, a), sub(b, d)
    m = [net("MatMul", *pair) for pair in zip(lefts, _seven(weight), strict=True)]
    top = add(add(sub(m[0], m[4]), m[3]), m[6]), add(m[2], m[4])
    bottom = add(m[1], m[3]), add(add(sub(m[0], m[1]), m[2]), m[5])
    return net("Concat", net("Concat", *top, axis=1), net("Concat", *bottom, axis=1), axis=0)


def _block(product: Callable[[Net, str, NDArray[Any]], str], net: Net, *sizes: int) -> list[str]:
    tokens, features, hidden = sizes
    x = net("Gelu", product(net, net.input(tokens, features), net.weights(features, hidden)))
    return [product(net, x, net.weights(hidden, features))]


def _products_alone(net: Net, tokens: int, features: int, hidden: int) -> list[str]:
    weights = [*_seven(net.weights(features, hidden)), *_seven(net.weights(hidden, features))]
    return [net("MatMul", net.input(tokens // 2, len(weight)), weight) for weight in weights]


def main() -> None:
    ways: dict[str, Callable[..., list[str]]] = {
        "Plain": partial(_block, _plain),
        "Strassen": partial(_block, _strassen),
        "Products alone": _products_alone,
    }
    rows = []
    for sizes in _BLOCKS:
        with tempfile.TemporaryDirectory(prefix="nnkiln-") as folder:
            calls: dict[str, Call] = {}
            for number, (name, build) in enumerate(ways.items()):
                net = Net()
                path = nnkiln.compile(
                    net.model(build(net, *sizes)), Path(folder, f"way{number}.so")
                )
                calls[name] = partial(nnkiln.load(path, 1).run, net.feed)
            plain, *others = time_interleaved(calls, 1.0, 10, rests=False).values()
        speedups = (f"{plain.median_ms / other.median_ms:.2f}" for other in others)
        rows.append(["x".join(map(str, sizes)), f"{plain.median_ms:.2f}", *speedups])
    print(markdown_table(["Block", "Plain (ms)", *list(ways)[1:]], rows))


if __name__ == "__main__":
    main()
