"""The fused op `batch_norm`, on tensors `[..., C]` whose last dimension holds the channels.

formulas.py   the arithmetic, in plain PyTorch
passes.py     the five custom ops, and the derivative that ties them together
group.py      the sums over a process group, for ranks that share their statistics
function.py   the function that users call, and the op's record
"""
