"""Says whether `shard` is tracing the calling code.

The flag lives here, not in `capture/`, so that code which capture imports, such as the fused ops, can read
it.
"""

import contextvars

CAPTURING = contextvars.ContextVar("capturing", default=False)


def is_capturing() -> bool:
    return CAPTURING.get()
