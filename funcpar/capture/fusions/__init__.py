"""Finds sequences of calls that a fused op can replace, while the function is traced.

`fusion.py` has the matcher, and `patterns.py` lists the patterns. Each stands in a module that is named for
its fused op, of which `add_relu.py` is the simplest.

To add a fusion:

1. Define its fused op in `funcpar/ops/`, as `ops/fused_op.py` describes.
2. Write a module here with one step for each torch call in the pattern. The first step runs its call as it
   was written, gives `fusion.start` the ops that it recorded, and names with `Match.relying_on` the tensors
   that must not change. It notes a fact about its result with `fusion.note`. The last step gets that fact
   back with `fusion.recall`, and returns the fused op's result through `fusion.finish`. A step that does not
   apply returns NotImplemented. To replace a single call, a step just returns the fused op's result, and
   uses none of these.
3. List the steps in the module's `STEPS`, each with the torch functions that spell its call, and add those
   to `_STEPS` in `patterns.py`, before any pattern that would take the same call and fuse less.
4. Compare it with eager PyTorch in `tests/capture/fusions/`.
5. See to `CAPTURE_REVISION` in `ir/graph.py`, since graphs change.

A pattern of much arithmetic, such as `rms_norm.py`, has `replacements` and `LAST_OPS` in place of steps. It
reads the expression of a call's result (`expressions.py`), whatever the calls that spelled it.

A fusion works above autograd, so its op brings its own backward pass. To replace one ATen op on the
finished tape, whether in forward or in backward, write a rewrite in `capture/rewrites/` instead.
"""
