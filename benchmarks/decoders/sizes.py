"""The bytes that a Llama-shaped model needs at least, from its Hugging Face configuration."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# An integer weight shares a float16 scale with 31 others.
_STORED_BITS = {4: 4.5, 8: 8.5, 16: 16, 32: 32}


def weight_bytes(config: Mapping[str, Any], bits: int) -> float:
    """Count each matrix once. The embedding is the head's matrix."""
    width: int = config["hidden_size"]
    layer_rows = 2 * width + 2 * _key_width(config) + 3 * config["intermediate_size"]
    rows: int = config["num_hidden_layers"] * layer_rows + config["vocab_size"]
    return rows * width * _STORED_BITS[bits] / 8


def cache_bytes(config: Mapping[str, Any], bits: int, context: int) -> int:
    """Beside narrow weights, the cache is float16."""
    layers: int = config["num_hidden_layers"]
    return 2 * layers * context * _key_width(config) * (4 if bits == 32 else 2)


def _key_width(config: Mapping[str, int]) -> int:
    return config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
