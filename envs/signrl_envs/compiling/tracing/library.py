"""What a traced function calls in place of Python's and NumPy's functions."""

import functools
import math
import operator
from typing import Any

import numpy as np

from signrl_envs.compiling.arithmetic import ROUNDINGS, Function
from signrl_envs.compiling.tracing import symbols, tables
from signrl_envs.compiling.tracing.arrays import (
    UFUNCS,
    Array,
    apply_ufunc,
    entries,
    entrywise,
    fold,
    has_symbols,
    lift,
    matmul,
    on_numbers,
    require_floats,
)
from signrl_envs.compiling.tracing.symbols import Untraceable, convert, maximum, minimum, select, truth

_REARRANGING = """concatenate stack hstack vstack column_stack append block split reshape ravel transpose squeeze
    expand_dims atleast_1d atleast_2d roll flip swapaxes diag diagonal triu tril tile repeat take delete copy
    shape size ndim"""
_LIKE_FUNCTIONS = "sum mean std var prod max min any all dot clip trace cumsum round searchsorted"
_ADDING_AND_MULTIPLYING = "outer cross trace diff cumsum cumprod kron polyval convolve einsum tensordot"


def _rearranging(function: Function) -> Function:
    """It only moves entries, so NumPy's own will do. A view stays one."""

    def apply(*values: Any, **options: Any) -> Any:
        if options.keys() & {"dtype", "out"}:
            raise Untraceable
        return lift(function(*(entries(v) if isinstance(v, Array) else v for v in values), **options))

    return apply


def _on_objects(function: Function) -> Function:
    """It needs only the entries' own operators."""

    def apply(*values: Any, **options: Any) -> Any:
        arrays = {i: entries(v) for i, v in enumerate(values) if isinstance(v, np.ndarray | list) or has_symbols(v)}
        require_floats(*arrays.values())
        return _rearranging(function)(*(arrays.get(i, value) for i, value in enumerate(values)), **options)

    return apply


def _as_array(values: Any, dtype: Any = None) -> Any:
    array = lift(entries(values))
    if dtype is not None and np.dtype(dtype) != np.float64:
        raise Untraceable
    is_ready = dtype is None or symbols.widest(*array.flat) is float
    return array if is_ready else lift(entries(entrywise(convert, array, float)))


def _like(function: Function) -> Function:
    def apply(a: Any, *values: Any, **options: Any) -> Any:
        a = entries(a)
        return on_numbers(function, np.empty(a.shape, symbols.widest(*a.flat)), *values, **options)

    return apply


def _sum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return fold(operator.add, a, axis, keepdims)


def _mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _sum(a, axis, keepdims=keepdims) / np.size(entries(a), axis)


def _var(a: Any, axis: Any = None) -> Any:
    return _mean((_as_array(a) - _mean(a, axis, keepdims=True)) ** 2, axis)


def _folding(combine: Function, first: Function = lambda entry: entry) -> Function:
    return lambda a, axis=None, *, keepdims=False: fold(combine, entrywise(first, a), axis, keepdims)


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = 1.0 * _as_array(x)
    if ord is not None and axis is None and x.ndim != 1:
        raise Untraceable
    if ord in (None, 2):
        return np.sqrt(_sum(x * x, axis, keepdims=keepdims))
    return fold({1: operator.add, math.inf: maximum}[ord], abs(x), axis, keepdims)


def _dot(a: Any, b: Any) -> Any:
    return matmul(a, b) if entries(a).ndim and entries(b).ndim else np.multiply(_as_array(a), _as_array(b))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    a = _as_array(a).copy()[()]
    for ufunc, limits in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        for limit in limits:
            a = a if limit is None else apply_ufunc(ufunc, "__call__", a, limit)
    return a


def _where(condition: Any, x: Any, y: Any) -> Any:
    return entrywise(select, condition, x, y)


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = _where(condition, choice, default)
    return default


def _solve(a: Any, b: Any) -> Any:
    """Gaussian elimination with partial pivoting. A singular matrix gives NaN."""
    a = _as_array(a, float)
    b = _as_array(b, float)
    n = len(b)
    if a.shape != (n, n):
        raise Untraceable
    rows = list(lift(np.column_stack([entries(a), entries(b)])))
    is_singular = False
    for j in range(n):
        for i in range(j + 1, n):
            swap = abs(rows[i][j]) > abs(rows[j][j])
            rows[j], rows[i] = _where(swap, rows[i], rows[j]), _where(swap, rows[j], rows[i])
        is_singular = is_singular | truth(rows[j][j] == 0)
        rows[j] = rows[j] / rows[j][j]
        for i in range(j + 1, n):
            rows[i] = rows[i] - rows[i][j] * rows[j]
    for j in reversed(range(n)):
        for i in range(j):
            rows[i] = rows[i] - rows[i][j] * rows[j]
    return _where(is_singular, math.nan, entries(rows)[:, n:].reshape(b.shape))


