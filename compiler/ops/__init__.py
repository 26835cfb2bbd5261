"""The core operators, each defined once as a tensor expression. They know no target.

`definition` says how one is written. The other modules hold a family each.
"""
