"""Shortens another library's error to a phrase, for one of the command's own sentences."""

import textwrap


def cause_of(error: BaseException) -> str:
    """Returns the start of the error's message on one line, or its type's name if it has no message."""
    return textwrap.shorten(str(error), 200, placeholder=" ...").rstrip(".") or type(error).__name__
