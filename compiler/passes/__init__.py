"""Simplifications from graph to graph. None depends on the target."""
