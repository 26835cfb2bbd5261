"""A bfloat16 is held as its bits, in a uint16, and computed with as a float32."""

from __future__ import annotations

from .values import Value


def from_bits(bits: Value) -> Value:
    return (bits.cast("uint32") << 16).reinterpret("float32")


def to_bits(x: Value) -> Value:
    """Round to the nearest, and from halfway to the even."""
    x = x.cast("float32")
    bits = x.reinterpret("uint32")
    high = bits >> 16
    rounded = (bits + (high & 1) + 0x7FFF) >> 16
    # A NaN must neither carry into the sign nor lose all of its fraction.
    return x.equals(x).select(rounded, high | 0x40).cast("uint16")
