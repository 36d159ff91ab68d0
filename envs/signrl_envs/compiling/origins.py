"""Tells a library's functions, which are used as they are, from the user's, which are read."""

import os
import random
import sys
import sysconfig
import types
from typing import Any

import numpy as np

_LIBRARIES = {"numba", "numpy", "scipy", "sympy", "pandas", "torch", "gymnasium", *sys.stdlib_module_names}
_STANDARD_FOLDER = os.path.dirname(random.__file__)
_ROUTINES = (types.FunctionType, types.BuiltinFunctionType, type, np.ufunc, type(np.sum))

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def home_of(function: Any) -> str:
    """The module of a plain function. Not `__module__`, which a decorator may have copied from another."""
    return str(function.__globals__.get("__name__")) if isinstance(function, types.FunctionType) else ""


def is_library(value: Any) -> bool:
    """Whether this is a library's function or class. A `partial` or a bound method is not: it carries data."""
    if not isinstance(value, _ROUTINES):
        return False
    if isinstance(value, types.FunctionType):
        package = home_of(value).partition(".")[0]
        if package in sys.stdlib_module_names:  # A user's own file may be named `wave.py`.
            return str(value.__globals__.get("__file__")).startswith(_STANDARD_FOLDER)
        return package in _LIBRARIES
    if isinstance(value, types.BuiltinFunctionType):
        return isinstance(value.__self__, types.ModuleType | None)
    if isinstance(value, np.ufunc):
        return True
    package = value.__module__.partition(".")[0]
    if package in sys.stdlib_module_names:  # `exec` gives a user's class the module "builtins".
        module = sys.modules.get(value.__module__)
        is_standard = getattr(module, "__file__", _STANDARD_FOLDER).startswith(_STANDARD_FOLDER)
        return is_standard and getattr(module, value.__name__, None) is value
    return package in _LIBRARIES


def is_installed(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return file.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))


def is_lambdified(code: types.CodeType) -> bool:
    return code.co_name == "_lambdifygenerated"  # Not by its file, which cloudpickle renames.
