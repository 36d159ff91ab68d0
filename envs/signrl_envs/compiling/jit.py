"""How this project calls Numba: one set of options, and a disk cache that notices every edit."""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.extending import overload, register_jitable

from signrl_envs.compiling.arithmetic import Function
from signrl_envs.compiling.cache import ForgivingCache
from signrl_envs.compiling.linking import as_a_whole

LANES = 16
"""Episodes simulated side by side: enough to hide the latency of a step, few enough to fill and to stay in cache."""

_INLINED = {"error_model": "numpy", "forceinline": True}


def inline(function: Function, **options: Any) -> Any:
    """Compile a function that only compiled code calls. Inlined, it lets loops vectorise."""
    return numba.njit(function, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_INLINED, **options)


def also_compiled(function: Function) -> Any:
    """Like `inline`, but Python can still call it. Compiled, it cannot allocate, and so counts no references."""
    return register_jitable(**_INLINED, _nrt=False)(function)


def by_types(choose: Function) -> Any:
    """Like `inline`, but `choose` picks the body from the types of the arguments."""

    def function(*values: Any) -> Any:
        raise NotImplementedError

    function.__name__ = function.__qualname__ = choose.__name__
    overload(function, jit_options=_INLINED, strict=False)(choose)
    return function


def jit(function: Function, nogil: bool = True) -> Any:
    """Compile a function that Python calls, and keep it on disk."""
    options = {"nopython": True, "error_model": "numpy", "nogil": nogil, "no_cfunc_wrapper": True}
    dispatcher = _Entry(function, targetoptions=options, pipeline_class=_Whole)
    keep_on_disk(dispatcher, function)
    return dispatcher


class _Whole(Compiler):
    def compile_extra(self, function: Function) -> Any:
        with as_a_whole():
            return super().compile_extra(function)


class _Twin(CPUDispatcher):
    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Numba would compile it again for each constant that it is given."""
        return super().get_call_template(tuple(map(numba.types.unliteral, arguments)), keywords)


class _Entry(CPUDispatcher):
    @functools.cached_property
    def _numba_type_(self) -> Any:
        """Compiled callers get a twin, which needs no machine code of its own."""
        options = {"nopython": True, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
        self._twin = _Twin(self.py_func, targetoptions=options)
        return self._twin._numba_type_


def keep_on_disk(compiled: Any, function: Function) -> None:
    """
    Cache `compiled`, the Numba form of `function`.

    Numba checks only the function's own file, though it inlines code from others.
    It names cache files after the function, so the name carries a digest of the rest.
    """
    function.__qualname__ += "_" + version_of(function)[:16]
    with contextlib.suppress(RuntimeError, OSError):  # No folder is writable: compile in every process.
        compiled._cache = ForgivingCache(function)


def version_of(function: Function) -> str:
    """Changes with any edit to the function's package, and with all that compiles it."""
    return _source_digest(function.__module__.partition(".")[0]).hex()


@functools.cache
def _source_digest(package: str) -> bytes:
    """Covers every source file, since a file need not mention Numba to be inlined, and what compiles them."""
    settings = (numba.config.OPT, numba.config.BOUNDSCHECK, numba.config.LOOP_VECTORIZE, numba.config.SLP_VECTORIZE)
    digest = hashlib.sha256(repr((np.__version__, numba.__version__, llvmlite.__version__, settings)).encode())
    for name in sorted({package, "signrl_envs"}):
        for path in sorted(Path(__import__(name).__path__[0]).rglob("*.py")):
            with contextlib.suppress(OSError):  # An editor's lock file is a link to nowhere.
                digest.update(path.read_bytes())
    return digest.digest()
