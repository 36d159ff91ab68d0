"""
One sample of a plant, for many episodes side by side. Each episode has a lane, as in SIMD.

    action -> clip -> delay -> + disturbance -> plant -> sensors -> measurements, errors, integrals

With `stages.py`, this is the only place where a plant is simulated.
The same code runs as plain Python and compiled.
Each stage is a loop of its own over the lanes, so a stage that cannot vectorise slows no other.
"""

import math
from typing import Any

import numpy as np

from signrl_envs.compiling.jit import LANES
from signrl_envs.plant import LARGEST_STATE, MAX_DELAY, Plant
from signrl_envs.simulation.equations import Equations, Wrap
from signrl_envs.simulation.stages import (
    actuate,
    add_noise,
    begin,
    read_sensors,
    sense_errors,
    state_size,
    undo_divergence,
)
from signrl_envs.simulation.tuples import add_scaled, column, fenced, put, span

STEP = -1
"""Given to `advance` in place of the number of a lane to start: all lanes take a step."""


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
        "estimate": n.states if n.errors else 0,  # The state as the sensors give it.
        "params": len(plant.params),
        "reference": n.errors,
        "output": n.errors,
        "sensed_output": n.errors,
        "applied": n.actions,
        "applied_before": n.actions,
        "felt": n.disturbances,
        "noise": n.noises,
        "integral": n.integrals,
    }
    ranges = {
        "start": n.states,
        "params": len(plant.params),
        "reference": n.errors,
        "action": n.actions,
        "initial_action": n.actions,
        "delay": 1,
    }
    settings = {
        "bounces": (n.states, LANES),
        "sensor_noise": (sensed,),
        "output_sensors": (n.errors, 3),  # Rows of `sensors.Sensor`.
        "state_sensors": (signals["estimate"], 3),
        "integral_limit": (n.integrals,),
        "direction": (n.integrals, n.actions),  # The sign of each action's effect on each output.
    }
    numbers = ("dt", "substeps", "horizon", "max_cost", "crash_cost", "process_noise", "estimates")
    return np.dtype(
        [(name, float, (size, LANES)) for name, size in signals.items()]
        + [(name, float, (LANES,)) for name in ("step", "reward", "total", "alive", "failed")]
        + [(name, np.int64, (LANES,)) for name in ("seed", "delay")]
        + [("history", float, (MAX_DELAY + 1, n.actions, LANES))]
        + [(f"{name}_range", float, (2, size)) for name, size in ranges.items()]
        + [(name, float, shape) for name, shape in settings.items()]
        + [(name, float, (1,)) for name in numbers],
        align=True,
    )


