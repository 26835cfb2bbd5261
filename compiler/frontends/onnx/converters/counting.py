"""Counting the n-grams in sequences of token numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce as fold

import numpy as np

from .....ir.graph import Tensor, constant
from .....ir.limits import FOLDED_BYTES, past_limit
from .....ir.operator import number
from .....ir.symbolic import maximum
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.movement import broadcast_to, concat, expand_dims, narrow, squeeze, take
from ....ops.reduction import reduce
from ....ops.requirements import require_shape
from ...common.operands import require_choice
from ...common.unsupported import unsupported
from ..registry import converter

# Each is a pass over the sequence, with a kernel of its own.
_MAX_SKIPS = 256


@converter("TfIdfVectorizer")
def count_grams(
    tokens: Tensor,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    """Every position is compared with every n-gram."""
    require_choice(mode, ("TF", "IDF", "TFIDF"), "mode")
    if tokens.rank not in (1, 2):
        raise Error(f"the input is {tokens}; its rank must be 1 or 2")
    pools = list(_pools(pool_int64s, ngram_counts))
    total = sum(map(len, pools))
    if not 0 < total == len(ngram_indexes) or min(ngram_indexes) < 0 or max_skip_count < 0:
        raise Error(f"the pool has {total} n-grams; each needs an index, and none may be negative")
    if len(set(ngram_indexes)) < total:
        raise unsupported("ngram_indexes repeats an index; give each n-gram its own")
    if (width := max(ngram_indexes) + 1) > FOLDED_BYTES // 8:
        raise past_limit(
            f"ngram_indexes asks for {width:,} outputs", FOLDED_BYTES // 8, "use fewer"
        )
    if isinstance(tokens.shape[-1], int):  # a longer skip leaves the sequence
        max_skip_count = min(max_skip_count, tokens.shape[-1])
    if max_skip_count > _MAX_SKIPS:
        raise past_limit(f"max_skip_count is {max_skip_count}", _MAX_SKIPS, "skip fewer")
    wide, batch = e.cast(tokens, dtype="int64"), tokens.shape[:-1]
    counts = []
    for length, grams in enumerate(pools, 1):
        steps = range(1, max_skip_count + 2 if length > 1 else 2)
        found = broadcast_to(number(0, "float32"), shape=(*batch, len(grams)))
        if len(grams) and min_gram_length <= length <= max_gram_length:
            found = fold(e.add, (_occurrences(wide, grams, step) for step in steps))
        counts.append(found)
    scores = concat(*counts, axis=len(batch))
    if mode == "IDF":
        scores = e.minimum(scores, number(1, "float32"))
    if weights and mode != "TF":
        require_shape(factors := constant(weights, "float32"), (total,), "weights")
        scores = e.multiply(scores, factors)
    # An output that no n-gram names reads a column of zeros at the end.
    zeros = broadcast_to(number(0, "float32"), shape=(*batch, 1))
    sources = np.full(width, total)
    sources[list(ngram_indexes)] = range(total)
    return take(concat(scores, zeros, axis=len(batch)), constant(sources), axis=len(batch))


def _pools(items: Sequence[int], starts: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield the n-grams of each length from 1, as rows."""
    for length, (start, end) in enumerate(zip(starts, [*starts[1:], len(items)], strict=False), 1):
        if not 0 <= start <= end <= len(items) or (end - start) % length:
            raise Error(f"ngram_counts is {list(starts)}; it must cut the pool into whole n-grams")
        yield np.array(items[start:end], np.int64).reshape(-1, length)


def _occurrences(tokens: Tensor, grams: np.ndarray, step: int) -> Tensor:
    axis = tokens.rank - 1
    places = maximum(tokens.shape[-1] - (grams.shape[1] - 1) * step, 0)
    matches = (
        e.equal(expand_dims(narrow(tokens, axis, i * step, places), [-1]), constant(column))
        for i, column in enumerate(grams.T)
    )
    hits = e.cast(fold(e.logical_and, matches), dtype="float32")
    return squeeze(reduce(hits, axes=(axis,), reducer="sum"), [axis])
