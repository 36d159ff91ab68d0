"""
Numba pipelines that give users' operators the meaning they have in `arithmetic.py`.

A machine integer wraps round and has no NaN. So whatever could leave its range is computed as a float,
and becomes an integer again where one is needed, as in an index.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import ir, ir_utils, types
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typed_passes import type_inference_stage
from numba.core.untyped_passes import LiteralPropagationSubPipelinePass
from numba.extending import intrinsic

from signrl_envs.compiling import arithmetic
from signrl_envs.compiling.jit import by_types, inline
from signrl_envs.compiling.origins import is_lambdified, is_library

_WIDENED = (operator.mul, operator.pow, operator.floordiv, operator.mod, operator.truediv)
_ADDITIVE = (operator.add, operator.sub)
_BITWISE = (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift)
_SCALARS = (types.Integer, types.Boolean, types.Float, types.IntEnumMember)
_LINEAR_ALGEBRA = ("dot", "vdot", *np.linalg.__all__)
_INTEGER_ARGUMENTS = {  # The positions at which a callee of this name takes integers.
    **dict.fromkeys(("range", "slice", "reshape", "eye"), (0, 1, 2)),
    **dict.fromkeys(("zeros", "ones", "empty", "full", "identity"), (0,)),
    **dict.fromkeys(("roll", "repeat", "diag"), (1,)),
    "linspace": (2,),
}


class Unsupported(Exception):
    """Something that would compile to a different answer, and the place in the user's code that uses it."""

    def __init__(self, reason: str, filename: str, line: int) -> None:
        super().__init__(reason)
        self.filename = filename
        self.line = line


@intrinsic
def real(typing_context: Any, value: Any) -> Any:
    """A number as a float, and anything else as it is."""
    result = types.float64 if isinstance(value, _SCALARS) else value

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(value, _SCALARS):
            return context.cast(builder, args[0], getattr(value, "dtype", value), result)
        context.nrt.incref(builder, value, args[0])
        return args[0]

    return result(value), generate


@by_types
def _whole(value: Any) -> Any:
    """Floats as integers, and anything else as it is."""

    def convert(value: Any) -> Any:
        if not abs(value) <= arithmetic.LARGEST_EXACT:
            raise ValueError
        return int(value)

    if isinstance(value, types.BaseTuple) and len(value):
        return lambda value: (_whole(value[0]),) + _whole(value[1:])  # noqa: RUF005
    return convert if isinstance(value, types.Float) else lambda value: value


@by_types
def float_array(value: Any) -> Any:
    """An array of integers as floats, which alone Numba's linear algebra takes, and anything else as it is."""
    if isinstance(value, types.Array) and isinstance(value.dtype, types.Integer):
        return lambda value: value.astype(np.float64)
    return lambda value: value


@by_types
def _truncated(value: Any) -> Any:
    """`int(value)`, which stays a float if it was one."""
    if isinstance(value, types.Float):
        return lambda value: np.trunc(value) + 0.0  # An integer has no -0.
    return lambda value: int(value)


@inline
def _shift_left(value: Any, places: Any) -> Any:
    return value * 2.0**places


@inline
def _integer_power(base: Any, exponent: Any) -> Any:
    return base**exponent if exponent >= 0 else (1.0 / base) ** -exponent


defined = inline(arithmetic.defined)


