"""The converters, a module for each family. Importing this package registers them all."""

from . import elementwise, images, indexing, products, recurrent, reductions, shapes

__all__ = ["elementwise", "images", "indexing", "products", "recurrent", "reductions", "shapes"]
