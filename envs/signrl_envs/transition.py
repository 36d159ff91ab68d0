"""
One step of a plant on many lanes, each lane an episode.

This is the only place where a plant is simulated. The same code runs as plain Python and compiled.
Each stage is a loop of its own over the lanes, so a stage that cannot vectorise slows no other.
"""

import math
from collections import namedtuple
from collections.abc import Callable
from typing import Any

import numpy as np

from signrl_envs import noise
from signrl_envs.integrals import integrate, is_saturated
from signrl_envs.jit import LANES
from signrl_envs.plant import ARGUMENTS, MAX_DELAY, Function, Plant
from signrl_envs.tuples import Vector, add_scaled, as_array, as_vector, column, put

STEP = -1
"""Given to `advance` in place of the number of a lane to start: all lanes take a step."""

_LARGEST_STATE = 1e30  # Observations must fit in float32.


def record_type(plant: Plant) -> np.dtype:
    """The memory of a simulation: signals as [entry][lane], then the settings that all lanes share."""
    n = plant.sizes
    sensed = n.measurements + n.errors
    signals = {
        "observation": sensed + n.integrals,
        "action": n.actions,
        "disturbance": n.disturbances,
        "state": n.states,
        "previous": n.states,
        "params": len(plant.params),
        "reference": n.errors,
        "applied": n.actions,
        "felt": n.disturbances,
        "noise": n.noises,
        "integral": n.integrals,
    }
    ranges = {"start": n.states, "params": len(plant.params), "reference": n.errors, "action": n.actions, "delay": 1}
    return np.dtype(
        [(name, float, (size, LANES)) for name, size in signals.items()]
        + [(name, float, (LANES,)) for name in ("step", "reward", "total", "alive", "failed")]
        + [(name, np.int64, (LANES,)) for name in ("seed", "delay")]
        + [("history", float, (MAX_DELAY + 1, n.actions, LANES))]
        + [(f"{name}_range", float, (2, size)) for name, size in ranges.items()]
        + [("sensor_noise", float, (sensed,)), ("integral_limit", float, (n.integrals,))]
        + [(name, float, (1,)) for name in ("dt", "substeps", "horizon", "max_cost", "process_noise")],
        align=True,
    )