class _Editor:
    """Visits each statement of a function, and puts calls ahead of it."""

    def __init__(self, state: Any, strict: bool) -> None:
        self.state = state
        self.strict = strict
        self.kinds: dict[str, Any] = {}

    def edit(self, visit: Callable[[Any], None]) -> None:
        for block in self.state.func_ir.blocks.values():
            self.block = block
            statements = block.body
            block.body = []
            for statement in statements:
                self.statement = statement
                visit(statement)
                block.body.append(statement)
        self.state.func_ir._definitions = ir_utils.build_definitions(self.state.func_ir.blocks)

    def infer_types(self) -> None:
        state = self.state
        try:
            inferred = type_inference_stage(
                state.typingctx, state.targetctx, state.func_ir, state.args, None, state.locals, raise_errors=False
            )
        except AttributeError as error:  # Numba gives no place for these.
            raise Unsupported(f"Numba says: {error}", state.func_ir.loc.filename, state.func_ir.loc.line) from error
        self.kinds = inferred.typemap

    def store(self, value: Any) -> ir.Var:
        variable = ir.Var(self.block.scope, ir_utils.mk_unique_var("$plant"), self.statement.loc)
        self.block.body.append(ir.Assign(value, variable, variable.loc))
        return variable

    def call(self, function: Any, *arguments: ir.Var) -> ir.Var:
        place = self.statement.loc
        return self.store(ir.Expr.call(self.store(ir.Global("helper", function, place)), arguments, (), place))

    def definition(self, variable: ir.Var) -> Any:
        return ir_utils.guard(ir_utils.get_definition, self.state.func_ir, variable)

    def refuse(self, reason: str) -> None:
        raise Unsupported(reason, self.statement.loc.filename, self.statement.loc.line)

    def convert_operands(self, statement: Any) -> None:
        """The edits that must come before type inference."""
        if isinstance(statement, ir.SetItem):
            statement.index = self.call(_whole, statement.index)
        if not isinstance(statement, ir.Assign):
            return
        value = statement.value
        kind = value.op if isinstance(value, ir.Expr) else None
        from_sympy = is_lambdified(self.state.func_id.code)
        if kind == "inplace_binop":
            self.refuse_if_global(value.lhs)
        if isinstance(value, ir.Const) and value.value is None and from_sympy:
            value.value = np.nan  # A Piecewise of which no piece applies.
        elif kind == "getitem":
            value.index = self.call(_whole, value.index)
        elif kind == "call":
            self.convert_call(value, from_sympy)
        elif kind in ("binop", "inplace_binop") and _operator(value) is operator.lshift:
            statement.value = self.call(_shift_left, value.lhs, value.rhs)
        elif kind in ("binop", "inplace_binop") and _operator(value) in _BITWISE:
            value.lhs = self.call(_whole, value.lhs)
            value.rhs = self.call(_whole, value.rhs)
        elif kind == "binop" and value.fn is operator.matmul:
            value.lhs = self.call(float_array, value.lhs)
            value.rhs = self.call(float_array, value.rhs)
        elif kind in ("build_list", "build_tuple") and from_sympy and value.items:
            statement.value = ir.Expr.build_tuple([self.call(real, item) for item in value.items], value.loc)
        elif kind == "build_list":
            value.items = [self.float_row(item) for item in value.items]

    def convert_call(self, call: ir.Expr, from_sympy: bool) -> None:
        callee = self.definition(call.func)
        name = ""
        if isinstance(callee, ir.Expr) and callee.op == "getattr":
            name = callee.attr
            if name == "dot":  # Of an array, or of NumPy.
                call.func = self.store(ir.Expr.getattr(self.call(float_array, callee.value), name, call.loc))
        elif isinstance(callee, ir.Global | ir.FreeVar) and is_library(callee.value):
            name = callee.value.__name__
        if name == "int":  # Here rather than among the substitutes, since `int` is also a dtype.
            call.func = self.store(ir.Global(name, _truncated, call.loc))
        elif name == "float" or (name == "append" and from_sympy):  # Python builds a long list by appending.
            call.args = [self.call(real, argument) for argument in call.args]
        elif name in _LINEAR_ALGEBRA:
            call.args = [self.call(float_array, argument) for argument in call.args]
        else:
            places = _INTEGER_ARGUMENTS.get(name, ())
            call.args = [self.call(_whole, value) if i in places else value for i, value in enumerate(call.args)]

    def float_row(self, item: ir.Var) -> ir.Var:
        """Numba takes [[0, 1], [a, b]] only if its rows have one type."""
        row = self.definition(item)
        if not (isinstance(row, ir.Expr) and row.op == "build_list" and row.items):
            return item
        return self.store(ir.Expr.build_list([self.call(real, entry) for entry in row.items], row.loc))

    def widen(self, statement: Any) -> None:
        """Turn to floats where machine integers would go wrong, and refuse what has no compiled meaning."""
        value = statement.value if isinstance(statement, ir.Assign) else None
        if not isinstance(value, ir.Expr):
            return
        if value.op == "getattr" and value.attr in ("fill", "sort"):
            self.refuse_if_global(value.value)
        if value.op not in ("binop", "inplace_binop"):
            return
        function = _operator(value)
        kinds = [types.unliteral(self.kinds.get(operand.name, types.unknown)) for operand in (value.lhs, value.rhs)]
        if function in (operator.is_, operator.is_not) and not any(map(_has_identity, kinds)):
            self.refuse("Compiled, `is` works on None, booleans and enums. Compare other values with `==`.")
        if function in _ADDITIVE and all(getattr(kind, "dtype", kind) == types.boolean for kind in kinds):
            if any(isinstance(kind, types.Array) for kind in kinds):
                self.refuse("NumPy adds arrays of booleans as `|`. Write that, or multiply one of them by 1.0.")
        elif all(isinstance(kind, _SCALARS) for kind in kinds) and kinds[0] != types.float64:
            is_narrow = any(kind not in (types.int64, types.boolean, types.float64) for kind in kinds)
            if function in _WIDENED or (function in _ADDITIVE and is_narrow):
                value.lhs = self.call(real, value.lhs)
        if function is operator.pow and isinstance(kinds[1], types.Float) and self.strict:
            statement.value = self.call(defined, self.store(value))
        elif function is operator.pow and kinds[1] == types.int64:
            self.allow_negative_exponent(statement)

    def allow_negative_exponent(self, statement: ir.Assign) -> None:
        """Numba's integer power multiplies, which is fast, but raises at 0 ** -1."""
        power = statement.value
        if getattr(self.kinds[power.rhs.name], "literal_value", -1) >= 0:
            return
        if not isinstance(self.kinds.get(power.lhs.name), types.Array):
            statement.value = self.call(_integer_power, power.lhs, power.rhs)
        else:
            power.rhs = self.call(real, power.rhs)

    def refuse_if_global(self, variable: ir.Var) -> None:
        kind = self.kinds.get(variable.name)
        source = self.definition(variable)
        is_global = isinstance(source, ir.Global | ir.FreeVar) and isinstance(source.value, np.ndarray)
        if is_global or (isinstance(kind, types.Array) and not kind.mutable):
            self.refuse("This edits an array that outlives the call. Copy it first, or keep it in the state `x`.")


def _operator(expression: ir.Expr) -> Any:
    return expression.immutable_fn if expression.op == "inplace_binop" else expression.fn


def _has_identity(kind: Any) -> bool:
    return kind is types.unknown or isinstance(kind, types.NoneType | types.Boolean | types.EnumMember)


def _pipeline(strict: bool) -> type:
    @register_pass(mutates_CFG=False, analysis_only=False)
    class Arithmetic(FunctionPass):
        _name = f"plant_arithmetic_{strict}"

        def __init__(self) -> None:
            super().__init__()

        def run_pass(self, state: Any) -> bool:
            editor = _Editor(state, strict)
            editor.edit(editor.convert_operands)
            editor.infer_types()
            editor.edit(editor.widen)
            return True

    class Pipeline(CompilerBase):
        def define_pipelines(self) -> list[Any]:
            passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
            passes.add_pass_after(Arithmetic, LiteralPropagationSubPipelinePass)
            passes.finalize()
            return [passes]

    return Pipeline


PIPELINES = {strict: _pipeline(strict) for strict in (False, True)}
"""By whether a domain error raises."""