def build(plant: Plant, equations: Equations, wrap: Wrap = lambda function: function) -> Any:
    """Make `advance(lanes, lane, n_lanes)`, which starts that lane from its seed, or for `STEP` steps the first n."""
    *_, n_measurements, n_errors, n_integrals = plant.sizes
    _, substep, score, failed, done, observe, output, reference, _ = equations
    Params = plant.params_type
    no_integrals = (0.0,) * n_integrals
    sign = -1.0 if plant.cost else 1.0
    moving_reference = callable(plant.reference)
    has_limits = plant.failed is not None and plant.dynamics is not None
    disturb = wrap((lambda u, d: u) if plant.asks_for("d") else (lambda u, d: add_scaled(u, 1.0, d)))

    @wrap
    def evolve(lanes: Any, offset: float, h: float, n: int) -> None:
        dt = lanes.dt[0]
        for k in span(0, n):
            x = column(lanes.state, k)
            if lanes.alive[k] > lanes.failed[k]:
                d = column(lanes.disturbance, k)
                p = Params(*column(lanes.params, k))
                u = disturb(column(lanes.applied, k), d)
                t = lanes.step[k] * dt + offset
                x = substep(x, u, p, t, d, column(lanes.noise, k), h, column(lanes.bounces, k))
            put(lanes.state, k, fenced(x))

    @wrap
    def watch_limits(lanes: Any, offset: float, n: int) -> None:
        """Between samples. A lane that fails stays at the state where it did."""
        dt = lanes.dt[0]
        for k in span(0, n):
            if lanes.alive[k] > lanes.failed[k]:
                p = Params(*column(lanes.params, k))
                passed = failed(column(lanes.state, k), p, lanes.step[k] * dt + offset, column(lanes.reference, k))
                lanes.failed[k] = passed[0] != 0.0

    @wrap
    def judge(lanes: Any, n: int) -> None:
        dt = lanes.dt[0]
        horizon = lanes.horizon[0]
        max_cost = lanes.max_cost[0]
        crash_cost = lanes.crash_cost[0]
        n_diverged = 0
        for k in span(0, n):
            outcome = (lanes.reward[k], lanes.step[k], lanes.total[k], lanes.failed[k], lanes.alive[k])
            if lanes.alive[k]:
                x = column(lanes.previous, k)
                x_next = column(lanes.state, k)
                step = lanes.step[k]
                p = Params(*column(lanes.params, k))
                r = column(lanes.reference, k)
                reward = math.nan
                crashed = True
                over = 0.0
                if state_size(lanes, k) < LARGEST_STATE:
                    u = column(lanes.applied, k)
                    u_prev = column(lanes.applied_before, k)
                    reward = sign * score(x, u, p, step * dt, r, x_next, u_prev)[0]
                    crashed = failed(x_next, p, (step + 1) * dt, r)[0] != 0.0
                    over = done(x_next, p, (step + 1) * dt, r)[0]
                else:
                    n_diverged += 1
                crashed |= (lanes.failed[k] != 0.0) | (over != over) | (not -max_cost <= reward < math.inf)
                if crashed:
                    # Costs more than surviving the whole horizon would, and more the earlier it comes.
                    worst = min(-reward, max_cost) if -reward > crash_cost else crash_cost
                    reward = -worst * (2 * horizon - min(step, horizon - 1)) - max(lanes.total[k], 0.0)
                alive = 0.0 if crashed | (over != 0.0) else 1.0
                outcome = (reward, step + 1, lanes.total[k] + reward, 1.0 if crashed else 0.0, alive)
            lanes.reward[k], lanes.step[k], lanes.total[k], lanes.failed[k], lanes.alive[k] = fenced(outcome)
        if n_diverged:
            undo_divergence(lanes, n)

    @wrap
    def estimate_outputs(lanes: Any, first: int, n: int) -> None:
        """Compute the outputs from the states as they are measured."""
        for k in span(first, n):
            put(lanes.estimate, k, column(lanes.state, k))
        read_sensors(lanes, lanes.state_sensors, lanes.estimate, first, n)
        for k in span(first, n):
            put(lanes.sensed_output, k, output(column(lanes.estimate, k), Params(*column(lanes.params, k))))
            for i in range(n_errors):
                if math.isnan(lanes.sensed_output[i, k]):  # Noise has carried a state out of the output's domain.
                    lanes.sensed_output[i, k] = lanes.output[i, k]

    @wrap
    def track_reference(lanes: Any, first: int, n: int) -> None:
        if lanes.estimates[0]:
            estimate_outputs(lanes, first, n)
        sense_errors(lanes, first, n)

    track = track_reference if n_errors else wrap(lambda lanes, first, n: None)

    @wrap
    def sense(lanes: Any, first: int, n: int) -> None:
        dt = lanes.dt[0]
        for k in span(first, n):
            x = column(lanes.state, k)
            p = Params(*column(lanes.params, k))
            t = lanes.step[k] * dt
            if moving_reference:
                put(lanes.reference, k, reference(p, t))
            r = column(lanes.reference, k)
            y = output(x, p)
            put(lanes.output, k, y)
            put(lanes.sensed_output, k, y)
            put(lanes.observation, k, observe(x, p, t, r) + r + no_integrals)  # `track` turns r into the errors.

    @wrap
    def advance(lanes: Any, lane: int, n: int) -> None:
        if lane == STEP:
            actuate(lanes, n)
            h = lanes.dt[0] / lanes.substeps[0]
            for i in range(int(lanes.substeps[0])):
                if has_limits and i > 0:
                    watch_limits(lanes, i * h, n)
                evolve(lanes, i * h, h, n)
            judge(lanes, n)
        else:
            begin(lanes, lane)
        first = max(lane, 0)
        stop = n if lane == STEP else lane + 1
        sense(lanes, first, stop)
        add_noise(lanes, 0, n_measurements, first, stop)
        track(lanes, first, stop)

    return advance
