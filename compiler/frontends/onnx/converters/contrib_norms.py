"""ONNX Runtime's norms of a sum: of a residual connection, or of embeddings."""

from __future__ import annotations

from functools import reduce as fold

from .....ir.checks import require_at_most
from .....ir.graph import FLOATS, Tensor
from .....ir.operator import number
from .....runtime.errors import Error
from ....ops import elementwise as e
from ....ops.broadcasting import stretched_to
from ....ops.guards import gather
from ....ops.movement import broadcast_to, narrow, reshape
from ....ops.quantized import BYTES, dequantize
from ....ops.reduction import reduce, widened
from ....ops.requirements import as_scalar, require_rank, require_shape
from ..contrib import contrib
from .contrib_fused import with_bias
from .norms import layer_normalization, simplified_layer_normalization

_EPSILON = 1e-12


@contrib(
    "SkipLayerNormalization",
    "input:T skip:T gamma:T beta:T? bias:T?",
    "epsilon:FLOAT?",
    4,
    T=FLOATS,
)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Tensor]:
    total = _residual_sum(x, skip, bias)
    result, centre, inverse = _normalized(total, gamma, beta, epsilon)
    return [e.cast(result, dtype=x.dtype), centre, inverse, e.cast(total, dtype=x.dtype)]


@contrib(
    "SkipSimplifiedLayerNormalization",
    "input:T skip:T gamma:T bias:T?",
    "epsilon:FLOAT?",
    4,
    T=FLOATS,
)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = _EPSILON
) -> list[Tensor]:
    total = _residual_sum(x, skip, bias)
    require_shape(gamma, total.shape[-1:], "gamma")
    result, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    centre = broadcast_to(number(0, inverse.dtype), shape=inverse.shape)  # none is subtracted
    return [result, centre, inverse, e.cast(total, dtype=x.dtype)]


def _residual_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    require_rank(x, 2)
    return e.add(with_bias(x, bias), widened(stretched_to(skip, x.shape, "skip")))


def _normalized(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> list[Tensor]:
    """Return the result, the mean and the inverse of the standard deviation."""
    require_shape(gamma, x.shape[-1:], "gamma")
    if beta is not None:
        require_shape(beta, x.shape[-1:], "beta")
    return layer_normalization(x, gamma, beta, output_count=3, epsilon=epsilon)


@contrib(
    "EmbedLayerNormalization",
    "input_ids:int32 segment_ids:int32? word_embedding:T position_embedding:T segment_embedding:T? "
    "gamma:T beta:T mask:int32? position_ids:int32?",
    "epsilon:FLOAT? mask_index_type:INT?",
    3,
    T=FLOATS,
)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,  # says only whether anything reads the second output
) -> list[Tensor]:
    rows = _look_up(ids, segment_ids, position_ids, words, places, segments)
    total = fold(e.add, map(widened, rows))
    result = _normalized(total, gamma, beta, epsilon)[0]
    return [
        e.cast(result, dtype=words.dtype),
        _lengths(ids, mask),
        e.cast(total, dtype=words.dtype),
    ]


@contrib(
    "QEmbedLayerNormalization",
    "input_ids:int32 segment_ids:int32? word_embedding:T position_embedding:T segment_embedding:T? "
    "gamma:T beta:T mask:int32? word_embedding_scale:float32 position_embedding_scale:float32 "
    "segment_embedding_scale:float32? gamma_scale:float32 beta_scale:float32 "
    "word_embedding_zero_point:T position_embedding_zero_point:T segment_embedding_zero_point:T? "
    "gamma_zero_point:T beta_zero_point:T",
    "epsilon:FLOAT? mask_index_type:INT?",
    2,
    T=BYTES,
)
def quantized_embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    *parameters: Tensor | None,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> list[Tensor]:
    def real(x: Tensor, position: int) -> Tensor:
        scale, zero = parameters[position], parameters[position + 5]
        if scale is None or zero is None:
            raise Error("segment_embedding lacks its scale or its zero point; it needs both")
        return dequantize(x, as_scalar(scale, "a scale"), as_scalar(zero, "a zero point"))

    rows = _look_up(ids, segment_ids, None, words, places, segments)
    total = fold(e.add, (real(x, position) for position, x in enumerate(rows)))
    return [_normalized(total, real(gamma, 3), real(beta, 4), epsilon)[0], _lengths(ids, mask)]


def _look_up(
    ids: Tensor,
    segment_ids: Tensor | None,
    position_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
) -> list[Tensor]:
    """Return the rows of each table that there is."""
    require_rank(ids, 2, "input_ids", exact=True)
    require_rank(words, 2, "word_embedding", exact=True)
    for role, table in ("position_embedding", places), ("segment_embedding", segments):
        if table is not None:
            require_rank(table, 2, role, exact=True)
            require_shape(table, (table.shape[0], words.shape[1]), role)
    if (segment_ids is None) != (segments is None):
        raise Error("it must have both of segment_ids and segment_embedding, or neither")
    rows = [gather(words, ids, 0)]
    if position_ids is None:
        length, most = ids.shape[1], places.shape[0]
        found = ("input_ids has ", length, " tokens; position_embedding has rows for ", most)
        require_at_most(length, most, *found)
        rows.append(narrow(places, 0, 0, length))
    else:
        rows.append(gather(places, stretched_to(position_ids, ids.shape, "position_ids"), 0))
    if segment_ids is not None and segments is not None:
        require_shape(segment_ids, ids.shape, "segment_ids")
        rows.append(gather(segments, segment_ids, 0))
    return rows


def _lengths(ids: Tensor, mask: Tensor | None) -> Tensor:
    """Count the ones in each row of the mask. Without one, the counts are 0."""
    if mask is None:
        return broadcast_to(number(0, "int32"), shape=ids.shape[:1])
    require_shape(mask, ids.shape, "mask")
    ones = e.cast(e.equal(mask, number(1, "int32")), dtype="int32")
    return reshape(reduce(ones, axes=(1,), reducer="sum"), shape=ids.shape[:1])
