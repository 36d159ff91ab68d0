"""The result of tracing, and its two ways to run: as machine code, and as plain Python."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from signrl_envs.compiling import arithmetic
from signrl_envs.compiling.arithmetic import Function
from signrl_envs.compiling.jit import inline
from signrl_envs.compiling.program import NUMBERS
from signrl_envs.compiling.substitutes import substitute
from signrl_envs.compiling.tracing.symbols import FUNCTIONS, OPERATORS, Fixed, Symbol, Table, Untraceable

_MAX_SIZE = 10_000  # Beyond this, loops compile faster than the steps that they unroll to.
_SIZE_OF_A_CALL = 25
_MAX_NUMBERS = 100_000
_QUICKER_IN_NUMPY = 150
_INDEX = ir.IntType(32)
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "and": "&", "or": "|"}
_SIGNS |= {"xor": "^", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_IN_PYTHON = {name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()}
_IN_PYTHON |= {"neg": "-{0}", "abs": "abs({0})", "float": "1.0 * {0}", "select": "{1} if {0} else {2}"}
_IN_PYTHON |= {"lookup": "{0}.get({1}, 0.0)"}


class Step(NamedTuple):
    operation: str
    is_boolean: bool
    operands: tuple[int, ...] = ()  # Earlier steps.
    detail: Any = None  # The value if "fixed", the place of a "number" or "table", or which "input".


@dataclass(frozen=True)
class Formula:
    steps: list[Step]
    outputs: list[int]
    raises: int  # The step that says whether an index is out of range.
    numbers: list[float]
    n_products: int  # In its largest product of matrices.

    @classmethod
    def of(cls, results: Sequence[Any], raises: Any, n_products: int) -> Formula:
        """The steps that the results need. Each use of a constant has its own number, equal to another or not."""
        steps: list[Step] = []
        numbers: list[float] = []
        places: dict[Any, int] = {}

        def add(step: Step) -> int:
            steps.append(step)
            return len(steps) - 1

        def place(value: Any) -> int:
            if isinstance(value, Symbol):
                return places[value.index]
            if isinstance(value, Fixed | bool):
                return add(Step("fixed", isinstance(value, bool), detail=getattr(value, "value", value)))
            first = len(numbers)
            if not isinstance(value, Table):
                numbers.append(value)
                return add(Step("number", False, detail=first))
            if value not in places:
                numbers.extend(np.frombuffer(value.doubles).tolist())
                places[value] = add(Step("table", False, detail=range(first, len(numbers))))
            return places[value]

        for symbol in _needed([raises, *results]):
            if symbol.operation == "input":
                places[symbol.index] = add(Step("input", False, detail=symbol.operands))
            else:
                operands = tuple(map(place, symbol.operands))
                places[symbol.index] = add(Step(symbol.operation, symbol.kind is bool, operands))
        formula = cls(steps, list(map(place, results)), place(raises), numbers, n_products)
        size = sum(_SIZE_OF_A_CALL if step.operation in FUNCTIONS else 1 for step in steps)
        if size > _MAX_SIZE or len(numbers) > _MAX_NUMBERS:
            raise Untraceable
        return formula

    @functools.cached_property
    def key(self) -> str:
        """Equal for formulas that differ only in their numbers."""
        return hashlib.sha256(repr((self.steps, self.outputs, self.raises)).encode()).hexdigest()

    def compiled(self, first_number: int) -> Any:
        """A function of the tuple of all arguments. It reads its numbers from the program's table, from this one on."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            emitter = _Emitter(context, builder, cgutils.unpack_tuple(builder, args[0]), first_number)
            for step in self.steps:
                emitter.emit(step)
            with cgutils.if_unlikely(builder, emitter.values[self.raises]):
                context.call_conv.return_user_exc(builder, IndexError)
            return context.make_tuple(builder, signature.return_type, [emitter.values[i] for i in self.outputs])

        @intrinsic
        def formula(typing_context: Any, arguments: Any) -> Any:
            return types.UniTuple(types.float64, len(self.outputs))(arguments), generate

        return formula

    def as_python(self, otherwise: Function) -> Function:
        """
        A function of the tuple of all arguments, several times faster than the user's own.

        :param otherwise: Takes over where Python's own operators raise an error.
        """
        if self.n_products > _QUICKER_IN_NUMPY:
            return lambda arguments: otherwise(*arguments)
        scope: dict[str, Any] = {"otherwise": otherwise, "power": arithmetic.operators(strict=False)["**"]}
        scope |= {_variable(name): arithmetic.functions(False).get(id(f), f) for name, f in FUNCTIONS.items()}
        names = [f"v{i}" for i in range(len(self.steps))]
        lines = []
        for name, step in zip(names, self.steps, strict=True):
            if step.operation == "fixed":
                scope[name] = step.detail
            elif step.operation == "number":
                scope[name] = self.numbers[step.detail]
            elif step.operation == "table":
                scope[name] = {i: self.numbers[place] for i, place in enumerate(step.detail)}
            else:
                lines.append(f"{name} = {self._expression(step).format(*(names[k] for k in step.operands))}")
        results = "".join(names[i] + ", " for i in self.outputs)
        lines.append(f"return otherwise(*a) if {names[self.raises]} else ({results})")
        exec(f"def f(a):\n try: {'; '.join(lines)}\n except ArithmeticError: return otherwise(*a)", scope)
        return scope["f"]

    def _expression(self, step: Step) -> str:
        if step.operation == "input":
            return "a" + "".join(f"[{i}]" for i in step.detail)
        if step.operation == "pow":
            exponent = self.steps[step.operands[1]]
            return "{0} ** {1}" if exponent.operation == "fixed" and exponent.detail % 1 == 0 else "power({1}, {0})"
        if step.operation in FUNCTIONS:
            kind = "bool" if step.is_boolean else "float"
            return f"{kind}({_variable(step.operation)}({'{}, ' * len(step.operands)}))"
        return _IN_PYTHON[step.operation]


