"""Turns a plant into machine code that an env or a kernel calls by its address."""

import functools
import linecache
import math
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numba
from numba.core.ccallback import CFunc
from numba.core.errors import NumbaWarning

from signrl_envs.compiling import store
from signrl_envs.compiling.arithmetic import PREDICATES
from signrl_envs.compiling.digest import digest
from signrl_envs.compiling.freeze import Snapshot
from signrl_envs.compiling.jit import inline, version_of
from signrl_envs.compiling.linking import as_a_whole
from signrl_envs.compiling.lowering import Unsupported
from signrl_envs.compiling.origins import home_of
from signrl_envs.compiling.program import ObjectCode, Program, processor
from signrl_envs.compiling.tracing.formula import Formula
from signrl_envs.compiling.tracing.tracer import Shape, trace
from signrl_envs.plant import ARGUMENTS, Plant
from signrl_envs.simulation import transition
from signrl_envs.simulation.equations import adapt
from signrl_envs.simulation.tuples import as_vector

UNCOMPILED = 'To go on without compiling, pass backend="episodes" to SIGNRL.'

_KEPT = 32
_formulas: store.Latest[dict[str, Formula | None]] = store.Latest(_KEPT)
_objects: store.Latest[ObjectCode] = store.Latest(_KEPT)
_programs: store.Latest[Program] = store.Latest(_KEPT)


class PlantError(ValueError):
    """A plant cannot be compiled, or would give another answer compiled."""


def is_built_in(plant: Plant) -> bool:
    """Whether all its functions are this package's own, which are tested and do not change."""
    return all(home_of(function).startswith("signrl_envs.") for function in plant.functions.values())


def _shape(plant: Plant) -> str:
    return repr((list(plant.params), plant.sizes, plant.integrator, plant.velocities))


def fingerprint(plant: Plant) -> str:
    """Changes with any edit that would change the plant's machine code. A plant that cannot compile has one too."""
    return (_digest_once if is_built_in(plant) else digest)((tuple(plant.functions.items()), _shape(plant)))


_digest_once = functools.lru_cache(_KEPT)(digest)


def identity(plant: Plant) -> str:
    """
    The fingerprint in a form to save, as "3.14:digest".

    Bytecode differs between versions of Python, so compare only identities that agree before the colon.
    """
    return f"{sys.version_info.major}.{sys.version_info.minor}:{fingerprint(plant)}"


def formulas(plant: Plant) -> dict[str, Formula | None]:
    """The formula of each of its functions that has one, by role."""
    key = fingerprint(plant)
    return _formulas.recall(key, lambda: {role: _trace(plant, role) for role in plant.functions})


def _trace(plant: Plant, role: str) -> Formula | None:
    n = plant.sizes
    shapes: dict[str, Shape] = {"x": n.states, "x_next": n.states, "u": n.actions, "u_prev": n.actions, "t": None}
    shapes |= {"p": plant.params_type, "d": n.disturbances, "w": n.noises, "r": n.errors}
    offered = {name: shapes[name] for name in ARGUMENTS[role]}
    return trace(plant.functions[role], offered, plant.arguments(role), n.returned_by(role), role in PREDICATES)


def _code_key(plant: Plant) -> str:
    """Like the fingerprint, but blind to the numbers in formulas."""
    parts = [
        (role, formula.key if formula else digest(plant.functions[role])) for role, formula in formulas(plant).items()
    ]
    return repr((parts, _shape(plant), plant.asks_for("d")))


def is_pure(plant: Plant) -> bool:
    """Whether its functions are known to read nothing that the fingerprint misses, such as a file."""
    return all(formulas(plant).values()) or store.read(_disk_key(_code_key(plant), _compile)) is not None


def compile_plant(plant: Plant) -> Program:
    """The plant as it is now, as a C function (record, lane, n_lanes) that returns 1 if it raised."""
    numbers = [number for formula in formulas(plant).values() if formula for number in formula.numbers]
    return remembered(_code_key(plant), lambda: _compile(plant), "plant", UNCOMPILED, numbers)


def _disk_key(key: str, make: Callable[..., CFunc]) -> str:
    return repr((key, version_of(make), processor()))


def remembered(
    key: str, make: Callable[[], CFunc], what: str, remedy: str = "", numbers: Sequence[float] = ()
) -> Program:
    """
    The machine code of a user's functions, which is made only if neither memory nor disk has this key.

    :param numbers: Those of its formulas, in order.
    """
    key = _disk_key(key, make)

    def read_or_compile() -> ObjectCode:
        code = store.read(key)
        if code is None or not code.can_load():
            code = ObjectCode.of(make())
            if code.owner is None:
                store.write(key, code)
        return code

    try:
        code = _objects.recall(key, read_or_compile)
    except Unsupported as error:
        line = linecache.getline(error.filename, error.line).strip()
        place = f'\n  File "{error.filename}", line {error.line}\n    {line}' if error.filename else ""
        raise PlantError(f"This {what} cannot be compiled.{place}\n{error}\n{remedy}".rstrip()) from None
    return _programs.recall(key + repr(numbers), lambda: Program(key, code, numbers))


def _freeze(plant: Plant, roles: Iterable[str]) -> tuple[dict[str, Any], list[types.CodeType]]:
    """The functions in these roles, ready to compile, and the code of them and their helpers."""
    lenient = Snapshot(strict=False)
    functions = {}
    for role in roles:
        functions[role] = lenient.function(plant.functions[role])
        if role in PREDICATES:
            strict = Snapshot(strict=True)
            copy = strict.function(plant.functions[role])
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


def _compile(plant: Plant) -> CFunc:
    traced = {}
    n_numbers = 0
    for role, formula in formulas(plant).items():
        if formula:
            traced[role] = formula.compiled(n_numbers)
            n_numbers += len(formula.numbers)
    functions, codes = _freeze(plant, [role for role in plant.functions if role not in traced])
    # Only the user's functions allocate. The rest compiles sooner without reference counts.
    equations = adapt(plant, functions, functools.partial(inline, _nrt=True), traced)
    advance = transition.build(plant, equations, functools.partial(inline, _nrt=False))

    def entry(pointer: Any, lane: int, n_lanes: int) -> int:
        try:
            advance(numba.carray(pointer, 1)[0], lane, n_lanes)
        except Exception:
            return 1
        return 0

    record = numba.types.CPointer(numba.from_dtype(transition.record_type(plant)))
    code = CFunc(entry, ((record, numba.int64, numba.int64), numba.int64), {}, {"error_model": "numpy"})
    return compiled(code, codes)


def compiled(code: CFunc, codes: list[types.CodeType]) -> CFunc:
    """:param codes: Of the user's functions that it calls, for an error to point to."""
    try:
        with warnings.catch_warnings(action="ignore", category=NumbaWarning), as_a_whole():
            code.compile()
    except Unsupported:
        raise
    except Exception as error:  # Beside its own errors, Numba lets built-in ones escape on code that it cannot take.
        if not codes:
            raise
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
