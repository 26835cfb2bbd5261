"""The stored form of what has been built: JSON, and then the runs of bytes that it refers to.

Reading it runs no code. It only fills in the fields of plain classes that are already imported.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral
from typing import Any

from ...schedules.choices import Choices
from ...toolchain import cache

_PACKAGE = __name__.partition(".")[0]


def load(key: str) -> Any:
    """Return None if the entry is missing or damaged."""
    stored = cache.load("kernels", key)
    try:
        return None if stored is None else decode(stored)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def save(key: str, encoded: bytes) -> None:
    cache.save("kernels", key, encoded)


def encode(built: object) -> bytes:
    runs = bytearray()

    def plain(value: Any) -> object:
        if value is None or isinstance(value, bool | float | str):
            return value
        if isinstance(value, Integral):
            return int(value)
        if isinstance(value, tuple):
            return list(map(plain, value))
        if isinstance(value, bytes):
            runs.extend(value)
            return {"bytes": [len(runs) - len(value), len(runs)]}
        if isinstance(value, Mapping):
            return {"items": plain(tuple(value.items()))}
        kind = type(value)
        state = {name: plain(getattr(value, name)) for name in _field_names(kind)}
        return {"class": [kind.__module__, kind.__qualname__], "fields": state}

    return json.dumps(plain(built), separators=(",", ":")).encode() + b"\n" + runs


def decode(encoded: bytes) -> Any:
    text, _, runs = encoded.partition(b"\n")

    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(restored, value))
        if not isinstance(value, dict):
            return value
        if "bytes" in value:
            return runs[slice(*value["bytes"])]
        if "items" in value:
            return dict(restored(value["items"]))
        module, name = value["class"]
        kind = vars(sys.modules[module])[name]
        names, instance = _field_names(kind), object.__new__(kind)
        vars(instance).update({field: restored(value["fields"][field]) for field in names})
        return instance

    return restored(json.loads(text))


def _field_names(kind: type) -> list[str]:
    """Not what an instance has memoised: a hash holds only in the process that took it."""
    if kind is Choices:
        return list(vars(Choices()))
    if not (is_dataclass(kind) and kind.__module__.startswith(f"{_PACKAGE}.")):
        raise TypeError(f"a {kind.__qualname__} is not plain data")
    return [field.name for field in fields(kind)]