def _variable(operation: str) -> str:
    return operation.replace(".", "_")


def _needed(results: Sequence[Any]) -> list[Symbol]:
    """In the order that they were made, so each follows its operands."""
    found: dict[int, Symbol] = {}
    waiting = list(results)
    while waiting:
        value = waiting.pop()
        if isinstance(value, Symbol) and value.index not in found:
            found[value.index] = value
            waiting += value.operands
    return [found[index] for index in sorted(found)]


@functools.cache
def _compiled_function(name: str, n_arguments: int) -> Any:
    function = substitute(FUNCTIONS[name], False)
    return inline(lambda a: function(a)) if n_arguments == 1 else inline(lambda a, b: function(a, b))


class _Emitter:
    """Writes steps as LLVM code. Numba supplies each operation, as it would for the user's own function."""

    def __init__(self, context: Any, builder: Any, arguments: list[Any], first_number: int) -> None:
        self.context = context
        self.builder = builder
        self.arguments = arguments
        self.first_number = first_number
        self.values: list[Any] = []
        self._steps: list[Step] = []
        self._resolve = functools.cache(self._find_implementation)

    def emit(self, step: Step) -> None:
        self.values.append(self._value(step, [self.values[i] for i in step.operands]))
        self._steps.append(step)

    def _value(self, step: Step, operands: list[Any]) -> Any:
        builder = self.builder
        given = [self._steps[i] for i in step.operands]
        match step.operation:
            case "input":
                argument, *entry = step.detail
                return builder.extract_value(self.arguments[argument], entry) if entry else self.arguments[argument]
            case "fixed":
                return self.context.get_constant(_type(step), step.detail)
            case "number":
                return self._number(_INDEX(self.first_number + step.detail))
            case "table":
                return _INDEX(self.first_number + step.detail.start)
            case "lookup":
                return self._look_up(operands[0], operands[1], len(given[0].detail))
            case "select":
                return builder.select(*operands)
            case "float":
                return self.context.cast(builder, operands[0], _type(given[0]), types.float64)
            case "pow" if given[1].operation == "fixed" and isinstance(given[1].detail, int):
                return self._power(operands[0], given[1].detail)
        implementation, result = self._resolve(step.operation, *map(_type, given))
        return self.context.cast(builder, implementation(builder, operands), result, _type(step))

    def _find_implementation(self, name: str, *kinds: Any) -> tuple[Any, Any]:
        function = OPERATORS.get(name) or _compiled_function(name, len(kinds))
        typing = self.context.typing_context
        callee = typing.resolve_value_type(function)
        signature = typing.resolve_function_type(callee, kinds, {})
        return self.context.get_function(callee, signature), signature.return_type

    def _look_up(self, first: Any, place: Any, size: int) -> Any:
        """Both sides of an `if` are computed, so on the side not taken the place may be anything."""
        builder = self.builder
        for sign, limit in ((">", 0), ("<", size - 1)):
            place = builder.select(builder.fcmp_ordered(sign, place, place.type(limit)), place, place.type(limit))
        return self._number(builder.add(first, builder.fptosi(place, _INDEX)))

    def _number(self, place: Any) -> Any:
        module = self.builder.module
        table = module.globals.get(NUMBERS) or ir.GlobalVariable(module, ir.ArrayType(ir.DoubleType(), 2**20), NUMBERS)
        table.global_constant = True
        number = self.builder.load(cgutils.gep_inbounds(self.builder, table, 0, place))
        number.set_metadata("invariant.load", module.add_metadata([]))  # It must leave the loop for that to vectorise.
        return number

    def _power(self, base: Any, exponent: int) -> Any:
        """By repeated squaring."""
        result = ir.DoubleType()(1.0)
        if exponent < 0:
            base = self.builder.fdiv(result, base)
        for bit in reversed(f"{abs(exponent):b}"):
            if bit == "1":
                result = self.builder.fmul(result, base)
            base = self.builder.fmul(base, base)
        return result


def _type(step: Step) -> Any:
    return types.boolean if step.is_boolean else types.float64
