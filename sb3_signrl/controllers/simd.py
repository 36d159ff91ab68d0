"""
Arithmetic that is written once and runs on one value or on a pack of `LANES` values.

`load` gives a number from a 1-D array and a pack from a row of a 2-D array, and everything else
here accepts either. Packs are explicit because LLVM unrolls so short a loop instead of vectorising it.
"""

import functools
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from signrl_envs.compiling import jit
from signrl_envs.compiling.jit import LANES

OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc"}, "_nrt": False}
inline: Any = functools.partial(jit.inline, **OPTIONS)

# A minimax fit of tanh(x) / x as a ratio of polynomials in x * x, highest power first. Error below 1e-6.
_NUMERATOR = tuple(np.array([1.199357e-05, 0.00300215935, 0.129729289, 1.0], np.float32))
_DENOMINATOR = tuple(np.array([2.64295439e-07, 0.000245963335, 0.0240236741, 0.46306215, 1.0], np.float32))
_TANH_LIMIT = np.float32(7.5)


class Pack(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Pack({dtype})")


@register_model(Pack)
class _PackModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pack) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


def _common(*kinds: Any) -> Any:
    """The type of the first pack, or else of the first value."""
    return next((kind for kind in kinds if isinstance(kind, Pack)), kinds[0])


def _convert(context: Any, builder: Any, value: Any, source: Any, target: Any) -> Any:
    if source == target or not isinstance(target, Pack):
        return context.cast(builder, value, source, target)
    vector = context.get_value_type(target)
    if isinstance(source, Pack):
        return (builder.fpext if target.dtype == types.float64 else builder.fptrunc)(value, vector)
    index = ir.IntType(32)
    one = builder.insert_element(vector(ir.Undefined), context.cast(builder, value, source, target.dtype), index(0))
    return builder.shuffle_vector(one, one, ir.VectorType(index, LANES)(None))


def _converted(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    return [_convert(context, builder, *pair, signature.return_type) for pair in zip(args, signature.args, strict=True)]


def _define(function: Any, instruction: str) -> None:
    def typer(a: Any, b: Any) -> Any:
        return _common(a, b) if isinstance(_common(a, b), Pack) else None

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*_converted(context, builder, signature, args), flags=("contract",))

    type_callable(function)(lambda context: typer)
    for operands in ((Pack, Pack), (Pack, types.Number), (types.Number, Pack)):
        lower_builtin(function, *operands)(generate)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _row(context: Any, builder: Any, kind: Any, array: Any, row: Any) -> tuple[Any, Any]:
    """The type of a row of a contiguous array, and a pointer to it."""
    element = kind.dtype if kind.ndim == 1 else Pack(kind.dtype)
    data = context.make_array(kind)(context, builder, array).data
    return element, builder.gep(builder.bitcast(data, context.get_value_type(element).as_pointer()), [row], True)


@intrinsic
def load(typing_context: Any, array: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_row(context, builder, array, *args)[1], align=4)

    element = array.dtype if array.ndim == 1 else Pack(array.dtype)
    return (element(array, types.intp), generate) if array.layout == "C" else None


@intrinsic
def store(typing_context: Any, array: Any, row: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element, pointer = _row(context, builder, array, *args[:2])
        builder.store(_convert(context, builder, args[2], value, element), pointer, align=4)

    return (types.none(array, types.intp, value), generate) if array.layout == "C" else None


@intrinsic
def rows_at(typing_context: Any, array: Any, first: Any, n_rows: Any) -> Any:
    """The address of some rows, and the number of values in them."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        address = builder.ptrtoint(_row(context, builder, array, *args[:2])[1], word)
        n_values = builder.mul(args[2], word(1 if array.ndim == 1 else LANES))
        return context.make_tuple(builder, signature.return_type, [address, n_values])

    return (types.UniTuple(types.int64, 2)(array, types.intp, types.int64), generate) if array.layout == "C" else None


@intrinsic
def if_greater(typing_context: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    """`yes` where a > b, and `no` elsewhere, NaN included."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a, b, yes, no = _converted(context, builder, signature, args)
        return builder.select(builder.fcmp_ordered(">", a, b), yes, no)

    return _common(a, b, yes, no)(a, b, yes, no), generate


def _precision(dtype: Any) -> Any:
    @intrinsic
    def convert(typing_context: Any, value: Any) -> Any:
        return (Pack(dtype) if isinstance(value, Pack) else dtype)(value), lambda *args: _converted(*args)[0]

    return convert


single = _precision(types.float32)
double = _precision(types.float64)


@intrinsic
def lane_sum(typing_context: Any, pack: Any) -> Any:
    """The sum of a pack of float64, in any order."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number = ir.DoubleType()
        kind = ir.FunctionType(number, [number, args[0].type])
        reduce = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{LANES}f64")
        return builder.call(reduce, [number(0), args[0]], fastmath=("reassoc",))

    return types.float64(pack), generate if isinstance(pack, Pack) else lambda *args: args[-1][0]


@inline
def clamp(x: Any, low: Any, high: Any) -> Any:
    x = if_greater(x, high, high, x)
    return if_greater(low, x, low, x)


@inline
def tanh(x: Any) -> Any:
    x = clamp(x, -_TANH_LIMIT, _TANH_LIMIT)
    q = x * x
    p = _NUMERATOR
    d = _DENOMINATOR
    return x * (((p[0] * q + p[1]) * q + p[2]) * q + p[3]) / ((((d[0] * q + d[1]) * q + d[2]) * q + d[3]) * q + d[4])


@inline
def to_lane(row: np.ndarray, field: np.ndarray, lane: int) -> None:
    for i in range(len(field)):
        field[i, lane] = row[i]


@inline
def from_lane(field: np.ndarray, lane: int, row: np.ndarray) -> None:
    for i in range(len(field)):
        row[i] = field[i, lane]
