"""Python's formulas as C, found by calling them with symbols."""

import inspect
import itertools
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from sb3_signrl.export.symbols import Symbol

# C's levels of precedence, loosest first.
_CHOICE, _AND, _COMPARISON, _SUM, _PRODUCT, _UNARY, _ATOM = range(7)


class _Operator(NamedTuple):
    form: str
    level: int
    operand_levels: tuple[int, ...]  # An operand that is looser than this needs brackets.


_OPERATORS = {
    "Add": _Operator("{} + {}", _SUM, (_SUM, _PRODUCT)),
    "Sub": _Operator("{} - {}", _SUM, (_SUM, _PRODUCT)),
    "Mul": _Operator("{} * {}", _PRODUCT, (_PRODUCT, _UNARY)),
    "Div": _Operator("{} / {}", _PRODUCT, (_PRODUCT, _UNARY)),
    "Neg": _Operator("-{}", _UNARY, (_ATOM,)),
    "Abs": _Operator("fabsf({})", _ATOM, (_CHOICE,)),
    "Equal": _Operator("{} == {}", _COMPARISON, (_SUM, _SUM)),
    "Greater": _Operator("{} > {}", _COMPARISON, (_SUM, _SUM)),
    "Less": _Operator("{} < {}", _COMPARISON, (_SUM, _SUM)),
    "GreaterOrEqual": _Operator("{} >= {}", _COMPARISON, (_SUM, _SUM)),
    "LessOrEqual": _Operator("{} <= {}", _COMPARISON, (_SUM, _SUM)),
    "And": _Operator("{} && {}", _AND, (_AND, _COMPARISON)),
    "Not": _Operator("!{}", _UNARY, (_ATOM,)),
    "Where": _Operator("{} ? {} : {}", _CHOICE, (_AND, _AND, _AND)),
}


class _Expression(Symbol):
    level = _ATOM


class Traced(NamedTuple):
    declarations: list[str]
    result: Any  # What the function returned, with a symbol for each value.


def formula(function: Callable[..., Any]) -> str:
    """A function's result as one C expression of its arguments."""

    def write(operation: str, *operands: Any) -> Symbol:
        return _apply(write, operation, operands)

    return function(*(_Expression(name, write) for name in inspect.signature(function).parameters)).text


def trace(make_function: Callable[..., Any], *arguments: str | list[str]) -> Traced:
    """
    A function as C statements, with a constant for each of its local variables, under the same name.

    :param make_function: Takes `if_greater`, and returns the function.
    :param arguments: Each is C that needs no brackets, or a list of such.
    """
    declarations: dict[str, str] = {}

    def write(operation: str, *operands: Any) -> Symbol:
        for name, value in _local_variables(function).items():
            if isinstance(value, _Expression) and value.text not in declarations:
                unique = unused_name(name, declarations)
                declarations[unique] = f"const float {unique} = {value.text};"
                value.text = unique
                value.level = _ATOM
        return _apply(write, operation, operands)

    def symbols(argument: str | list[str]) -> Any:
        return _Expression(argument, write) if isinstance(argument, str) else list(map(symbols, argument))

    function = make_function(lambda a, b, yes, no: write("Where", write("Greater", a, b), yes, no))
    result = function(*map(symbols, arguments))
    return Traced(list(declarations.values()), result)


def unused_name(name: str, taken: Container[str]) -> str:
    """The name itself, or else with the first number that makes it new."""
    candidates = itertools.chain([name], (f"{name}_{k}" for k in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _local_variables(function: Any) -> dict[str, Any]:
    """Those of the call of this function that is under way."""
    frame: Any = inspect.currentframe()
    while frame.f_code is not function.__code__:
        frame = frame.f_back
    return dict(frame.f_locals)


def _apply(write: Callable[..., Symbol], operation: str, operands: tuple[Any, ...]) -> Symbol:
    operator = _OPERATORS[operation]
    result = _Expression(operator.form.format(*map(_operand, operands, operator.operand_levels, strict=True)), write)
    result.level = operator.level
    return result


def _operand(value: Any, level: int) -> str:
    if not isinstance(value, _Expression):
        return f"{float(value)!r}f"
    return value.text if value.level >= level else f"({value.text})"
