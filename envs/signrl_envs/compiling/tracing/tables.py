"""Indices that depend on the state, and the searches and interpolation that use them."""

import math
from typing import Any

import numpy as np

from signrl_envs.compiling.tracing.arrays import LARGEST, entries, entrywise, has_symbols
from signrl_envs.compiling.tracing.symbols import Symbol, Table, Untraceable, kind_of, record, select, widest

_LONGEST_SCAN = 64  # Trying each piece of a table vectorises, and bisection does not.


class OutOfRange(Exception):
    """On this path the function raises an IndexError."""


def subscript(index: Any, items: Any) -> Any:
    """`items[index]`. Unless the items are constants, each value of an index gets a path of its own."""
    parts = index if isinstance(index, tuple) else (index,)
    if Symbol not in map(type, parts):
        return items[index]
    is_array = isinstance(items, np.ndarray)
    if not (is_array or (isinstance(items, tuple | list) and index is parts[0])):
        raise Untraceable
    shape = items.shape if is_array else (len(items),)
    parts += (slice(None),) * (len(shape) - len(parts))
    parts = tuple(map(_from_start, parts, shape, strict=True))
    could_be_edited = is_array and items.flags.writeable and slice in map(type, parts)
    if math.prod(shape) > LARGEST:
        raise Untraceable
    if could_be_edited or not _is_table(items):
        chosen = tuple(map(_each_value, parts, shape, strict=True))
        return items[chosen if is_array else chosen[0]]
    places = np.arange(math.prod(shape)).reshape(shape)
    offset = sum(i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(parts) if has_symbols(i))
    places = places[tuple(0 if has_symbols(i) else i for i in parts)]
    found = entrywise(lambda place: _look_up(items, offset + place), places)
    if isinstance(found, np.ndarray):
        found.flags.writeable = False  # In Python it is a view of the table.
    return found


def _from_start(index: Any, size: int) -> Any:
    if isinstance(index, slice):
        return index
    if kind_of(index) is not int:
        raise Untraceable
    if not (index >= -size) & (index < size):
        raise OutOfRange
    return select(index < 0, index + size, index)


def _each_value(index: Any, size: int) -> Any:
    return next((i for i in range(size - 1) if index == i), size - 1) if has_symbols(index) else index


def _is_table(items: Any) -> bool:
    values = entries(items).flat if isinstance(items, np.ndarray) else items
    return all(type(value) in (int, float, np.float64) for value in values)


def _look_up(values: Any, place: Any) -> Any:
    values = entries(values).ravel()
    if not has_symbols(place):
        return values[place]
    return record("lookup", widest(*values), Table(values.astype(float).tobytes()), place)


def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    """By bisection. NaN comes after every number."""
    a = np.array(entries(a), float)
    if a.ndim != 1 or len(a) > LARGEST or not (np.diff(a) >= 0).all() or np.isnan(a).any():
        raise Untraceable
    padded = np.append(a, np.full(len(a), math.nan))
    comes_before = {"left": np.less, "right": np.less_equal}[side]

    def search(value: Any) -> Any:
        count = 0
        for bit in reversed(range(len(a).bit_length())):
            count = count + 2**bit * comes_before(_look_up(padded, count + 2**bit - 1), value)
        return select(value != value, len(a), count)

    return entrywise(search, v)


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    xp = np.array(entries(xp), float)
    fp = np.array(entries(fp), float)
    if len(xp) < 2 or not (np.isfinite([xp, fp]).all() and (np.diff(xp) >= 0).all()):
        raise Untraceable
    pieces = np.column_stack([xp, fp, np.append(np.nan_to_num(np.diff(fp) / np.diff(xp)), 0.0)])

    def piece_at(value: Any) -> Any:
        if len(xp) > _LONGEST_SCAN:
            place = searchsorted(xp[1:], value, "right")
            return [_look_up(column, place) for column in pieces.T]
        found = pieces[0]
        for piece in pieces[1:]:
            found = entrywise(select, value >= piece[0], piece, found)
        return found

    def interpolate(value: Any) -> Any:
        start, height, slope = piece_at(value)
        result = select(value < xp[0], fp[0] if left is None else left, slope * (value - start) + height)
        return select(value > xp[-1], fp[-1] if right is None else right, result)

    return entrywise(interpolate, x)
