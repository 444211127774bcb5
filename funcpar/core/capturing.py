"""Whether `shard` is tracing the caller. It stands below capture so that the fused ops can ask."""

import contextvars

CAPTURING = contextvars.ContextVar("capturing", default=False)


def is_capturing() -> bool:
    return CAPTURING.get()
