"""What the rules of all attention kernels share: which scores are computed, and how to even those out.

In a rule `q` counts the queries, `k` the keys, and `d` and `e` the widths of keys and of values.
"""

import math
from typing import Any

from funcpar.core.kernel_time import AttentionShape

_STRIPES = 16
"""With its share of each of so many parts of a causal sequence, no rank has over 1/16 more than the mean."""
_LEAST_RUN = 128
"""Shorter runs of queries would leave a kernel's tiles part empty."""


def flops(sizes: Any, products_of_d: int, products_of_e: int) -> float:
    """Returns the customary count for a pass that has so many matmuls over each width."""
    scores = sizes["b"] * sizes["h"] * sizes["g"] * sizes["q"] * sizes["k"]
    return 2 * scores * (products_of_d * sizes["d"] + products_of_e * sizes["e"])


def causal_share(sizes: Any, window: int = 0) -> float:
    """Returns the share of its scores that the busiest rank computes, if a query sees no later key."""
    n_queries, n_keys = sizes.whole["q"], sizes["k"]
    if n_queries == 0 or n_keys == 0:
        return 1
    most_seen = min(n_queries, n_keys, window or math.inf)
    mean_seen = most_seen * (1 - most_seen / (2 * n_queries))
    # A rank with later queries sees more. Over all queries, their mean position is a half.
    return min(mean_seen * 2 * sizes.latest_position("q"), most_seen) / n_keys


def kernel_shape(sizes: Any, share: float, is_backward: bool, is_portable: bool) -> AttentionShape:
    """Returns the shape of a kernel that computes this share of its scores."""
    heads, width = sizes["b"] * sizes["h"] * sizes["g"], (sizes["d"] + sizes["e"]) / 2
    return AttentionShape(heads, sizes["q"], share * sizes["k"], width, is_backward, is_portable)


def stripes_for(queries: Any, ranks: int) -> dict[str, int]:
    """Returns a rule's `stripes` for causal attention, given the description of its queries.

    There are none if the batch alone can keep the ranks busy, since they would only slow the search.
    """
    batch, _, length, _ = queries.shape
    if batch >= ranks:
        return {}
    most = min(4 * _STRIPES, length // _LEAST_RUN // ranks * batch)
    is_fixed = type(queries.template[2]) is int
    counts = [*range(_STRIPES, most + 1), *range(min(most, _STRIPES), 1, -1)] if is_fixed else [_STRIPES]
    count = next((count for count in counts if count <= most and length % count == 0), None)
    return {"q": count} if count else {}
