"""
Snapshots of users' functions that Numba can compile.

A snapshot is a copy of a function whose globals are the values it would see right now, with its
helpers copied likewise.
"""

import builtins
import dis
import enum
import itertools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher

from signrl_envs.compiling import bytecode
from signrl_envs.compiling.arithmetic import DOMAIN_LIMITED, LARGEST_EXACT, as_float
from signrl_envs.compiling.jit import inline
from signrl_envs.compiling.lowering import PIPELINES, Unsupported
from signrl_envs.compiling.origins import GENERATORS, is_lambdified, is_library
from signrl_envs.compiling.substitutes import FOR_SYMPY, substitute

_DEEPEST_SETTING = 3
_KEEPS_STATE = "This keeps `{}` from one call to the next, but episodes run side by side. Keep it in the state `x`."


class _Refused(Exception):
    """A value that cannot be compiled."""


class Snapshot:
    """
    Copies functions.

    :param strict: Whether a domain error raises, rather than giving NaN.
    """

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.copies: dict[Any, Any] = {}
        self.has_limited_domain = False

    def function(self, original: Any) -> Any:
        """A lazily compiled copy of a function, with bounds checks."""
        if isinstance(original, Dispatcher):
            original = original.py_func
        if not isinstance(original, types.FunctionType):
            raise Unsupported(_not_a_function(original), "", 0)
        if original in self.copies:
            return self.copies[original]
        code = original.__code__
        uses = bytecode.instructions(code)
        _check_statements(code, uses)
        self.has_limited_domain |= any(_may_be_root(*pair) for pair in itertools.pairwise(uses))

        scope: dict[str, Any] = {"__name__": original.__module__ or "__main__"}
        cells = tuple(types.CellType() for _ in code.co_freevars)
        copy = types.FunctionType(code, scope, original.__name__, None, cells)
        attributes = bytecode.names(uses, "LOAD_ATTR")

        def frozen(name: str, value: Any) -> Any:
            try:
                if is_lambdified(code) and is_library(value):
                    return self.library_function(value, for_sympy=True)
                return self._value(value, attributes)
            except _Refused as error:
                lines = (use.line_number for use in uses if use.argval == name)
                line = next(filter(None, lines), code.co_firstlineno)
                raise Unsupported(f"`{name}`: {error}", code.co_filename, line) from None

        defaults = original.__defaults__ or ()
        names = code.co_varnames[code.co_argcount - len(defaults) :]
        copy.__defaults__ = tuple(map(frozen, names, defaults, strict=False))
        copy.__kwdefaults__ = {name: frozen(name, value) for name, value in (original.__kwdefaults__ or {}).items()}
        self.copies[original] = self.prepare(copy)
        visible = {**vars(builtins), **original.__globals__}
        for name in sorted(visible.keys() & bytecode.names(uses, "LOAD_GLOBAL")):
            scope[name] = frozen(name, visible[name])
        for name, cell, source in zip(code.co_freevars, cells, original.__closure__ or (), strict=True):
            cell.cell_contents = frozen(name, source.cell_contents)
        return self.copies[original]

    def prepare(self, copy: types.FunctionType) -> Any:
        copy.__code__ = _with_small_integers(copy.__code__)
        return inline(copy, boundscheck=True, pipeline_class=PIPELINES[self.strict])

    def library_function(self, function: Any, for_sympy: bool) -> Any:
        self.has_limited_domain |= function in DOMAIN_LIMITED
        return FOR_SYMPY[function] if for_sympy and function in FOR_SYMPY else substitute(function, self.strict)

    def array(self, original: np.ndarray) -> np.ndarray:
        return original.copy()

    def list_of(self, items: list[Any]) -> Any:
        return tuple(items)

    def settings(self, original: Any, names: tuple[str, ...], read: Callable[[str], Any]) -> Any:
        """
        A stand-in for a module or an object.

        :param names: The attributes that the function at hand could be reading.
        :param read: Gives the copy of an attribute.
        """
        namespace = types.ModuleType(getattr(original, "__name__", type(original).__name__))
        vars(namespace).update({name: read(name) for name in names if hasattr(original, name)})
        return namespace

    def _value(self, value: Any, attributes: tuple[str, ...], depth: int = 0) -> Any:
        if isinstance(getattr(value, "__self__", value), GENERATORS) or value is np.random:
            raise _Refused("Compiled random numbers would ignore the episode's seed. Ask for the noise `w` instead.")
        if isinstance(value, enum.Enum | enum.EnumType) or (isinstance(value, type) and hasattr(value, "_fields")):
            return value
        if isinstance(value, np.ndarray):
            array = self.array(value)
            array.flags.writeable = False
            return array
        if isinstance(value, list | tuple):
            items = [self._value(item, attributes, depth) for item in _of_one_type(value)]
            return self.list_of(items) if isinstance(value, list) else getattr(value, "_make", tuple)(items)
        if isinstance(value, int | float | complex | str | np.generic | None):
            return _small(value)
        if is_library(value):
            return self.library_function(value, for_sympy=False)
        if isinstance(value, types.FunctionType | Dispatcher):
            return self.function(value)
        if isinstance(value, dict | set | frozenset):
            raise _Refused(f"A {type(value).__name__} cannot be compiled. Use a tuple, an array or a SimpleNamespace.")
        is_settings = isinstance(value, type) or any(hasattr(value, name) for name in attributes)
        if callable(value) and not is_settings:
            raise _Refused(_not_a_function(value))
        if depth >= _DEEPEST_SETTING:
            return object()  # It is refused only if it is used.
        return self.settings(value, attributes, lambda name: self._value(getattr(value, name), attributes, depth + 1))


def _not_a_function(value: Any) -> str:
    name = getattr(value, "__qualname__", "")
    return f"The {type(value).__name__} {name}".strip() + " is not a plain function. Write it with `def` or `lambda`."


def _check_statements(code: types.CodeType, uses: list[dis.Instruction]) -> None:
    for part in bytecode.nested(code):
        if line := bytecode.handler_line(part):
            reason = "Compiled arithmetic raises no errors for `try` to catch. Test the value with `if` instead."
            raise Unsupported(reason, code.co_filename, line)
    for use in uses:
        is_outer = use.opname == "STORE_DEREF" and use.argval in code.co_freevars
        if is_outer or use.opname in ("STORE_GLOBAL", "STORE_ATTR"):
            raise Unsupported(_KEEPS_STATE.format(use.argval), code.co_filename, use.line_number or 0)


def _may_be_root(before: dis.Instruction, use: dis.Instruction) -> bool:
    """Whether this is a power whose exponent may have a fraction."""
    return use.opname == "BINARY_OP" and use.argrepr.startswith("**") and before.opname != "LOAD_SMALL_INT"


def _of_one_type(items: Any) -> Any:
    """Compiled code can loop over [1, 2.5], or index it with a variable, only if both are floats."""
    is_mixed = {type(item) for item in items} == {int, float} and not hasattr(items, "_fields")
    return [float(item) for item in items] if is_mixed else items


def _small(value: Any) -> Any:
    """An integer that could overflow a machine's becomes a float."""
    return float(as_float(value)) if type(value) is int and abs(value) > LARGEST_EXACT else value


def _with_small_integers(code: types.CodeType) -> types.CodeType:
    constants = (_with_small_integers(c) if isinstance(c, types.CodeType) else _small(c) for c in code.co_consts)
    return code.replace(co_consts=tuple(constants))
