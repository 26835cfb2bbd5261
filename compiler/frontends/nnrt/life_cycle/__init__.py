"""NNRt's devices, compilations and executors, over `nnkiln.compile` and `nnkiln.load`.

Only compiling imports TVM. Loading a cache and running it need NumPy alone.
"""
