"""Capture: from a function and example arguments to one functional graph of ATen ops."""

from funcpar.capture.captured import Backward, Captured
from funcpar.capture.trace import capture
from funcpar.core.capturing import is_capturing

__all__ = ["Backward", "Captured", "capture", "is_capturing"]