def _det(a: Any) -> Any:
    """By Laplace's expansion, which suits only a small matrix."""
    a = entries(_as_array(a, float))
    if a.shape not in ((1, 1), (2, 2), (3, 3), (4, 4)):
        raise Untraceable
    minors = (_det(np.delete(a[1:], j, axis=1)) if len(a) > 1 else 1.0 for j in range(len(a)))
    return sum((-1) ** j * a[0, j] * minor for j, minor in enumerate(minors))


def _round(a: Any, decimals: int = 0) -> Any:
    if decimals < 0:
        raise Untraceable
    return np.rint(_as_array(a) * 10.0**decimals) / 10.0**decimals


def _extreme(combine: Function) -> Function:
    return lambda *values: functools.reduce(combine, values[0] if len(values) == 1 else values)


def _rounding(ufunc: np.ufunc) -> Function:
    return lambda value: symbols.whole(symbols.call(f"numpy.{ufunc.__name__}", value))


def _builtin_round(number: Any, ndigits: int | None = None) -> Any:
    if ndigits is None:
        return _rounding(np.rint)(number)
    rounded = _round(number, ndigits)
    return select(np.isfinite(rounded), rounded, number)


def _math_pow(base: Any, exponent: Any) -> Any:
    is_positive = not has_symbols(exponent) and exponent > 0
    return base**exponent if is_positive else symbols.call("math.pow", base, exponent)


def _math_log(x: Any, base: Any = None) -> Any:
    return symbols.call("math.log", x) if base is None else symbols.call("math.log", x, base)


def _math_hypot(*values: Any) -> Any:
    first, *others = sorted(values, key=has_symbols, reverse=True)
    return functools.reduce(functools.partial(symbols.call, "math.hypot"), others, abs(first))


ALWAYS: dict[Any, Function] = {
    **{function: function for function in (len, range, slice, zip, enumerate, reversed, tuple, list, sum, any, all)},
    **{getattr(np, name): _rearranging(getattr(np, name)) for name in _REARRANGING.split()},
    max: _extreme(maximum),
    min: _extreme(minimum),
    np.empty: lambda *values, **options: lift(np.zeros(*values, **options)),
    np.empty_like: _like(np.zeros_like),
    np.zeros_like: _like(np.zeros_like),
    np.ones_like: _like(np.ones_like),
    np.full_like: _like(np.full_like),
}
"""In place of each function, whatever its arguments."""

ON_SYMBOLS: dict[Any, Function] = {
    **{function: functools.partial(symbols.call, name) for name, function in symbols.FUNCTIONS.items()},
    **{ufunc: functools.partial(apply_ufunc, ufunc, "__call__") for ufunc in (*UFUNCS, np.matmul)},
    **{getattr(np, name): _on_objects(getattr(np, name)) for name in _ADDING_AND_MULTIPLYING.split()},
    **{function: _rounding(ufunc) for function, ufunc in (*ROUNDINGS.items(), (int, np.trunc))},
    round: _builtin_round,
    abs: abs,
    bool: bool,
    float: functools.partial(convert, kind=float),
    pow: operator.pow,
    divmod: lambda a, b: (a // b, a % b),
    math.pow: _math_pow,
    math.prod: math.prod,
    math.log: _math_log,
    math.hypot: _math_hypot,
    np.float64: functools.partial(convert, kind=float),
    np.array: lambda values, dtype=None: _as_array(values, dtype).copy(),
    np.asarray: _as_array,
    np.full: lambda shape, value: lift(np.full(shape, entries(value), object)),
    np.round: _round,
    np.around: _round,
    np.sum: _sum,
    np.mean: _mean,
    np.var: _var,
    np.std: lambda a, axis=None: np.sqrt(_var(a, axis)),
    np.count_nonzero: _folding(operator.add, truth),
    np.prod: _folding(operator.mul),
    np.max: _folding(maximum),
    np.amax: _folding(maximum),
    np.min: _folding(minimum),
    np.amin: _folding(minimum),
    np.any: _folding(operator.or_, truth),
    np.all: _folding(operator.and_, truth),
    np.dot: _dot,
    np.inner: lambda a, b: matmul(a, entries(b).T),
    np.vdot: lambda a, b: matmul(entries(a).ravel(), entries(b).ravel()),
    np.clip: _clip,
    np.where: _where,
    np.select: _select,
    np.interp: tables.interp,
    np.searchsorted: tables.searchsorted,
    np.linalg.norm: _norm,
    np.linalg.det: _det,
    np.linalg.multi_dot: lambda arrays: functools.reduce(operator.matmul, arrays),
    np.linalg.solve: _solve,
    np.linalg.inv: lambda a: _solve(a, np.eye(len(a))),
}
"""In place of each function, if an argument holds a symbol."""

METHODS: dict[str, Function] = {
    **{
        name: _rearranging(getattr(np.ndarray, name))
        for name in ("reshape", "ravel", "flatten", "transpose", "squeeze", "copy", "tolist", "item")
    },
    "astype": lambda a, dtype: _as_array(a, dtype).copy(),
    "fill": lambda a, value: operator.setitem(a, ..., value),
}
"""In place of each method of an array."""

METHOD_FUNCTIONS = {name: getattr(np, name) for name in _LIKE_FUNCTIONS.split()}
"""The methods of an array that mean the same as NumPy's functions."""
