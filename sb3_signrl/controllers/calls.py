"""Calls by address. The caller is compiled once, whatever it calls, and code that is never called is never compiled."""

import types as python_types
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from signrl_envs.compiling.jit import keep_on_disk


@intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call a C function that takes and returns 64-bit integers. Any of them may stand for a pointer."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        function = builder.inttoptr(args[0], ir.FunctionType(word, [word] * len(arguments)).as_pointer())
        return builder.call(function, [builder.extract_value(args[1], i) for i in range(len(arguments))])

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@intrinsic
def pointer_to(typing_context: Any, address: Any) -> Any:
    """For `numba.carray`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


def c_function(function: Any, arguments: tuple[Any, ...], key: str = "", **names: Any) -> CFunc:
    """
    Compile a function for `call`, and keep it on disk.

    :param key: Tells apart the copies of one function.
    :param names: Globals of this copy. Numba's disk cache could not recognise a closure again.
    """
    copy = python_types.FunctionType(function.__code__, function.__globals__ | names)
    copy.__qualname__ += key
    code = CFunc(copy, (arguments, types.int64), {}, {"error_model": "numpy"})
    keep_on_disk(code, copy)
    code.compile()
    return code
