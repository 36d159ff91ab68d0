"""
Snapshots of users' functions that Numba can compile.

A snapshot is a copy of a function whose globals are the values it would see right now, with its
helpers copied likewise. Its fingerprint covers all of them, so an edit never runs stale code.
"""

import builtins
import dis
import hashlib
import math
import random
import types
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.extending import overload

from signrl_envs import trig
from signrl_envs.jit import inline
from signrl_envs.tuples import as_floats

_LIBRARIES = {"builtins", "cmath", "math", "_operator", "numba", "numpy", "scipy"}


class Unsupported(Exception):
    """Something that would compile to a different answer, and the place in the user's code that uses it."""

    def __init__(self, reason: str, filename: str, line: int) -> None:
        super().__init__(reason)
        self.filename, self.line = filename, line


def _keeping_nan(choose: Any) -> Any:
    """`max` or `min`, but NaN if any value is: a plain max(0.0, nan) would hide a divergence."""

    def function(*values: Any) -> Any:
        return choose(*values)

    @overload(function, jit_options={"forceinline": True}, strict=False)
    def compiled(*values: Any) -> Any:
        kinds = values[0] if len(values) == 1 and isinstance(values[0], numba.types.StarArgTuple) else values
        if len(kinds) < 2 or not any(isinstance(kind, numba.types.Float) for kind in kinds):
            return lambda *values: choose(*values)

        def implementation(*values: Any) -> Any:
            for value in as_floats(values):
                if math.isnan(value):
                    return math.nan
            return choose(*values)

        return implementation

    return function


@inline
def _clip(value: Any, low: Any, high: Any) -> Any:
    """Numba's own np.clip takes no scalars."""
    return np.minimum(np.maximum(value, low), high)


_SUBSTITUTES = {math.sin: trig.sin, math.cos: trig.cos, np.clip: _clip, max: _keeping_nan(max), min: _keeping_nan(min)}


class Snapshot:
    """Copies functions, and keeps a fingerprint of everything that they refer to."""

    def __init__(self) -> None:
        self.copies: dict[Any, Any] = {}
        self._hash = hashlib.sha256()

    def fingerprint(self) -> str:
        return self._hash.hexdigest()

    def note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode())

    def function(self, original: Any) -> Any:
        """A lazily compiled copy of a function, with bounds checks."""
        original = getattr(original, "py_func", original)
        if not isinstance(original, types.FunctionType):
            raise Unsupported(f"{original!r} is not a plain function. Write it with `def` or `lambda`.", "", 0)
        if original in self.copies:
            self.note(list(self.copies).index(original))
            return self.copies[original]
        code = original.__code__
        scope: dict[str, Any] = {"__name__": original.__module__ or "__main__"}
        cells = tuple(types.CellType() for _ in code.co_freevars)
        copy = types.FunctionType(code, scope, original.__name__, None, cells)
        defaults = (original.__defaults__ or (), original.__kwdefaults__ or {})
        copy.__defaults__, copy.__kwdefaults__ = tuple(self._value(v, set()) for v in defaults[0]), defaults[1]
        self.note(defaults[1])
        self.copies[original] = inline(copy, boundscheck=True)

        codes = list(_nested(code))
        for part in codes:
            constants = [c for c in part.co_consts if not isinstance(c, types.CodeType)]
            self.note(part.co_code, constants, part.co_names, part.co_varnames, part.co_freevars)
        uses = [use for part in codes for use in dis.get_instructions(part)]
        attributes = {use.argval for use in uses if use.opname == "LOAD_ATTR"}
        visible = {**vars(builtins), **original.__globals__}
        try:
            for name in sorted({use.argval for use in uses if use.opname == "LOAD_GLOBAL"} & visible.keys()):
                scope[name] = self._value(visible[name], attributes)
            for cell, source in zip(cells, original.__closure__ or (), strict=True):
                cell.cell_contents = self._value(source.cell_contents, attributes)
        except _Random as error:
            lines = [use.positions.lineno for use in uses if use.positions and use.argval == error.args[0]]
            raise Unsupported(
                "Compiled random numbers would ignore the episode's seed. Ask for the noise `w` instead.",
                code.co_filename,
                next(filter(None, lines), code.co_firstlineno),
            ) from None
        return self.copies[original]

    def _value(self, value: Any, attributes: set[str], depth: int = 0) -> Any:
        owner = getattr(value, "__self__", value)
        if isinstance(owner, random.Random | np.random.RandomState | np.random.Generator) or value is np.random:
            raise _Random(getattr(value, "__name__", "").rpartition(".")[2])
        if isinstance(value, np.ndarray):
            self.note(value.dtype, value.shape, value.tobytes())
            # A matrix typed without decimal points: Numba's `@` takes floats only.
            return value.astype(float) if value.ndim == 2 and value.dtype.kind == "i" else value.copy()
        if isinstance(value, list | tuple):
            self.note(len(value), getattr(value, "_fields", None))
            return getattr(value, "_make", tuple)([self._value(item, attributes) for item in value])
        if isinstance(value, int | float | complex | str | np.generic | None):
            self.note(value)
            return value
        if callable(value) and _package(value) in _LIBRARIES:
            self.note(_package(value), getattr(value, "__name__", None))
            return _SUBSTITUTES.get(value, value)
        if isinstance(value, types.FunctionType | Dispatcher):
            return self.function(value)
        if isinstance(value, type) and hasattr(value, "_fields"):
            self.note(value._fields)
            return value
        if not isinstance(value, dict | set | types.MethodType) and depth < 3:
            # A module or an object of settings: copy the attributes that the function could be reading.
            namespace = types.ModuleType("settings")
            for name in sorted(attributes):
                if hasattr(value, name):
                    self.note(name)
                    setattr(namespace, name, self._value(getattr(value, name), attributes, depth + 1))
            return namespace
        self.note(id(value))
        return value  # Numba will refuse it, and say where.


class _Random(Exception):
    pass


def _package(function: Any) -> str:
    if isinstance(function, Dispatcher):
        return ""
    return (getattr(function, "__module__", None) or type(function).__module__).partition(".")[0]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
