"""GroupQueryAttention as it is written, with no state, held to ONNX Runtime."""

import numpy as np
import pytest

import nnkiln

HEADS, GROUPS, DEPTH, TABLE = 4, 2, 32, 16


def add_layer(m, packed=True, turned=0, extras=(), dtype=np.float32, **attributes):
    """Its inputs are named, so that all layers share them."""
    sliced = [m.Slice("x", [a * DEPTH], [b * DEPTH], [2]) for a, b in [(0, 4), (4, 6), (6, 8)]]
    qkv = ["x", None, None] if packed else sliced
    angles = m.normal(TABLE, turned // 2)
    tables = [np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)] if turned else [None] * 2
    return m.GroupQueryAttention(
        *(*qkv, "past_key", "past_value", "seqlens", "total", *tables, *extras),
        outputs=3,
        domain="com.microsoft",
        num_heads=HEADS,
        kv_num_heads=GROUPS,
        do_rotary=int(turned > 0),
        **attributes,
    )


def feed(m, queries, lengths, capacity, total, dtype=np.float32):
    batch = len(lengths)
    return {
        "x": m.normal(batch, queries, (HEADS + 2 * GROUPS) * DEPTH).astype(dtype),
        "past_key": m.normal(batch, GROUPS, capacity, DEPTH).astype(dtype),
        "past_value": m.normal(batch, GROUPS, capacity, DEPTH).astype(dtype),
        "seqlens": np.array(lengths, np.int32) - 1,
        "total": np.array(total, np.int32),
        "bias": m.normal(batch, 1, queries, total).astype(dtype),
        "positions": np.tile(np.arange(2, 2 + queries), (batch, 1)),
    }


def declare(m, first):
    past = ["batch", GROUPS, "past", "head_size"]
    shapes = {"x": ["batch", "sequence", first["x"].shape[2]], "seqlens": ["batch"]}
    shapes |= {"past_key": past, "past_value": past, "positions": ["batch", "sequence"]}
    shapes["bias"] = ["batch", 1, "sequence", "keys"]
    for name, array in first.items():
        m.input(array, shapes.get(name), name)


@pytest.mark.slow
def test_every_option_for_prompts_steps_and_both_kinds_of_caller(sketch):
    m = sketch(21)
    declare(m, feed(m, 5, [5], 0, 5))
    outputs = add_layer(m, turned=DEPTH, local_window_size=3)
    outputs += add_layer(m, False, 16, ["positions", "bias"], rotary_interleaved=1, softcap=1.5)
    outputs += add_layer(m, extras=[None, None, m.normal(HEADS)], scale=0.3)
    m.check(
        feed(m, 1, [6], 5, 6),
        feed(m, 3, [8], 5, 8),
        feed(m, 1, [6], 12, 6),  # the past has room for more
        feed(m, 5, [5], 12, 5),
        feed(m, 1, [6, 4], 5, 6),
        feed(m, 5, [5, 3], 0, 5),  # padded on the right
        outputs=outputs,
    )


@pytest.mark.slow
def test_float16_and_a_smooth_softmax(sketch):
    m, half = sketch(21), np.float16
    declare(m, feed(m, 5, [5], 0, 5, half))
    outputs = add_layer(m, turned=DEPTH, dtype=half, smooth_softmax=1)
    m.check(feed(m, 1, [6, 4], 5, 6, half), outputs=outputs, rtol=4e-3, atol=4e-3)


def test_bad_lengths_and_positions_are_errors(sketch, tmp_path):
    m = sketch(21)
    declare(m, feed(m, 5, [5], 0, 5))
    outputs = add_layer(m, turned=DEPTH)
    m.check(feed(m, 1, [6, 4], 12, 6), outputs=outputs)
    with nnkiln.load(tmp_path / "model.so") as net:
        for arguments, message in [
            ((1, [30], 5, 6), "seqlens_k must .* be below 6, but is 29"),
            ((3, [2], 5, 8), "seqlens_k must .* but is 1"),
            ((3, [2], 0, 2), "total_sequence_length is 2"),
            ((1, [17], 16, 17), "a position is out of range: .* to 15, but is 16"),
        ]:
            with pytest.raises(nnkiln.Error, match=message):
                net.run(feed(m, *arguments))
        net.run(feed(m, 1, [16], 15, 16))
