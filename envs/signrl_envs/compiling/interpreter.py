"""Runs a plant's functions in Python, with the arithmetic that they have when compiled."""

import functools
import math
import types
import weakref
from typing import Any

import numpy as np

from signrl_envs.compiling import arithmetic, bytecode
from signrl_envs.compiling.origins import is_library


def interpreted(function: arithmetic.Function, role: str) -> arithmetic.Function:
    """The function, called by keyword. A lone NaN stands for a result that is all NaN."""
    callee = _translator(role in arithmetic.PREDICATES).callee

    def guarded(**arguments: Any) -> Any:
        try:
            return callee(function)(**arguments)
        except (ArithmeticError, ValueError) as error:  # From a predicate, or from code that runs as written.
            if isinstance(error, ValueError) and not str(error).startswith(("math domain", "expected a")):
                raise
            return math.nan

    return guarded


def _cross(a: Any, b: Any, *axes: Any, **options: Any) -> np.ndarray:
    """For two plain vectors, NumPy's own would take most of the time of a rigid body's step."""
    if axes or options or not all(type(v) is np.ndarray and v.shape == (3,) and v.dtype == float for v in (a, b)):
        return np.cross(a, b, *axes, **options)
    a0, a1, a2 = a.tolist()
    b0, b1, b2 = b.tolist()
    return np.array([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0])


class Translator:
    """Translates each function as it is called. The copy shares its globals and cells, so it sees every edit."""

    def __init__(self, strict: bool) -> None:
        own: dict[int, arithmetic.Function] = {id(map): self._map, id(np.cross): _cross}
        self._functions = arithmetic.functions(strict) | own
        self._hooks = arithmetic.operators(strict) | {"call": self.callee}
        self._codes: dict[int, types.CodeType | None] = {}  # By id. None stands for "run it as it is".

    def callee(self, function: Any) -> Any:
        """What to call in place of `function`."""
        kind = type(function)
        if kind is types.FunctionType:
            return self._translate(function)
        if replacement := self._functions.get(id(function)):
            return replacement
        if kind is types.MethodType:
            return types.MethodType(self.callee(function.__func__), function.__self__)
        if kind is functools.partial:
            return functools.partial(self.callee(function.func), *function.args, **function.keywords)
        if kind.__name__ == "CPUDispatcher":  # By name, so that Numba need not be imported.
            return self.callee(function.py_func)
        if callable(function) and type(kind.__call__) is types.FunctionType:
            return types.MethodType(self._translate(kind.__call__), function)
        return function

    def _map(self, function: Any, *iterables: Any, strict: bool = False) -> Any:
        return map(self.callee(function), *iterables, strict=strict)

    def _translate(self, function: Any) -> Any:
        original = function.__code__
        if id(original) not in self._codes:
            self._remember(original, None if is_library(function) else self._reroute(original))
        code = self._codes[id(original)]
        if code is None:
            return function
        return types.FunctionType(
            code, function.__globals__, None, function.__defaults__, function.__closure__, function.__kwdefaults__
        )

    def _reroute(self, code: types.CodeType) -> types.CodeType | None:
        if bytecode.handler_line(code):
            return None  # It may be waiting for the very errors that this arithmetic does not raise.
        constants = tuple(self._reroute(c) or c if isinstance(c, types.CodeType) else c for c in code.co_consts)
        rerouted = bytecode.reroute(code.replace(co_consts=constants), self._hooks)
        self._remember(rerouted, None)
        return rerouted

    def _remember(self, code: types.CodeType, translation: types.CodeType | None) -> None:
        self._codes[id(code)] = translation
        weakref.finalize(code, self._codes.pop, id(code), None)


_translator = functools.cache(Translator)
