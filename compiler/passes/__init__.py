"""Transformations of a graph that need no target."""
