"""A user's own function as a controller. It is compiled as a plant's functions are, and called by its address."""

import functools
import inspect
from collections import namedtuple
from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np
from gymnasium import spaces
from llvmlite import ir
from numba import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from sb3_signrl.controllers.base import Frame, NotLowerable, law
from sb3_signrl.controllers.heads import Head, on_bound
from sb3_signrl.controllers.simd import clamp, if_greater, load, store
from sb3_signrl.controllers.tuned import Bounds, Tuned
from signrl_envs.compiling import compiler
from signrl_envs.compiling.arithmetic import Function
from signrl_envs.compiling.digest import digest
from signrl_envs.compiling.freeze import Snapshot
from signrl_envs.compiling.interpreter import interpreted
from signrl_envs.compiling.jit import inline
from signrl_envs.compiling.program import Program
from signrl_envs.compiling.tracing.formula import Formula
from signrl_envs.compiling.tracing.tracer import trace
from signrl_envs.simulation.tuples import as_array, as_vector

ARGUMENTS = ("y", "m", "p", "dt")


class Code(NamedTuple):
    address: int
    dt: float


@dataclass(frozen=True)
class UserLaw(Tuned):
    function: Function
    names: list[str]
    size: int  # Of the memory.
    code: Program  # Kept, since the structure has only its address.

    template = "user_law.h.jinja"

    @classmethod
    def of(
        cls,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        function: Function,
        params: dict[str, Bounds],
        n_memory: int,
        dt: float,
    ) -> UserLaw:
        head = Head.of(action_space).clipping()
        shape = _Shape(tuple(params), spaces.flatdim(observation_space), n_memory, len(head.low))
        returns_pair = _check(function, shape, [np.mean(bounds or 1.0) for bounds in params.values()], dt)
        offered: dict[str, Any] = {"y": shape.n_inputs, "m": n_memory, "p": _params_type(shape.names), "dt": None}
        formula = trace(function, offered, arguments(function), shape.n_actions + n_memory, strict=False)
        code = compiler.remembered(
            digest((formula.key if formula else function, repr(shape))),
            lambda: _compile(function, formula, shape, returns_pair),
            "law",
            numbers=formula.numbers if formula else (),
        )
        fields = (observation_space, action_space, head, Code(code.address, dt), list(params.values()))
        return cls(*fields, function, list(params), n_memory, code)

    def __reduce__(self) -> tuple[Any, ...]:
        params = dict(zip(self.names, self.bounds, strict=True))
        return UserLaw.of, (
            self.observation_space,
            self.action_space,
            self.function,
            params,
            self.size,
            self.structure.dt,
        )

    @property
    def n_memory(self) -> int:
        return self.size

    def tuned(self, weights: np.ndarray) -> dict[str, Any]:
        return dict(zip(self.names, self.values(weights), strict=True))

    def graph(self, g: Any, weights: np.ndarray, inputs: Any, memory: Any) -> tuple[Any, Any]:
        raise NotLowerable("a ControlLaw")


class _Shape(NamedTuple):
    names: tuple[str, ...]
    n_inputs: int
    n_memory: int
    n_actions: int


def arguments(function: Function) -> list[str]:
    """What a law asks for."""
    if not callable(function):
        raise ValueError(f"`law` is {function!r}. Give a function of any of {', '.join(ARGUMENTS)}.")
    parameters = inspect.signature(function).parameters.values()
    asked = [p.name for p in parameters if p.default is p.empty or p.name in ARGUMENTS]
    if unknown := [name for name in asked if name not in ARGUMENTS]:
        raise ValueError(
            f"`law` has the argument {unknown[0]!r}. It may ask, by name, for the observation y, the memory m, "
            "the parameters p and the sample time dt."
        )
    return asked


@functools.cache
def _params_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Params", names)


