"""Numbers whose values are not known yet. Arithmetic on them is recorded, with the meaning of `arithmetic.py`."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from signrl_envs.compiling.arithmetic import Function, as_float

type Kind = type[bool | int | float]

_IN_MATH = """sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh exp exp2 expm1 log log2 log10 log1p sqrt
    pow hypot fabs fmod copysign degrees radians erf erfc gamma lgamma isnan isinf isfinite"""
_IN_NUMPY = """sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh exp exp2 expm1 log log2
    log10 log1p logaddexp sqrt cbrt hypot fabs fmod copysign degrees radians deg2rad rad2deg sign rint trunc floor ceil
    fmax fmin isnan isinf isfinite"""
FUNCTIONS: dict[str, Function] = {
    f"{library.__name__}.{name}": getattr(library, name)
    for library, names in ((math, _IN_MATH), (np, _IN_NUMPY))
    for name in names.split()
}
"""Those that stay in a formula, by the names of their operations."""

_MAX_OPERATIONS = 100_000  # Repeats included. It bounds the wait for a function that is not worth tracing.
_LARGEST_FIXED_POWER = 64


class Untraceable(Exception):
    """Something that a formula cannot say."""


class Fixed(NamedTuple):
    """A constant that is part of the code, since the code is faster for knowing it."""

    value: float


class Table(NamedTuple):
    """Constants of which a symbol picks one."""

    doubles: bytes


class Graph:
    """The symbols of one function. Equal operations give the same symbol."""

    def __init__(self) -> None:
        self.choices: dict[int, tuple[Symbol, bool]] = {}  # The conditions on this path, and how each went.
        self.n_products = 0  # In the largest product of matrices.
        self._symbols: dict[Any, Symbol] = {}
        self._n_operations = 0

    def symbol(self, operation: str, kind: Kind, *operands: Any) -> Symbol:
        self._n_operations += 1
        if self._n_operations > _MAX_OPERATIONS:
            raise Untraceable
        key = (operation, kind, *map(identify, operands))
        if key not in self._symbols:
            self._symbols[key] = Symbol(self, len(self._symbols), operation, kind, operands)
        return self._symbols[key]

    def choose(self, condition: Symbol) -> bool:
        """The way that an `if` goes. A new one is true at first."""
        self._n_operations += 100
        return self.choices.setdefault(condition.index, (condition, True))[1]


def identify(value: Any) -> Any:
    if isinstance(value, Table):
        return value
    return value.index if isinstance(value, Symbol) else repr(value)  # A repr tells 0.0 from -0.0.


class Symbol:
    __slots__ = ("graph", "index", "kind", "operands", "operation")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, graph: Graph, index: int, operation: str, kind: Kind, operands: tuple[Any, ...]) -> None:
        self.graph = graph
        self.index = index
        self.operation = operation
        self.kind = kind
        self.operands = operands

    def __bool__(self) -> bool:
        return self.graph.choose(truth(self))

    def __neg__(self) -> Any:
        return record("neg", float, self) if self.kind is float else _arithmetic("sub")(0, self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return record("abs", float if self.kind is float else int, number(self))

    def __invert__(self) -> Any:
        return _logic("xor")(self, True)

    def __array_ufunc__(self, *arguments: Any, **options: Any) -> Any:
        from signrl_envs.compiling.tracing.arrays import apply_ufunc  # It imports this module.

        return apply_ufunc(*arguments, **options)


def record(operation: str, kind: Kind, *operands: Any) -> Any:
    graph = next(operand.graph for operand in operands if isinstance(operand, Symbol))
    return graph.symbol(operation, kind, *operands)


def kind_of(value: Any) -> Kind:
    if isinstance(value, Symbol):
        return value.kind
    if isinstance(value, float | np.floating):
        return float
    if isinstance(value, bool | np.bool_):
        return bool
    if isinstance(value, int | np.integer):
        return int
    raise Untraceable


def widest(*values: Any) -> Kind:
    kinds = set(map(kind_of, values))
    return int if int in kinds and float not in kinds else bool if kinds == {bool} else float


def convert(value: Any, kind: Kind) -> Any:
    """To a kind that is at least as wide."""
    if kind_of(value) is kind:
        return value
    return record("float", kind, value) if isinstance(value, Symbol) else kind(value)


def number(value: Any) -> Any:
    """As an operand. A formula holds integers as floats."""
    if isinstance(value, Symbol):
        return convert(value, int) if value.kind is bool else value
    kind_of(value)
    return float(as_float(value))


def truth(value: Any) -> Any:
    if isinstance(value, Symbol):
        return value if value.kind is bool else record("ne", bool, value, Fixed(0.0))
    return bool(value)


def whole(value: Symbol) -> Any:
    """A float that has no fraction, as an integer. That has no -0."""
    return record("add", int, value, Fixed(0.0))


def select(condition: Any, yes: Any, no: Any) -> Any:
    kind = widest(yes, no)
    if not isinstance(condition, Symbol):
        return convert(yes if condition else no, kind)
    return record("select", kind, truth(condition), *map(truth if kind is bool else number, (yes, no)))


def maximum(a: Any, b: Any) -> Any:
    """NaN if either is."""
    return select((b > a) | (b != b), b, a)


def minimum(a: Any, b: Any) -> Any:
    return select((b < a) | (b != b), b, a)


def power(base: Any, exponent: Any) -> Any:
    if not isinstance(exponent, Symbol):
        value = number(exponent)
        if kind_of(exponent) is not float and abs(value) <= _LARGEST_FIXED_POWER:
            return record("pow", float, number(base), Fixed(int(value)))
        if value in (-1.0, 0.5, 1.0, 2.0):
            return record("pow", float, number(base), Fixed(value))
    return record("pow", float, number(base), number(exponent))


def call(name: str, *values: Any) -> Any:
    """One of the `FUNCTIONS`."""
    return record(name, bool if ".is" in name else float, *map(number, values))


def _arithmetic(name: str) -> Function:
    def apply(a: Any, b: Any) -> Any:
        result = record(name, float, number(a), number(b))
        return result if name == "truediv" or float in (kind_of(a), kind_of(b)) else whole(result)

    return apply


def _comparison(name: str) -> Function:
    return lambda a, b: record(name, bool, number(a), number(b))


def _logic(name: str) -> Function:
    def apply(a: Any, b: Any) -> Any:
        if widest(a, b) is not bool:
            raise Untraceable
        return record(name, bool, truth(a), truth(b))

    return apply


def _define(name: str, apply: Function, reflects: bool = True) -> None:
    def method(self: Symbol, other: Any) -> Any:
        return NotImplemented if isinstance(other, np.ndarray) else apply(self, other)

    setattr(Symbol, f"__{name}__", method)
    if reflects:
        setattr(Symbol, f"__r{name}__", lambda self, other: apply(other, self))


OPERATORS: dict[str, Function] = {"pow": operator.pow, "neg": operator.neg, "abs": abs}
_define("pow", power)
for _names, _make in (
    ("add sub mul truediv floordiv mod", _arithmetic),
    ("and or xor", _logic),
    ("lt le gt ge eq ne", _comparison),
):
    for _name in _names.split():
        _define(_name, _make(_name), reflects=_make is not _comparison)
        OPERATORS[_name] = getattr(operator, f"__{_name}__")
