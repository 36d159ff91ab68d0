"""A digest of functions and of all that they read, which is the same in every process."""

import builtins
import contextlib
import enum
import functools
import hashlib
import logging
import re
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from signrl_envs.compiling import bytecode
from signrl_envs.compiling.origins import GENERATORS, is_installed, is_library

type Names = tuple[str, ...]

_DEEPEST_OBJECT = 6
_NO_OPERATORS = ("__new__", "__init__", "__repr__", "__annotate_func__")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_SYMPY_DUMMY = re.compile(r"Dummy_\d+")  # Numbered in the order that a process makes them.


def digest(value: Any) -> str:
    """Changes with the value, or with anything that its functions read. Never raises."""
    reader = _Reader()
    reader.read(value, (), 0)
    return reader.hash.hexdigest()


def always_covers(value: Any, attribute: str) -> bool:
    """Whether a digest notices edits of it, even if only a helper that is passed the value reads it."""
    if isinstance(value, types.ModuleType) or attribute.startswith("__"):
        return False
    return attribute in getattr(value, "__dict__", ()) or not is_installed(type(value))


@functools.lru_cache(1024)
def _summary(code: types.CodeType) -> tuple[str, Names, Names]:
    """What the code does, without its file or lines; the globals that it reads; and the attributes."""
    parts = list(bytecode.nested(code))
    facts = [(p.co_code, p.co_exceptiontable, p.co_names, p.co_varnames, p.co_freevars, p.co_argcount) for p in parts]
    constants = [c for part in parts for c in part.co_consts if not isinstance(c, types.CodeType)]
    text = _SYMPY_DUMMY.sub("", repr(facts)) + digest(constants)
    uses = bytecode.instructions(code)
    return text, bytecode.names(uses, "LOAD_GLOBAL"), bytecode.names(uses, "LOAD_ATTR")


def _public(value: Any) -> list[tuple[str, Any]]:
    return [(name, member) for name, member in sorted(vars(value).items()) if not name.startswith("_")]


def _may_be_used(name: str, member: Any) -> bool:
    """Of a class's special members, only operators and the like matter."""
    return not name.startswith("__") or (isinstance(member, types.FunctionType) and name not in _NO_OPERATORS)


class _Reader:
    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self._seen: dict[Any, tuple[int, Any]] = {}  # Holds each value, so that its id is not reused.

    def note(self, *facts: Any) -> None:
        self.hash.update(repr(facts).encode())

    def read(self, value: Any, attributes: Names, depth: int) -> None:
        """Take in a value, of which the function at hand may read these attributes."""
        with contextlib.suppress(Exception):  # Users' objects may raise anything when looked into.
            self._read(value, attributes, depth)

    def _read(self, value: Any, attributes: Names, depth: int) -> None:
        if isinstance(value, enum.Enum):
            self.note(value.name)
            self.read((value.value, type(value)), attributes, depth)
        elif isinstance(value, float):
            self.note(type(value).__name__, float.hex(value))  # A subclass or a print option may shorten its repr.
        elif isinstance(value, int | complex | str | bytes | None):
            self.note(value)
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self.note(type(value).__name__, value.dtype.str, value.shape)
            self.hash.update(value.tobytes())
        elif isinstance(value, tuple):
            self.note(len(value))
            for item in value:
                self.read(item, attributes, depth)
            if type(value) is not tuple:  # For its fields, properties and operators.
                self.read(type(value), attributes, 0)
        elif is_library(value):
            self.note(str(getattr(value, "__module__", "")).partition(".")[0], value.__name__)
            if not is_library(wrapped := getattr(value, "__wrapped__", value)):  # As under `np.errstate`.
                self.read(wrapped, attributes, depth)
        elif isinstance(value, (*GENERATORS, logging.Logger)):
            self.note(type(value).__name__)
        elif self._is_new(value, () if isinstance(value, types.FunctionType) else attributes):
            self._read_inside(value, attributes, depth)

    def _is_new(self, value: Any, attributes: Names) -> bool:
        key = (id(value), attributes)
        if key in self._seen:
            self.note("again", self._seen[key][0])
            return False
        self._seen[key] = (len(self._seen), value)
        return True

    def _read_inside(self, value: Any, attributes: Names, depth: int) -> None:
        self.note(type(value).__name__)
        if isinstance(value, types.FunctionType):
            self._read_function(value)
        elif isinstance(value, list | np.ndarray):
            self.read(tuple(value), attributes, depth)
        elif isinstance(value, Mapping):
            self.read(tuple(value.items()), attributes, depth)
        elif isinstance(value, set | frozenset):
            self.note(sorted(map(digest, value)))
        elif isinstance(value, functools.partial):
            self.read((value.func, value.args, value.keywords), attributes, depth)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self.read((getattr(value, "__func__", value.__name__), value.__self__), attributes, depth)
        elif isinstance(value, property):
            self.read(value.fget, attributes, depth)
        elif isinstance(value, enum.EnumType):
            members: Any = value.__members__
            self.read(tuple((name, m.value, _public(m)) for name, m in members.items()), attributes, depth)
            self.read([_public(kind) for kind in value.__mro__ if not is_library(kind)], attributes, depth)
        elif depth < _DEEPEST_OBJECT:
            self._read_object(value, attributes, depth + 1)

    def _read_function(self, function: types.FunctionType) -> None:
        code, names, attributes = _summary(function.__code__)
        self.note(code)
        self.read((function.__defaults__, function.__kwdefaults__, vars(function)), attributes, 0)
        for name in names:
            self.read(function.__globals__.get(name, vars(builtins).get(name)), attributes, 0)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                self.read(cell.cell_contents, attributes, 0)

    def _read_object(self, value: Any, attributes: Names, depth: int) -> None:
        self._read_attributes(value, attributes, attributes, depth)
        if isinstance(value, types.ModuleType):
            return
        if hasattr(value, "__wrapped__"):  # A function under `njit`, `cache` or `staticmethod`.
            self.read(value.__wrapped__, attributes, depth)
        elif isinstance(value, type):
            names = [name for name, member in vars(value).items() if _may_be_used(name, member)]
            self._read_attributes(value, names, attributes, depth)
            self.read(value.__bases__, attributes, depth)
        else:
            # Its methods, and helpers that it is passed to, may read any of it.
            slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
            names = [name for name in (*getattr(value, "__dict__", ()), *slots) if not name.startswith("__")]
            self._read_attributes(value, names, attributes, depth)
            if not is_installed(type(value)):  # Its methods would lead through whole libraries.
                self.read(type(value), attributes, depth)
            if not names:
                self.note(_ADDRESS.sub("", repr(value)))

    def _read_attributes(self, value: Any, names: Iterable[str], attributes: Names, depth: int) -> None:
        for name in sorted(names):
            with contextlib.suppress(Exception):
                attribute = getattr(value, name)
                self.note(name)
                self.read(attribute, attributes, depth)
