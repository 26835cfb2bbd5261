"""The converters, a module for each family. Importing this package registers them all."""

from . import (
    activations,
    constants,
    elementwise,
    indexing,
    linear,
    norms,
    quantized,
    ranking,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)

__all__ = [
    "activations",
    "constants",
    "elementwise",
    "indexing",
    "linear",
    "norms",
    "quantized",
    "ranking",
    "recurrent",
    "reductions",
    "resizing",
    "shapes",
    "windows",
]
