"""The errors that funcpar raises. Each message names the cause and the fix."""

import torch


class Error(Exception):
    """The base class of every error that funcpar raises itself."""


class ArgumentError(Error, ValueError):
    """An argument has a value that funcpar cannot use: a wrong shape, size, axis, spec or option."""


class ArgumentTypeError(Error, TypeError):
    """An argument has a type or dtype that funcpar cannot use."""


class CaptureError(Error, RuntimeError):
    """The function does something that one static graph cannot express."""


class RuleError(Error, ValueError):
    """A sharding rule does not fit its op, or gives other numbers than the whole op."""


class RankError(Error, RuntimeError):
    """The ranks do not match the mesh, disagree with each other, or one of them failed."""


class OutOfMemoryError(Error, torch.OutOfMemoryError):
    """A device ran out of memory during a call."""


class RankOutOfMemoryError(RankError, OutOfMemoryError):
    """Another rank's device ran out of memory. `except torch.OutOfMemoryError` thus works on every rank."""


class RankInterrupt(RankError, KeyboardInterrupt):
    """Another rank got a Ctrl-C during a call. `except KeyboardInterrupt` thus works on every rank."""

    has_arrived_here = False
    """Whether this rank has received a Ctrl-C of its own since the error was raised."""


class BackendError(Error, RuntimeError):
    """The chosen kernel backend cannot run here."""


class PlanError(Error, ValueError):
    """No plan fits in memory, the problem is too large to plan, or a given plan is for another call."""


class FileError(Error, ValueError):
    """A plan file, a hardware file or a checkpoint cannot be read or written."""


class MismatchError(FileError):
    """A checkpoint holds other names, shapes or dtypes than those that were asked for."""


class MissingFileError(FileError, FileNotFoundError):
    """There is no file at the path."""
