"""The DTensors that funcpar hands out, which behave as whole tensors outside a sharded call.

`tensor.py` defines their class, `SplitTensor`. Each op on one goes to `dispatch.py`, which picks one of four
ways to run it:

- `elementwise.py` runs pointwise ops and optimizers' updates on the pieces.
- `reductions.py` runs norms and a few other reductions on the pieces, with one small collective.
- `by_rule.py` runs an op on the pieces if its sharding rule allows the operands' layouts.
- `on_whole.py` runs any other op on the gathered operands.

None of those imports the class. They make their results with the `wrap` function in the `SplitCall` that they
are given. Every module here but `pickling.py` imports DTensor, which is slow, so they are imported late.
"""