def build(plant: Plant, functions: dict[str, Function], wrap: Callable[[Function], Any]) -> Any:
    """
    Make `advance(lanes, lane, n_lanes)`, which starts that lane from its seed, or for `STEP` steps the first n.

    :param functions: The plant's functions by role, either as written or compiled.
    :param wrap: Applied to each function made here: compiles it, or leaves it as it is.
    """
    n_states, n_actions, _, n_noises, n_measurements, n_errors, n_integrals = plant.sizes
    Params = namedtuple("Params", plant.params)  # type: ignore[misc]
    n_params, n_sensed = len(plant.params), n_measurements + n_errors
    no_integrals = (0.0,) * n_integrals
    sign = -1.0 if plant.cost else 1.0
    adds_to_action, moving_reference = not plant.asks_for("d"), callable(plant.reference)

    def adapted(role: str, default: str = "like") -> Any:
        """The function in this role, taking all that the role offers, from tuples to a tuple."""
        body = default
        if role in functions:
            passed = [f"{a}={a}" if a in "pt" else f"{a}=as_array({a})" for a in plant.arguments(role)]
            body = f"as_vector(function({', '.join(passed)}), like)"
        like = (0.0,) * plant.sizes.returned_by(role)
        scope = {"function": functions.get(role), "like": like, "as_array": as_array, "as_vector": as_vector}
        return wrap(eval(f"lambda {', '.join(ARGUMENTS[role])}: {body}", scope))

    equations = adapted("dynamics" if plant.dynamics else "step")
    move = wrap(_integrator(plant, equations, wrap))
    score = adapted("cost" if plant.cost else "reward")
    failed, done = adapted("failed"), adapted("done")
    observe, output = adapted("observe", "x"), adapted("output", "()")
    reference, constrain = adapted("reference"), adapted("constrain", "x")
    disturb = wrap((lambda u, d: add_scaled(u, 1.0, d)) if adds_to_action else (lambda u, d: u))

    @wrap
    def draw(field: np.ndarray, ranges: np.ndarray, size: int, channel: int, lane: int, seed: int) -> None:
        for i in range(size):
            field[i, lane] = noise.between(ranges[0, i], ranges[1, i], seed, channel + i)

    @wrap
    def begin(lanes: Any, k: int) -> None:
        seed = lanes.seed[k]
        draw(lanes.state, lanes.start_range, n_states, noise.START, k, seed)
        draw(lanes.params, lanes.params_range, n_params, noise.PARAMETER, k, seed)
        draw(lanes.reference, lanes.reference_range, n_errors, noise.REFERENCE, k, seed)
        lanes.delay[k] = int(noise.between(lanes.delay_range[0, 0], lanes.delay_range[1, 0] + 0.999, seed, noise.DELAY))
        put(lanes.integral, k, no_integrals)
        lanes.step[k], lanes.total[k], lanes.failed[k], lanes.alive[k] = 0.0, 0.0, 0.0, 1.0

    @wrap
    def actuate(lanes: Any, n: int) -> None:
        for k in range(n):
            put(lanes.previous, k, column(lanes.state, k))
            put(lanes.felt, k, column(lanes.disturbance, k))  # Kept for drawing.
            for i in range(n_actions):
                u, low, high = lanes.action[i, k], lanes.action_range[0, i], lanes.action_range[1, i]
                lanes.applied[i, k] = low if u < low else high if u > high else u
        if lanes.delay_range[1, 0] > 0:
            for k in range(n):
                step = int(lanes.step[k])
                due = max(step - lanes.delay[k], 0)  # Until the first command is due, it is the one that acts.
                for i in range(n_actions):
                    lanes.history[step & MAX_DELAY, i, k] = lanes.applied[i, k]
                    lanes.applied[i, k] = lanes.history[due & MAX_DELAY, i, k]
        for i in range(n_noises):
            for k in range(n):
                sample = noise.normal(lanes.seed[k], int(lanes.step[k]), noise.PROCESS + i)
                lanes.noise[i, k] = lanes.process_noise[0] * sample

    @wrap
    def evolve(lanes: Any, offset: float, h: float, n: int) -> None:
        dt = lanes.dt[0]
        for k in range(n):
            if lanes.alive[k]:
                d, p = column(lanes.disturbance, k), Params(*column(lanes.params, k))
                u, t = disturb(column(lanes.applied, k), d), lanes.step[k] * dt + offset
                x = move(column(lanes.state, k), u, p, t, d, column(lanes.noise, k), h)
                put(lanes.state, k, constrain(x, p))

    @wrap
    def judge(lanes: Any, n: int) -> None:
        dt, horizon, max_cost = lanes.dt[0], lanes.horizon[0], lanes.max_cost[0]
        for k in range(n):
            if lanes.alive[k]:
                x, x_next, step = column(lanes.previous, k), column(lanes.state, k), lanes.step[k]
                p, r = Params(*column(lanes.params, k)), column(lanes.reference, k)
                size = 0.0
                for i in range(n_states):
                    size += abs(lanes.state[i, k])
                reward, crashed, over = math.nan, True, True
                if size < _LARGEST_STATE:
                    reward = sign * score(x, column(lanes.applied, k), p, step * dt, r, x_next)[0]
                    crashed = failed(x_next, p, (step + 1) * dt, r)[0] != 0.0
                    over = done(x_next, p, (step + 1) * dt, r)[0] != 0.0
                else:
                    put(lanes.state, k, x)
                crashed |= not -max_cost <= reward < math.inf
                if crashed:
                    # No survivor loses more than max_cost a step. This is below them all, and lower the earlier.
                    reward = -max_cost * (2 * horizon - min(step, horizon - 1)) - max(lanes.total[k], 0.0)
                lanes.reward[k], lanes.step[k] = reward, step + 1
                lanes.total[k] += reward
                lanes.failed[k] = 1.0 if crashed else 0.0
                lanes.alive[k] = 0.0 if crashed | over else 1.0

    @wrap
    def sense(lanes: Any, first: int, n: int) -> None:
        dt = lanes.dt[0]
        for k in range(first, n):
            x, p, t = column(lanes.state, k), Params(*column(lanes.params, k)), lanes.step[k] * dt
            if moving_reference:
                put(lanes.reference, k, reference(p, t))
            r = column(lanes.reference, k)
            errors = add_scaled(r, -1.0, output(x, p))
            put(lanes.observation, k, observe(x, p, t, r) + errors + no_integrals)
        for i in range(n_sensed):
            if lanes.sensor_noise[i] > 0:
                for k in range(first, n):
                    sample = noise.normal(lanes.seed[k], int(lanes.step[k]), noise.SENSOR + i)
                    lanes.observation[i, k] += lanes.sensor_noise[i] * sample
        for k in range(first, n if n_integrals else 0):
            saturated = lanes.step[k] > 0
            for i in range(n_actions):
                saturated &= is_saturated(lanes.action[i, k], lanes.action_range[0, i], lanes.action_range[1, i])
            for i in range(n_integrals):
                error = lanes.observation[n_measurements + i, k]
                total = integrate(lanes.integral[i, k], error, dt, lanes.integral_limit[i], saturated)
                lanes.integral[i, k] = lanes.observation[n_sensed + i, k] = total

    @wrap
    def advance(lanes: Any, lane: int, n: int) -> None:
        if lane == STEP:
            actuate(lanes, n)
            h = lanes.dt[0] / lanes.substeps[0]
            for substep in range(int(lanes.substeps[0])):
                evolve(lanes, substep * h, h, n)
            judge(lanes, n)
        else:
            begin(lanes, lane)
        sense(lanes, max(lane, 0), n if lane == STEP else lane + 1)

    return advance


