"""Finds sequences of calls that a fused op can replace, while the function is traced.

`fusion.py` has the matcher, and `patterns.py` lists the patterns. Each stands in a module that is named for
its fused op, of which `add_relu.py` is the simplest.

To add a fusion:

1. Define its fused op in `funcpar/ops/`, as `ops/fused_op.py` describes.
2. Write a module here with one step for each torch call in the pattern. An early step runs its call as it
   was written, and notes a fact about the result with `fusion.note`. The last step gets that fact back with
   `fusion.recall`, and returns the fused op's result through `fusion.finish`. A step that does not apply
   returns NotImplemented.
3. List the steps in the module's `STEPS`, each with the torch functions that spell its call, and add those
   to `_STEPS` in `patterns.py`, before any pattern that would take the same call and fuse less.
4. Compare it with eager PyTorch in `tests/capture/fusions/`.

A fusion works above autograd, so its op brings its own backward pass. To replace one ATen op on the
finished tape, whether in forward or in backward, write a rewrite in `capture/rewrites/` instead.
"""
