"""How one layer is computed, and the JSON in which records and libraries keep that."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ....runtime.errors import Error, ReturnCode
from ...ops.narrow import Array
from .layers import PRECISIONS, Layer


@dataclass(frozen=True, eq=False)
class Encoding:
    """What calibration says of a layer's input, with a number for each channel.

    A convolution's input is `(code - zero) * scales`. A matmul rounds each row of
    `(x - means) / scales`, which only evens out the channels.
    """

    scales: Array
    means: Array
    zero: int = 0


@dataclass(frozen=True, eq=False)
class Setting:
    precision: str
    limit: int = 127  # for int8, the largest code of a weight
    encoding: Encoding | None = None

    def as_json(self) -> dict[str, Any]:
        entry: dict[str, Any] = {"precision": self.precision}
        if self.precision == "int8":
            entry["limit"] = self.limit
        if self.encoding:
            entry["zero"] = self.encoding.zero
            entry["scales"], entry["means"] = (
                _text(self.encoding.scales),
                _text(self.encoding.means),
            )
        return entry


Plan: TypeAlias = Mapping[Layer, Setting]


def storable(values: Array) -> Array:
    """Round to the bfloat16 in which they are stored, so that a record builds the same library."""
    return values.astype("bfloat16").astype(np.float32)


def _text(values: Array) -> str:
    return base64.b64encode(values.astype("bfloat16").tobytes()).decode()


def read_setting(entry: Mapping[str, Any], layer: Layer) -> Setting:
    def vector(key: str) -> Array:
        values = np.frombuffer(base64.b64decode(entry[key], validate=True), "bfloat16")
        if values.shape != layer.x.shape[-1:] or not np.isfinite(values).all():
            raise ValueError(f"{key} is not a finite number for each channel")
        return values.astype(np.float32)

    try:
        precision, limit, encoding = entry["precision"], entry.get("limit", 127), None
        if precision not in PRECISIONS:
            raise ValueError(f"its precision is none of {', '.join(PRECISIONS)}")
        if precision == "int8" and (layer.is_convolution or "scales" in entry):
            encoding = Encoding(vector("scales"), vector("means"), entry["zero"])
            if encoding.zero not in range(256) or (encoding.scales <= 0).any():
                raise ValueError("its zero point or its scales are out of range")
        if limit not in range(1, 128):
            raise ValueError("its limit is not from 1 to 127")
    except (KeyError, TypeError, ValueError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        message = f"the stored precision of {layer.name} is damaged: {reason}; tune again"
        raise Error(message, ReturnCode.INVALID_FILE) from None
    return Setting(precision, int(limit), encoding)