def _check(function: Function, shape: _Shape, params: list[Any], dt: float) -> bool:
    """Call it once in Python. Returns whether it gives a pair of action and memory, rather than an action alone."""
    p = _params_type(shape.names)(*params)
    values = {"y": np.full(shape.n_inputs, 0.1), "m": np.zeros(shape.n_memory), "p": p, "dt": dt}
    try:
        with np.errstate(all="ignore"):
            result = interpreted(function, "law")(**{name: values[name] for name in arguments(function)})
    except (IndexError, AttributeError, ValueError) as error:
        raise ValueError(
            f"`law` raised {error!r}. It gets {shape.n_inputs} observed value(s) in y, `n_memory`={shape.n_memory} "
            f"in m, and the `params` {list(shape.names)} in p. Correct the law, or those."
        ) from error
    is_pair = isinstance(result, tuple) and len(result) == 2
    if is_pair and not shape.n_memory and shape.n_actions == 2 and np.size(result[1]) == 1 == np.size(result[0]):
        is_pair = False
    action, memory = result if is_pair else (result, ())
    if _size(memory) != shape.n_memory:
        raise ValueError(
            f"`law` returned {result!r}, with {_size(memory)} value(s) of memory, but `n_memory` is {shape.n_memory}. "
            "Return `action, next_memory`, and give `n_memory` that memory's length."
        )
    if _size(action) != shape.n_actions:
        raise ValueError(f"`law` returned the action {action!r}. It must have {shape.n_actions} number(s).")
    return is_pair


def _size(value: Any) -> int:
    return 0 if value is None else np.size(np.array(value, object))


_SOURCE = """
def run(ys, ws, ms, us, n, dt):
    for k in range(n):
        y = as_array(({ys}))
        m = as_array(({ms} 0.0,))[:-1]
        p = Params({ws})
        result = function({passed})
        {us} = as_vector({action}, LIKE_ACTION)
        {update}

def run_formula(ys, ws, ms, us, n, dt):
    for k in range(n):
        {us} {ms} = function((({ys}), ({ms}), ({ws}), dt))

def entry(y, w, m, u, n, dt):
    us = carray(u, {n_actions} * n)
    try:
        run(carray(y, {n_inputs} * n), carray(w, {n_weights} * n), carray(m, {n_memory} * n), us, n, dt)
    except Exception:
        for k in range(len(us)):
            us[k] = nan
"""


def _compile(function: Function, formula: Formula | None, shape: _Shape, returns_pair: bool) -> CFunc:
    """A C function of the frame's arrays, each as [entry][lane], the number of lanes, and the sample time."""

    def cells(array: str, size: int, form: str = "{}") -> str:
        return "".join(form.format(f"{array}[{i} * n + k]") + ", " for i in range(size))

    snapshot = Snapshot(strict=False)
    scope = {
        "function": formula.compiled(0) if formula else snapshot.function(function),
        "Params": _params_type(shape.names),
        "LIKE_ACTION": (0.0,) * shape.n_actions,
        "LIKE_MEMORY": (0.0,) * shape.n_memory,
        "as_array": as_array,
        "as_vector": as_vector,
        "carray": numba.carray,
        "float64": np.float64,
        "nan": np.nan,
    }
    source = _SOURCE.format(
        **shape._asdict(),
        n_weights=len(shape.names),
        ys=cells("ys", shape.n_inputs),
        ms=cells("ms", shape.n_memory),
        ws=cells("ws", len(shape.names), "float64({})"),
        us=cells("us", shape.n_actions),
        passed=", ".join(f"{name}={name}" for name in arguments(function)),
        action="result[0]" if returns_pair else "result",
        update=f"{cells('ms', shape.n_memory)} = as_vector(result[1], LIKE_MEMORY)" if shape.n_memory else "",
    )
    exec(source, scope)
    scope["run"] = inline(scope["run_formula" if formula else "run"])
    doubles = types.CPointer(types.float64)
    signature = (doubles, types.CPointer(types.float32), doubles, doubles, types.int64, types.float64), types.void
    code = CFunc(scope["entry"], signature, {}, {"error_model": "numpy"})
    return compiler.compiled(code, [original.__code__ for original in snapshot.copies])


@intrinsic
def _call(typing_context: Any, address: Any, y: Any, w: Any, m: Any, u: Any, dt: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(signature.args[1:5], args[1:5], strict=True)
        arrays = [context.make_array(kind)(context, builder, array) for kind, array in pairs]
        n_lanes = builder.extract_value(arrays[0].shape, 1) if y.ndim == 2 else ir.IntType(64)(1)
        values = [*(array.data for array in arrays), n_lanes, args[5]]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)
        return context.get_dummy_value()

    return types.none(types.int64, y, w, m, u, types.float64), generate


@law(Code)
def _step(structure: Code, head: Head, frame: Frame) -> Any:
    _call(structure.address, frame.observation, frame.weights, frame.memory, frame.action, structure.dt)
    saturated = if_greater(load(frame.action, 0), 0.0, 0.0, 0.0)
    for i in range(len(head.low)):
        action = clamp(load(frame.action, i), head.low[i], head.high[i])
        store(frame.action, i, action)
        saturated = saturated + on_bound(head, i, action)
    return saturated
