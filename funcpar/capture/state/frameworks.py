"""Tells the code of Python, NumPy, PyTorch and funcpar from the user's, which includes other libraries'."""

import functools
import os
import sys
import sysconfig
import types

import numpy as np
import torch
import torch.nn.utils.parametrize

_FRAMEWORK_PACKAGES = {*sys.builtin_module_names, "torch", "numpy"}
_FUNCPAR = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_FRAMEWORKS = tuple(
    path + os.sep for path in (os.path.dirname(torch.__file__), os.path.dirname(np.__file__), _FUNCPAR)
)
_CAPTURES_FOLDERS = tuple(os.path.join(_FUNCPAR, name, "") for name in ("capture", "_torch"))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_FOLLOWED = (
    os.path.join(os.path.dirname(torch.nn.modules.__file__), ""),
    torch.nn.utils.parametrize.__file__,
)


def has_users_globals(code: types.CodeType) -> bool:
    """Whether the globals that the code reads are state of the user's.

    Some of the frameworks' are: the hooks for all modules, the functions that layers call, which programs
    patch, the cache of parametrisations, and the environment.
    """
    filename = code.co_filename
    return not is_framework_file(filename) or filename.startswith(_FOLLOWED) or code is os.getenv.__code__


@functools.cache
def is_framework_file(filename: str) -> bool:
    """Whether it belongs to Python, NumPy, PyTorch or funcpar, whose globals are no state of the user's."""
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" + os.sep not in filename
    return is_standard or filename.startswith((*_FRAMEWORKS, "<frozen "))


def is_captures_patch(function: types.FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_CAPTURES_FOLDERS)


def is_framework_module(name: str) -> bool:
    filename = vars(sys.modules[name]).get("__file__") if name in sys.modules else None
    return is_framework_file(filename) if filename else name.partition(".")[0] in _FRAMEWORK_PACKAGES


def is_layers_module(name: str) -> bool:
    """Whether it defines PyTorch's layers. Their globals are guarded, but capture itself changes some."""
    return name.startswith(f"{torch.nn.modules.__name__}.")
