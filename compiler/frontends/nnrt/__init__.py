"""The frontend behind `nnkiln.nnrt`.

`Model` describes a network by index, as NNRt does, and `Builder` by name. Both record a `Recipe`
of calls to the builders in `families`. `declaration` says how a builder is written. Nothing that
needs TVM is imported here, since `life_cycle` must load without it.
"""
