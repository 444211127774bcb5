"""Tells the frameworks' code from the user's. The frameworks are Python, NumPy, funcpar, and PyTorch with
SymPy, which holds its symbolic sizes. All other libraries count as the user's."""

import functools
import importlib.util
import os
import sys
import sysconfig
import types
from typing import Any

import torch
import torch.nn.utils.parametrize


def _folder_of(package: str) -> str:
    """Returns the folder of an installed package, without importing it."""
    spec: Any = importlib.util.find_spec(package)
    return os.path.join(os.path.dirname(spec.origin), "")


_FRAMEWORK_PACKAGES = {*sys.builtin_module_names, "torch", "numpy"}
_FUNCPAR = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_TORCH_AND_FUNCPAR = (os.path.join(_FUNCPAR, ""), *map(_folder_of, ("torch", "sympy", "mpmath")))
_FRAMEWORKS = (*_TORCH_AND_FUNCPAR, _folder_of("numpy"))
_TRACER_FOLDERS = tuple(os.path.join(_FUNCPAR, name, "") for name in ("capture", "_torch"))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_FILES_WITH_USERS_GLOBALS = (
    os.path.join(os.path.dirname(torch.nn.modules.__file__), ""),
    torch.nn.utils.parametrize.__file__,
)


def has_users_globals(code: types.CodeType) -> bool:
    """Returns whether the globals that the code reads are state that the user may change.

    Some of the frameworks' are: the hooks for all modules, the functions that layers call, which programs
    patch, the cache of parametrisations, and the environment.
    """
    filename = code.co_filename
    if not is_framework_file(filename):
        return True
    return filename.startswith(_FILES_WITH_USERS_GLOBALS) or code is os.getenv.__code__


@functools.cache
def is_framework_file(filename: str) -> bool:
    """Returns whether a source file belongs to Python, NumPy, PyTorch or funcpar."""
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" + os.sep not in filename
    return is_standard or filename.startswith((*_FRAMEWORKS, "<frozen "))


def is_torch_or_funcpar_file(filename: str) -> bool:
    """Returns whether a source file belongs to funcpar, or to PyTorch and its SymPy."""
    return filename.startswith(_TORCH_AND_FUNCPAR)


def is_tracers_function(function: types.FunctionType) -> bool:
    """Returns whether the function is the tracer's own, as those are that it patches into PyTorch."""
    return function.__code__.co_filename.startswith(_TRACER_FOLDERS)


def is_framework_module(name: str) -> bool:
    """Returns whether the module of this name belongs to Python, NumPy, PyTorch or funcpar."""
    filename = vars(sys.modules[name]).get("__file__") if name in sys.modules else None
    if filename:
        return is_framework_file(filename)
    package, _, _ = name.partition(".")
    return package in _FRAMEWORK_PACKAGES


def defines_layers(name: str) -> bool:
    """Returns whether the module of this name is one of those that define PyTorch's layers."""
    return name.startswith(f"{torch.nn.modules.__name__}.")
