"""
Short vectors as tuples of floats, with one meaning in Python and in Numba.

Compiled, a tuple lives in registers, so a loop over episodes vectorises.
Each function is followed by its compiled form, which is the same thing unrolled.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, overload, type_callable
from numba.np.arrayobj import populate_array

from signrl_envs.compiling.jit import LANES

type Vector = tuple[float, ...]


def _vector(size: int) -> Any:
    return types.Tuple([types.float64] * size)


def _compiled_form(function: Any, typer: Any) -> Any:
    """Register a generator of LLVM code for `function`, whose result has the type `typer` gives."""
    type_callable(function)(lambda context: typer)
    return lower_builtin(function, types.VarArg(types.Any))


def _cells(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """Pointers to one lane of a field."""
    rows, lanes = signature.args[0].shape
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return [builder.gep(data, [builder.add(args[1], args[1].type(i * lanes))], inbounds=True) for i in range(rows)]


def span(first: int, stop: int) -> range:
    """The lanes from `first` up to `stop`, for a loop that should vectorise."""
    return range(first, stop)


@overload(span, jit_options={"forceinline": True}, strict=False)
def _span(first: Any, stop: Any) -> Any:
    """Unsigned, so that no index can count from the end. Bounded, so that no row can overlap the next."""
    return lambda first, stop: range(np.uint64(first), min(np.uint64(stop), np.uint64(LANES)))


def column(field: np.ndarray, lane: int) -> Vector:
    """The values that one lane holds in a field."""
    return tuple(field[:, lane].tolist())


@_compiled_form(column, lambda field, lane: _vector(field.shape[0]))
def _column(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    values = [builder.load(cell) for cell in _cells(context, builder, signature, args)]
    return context.make_tuple(builder, signature.return_type, values)


def put(field: np.ndarray, lane: int, values: Vector) -> None:
    """Set the values that one lane holds in a field."""
    field[:, lane] = values


@_compiled_form(put, lambda field, lane, values: types.none)
def _put(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    for i, cell in enumerate(_cells(context, builder, signature, args)):
        builder.store(builder.extract_value(args[2], i), cell)
    return context.get_dummy_value()


def fenced(x: Vector) -> Vector:
    """The same values. LLVM then stores them whole, and not under a mask, which is slow on some CPUs."""
    return x


@_compiled_form(fenced, lambda x: x)
def _fenced(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    number = ir.DoubleType()
    identity = builder.module.declare_intrinsic("llvm.canonicalize", [number], ir.FunctionType(number, [number]))
    values = [builder.call(identity, [value]) for value in cgutils.unpack_tuple(builder, args[0])]
    return context.make_tuple(builder, signature.return_type, values)


def add_scaled(x: Vector, scale: float, y: Vector) -> Vector:
    """x + scale * y."""
    return tuple([a + scale * b for a, b in zip(x, y, strict=True)])


@_compiled_form(add_scaled, lambda x, scale, y: x)
def _add_scaled(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    x, y = (cgutils.unpack_tuple(builder, args[i]) for i in (0, 2))
    values = [builder.fadd(a, builder.fmul(args[1], b)) for a, b in zip(x, y, strict=True)]
    return context.make_tuple(builder, signature.return_type, values)


def where(mask: Vector, yes: Vector, no: Vector) -> Vector:
    """The entries of `yes` where the mask is not 0, and those of `no` elsewhere."""
    return tuple([a if flag else b for flag, a, b in zip(mask, yes, no, strict=True)])


@_compiled_form(where, lambda mask, yes, no: no)
def _where(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    entries = zip(*(cgutils.unpack_tuple(builder, vector) for vector in args), strict=True)
    values = [builder.select(context.is_true(builder, types.float64, flag), a, b) for flag, a, b in entries]
    return context.make_tuple(builder, signature.return_type, values)


def as_array(x: Vector) -> np.ndarray:
    """A fresh array. The compiled one is on the stack, and must not outlive the caller."""
    return np.array(x)


@_compiled_form(as_array, lambda x: types.float64[::1])
def _as_array(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    size = context.get_constant(types.intp, len(signature.args[0]))
    itemsize = context.get_constant(types.intp, 8)
    stack = cgutils.alloca_once_value(builder, args[0])
    data = builder.bitcast(stack, context.get_data_type(types.float64).as_pointer())
    array = context.make_array(signature.return_type)(context, builder)
    populate_array(array, data=data, shape=[size], strides=[itemsize], itemsize=itemsize, meminfo=None)
    return array._getvalue()


def as_vector(values: Any, like: Vector) -> Vector:
    """What a user's function returned (a number, tuple, list or array), as long as `like`."""
    vector = tuple(np.asarray(values, dtype=float).ravel().tolist())
    if len(vector) == 1 and vector[0] != vector[0]:
        return vector * len(like)
    if len(vector) != len(like):
        raise ValueError(f"A plant's function returned {values!r}. It must always return {len(like)} values.")
    return vector


@intrinsic
def as_floats(typing_context: Any, values: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.cast(builder, args[0], values, signature.return_type)

    return _vector(len(values))(values), generate


@overload(as_vector, jit_options={"forceinline": True}, strict=False)
def _as_vector(values: Any, like: Any) -> Any:
    size = len(like)
    if isinstance(values, types.BaseTuple):
        return lambda values, like: as_floats(values)
    if not isinstance(values, types.Array | types.List):
        return lambda values, like: (values * 1.0,)
    if isinstance(values, types.List) or values.ndim != 1:  # `ravel` calls C, which stops a loop from vectorising.
        return lambda values, like: as_vector(np.asarray(values).ravel(), like)

    def unpack(values: Any, like: Any) -> Any:
        if len(values) != size:
            raise ValueError
        return as_floats(numba.np.unsafe.ndarray.to_fixed_tuple(values, size))

    return unpack
