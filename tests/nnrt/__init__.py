"""A package, so that the top-level nnrt.py cannot hide it from `python -m pytest`."""
