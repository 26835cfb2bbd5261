"""Names come from other people's models, and may hold any characters."""

from __future__ import annotations


def inert(text: str) -> str:
    """Spell out each character that a terminal would obey, or that would reorder a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def terminable(text: str) -> str:
    """Spell out what a UTF-8 string that ends in a zero byte cannot hold: NUL and surrogates."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace").decode()
