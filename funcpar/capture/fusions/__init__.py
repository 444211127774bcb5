"""Finds runs of calls that a fused op can replace, while the function is traced."""
