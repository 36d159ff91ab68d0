"""A plant's functions in one form, from tuples to a tuple, and the integrators that use them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from signrl_envs.compiling.arithmetic import Function
from signrl_envs.compiling.interpreter import interpreted
from signrl_envs.compiling.tracing.formula import Formula
from signrl_envs.plant import ARGUMENTS, Plant
from signrl_envs.simulation.tuples import Vector, add_scaled, as_array, as_vector, where

type Wrap = Callable[[Function], Any]
"""Compiles a function, or leaves it as it is."""


class Equations(NamedTuple):
    """Each takes all the arguments that `ARGUMENTS` lists for its role. One that the plant lacks has a default."""

    dynamics: Any  # Or `step`.
    substep: Any  # From x, u, p, t, d, w, the time h and `bounces`, to the state after that time.
    cost: Any  # Or `reward`.
    failed: Any
    done: Any
    observe: Any
    output: Any
    reference: Any
    constrain: Any


def as_python(plant: Plant, formulas: Mapping[str, Formula | None] | None = None) -> Equations:
    """:param formulas: To run in place of the functions. They are faster, but miss later edits."""
    functions = {role: interpreted(function, role) for role, function in plant.functions.items()}
    written = adapt(plant, functions, lambda function: function, {})
    if not formulas:
        return written
    fields = {"step": "dynamics", "reward": "cost"}
    fast = {
        role: formula.as_python(getattr(written, fields.get(role, role)))
        for role, formula in formulas.items()
        if formula
    }
    return adapt(plant, functions, lambda function: function, fast)


def adapt(plant: Plant, functions: dict[str, Function], wrap: Wrap, formulas: dict[str, Function]) -> Equations:
    """
    Give the plant's `functions`, in Python or compiled, the form of `Equations`.

    :param formulas: Stand-ins for some of them, which take a tuple of all the role's arguments.
    """

    def adapted(role: str, default: str = "like") -> Any:
        body = default
        if role in formulas:
            body = f"formula(({', '.join(ARGUMENTS[role])}))"
        elif role in functions:
            passed = [f"{a}={a}" if a in ("p", "t") else f"{a}=as_array({a})" for a in plant.arguments(role)]
            body = f"as_vector(function({', '.join(passed)}), like)"
        like = (0.0,) * plant.sizes.returned_by(role)
        scope = {"function": functions.get(role), "like": like, "as_array": as_array, "as_vector": as_vector}
        scope["formula"] = formulas.get(role)
        return wrap(eval(f"lambda {', '.join(ARGUMENTS[role])}: {body}", scope))

    dynamics = adapted("dynamics" if plant.dynamics else "step")
    constrain = adapted("constrain", "x")
    return Equations(
        dynamics=dynamics,
        substep=wrap(_integrator(plant, dynamics, constrain, wrap)),
        cost=adapted("cost" if plant.cost else "reward"),
        failed=adapted("failed"),
        done=adapted("done"),
        observe=adapted("observe", "x"),
        output=adapted("output", "()"),
        reference=adapted("reference"),
        constrain=constrain,
    )


def _integrator(plant: Plant, f: Any, constrain: Any, wrap: Wrap) -> Function:
    """The function that moves a state on by the time h, and constrains it."""
    n_states = plant.sizes.states
    zeros = (0.0,) * n_states
    is_velocity = tuple(float(i in plant.velocities) for i in range(n_states))

    if plant.constrain and plant.integrator == "rk4":
        # A velocity reversed at an inner stage would cancel the motion, and the bounce would never come.
        stage = wrap(lambda x, p, bounces: where(bounces, x, constrain(x, p)))
    else:
        stage = wrap(lambda x, p, bounces: x)

    def discrete(x: Vector, u: Vector, p: Any, t: float, d: Vector, w: Vector, h: float, bounces: Vector) -> Vector:
        return constrain(f(x, u, p, t, d, w), p)

    def euler(x: Vector, u: Vector, p: Any, t: float, d: Vector, w: Vector, h: float, bounces: Vector) -> Vector:
        return constrain(add_scaled(x, h, f(x, u, p, t, d, w)), p)

    def symplectic(x: Vector, u: Vector, p: Any, t: float, d: Vector, w: Vector, h: float, bounces: Vector) -> Vector:
        x = add_scaled(x, h, where(is_velocity, f(x, u, p, t, d, w), zeros))
        return constrain(add_scaled(x, h, where(is_velocity, zeros, f(x, u, p, t, d, w))), p)

    def rk4(x: Vector, u: Vector, p: Any, t: float, d: Vector, w: Vector, h: float, bounces: Vector) -> Vector:
        k1 = f(x, u, p, t, d, w)
        k2 = f(stage(add_scaled(x, h / 2, k1), p, bounces), u, p, t + h / 2, d, w)
        k3 = f(stage(add_scaled(x, h / 2, k2), p, bounces), u, p, t + h / 2, d, w)
        k4 = f(stage(add_scaled(x, h, k3), p, bounces), u, p, t + h, d, w)
        slope = add_scaled(add_scaled(add_scaled(k1, 2.0, k2), 2.0, k3), 1.0, k4)
        return constrain(add_scaled(x, h / 6, slope), p)

    if plant.step:
        return discrete
    return {"euler": euler, "semi-implicit": symplectic, "rk4": rk4, "rk4-free": rk4}[plant.integrator]
