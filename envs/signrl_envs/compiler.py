"""Turns a plant into machine code that an env or a kernel calls by its address."""

import contextlib
import functools
import linecache
import operator
import re
import types
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numba
from numba.core import ir
from numba.core.ccallback import CFunc
from numba.core.errors import NumbaError, NumbaWarning, UnsupportedBytecodeError

from signrl_envs import transition
from signrl_envs.freeze import Snapshot, Unsupported
from signrl_envs.jit import inline, keep_on_disk
from signrl_envs.plant import Plant

UNCOMPILED = 'To go on without compiling, pass backend="episodes" to SIGNRL.'

_KEPT = 32
_compiled: OrderedDict[str, CFunc] = OrderedDict()
advance: Any  # Bound anew for each plant, in a copy of `_entry`.


class PlantError(ValueError):
    """A plant cannot be compiled, or would give another answer compiled."""


def is_built_in(plant: Plant) -> bool:
    """Whether all its functions are this package's own, which are tested and do not change."""
    return all(str(getattr(f, "__module__", "")).startswith("signrl_envs.") for f in plant.functions.values())


def _entry(pointer: Any, lane: int, n_lanes: int) -> int:
    try:
        advance(numba.carray(pointer, 1)[0], lane, n_lanes)  # noqa: F821
    except Exception:
        return 1
    return 0


def fingerprint(plant: Plant) -> str:
    """Changes with any edit that would change the plant's machine code."""
    return _snapshot(plant)[1].fingerprint()


def compile_plant(plant: Plant) -> CFunc:
    """The plant as it is now, as a C function (record, lane, n_lanes) that returns 1 if it raised."""
    functions, snapshot = _snapshot(plant)
    key = snapshot.fingerprint()
    if key not in _compiled:
        with _explained():
            _compiled[key] = _compile(plant, functions, snapshot)
    _compiled.move_to_end(key)
    if len(_compiled) > _KEPT:
        _compiled.popitem(last=False)
    return _compiled[key]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        line = linecache.getline(error.filename, error.line).strip()
        place = f'\n  File "{error.filename}", line {error.line}\n    {line}' if error.filename else ""
        raise PlantError(f"This plant cannot be compiled.{place}\n{error}\n{UNCOMPILED}") from None


def _snapshot(plant: Plant) -> tuple[dict[str, Any], Snapshot]:
    shape = repr((list(plant.params), plant.sizes, plant.integrator, plant.velocities))
    return (_take_once if is_built_in(plant) else _take)(tuple(plant.functions.items()), shape)


def _take(functions: tuple[tuple[str, Any], ...], shape: str) -> tuple[dict[str, Any], Snapshot]:
    snapshot = Snapshot()
    with _explained():
        copies = {role: snapshot.function(function) for role, function in functions}
    snapshot.note(list(copies), shape)
    return copies, snapshot


_take_once = functools.lru_cache(_KEPT)(_take)


def _compile(plant: Plant, functions: dict[str, Any], snapshot: Snapshot) -> CFunc:
    # A global rather than a closure, which Numba's disk cache could not recognise again.
    entry = types.FunctionType(_entry.__code__, {**globals(), "advance": transition.build(plant, functions, inline)})
    record = numba.types.CPointer(numba.from_dtype(transition.record_type(plant)))
    compiled = CFunc(entry, ((record, numba.int64, numba.int64), numba.int64), {}, {"error_model": "numpy"})
    if is_built_in(plant):
        keep_on_disk(compiled, entry, snapshot.fingerprint())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NumbaWarning)
            compiled.compile()
    except (NumbaError, UnsupportedBytecodeError) as error:
        raise _explain(str(error), [original.__code__ for original in snapshot.copies]) from error
    if not is_built_in(plant):
        for copy in snapshot.copies.values():
            _refuse_integer_powers(copy)
    return compiled


def _explain(message: str, codes: list[types.CodeType]) -> Unsupported:
    """Pick the reason and the user's line out of Numba's long message."""
    message = re.sub(r"\x1b\[[\d;]*m", "", message)
    lines = [line.strip() for line in message.splitlines()]
    reason = next((line for line in lines if line and not line.startswith("Failed in")), "")
    if reason.endswith(":"):
        reason += " " + next(line for line in lines[lines.index(reason) + 1 :] if line).lstrip("> ")
    for name, number in re.findall(r'(?:File "|at )([^"\n]+?)(?:", line | \()(\d+)', message):
        for code in codes:
            if code.co_filename.endswith(name.lstrip("./")):
                return Unsupported(f"Numba says: {reason}", code.co_filename, int(number))
    return Unsupported(f"Numba says: {reason}", codes[0].co_filename, codes[0].co_firstlineno)


def _refuse_integer_powers(function: Any) -> None:
    """Compiled, 2 ** -1 is 0. A comparison would miss that in a branch that is rarely taken."""
    for result in function.overloads.values():
        kinds = result.type_annotation.typemap
        for call, signature in result.type_annotation.calltypes.items():
            if not isinstance(call, ir.Expr) or call.op not in ("binop", "inplace_binop"):
                continue
            is_integer = isinstance(signature.return_type, numba.types.Integer)
            may_be_negative = getattr(kinds[call.rhs.name], "literal_value", -1) < 0
            if call.fn in (operator.pow, operator.ipow) and is_integer and may_be_negative:
                reason = "A negative power of an integer would be 0. Make the base a float, as in 2.0 ** n."
                raise Unsupported(reason, call.loc.filename, call.loc.line)
