"""Follows every path through a snapshot of a function, and joins them into one formula."""

import functools
import math
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from signrl_envs.compiling import arithmetic, bytecode
from signrl_envs.compiling.arithmetic import DOMAIN_LIMITED, DomainError, Function
from signrl_envs.compiling.digest import always_covers
from signrl_envs.compiling.freeze import Snapshot
from signrl_envs.compiling.interpreter import Translator
from signrl_envs.compiling.tracing import library, tables
from signrl_envs.compiling.tracing.arrays import Array, entries, has_symbols, lift, on_numbers
from signrl_envs.compiling.tracing.formula import Formula
from signrl_envs.compiling.tracing.symbols import (
    Fixed,
    Graph,
    Symbol,
    Table,
    Untraceable,
    identify,
    kind_of,
    number,
    select,
)

type Shape = int | type[tuple[Any, ...]] | None
"""Of an argument: the length of an array, the class of a named tuple, or None for a number."""

_MAX_PATHS = 256
_IS_SNAPSHOT = "<snapshot>"
_REVEALING = {"IMPORT_NAME", "MATCH_CLASS", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE"}
_PURE = (np.zeros, np.ones, np.eye, np.identity, np.arange, np.float32, np.int64)


def trace(
    function: Function, shapes: Mapping[str, Shape], asked: Sequence[str], size: int, strict: bool
) -> Formula | None:
    """
    The formula of a function that returns `size` numbers, or None if it has none.

    :param shapes: The formula's arguments, of which the function is given those `asked` for.
    :param strict: Whether a domain error makes the result NaN.
    """
    graph = Graph()

    def run() -> list[Any]:
        """Whether it raises an error, and then its results."""
        given = {name: _argument(graph, i, shapes[name]) for i, name in enumerate(shapes) if name in asked}
        try:
            values = _flatten(callee(**given))
        except DomainError:
            values = [math.nan] * size
        except tables.OutOfRange:
            return [True] + [None] * size
        if len(values) != size:
            raise Untraceable
        return [False, *map(number, values)]

    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            callee = _tracer(strict).callee(_Copies(strict).function(function))
            raises, *results = _explore(graph, run)
            return None if results[0] is None else Formula.of(results, raises, graph.n_products)
    except Exception:  # Python or Numba will run it as it is written, and report any error of its own.
        return None


def _argument(graph: Graph, place: int, shape: Shape) -> Any:
    if shape is None:
        return graph.symbol("input", float, place)
    fields = range(shape) if isinstance(shape, int) else shape._fields  # type: ignore[attr-defined]
    values = [graph.symbol("input", float, place, i) for i in range(len(fields))]
    return lift(entries(values)) if isinstance(shape, int) else shape._make(values)  # type: ignore[attr-defined]


def _flatten(result: Any) -> list[Any]:
    if isinstance(result, tuple | list):
        return [value for part in result for value in _flatten(part)]
    return entries(result).ravel().tolist()


def _explore(graph: Graph, run: Callable[[], list[Any]]) -> list[Any]:
    """Run the function once for each way that its conditions can go."""
    n_paths = 0

    def given(choices: dict[int, tuple[Symbol, bool]]) -> list[Any]:
        nonlocal n_paths
        n_paths += 1
        if n_paths > _MAX_PATHS:
            raise Untraceable
        graph.choices = dict(choices)
        results = run()
        path = graph.choices
        while len(path) > len(choices):
            index, (condition, _) = path.popitem()
            results = _join(condition, results, given(path | {index: (condition, False)}))
        return results

    return given({})


def _join(condition: Symbol, if_true: list[Any], if_false: list[Any]) -> list[Any]:
    """Choose as early as possible, so that what follows an `if` is computed once: f(a) or f(b) is f(a or b)."""
    joined: dict[Any, Any] = {}

    def join(yes: Any, no: Any) -> Any:
        key = (identify(yes), identify(no))
        if key[0] == key[1] or no is None:
            return yes
        if yes is None:
            return no
        if key not in joined:
            if _are_alike(yes, no):
                joined[key] = yes.graph.symbol(
                    yes.operation, yes.kind, *map(join, yes.operands, no.operands, strict=True)
                )
            else:
                joined[key] = select(condition, yes, no)
        return joined[key]

    return list(map(join, if_true, if_false, strict=True))


def _are_alike(a: Any, b: Any) -> bool:
    def form(symbol: Symbol) -> Any:
        operands = [identify(v) if isinstance(v, Fixed | Table) else kind_of(v) is bool for v in symbol.operands]
        return symbol.operation, symbol.kind, operands

    return isinstance(a, Symbol) and isinstance(b, Symbol) and a.operation != "input" and form(a) == form(b)


class _Copies(Snapshot):
    """Copies that run in Python. Tracing them can edit nothing of the user's, nor leave a symbol there."""

    def prepare(self, copy: types.FunctionType) -> Any:
        uses = bytecode.instructions(copy.__code__)
        if any(use.opname in _REVEALING or use.argval == "dtype" for use in uses if use.opname != "LOAD_CONST"):
            raise Untraceable
        copy.__globals__[_IS_SNAPSHOT] = True
        return copy

    def library_function(self, function: Any, for_sympy: bool) -> Any:
        return function

    def array(self, original: np.ndarray) -> np.ndarray:
        return lift(original.copy("K"))  # The layout decides whether `ravel` gives a view.

    def list_of(self, items: list[Any]) -> Any:
        return _FrozenList(items)

    def settings(self, original: Any, names: tuple[str, ...], read: Callable[[str], Any]) -> Any:
        return _Settings(original, names, read)


def _refuse(*_: Any) -> Any:
    raise Untraceable


class _FrozenList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = append = extend = insert = pop = _refuse


class _Settings:
    """Copies each attribute as it is read, so it can be passed on to a helper."""

    __eq__ = __hash__ = _refuse

    def __init__(self, *source: Any) -> None:
        self.__source = source

    def __bool__(self) -> bool:
        return bool(self.__source[0])

    def __getattr__(self, name: str) -> Any:
        original, names, read = self.__source
        if name not in names and not always_covers(original, name):
            raise AttributeError(name)
        return vars(self).setdefault(name, read(name))


class _Tracer(Translator):
    """Allows only calls whose result depends on their arguments alone."""

    def __init__(self, strict: bool) -> None:
        super().__init__(strict)
        self._strict = strict
        self._hooks["is"] = functools.partial(_known, self._hooks["is"])
        self._hooks["[]"] = tables.subscript
        for sign, operation in arithmetic.operators(strict=False).items():
            if not sign.isalpha():
                self._hooks[sign] = functools.partial(_binary, operation, strict and sign.startswith("**"))

    def callee(self, function: Any) -> Any:
        if isinstance(function, types.FunctionType) and _IS_SNAPSHOT in function.__globals__:
            return self._translate(function)
        if isinstance(function, types.MethodDescriptorType):
            return self._method(function.__objclass__, function.__name__)
        owner = getattr(function, "__self__", None)
        if isinstance(function, types.BuiltinMethodType) and not isinstance(owner, types.ModuleType | None):
            return functools.partial(self._method(type(owner), function.__name__), owner)
        if isinstance(function, type) and hasattr(function, "_fields"):
            return function
        if function is map:
            return self._map
        if function is functools.reduce:
            return lambda combine, *values: functools.reduce(self.callee(combine), *values)
        return library.ALWAYS.get(function) or functools.partial(self._call, function)

    def _method(self, owner: type, name: str) -> Function:
        if issubclass(owner, np.ndarray):
            return library.METHODS.get(name) or self.callee(library.METHOD_FUNCTIONS[name])
        if owner is np.ufunc and name == "reduce":  # As `lambdify` writes And and Or.
            return lambda ufunc, values: functools.reduce(self.callee(ufunc), values)
        if owner is list and name in ("append", "extend", "insert", "pop", "copy"):
            return getattr(list, name)
        raise Untraceable

    def _call(self, function: Any, *values: Any, **options: Any) -> Any:
        is_view = function is np.asarray and isinstance(values[0], Array)
        if is_view or has_symbols((*values, *options.values())):
            result = library.ON_SYMBOLS[function](*values, **options)
            return _defined(result) if self._strict and function in DOMAIN_LIMITED else result
        if not _is_pure(function):
            raise Untraceable
        return on_numbers(self._functions.get(id(function), function), *values, **options)


def _is_pure(function: Any) -> bool:
    module = getattr(function, "__module__", None)
    takes_arrays = isinstance(function, type(np.sum)) and module in ("numpy", "numpy.linalg")
    if takes_arrays and function.__name__.startswith("save"):
        return False
    return takes_arrays or module == "math" or function in _PURE or function in library.ON_SYMBOLS


def _known(convert: Function, value: Any) -> Any:
    if isinstance(value, Symbol | np.ndarray | _FrozenList | _Settings):
        raise Untraceable
    return convert(value)


def _defined(value: Any) -> Any:
    if library.ON_SYMBOLS[np.any](value != value):
        raise DomainError
    return value


def _binary(operation: Function, is_strict_power: bool, right: Any, left: Any) -> Any:
    result = operation(right, left)
    if type(result) is np.ndarray:  # As from `0.5 * np.arange(3)`.
        result = lift(result)
    is_root = is_strict_power and not isinstance(right, np.ndarray) and kind_of(right) is float
    return _defined(result) if is_root else result


_tracer = functools.cache(_Tracer)
