"""Arrays of symbols. NumPy itself slices, stacks and broadcasts them, and their arithmetic is done entry by entry."""

import functools
import math
import operator
from typing import Any

import numpy as np

from signrl_envs.compiling.arithmetic import Function
from signrl_envs.compiling.tracing import symbols
from signrl_envs.compiling.tracing.symbols import Symbol, Untraceable, convert, kind_of, select, truth, widest

LARGEST = 10_000  # Entries. A larger array stays a plain one, in which no symbol can be put.
_MAX_PRODUCTS = 2500  # In a product of matrices. Beyond this, BLAS is worth its call.


class Array(np.ndarray):
    """Its entries are symbols or numbers, all of one kind."""

    def __array_ufunc__(self, *arguments: Any, **options: Any) -> Any:
        return apply_ufunc(*arguments, **options)

    def __setitem__(self, index: Any, value: Any) -> None:
        if self.size and kind_of(self.flat[0]) is not float:
            raise Untraceable
        if isinstance(index, Array) and index.shape == self.shape and np.ndim(value) == 0:  # As in x[x < 0] = 0.
            if widest(*index.flat) is not bool:
                raise Untraceable
            index, value = ..., entrywise(select, index, value, self)
        entries(self)[index] = entrywise(convert, value, float)


def entries(value: Any) -> np.ndarray:
    """As a plain array of objects. That of an `Array` is a view."""
    return np.asarray(value, object)


def lift(value: Any) -> Any:
    """What NumPy returned, in a form that can hold symbols."""
    if isinstance(value, tuple | list):
        return _each(lift, value)
    if not isinstance(value, np.ndarray):
        return value
    if type(value) not in (np.ndarray, Array):
        raise Untraceable
    if value.dtype == np.float64 and value.size <= LARGEST:
        return value.astype(object).view(Array)
    if value.dtype != object:
        return value
    if len(set(map(kind_of, value.flat))) > 1:
        value = np.frompyfunc(convert, 2, 1)(entries(value), entries(widest(*value.flat)))
    return value.view(Array)


def _each(function: Function, items: Any) -> Any:
    return getattr(items, "_make", type(items))(map(function, items))


def has_symbols(value: Any) -> bool:
    if isinstance(value, Array):
        return Symbol in map(type, value.flat)
    return any(map(has_symbols, value)) if isinstance(value, tuple | list) else isinstance(value, Symbol)


def on_numbers(function: Function, *values: Any, **options: Any) -> Any:
    """Call a function on arguments that hold no symbol."""
    copies = []

    def plain(value: Any) -> Any:
        if isinstance(value, Array):
            copies.append(np.array(entries(value), widest(*value.flat)))
            copies[-1].flags.writeable = False  # An edit of the copy would be lost.
            return copies[-1]
        return _each(plain, value) if isinstance(value, tuple | list) else value

    result = function(*map(plain, values), **{name: plain(value) for name, value in options.items()})
    parts = result if isinstance(result, tuple | list) else [result]
    if any(np.may_share_memory(part, copy) for copy in copies for part in parts):  # A view would miss later edits.
        raise Untraceable
    return lift(result)


def entrywise(function: Function, *values: Any) -> Any:
    """Broadcasts as a ufunc does."""
    return lift(np.frompyfunc(function, len(values), 1)(*map(entries, values)))


def fold(combine: Function, a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Reduce by halves. The rows of a sparse product then share the sums of their zeros, which only NaN can change."""

    def halve(values: Any) -> Any:
        middle = len(values) // 2
        return combine(halve(values[:middle]), halve(values[middle:])) if middle else values[0]

    a = entries(lift(entries(a)))
    rows = a.ravel() if axis is None else np.moveaxis(a, axis, -1)
    result = entries([halve(row) for row in rows.reshape(-1, rows.shape[-1]).tolist()])
    if keepdims:
        return lift(result.reshape(np.empty(a.shape).sum(axis, keepdims=True).shape))
    return lift(result.reshape(rows.shape[:-1])[()])


def require_floats(*values: Any) -> None:
    """NumPy's arithmetic on booleans and integers is not that of a formula."""
    if float not in (kind_of(entry) for value in values for entry in entries(value).flat):
        raise Untraceable


def matmul(a: Any, b: Any) -> Any:
    a = entries(a)
    b = entries(b)
    require_floats(a, b)
    if {a.ndim, b.ndim} - {1, 2} or a.shape[-1] != b.shape[0]:
        raise Untraceable
    n_products = a.size * b.size // len(b)
    if n_products > _MAX_PRODUCTS:
        raise Untraceable
    graph = next(entry.graph for entry in (*a.flat, *b.flat) if isinstance(entry, Symbol))
    graph.n_products = max(graph.n_products, n_products)
    return fold(operator.add, a * b if b.ndim == 1 else a[..., None, :] * b.T, -1)


def _on_floats(function: Function) -> Function:
    def apply(*values: Any) -> Any:
        require_floats(*values)
        return function(*values)

    return apply


def _on_numbers_only(function: Function) -> Function:
    def apply(*values: Any) -> Any:
        if widest(*values) is bool:
            raise Untraceable
        return function(*values)

    return apply


UFUNCS: dict[Any, Function] = {
    **{f: functools.partial(symbols.call, name) for name, f in symbols.FUNCTIONS.items() if isinstance(f, np.ufunc)},
    np.add: _on_numbers_only(operator.add),
    np.subtract: _on_numbers_only(operator.sub),
    np.multiply: _on_numbers_only(operator.mul),
    np.negative: _on_numbers_only(operator.neg),
    np.absolute: _on_numbers_only(abs),
    np.positive: operator.pos,
    np.divide: operator.truediv,
    np.floor_divide: _on_floats(operator.floordiv),
    np.remainder: _on_floats(operator.mod),
    np.power: _on_floats(operator.pow),
    np.float_power: operator.pow,
    np.square: _on_floats(lambda a: a * a),
    np.reciprocal: _on_floats(lambda a: 1.0 / a),
    np.maximum: symbols.maximum,
    np.minimum: symbols.minimum,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.invert: operator.invert,
    np.logical_and: lambda a, b: truth(a) & truth(b),
    np.logical_or: lambda a, b: truth(a) | truth(b),
    np.logical_xor: lambda a, b: truth(a) ^ truth(b),
    np.logical_not: lambda a: ~truth(a),
    np.heaviside: lambda x, at_zero: select(x != x, math.nan, select(x == 0, at_zero, 1.0 * (x > 0))),
}


def _on_entries(ufunc: np.ufunc, *values: Any) -> Any:
    if not has_symbols(values):
        return ufunc(*values)
    # The operators of NumPy's scalars would call the ufunc again.
    return UFUNCS[ufunc](*(value.item() if isinstance(value, np.generic) else value for value in values))


def apply_ufunc(ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
    if method != "__call__" or options or len(inputs) != ufunc.nin:
        raise Untraceable
    if not has_symbols(inputs):
        result = on_numbers(ufunc, *inputs)
    elif ufunc is np.matmul:
        result = matmul(*inputs)
    else:
        result = entrywise(functools.partial(_on_entries, ufunc), *(lift(entries(value)) for value in inputs))
    if out is None:
        return result
    (target,) = out if isinstance(out, tuple) else (out,)
    if not isinstance(target, Array):
        raise Untraceable
    target[...] = result
    return target
