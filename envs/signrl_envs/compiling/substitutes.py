"""What compiled code calls in place of a library's function, to agree with `arithmetic.py` or to compile at all."""

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np
from numba import types

from signrl_envs.compiling.arithmetic import DOMAIN_LIMITED, ROUNDINGS, Function
from signrl_envs.compiling.jit import by_types, inline
from signrl_envs.compiling.lowering import PIPELINES, defined, float_array, real
from signrl_envs.simulation.tuples import as_floats
from signrl_envs.tasks import exponential, trig


def _keeping_nan(choose: Function) -> Function:
    def of_numbers(*values: Any) -> Any:
        for value in as_floats(values):
            if math.isnan(value):
                return math.nan
        return choose(*values)

    def of_sequence(*values: Any) -> Any:
        for value in values[0]:
            if math.isnan(value):
                return math.nan
        return choose(values[0])

    @by_types
    def extreme(*values: Any) -> Any:
        kinds: Any = values[0] if len(values) == 1 and isinstance(values[0], types.StarArgTuple) else values
        if len(kinds) == 1 and isinstance(kinds[0], types.BaseTuple):
            return lambda *values: extreme(*values[0])
        if len(kinds) == 1:
            return of_sequence
        if any(isinstance(kind, types.Float) for kind in kinds):
            return of_numbers
        return lambda *values: choose(*values)

    return extreme


def _rounding(original: Function, on_floats: Function) -> Function:
    def rounded(value: Any, digits: Any = None) -> Any:
        if digits is not None and not isinstance(digits, types.Omitted):
            return lambda value, digits=None: original(value, digits)
        if isinstance(value, types.Float):
            return lambda value, digits=None: on_floats(value) + 0.0  # An integer has no -0.
        return lambda value, digits=None: int(value)

    return by_types(rounded)


def _without_pole(function: Function, pole: float) -> Function:
    """C gives an infinity at a pole, where `math` has a domain error."""
    return inline(lambda x: math.nan if x == pole else function(x))


def _without_poles(gamma: Function) -> Function:
    return inline(lambda x: math.nan if x <= 0 and x == np.floor(x) else gamma(x))


def _on_floats(ufunc: Function, own: Function) -> Function:
    """Our own function, which vectorises, for one float. NumPy's for anything else."""

    def either(*values: Any) -> Any:
        kinds: Any = values[0] if len(values) == 1 and isinstance(values[0], types.StarArgTuple) else values
        if tuple(kinds) == (types.float64,):
            return lambda *values: own(values[0])
        return lambda *values: ufunc(*values)

    return by_types(either)


_natural_log = _without_pole(exponential.log, 0.0)
_libm_log = _without_pole(math.log, 0.0)


@inline
def _log(x: Any, base: Any = None) -> Any:
    if base is None:
        return _natural_log(real(x))
    # This is often rounded down to count digits, so it must be Python's to the last bit.
    return math.nan if base == 1 else _libm_log(x) / _libm_log(base)


@inline
def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    """Numba's own np.clip takes no scalars."""
    return np.minimum(np.maximum(a, a_min), a_max)


def _nan_if_singular(function: Function) -> Function:
    @inline
    def guarded(*arrays: Any) -> Any:
        try:
            return function(*arrays).copy()
        except Exception:
            return np.full(arrays[-1].shape, math.nan)

    if function is np.linalg.inv:
        return inline(lambda a: guarded(float_array(a)))
    return inline(lambda a, b: guarded(float_array(a), float_array(b)))


@inline
def _select(conditions: Any, choices: Any, default: float = 0.0) -> Any:
    """Numba's own np.select takes no scalars."""
    result = real(default)
    for i in range(len(conditions) - 1, -1, -1):
        result = choices[i] if conditions[i] else result
    return result


@inline
def _reduce(function: Any, values: Any) -> Any:
    result = values[0]
    for i in range(1, len(values)):
        result = function(result, values[i])
    return result


def _reducer(function: Any) -> Any:
    namespace = ModuleType(function.__name__)
    vars(namespace)["reduce"] = inline(lambda values: _reduce(function, values))
    return namespace


_SUBSTITUTES: dict[Any, Any] = {
    math.sin: trig.sin,
    math.cos: trig.cos,
    math.exp: inline(lambda x: exponential.exp(real(x))),
    math.tanh: inline(lambda x: exponential.tanh(real(x))),
    math.log: _log,
    np.sin: _on_floats(np.sin, trig.sin),
    np.cos: _on_floats(np.cos, trig.cos),
    np.exp: _on_floats(np.exp, exponential.exp),
    np.tanh: _on_floats(np.tanh, exponential.tanh),
    np.log: _on_floats(np.log, exponential.log),
    math.log2: _without_pole(math.log2, 0.0),
    math.log10: _without_pole(math.log10, 0.0),
    math.log1p: _without_pole(math.log1p, -1.0),
    math.gamma: _without_poles(math.gamma),
    math.lgamma: _without_poles(math.lgamma),
    math.atanh: inline(lambda x: math.nan if abs(x) == 1 else math.atanh(x)),
    math.pow: inline(lambda x, y: math.nan if x == 0 and y < 0 else real(x) ** real(y)),
    math.fmod: inline(lambda x, y: np.fmod(real(x), real(y))),
    pow: inline(lambda base, exp: base**exp, pipeline_class=PIPELINES[False]),
    divmod: inline(lambda a, b: (a // b, a % b), pipeline_class=PIPELINES[False]),
    np.clip: _clip,
    np.linalg.solve: _nan_if_singular(np.linalg.solve),
    np.linalg.inv: _nan_if_singular(np.linalg.inv),
    max: _keeping_nan(max),
    min: _keeping_nan(min),
    **{original: _rounding(original, on_floats) for original, on_floats in ROUNDINGS.items()},
}

FOR_SYMPY: dict[Any, Any] = {
    np.select: _select,
    functools.reduce: _reduce,
    np.logical_and: _reducer(np.logical_and),
    np.logical_or: _reducer(np.logical_or),
}
"""For the forms in which `lambdify` writes Piecewise, Max, Min, And and Or."""


@functools.cache
def substitute(function: Any, strict: bool) -> Any:
    """What to call in place of a library's function. If `strict`, it raises at a domain error."""
    plain = _SUBSTITUTES.get(function, function)
    if strict and function in DOMAIN_LIMITED:
        return inline(lambda *values: defined(plain(*values)))
    return plain
