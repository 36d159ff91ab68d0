"""Turns a plant into machine code that an env or a kernel calls by its address."""

import functools
import linecache
import math
import re
import sys
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numba
from numba.core.ccallback import CFunc
from numba.core.errors import NumbaWarning

from signrl_envs.compiling.arithmetic import PREDICATES
from signrl_envs.compiling.digest import digest
from signrl_envs.compiling.freeze import Snapshot
from signrl_envs.compiling.jit import inline, keep_on_disk
from signrl_envs.compiling.lowering import Unsupported
from signrl_envs.plant import Plant
from signrl_envs.simulation import transition
from signrl_envs.simulation.equations import adapt
from signrl_envs.simulation.tuples import as_vector

UNCOMPILED = 'To go on without compiling, pass backend="episodes" to SIGNRL.'

_KEPT = 32
_compiled: OrderedDict[str, CFunc] = OrderedDict()
advance: Any  # Bound anew for each plant, in a copy of `_entry`.


class PlantError(ValueError):
    """A plant cannot be compiled, or would give another answer compiled."""


def is_built_in(plant: Plant) -> bool:
    """Whether all its functions are this package's own, which are tested and do not change."""
    return all(
        isinstance(function, types.FunctionType) and str(function.__module__).startswith("signrl_envs.")
        for function in plant.functions.values()
    )


def _entry(pointer: Any, lane: int, n_lanes: int) -> int:
    try:
        advance(numba.carray(pointer, 1)[0], lane, n_lanes)  # noqa: F821
    except Exception:
        return 1
    return 0


def fingerprint(plant: Plant) -> str:
    """Changes with any edit that would change the plant's machine code. A plant that cannot compile has one too."""
    shape = repr((list(plant.params), plant.sizes, plant.integrator, plant.velocities))
    return (_digest_once if is_built_in(plant) else digest)((tuple(plant.functions.items()), shape))


_digest_once = functools.lru_cache(_KEPT)(digest)


def identity(plant: Plant) -> str:
    """
    The fingerprint in a form to save, as "3.14:digest".

    Bytecode differs between versions of Python, so compare only identities that agree before the colon.
    """
    return f"{sys.version_info.major}.{sys.version_info.minor}:{fingerprint(plant)}"


def compile_plant(plant: Plant) -> CFunc:
    """The plant as it is now, as a C function (record, lane, n_lanes) that returns 1 if it raised."""
    key = fingerprint(plant)
    return remembered(key, lambda: _compile(plant, key), "plant", UNCOMPILED)


def remembered(key: str, make: Callable[[], CFunc], what: str, remedy: str = "") -> CFunc:
    """The machine code of a user's functions, which is made only if none of the latest has this key."""
    if key not in _compiled:
        try:
            _compiled[key] = make()
        except Unsupported as error:
            line = linecache.getline(error.filename, error.line).strip()
            place = f'\n  File "{error.filename}", line {error.line}\n    {line}' if error.filename else ""
            raise PlantError(f"This {what} cannot be compiled.{place}\n{error}\n{remedy}".rstrip()) from None
    _compiled.move_to_end(key)
    if len(_compiled) > _KEPT:
        _compiled.popitem(last=False)
    return _compiled[key]


def _freeze(plant: Plant) -> tuple[dict[str, Any], list[types.CodeType]]:
    """The plant's functions by role, ready to compile, and the code of them and their helpers."""
    lenient = Snapshot(strict=False)
    functions = {}
    for role, function in plant.functions.items():
        functions[role] = lenient.function(function)
        if role in PREDICATES:
            strict = Snapshot(strict=True)
            copy = strict.function(function)
            if strict.has_limited_domain:
                functions[role] = _nan_if_raised(copy, plant.arguments(role))
    return functions, [original.__code__ for original in lenient.copies]


def _nan_if_raised(predicate: Any, arguments: tuple[str, ...]) -> Any:
    source = f"""
def guarded({", ".join(arguments)}):
    try:
        return as_vector(predicate({", ".join(f"{name}={name}" for name in arguments)}), (0.0,))[0]
    except Exception:
        return nan
"""
    scope: dict[str, Any] = {"predicate": predicate, "as_vector": as_vector, "nan": math.nan}
    exec(source, scope)
    return inline(scope["guarded"])


def _compile(plant: Plant, key: str) -> CFunc:
    functions, codes = _freeze(plant)
    advance = transition.build(plant, adapt(plant, functions, inline), inline)
    # A global rather than a closure, which Numba's disk cache could not recognise again.
    entry = types.FunctionType(_entry.__code__, {**globals(), "advance": advance})
    record = numba.types.CPointer(numba.from_dtype(transition.record_type(plant)))
    code = CFunc(entry, ((record, numba.int64, numba.int64), numba.int64), {}, {"error_model": "numpy"})
    if is_built_in(plant):
        keep_on_disk(code, entry, key)
    return compiled(code, codes)


def compiled(code: CFunc, codes: list[types.CodeType]) -> CFunc:
    """:param codes: Of the user's functions that it calls, for an error to point to."""
    try:
        with warnings.catch_warnings(action="ignore", category=NumbaWarning):
            code.compile()
    except Unsupported:
        raise
    except Exception as error:  # Beside its own errors, Numba lets built-in ones escape on code that it cannot take.
        raise _explain(str(error) or repr(error), codes) from error
    return code


def _explain(message: str, codes: list[types.CodeType]) -> Unsupported:
    """Pick the reason and the user's line out of Numba's long message."""
    message = re.sub(r"\x1b\[[\d;]*m", "", message)
    lines = [line.strip() for line in message.splitlines()]
    reason = next((line for line in lines if line and not line.startswith("Failed in")), "")
    if reason.endswith(":"):
        reason += " " + next((line for line in lines[lines.index(reason) + 1 :] if line), "").lstrip("> ")
    for name, number in re.findall(r'(?:File "|at )([^"\n]+?)(?:", line | \()(\d+)', message):
        for code in codes:
            if code.co_filename.endswith(name.lstrip("./")):
                return Unsupported(f"Numba says: {reason}", code.co_filename, int(number))
    return Unsupported(f"Numba says: {reason}", codes[0].co_filename, codes[0].co_firstlineno)
