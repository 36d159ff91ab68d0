"""
The arithmetic of a plant, in Python. `lowering.py` and `substitutes.py` give compiled code the same.

Overflow and division by zero follow IEEE 754, a domain error is NaN, and a boolean counts as 0 or 1.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

type Function = Callable[..., Any]

PREDICATES = ("done", "failed")
"""The roles in which a comparison would hide the NaN of a domain error. They run with `strict` arithmetic."""

DOMAIN_LIMITED: tuple[Any, ...] = (
    *(math.sqrt, math.log, math.log2, math.log10, math.log1p, math.pow, math.fmod, math.gamma, math.lgamma, pow),
    *(math.asin, math.acos, math.acosh, math.atanh),
    *(np.sqrt, np.log, np.log2, np.log10, np.log1p, np.power, np.float_power, np.fmod),
    *(np.arcsin, np.arccos, np.arccosh, np.arctanh),
)
ROUNDINGS: dict[Any, Any] = {round: np.rint, math.trunc: np.trunc, math.floor: np.floor, math.ceil: np.ceil}
LARGEST_EXACT = 2**53
"""Up to here a float holds every integer."""

_NARROW = {np.bool_: bool, np.float32: float} | {np.dtype(code).type: int for code in np.typecodes["AllInteger"]}
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"}


class DomainError(ArithmeticError):
    """Ends a predicate, whose result is then NaN."""


def as_float(number: Any) -> np.float64:
    try:
        return np.float64(number)
    except OverflowError:
        return np.float64(math.inf if number > 0 else -math.inf)


def _binary(operation: Function) -> Function:
    def apply(right: Any, left: Any) -> Any:
        if type(left) in _NARROW:
            left = _NARROW[type(left)](left)
        if type(right) in _NARROW:
            right = _NARROW[type(right)](right)
        try:
            return operation(left, right)
        except ZeroDivisionError, OverflowError:
            with np.errstate(all="ignore"):
                return operation(as_float(left), as_float(right))

    return apply


def _power(operation: Function, strict: bool) -> Function:
    plain = _binary(operation)

    def apply(exponent: Any, base: Any) -> Any:
        result = plain(exponent, base)
        if type(result) is complex and not isinstance(base, complex) and not isinstance(exponent, complex):
            result = math.nan
        return defined(result) if strict and isinstance(exponent, float) else result

    return apply


def defined(value: Any) -> Any:
    if np.any(value != value):
        raise DomainError
    return value


def _unboxed(value: Any) -> Any:
    return bool(value) if type(value) is np.bool_ else value


def operators(strict: bool) -> dict[str, Function]:
    """The hooks for `bytecode.reroute`, but for "call"."""
    hooks: dict[str, Function] = {
        "neg": lambda value: -int(value) if type(value) is np.bool_ else -value,
        "invert": lambda value: not value if type(value) is bool else ~value,
        "is": _unboxed,
    }
    for symbol, name in _OPERATORS.items():
        for suffix, prefix in (("", ""), ("=", "i")):
            operation = getattr(operator, prefix + name)
            hooks[symbol + suffix] = _power(operation, strict) if name == "pow" else _binary(operation)
    return hooks


def _without_errors(function: Function) -> Function:
    def apply(*values: Any, **options: Any) -> Any:
        try:
            return function(*values, **options)
        except ValueError, ZeroDivisionError:
            return math.nan
        except OverflowError:
            twin = getattr(np, function.__name__, None)  # It knows the sign.
            with np.errstate(all="ignore"):
                return twin(as_float(values[0]), *values[1:]) if twin else math.inf

    return apply


def _rounding(function: Function) -> Function:
    def apply(*values: Any, **options: Any) -> Any:
        if len(values) == 1 and isinstance(values[0], float) and not abs(values[0]) < LARGEST_EXACT:
            return values[0]
        if len(values) == 2 and isinstance(values[0], float):
            rounded = function(np.float64(values[0]), values[1])  # NumPy breaks ties as Numba does.
            return rounded if math.isfinite(rounded) else values[0]
        return function(*map(_unboxed, values), **options)

    return apply


def _keeping_nan(choose: Function) -> Function:
    """`max` or `min`, but NaN if any value is: a plain max(0.0, nan) would hide a divergence. A float if any is."""

    def apply(*values: Any, **options: Any) -> Any:
        candidates = tuple(values[0]) if len(values) == 1 else values
        has_float = False
        for value in candidates:
            if isinstance(value, float):
                has_float |= abs(value) < LARGEST_EXACT  # A larger one may stand for an integer.
                if value != value:
                    return value
        chosen = choose(candidates, **options)
        return as_float(chosen) if has_float and isinstance(chosen, int) else chosen

    return apply


def _nan_if_singular(function: Function) -> Function:
    def apply(*arrays: Any) -> Any:
        try:
            return function(*arrays)
        except np.linalg.LinAlgError:
            if np.shape(arrays[0]) != (len(arrays[-1]),) * 2:
                raise
            return np.full(np.shape(arrays[-1]), math.nan)

    return apply


def _checked(function: Function) -> Function:
    return lambda *values, **options: defined(function(*values, **options))


@functools.cache
def functions(strict: bool) -> dict[int, Function]:
    """What to call in place of a library's function, by its id, since a callee need not be hashable."""
    power = _power(operator.pow, strict=False)
    table: dict[Any, Function] = {f: _without_errors(f) for f in vars(math).values() if type(f) is type(math.sin)}
    table |= {function: _rounding(function) for function in (int, *ROUNDINGS)}
    table |= {max: _keeping_nan(max), min: _keeping_nan(min)}
    table |= {function: _nan_if_singular(function) for function in (np.linalg.solve, np.linalg.inv)}
    table[pow] = lambda base, exp, mod=None: power(exp, base) if mod is None else pow(base, exp, mod)
    quotient = _binary(operator.floordiv)
    remainder = _binary(operator.mod)
    table[divmod] = lambda a, b: (quotient(b, a), remainder(b, a))
    if strict:
        table |= {function: _checked(table.get(function, function)) for function in DOMAIN_LIMITED}
    return {id(function): replacement for function, replacement in table.items()}
