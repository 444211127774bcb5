"""The list of fusion patterns.

linear or addmm -> reshapes -> GELU, called or written out      bias_gelu
linear or addmm -> reshapes -> dropout -> add                   bias_dropout_add
scaled_dot_product_attention, with its masks and grouped heads  attention
batch norm, then ReLU or add -> ReLU if they follow             batch_norm
add -> ReLU                                                     add_relu
F.rms_norm, or its formula                                      rms_norm
F.layer_norm under CUDA's autocast                              layer_norm
SiLU or GELU, called or written out -> multiply                 swiglu
the arithmetic of a rotary embedding                            rope
soft cap -> cast -> reshapes -> cross_entropy                   cross_entropy
the two matmuls of a layer of experts, and the gate between     experts
"""

import functools
from collections import defaultdict
from typing import Any

from funcpar._torch.ops import Op
from funcpar.capture.fusions import (
    add_relu,
    attention,
    batch_norm,
    bias_dropout_add,
    bias_gelu,
    cross_entropy,
    experts,
    layer_norm,
    linear,
    rms_norm,
    rope,
    swiglu,
)
from funcpar.capture.fusions.fusion import FindReplacements, PatternStep, Steps

# The first step that accepts a call gets it. `add_relu` accepts any sum, so it follows all that fuse more.
_STEPS: Steps = [
    *linear.STEPS,
    *bias_gelu.STEPS,
    *bias_dropout_add.STEPS,
    *attention.STEPS,
    *batch_norm.STEPS,
    *add_relu.STEPS,
    *rms_norm.STEPS,
    *layer_norm.STEPS,
    *cross_entropy.STEPS,
    *experts.STEPS,
]


def _try_in_order(steps: list[PatternStep], /, *args: Any, **kwargs: Any) -> Any:
    for step in steps:
        result = step(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented


def _steps_by_function() -> dict[Any, PatternStep]:
    candidates = defaultdict(list)
    for step, functions in _STEPS:
        for function in functions:
            candidates[function].append(step)
    return {function: functools.partial(_try_in_order, steps) for function, steps in candidates.items()}


PATTERNS = _steps_by_function()
"""For each torch function that some pattern looks for, one step that tries those patterns in order."""


def _patterns_by_last_op() -> dict[Op, list[FindReplacements]]:
    patterns = defaultdict(list)
    for module in rms_norm, swiglu, rope:
        for op in module.LAST_OPS:
            patterns[op].append(module.replacements)
    return dict(patterns)


BY_LAST_OP = _patterns_by_last_op()
"""For each op with which an expression may end, the patterns that look at it."""