def _integrator(plant: Plant, f: Any, wrap: Callable[[Function], Any]) -> Function:
    """The function that moves a state on by the time h."""

    def discrete(x: Vector, u: Vector, p: Any, t: float, d: Vector, w: Vector, h: float) -> Vector:
        return f(x, u, p, t, d, w)

    def euler(x: Vector, u: Vector, p: Any, t: float, d: Vector, w: Vector, h: float) -> Vector:
        return add_scaled(x, h, f(x, u, p, t, d, w))

    def semi_implicit(x: Vector, u: Vector, p: Any, t: float, d: Vector, w: Vector, h: float) -> Vector:
        x = add_scaled(x, h, only(f(x, u, p, t, d, w), True))
        return add_scaled(x, h, only(f(x, u, p, t, d, w), False))

    def rk4(x: Vector, u: Vector, p: Any, t: float, d: Vector, w: Vector, h: float) -> Vector:
        k1 = f(x, u, p, t, d, w)
        k2 = f(add_scaled(x, h / 2, k1), u, p, t + h / 2, d, w)
        k3 = f(add_scaled(x, h / 2, k2), u, p, t + h / 2, d, w)
        k4 = f(add_scaled(x, h, k3), u, p, t + h, d, w)
        return add_scaled(x, h / 6, add_scaled(add_scaled(add_scaled(k1, 2.0, k2), 2.0, k3), 1.0, k4))

    is_velocity = tuple(i in plant.velocities for i in range(plant.sizes.states))

    @wrap
    def only(rates: Vector, velocities: bool) -> Vector:
        kept = as_array(rates)
        for i in range(len(is_velocity)):
            if is_velocity[i] != velocities:
                kept[i] = 0.0
        return as_vector(kept, rates)

    return discrete if plant.step else {"euler": euler, "semi-implicit": semi_implicit, "rk4": rk4}[plant.integrator]
