"""Finds sequences of calls that a fused op can replace, while the function is traced.

`fusion.py` has the matcher, and `patterns.py` lists the patterns. Each stands in a module that is named for
its fused op, of which `add_relu.py` is the simplest.
"""
