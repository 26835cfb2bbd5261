"""The core operators, each defined once as a tensor expression, and compositions of them.

`ir/operator.py` says how one is written. None is told the target, but an attribute may state a
fact that only some targets use, as `is_narrow` does for x86's `pmaddubsw`.
"""
