"""Puts text from a model into C source, where it must stay text."""

from __future__ import annotations

import re

from ...runtime.text import terminable

# All but printable ASCII, and the quote, the backslash, the "?" of trigraphs and comment marks.
_UNSAFE = re.compile(rb'[^ -~]|["\\?]|(?<=\*)/|/(?=\*)')


def c_string(text: str) -> str:
    """Return a string literal, which is also safe inside a comment."""
    data = terminable(text).encode()
    return '"' + _UNSAFE.sub(lambda match: b"\\%03o" % match[0][0], data).decode() + '"'


def model_function(stem: str) -> str:
    """Return the name of the function that only the library with this file stem exports."""
    spelled = re.sub(r"[^\0-\x7f]", lambda match: f"u{ord(match[0]):04x}", stem)
    return "nnkiln_model_" + re.sub(r"[^A-Za-z0-9]", "_", spelled)
