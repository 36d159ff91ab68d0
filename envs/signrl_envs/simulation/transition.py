"""
One sample of a plant, for many episodes side by side. Each episode has a lane, as in SIMD.

    action -> clip -> delay -> + disturbance -> plant -> sensors -> measurements, errors, integrals

This is the only place where a plant is simulated. The same code runs as plain Python and compiled.
Each stage is a loop of its own over the lanes, so a stage that cannot vectorise slows no other.
"""

import math
from typing import Any

import numpy as np

from signrl_envs.compiling.jit import LANES
from signrl_envs.plant import LARGEST_STATE, MAX_DELAY, Plant
from signrl_envs.simulation import noise
from signrl_envs.simulation.equations import Equations, Wrap
from signrl_envs.simulation.integrals import bound_side, integrate, is_blocked
from signrl_envs.simulation.tuples import add_scaled, as_array, column, put, span

STEP = -1
"""Given to `advance` in place of the number of a lane to start: all lanes take a step."""

# A loop may not vectorise if it writes to a row of the record that is chosen at run time and reads several others,
# since LLVM cannot tell them apart. Such work goes through an array on the stack.
_SPARE_ROW = (0.0,) * LANES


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
    n_states, n_actions, _, n_noises, n_measurements, n_errors, n_integrals = plant.sizes
    _, substep, score, failed, done, observe, output, reference, _ = equations
    Params = plant.params_type
    n_params = len(plant.params)
    n_sensed = n_measurements + n_errors
    no_integrals = (0.0,) * n_integrals
    sign = -1.0 if plant.cost else 1.0
    moving_reference = callable(plant.reference)
    has_limits = plant.failed is not None and plant.dynamics is not None
    disturb = wrap((lambda u, d: u) if plant.asks_for("d") else (lambda u, d: add_scaled(u, 1.0, d)))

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
        draw(lanes.applied, lanes.initial_action_range, n_actions, noise.INITIAL_ACTION, k, seed)
        longest = lanes.delay_range[1, 0] + 0.999  # `int` rounds down.
        lanes.delay[k] = int(noise.between(lanes.delay_range[0, 0], longest, seed, noise.DELAY))
        for step in range(-lanes.delay[k], 0):
            for i in range(n_actions):
                lanes.history[step & MAX_DELAY, i, k] = lanes.applied[i, k]
        put(lanes.integral, k, no_integrals)
        lanes.step[k] = lanes.total[k] = lanes.failed[k] = 0.0
        lanes.alive[k] = 1.0

    @wrap
    def actuate(lanes: Any, n: int) -> None:
        for k in span(0, n):
            put(lanes.previous, k, column(lanes.state, k))
            put(lanes.applied_before, k, column(lanes.applied, k))
            put(lanes.felt, k, column(lanes.disturbance, k))  # Kept for drawing.
            lanes.failed[k] = 0.0 if lanes.alive[k] else lanes.failed[k]
        for i in range(n_actions):
            low = lanes.action_range[0, i]
            high = lanes.action_range[1, i]
            for k in span(0, n):
                u = lanes.action[i, k]
                u = low if u < low else u
                lanes.applied[i, k] = high if u > high else u
        if lanes.delay_range[1, 0] > 0:
            for k in span(0, n):
                step = int(lanes.step[k])
                for i in range(n_actions):
                    lanes.history[step & MAX_DELAY, i, k] = lanes.applied[i, k]
                    lanes.applied[i, k] = lanes.history[(step - lanes.delay[k]) & MAX_DELAY, i, k]
        for i in range(n_noises):
            level = lanes.process_noise[0]
            samples = as_array(_SPARE_ROW)
            noise.fill_normal(samples, lanes.seed, lanes.step, noise.PROCESS + i, 0, n)
            for k in span(0, n):
                lanes.noise[i, k] = level * samples[k]

    @wrap
    def evolve(lanes: Any, offset: float, h: float, n: int) -> None:
        dt = lanes.dt[0]
        for k in span(0, n):
            if lanes.alive[k] > lanes.failed[k]:
                d = column(lanes.disturbance, k)
                p = Params(*column(lanes.params, k))
                u = disturb(column(lanes.applied, k), d)
                t = lanes.step[k] * dt + offset
                x = substep(column(lanes.state, k), u, p, t, d, column(lanes.noise, k), h, column(lanes.bounces, k))
                put(lanes.state, k, x)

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
        for k in span(0, n):
            if lanes.alive[k]:
                x = column(lanes.previous, k)
                x_next = column(lanes.state, k)
                step = lanes.step[k]
                p = Params(*column(lanes.params, k))
                r = column(lanes.reference, k)
                size = 0.0
                for i in range(n_states):
                    size += abs(lanes.state[i, k])
                reward = math.nan
                crashed = True
                over = 0.0
                if size < LARGEST_STATE:
                    u = column(lanes.applied, k)
                    u_prev = column(lanes.applied_before, k)
                    reward = sign * score(x, u, p, step * dt, r, x_next, u_prev)[0]
                    crashed = failed(x_next, p, (step + 1) * dt, r)[0] != 0.0
                    over = done(x_next, p, (step + 1) * dt, r)[0]
                else:
                    put(lanes.state, k, x)
                crashed |= (lanes.failed[k] != 0.0) | (over != over) | (not -max_cost <= reward < math.inf)
                if crashed:
                    # Costs more than surviving the whole horizon would, and more the earlier it comes.
                    worst = min(-reward, max_cost) if -reward > crash_cost else crash_cost
                    reward = -worst * (2 * horizon - min(step, horizon - 1)) - max(lanes.total[k], 0.0)
                lanes.reward[k] = reward
                lanes.step[k] = step + 1
                lanes.total[k] += reward
                lanes.failed[k] = crashed
                lanes.alive[k] = 0.0 if crashed | (over != 0.0) else 1.0

    @wrap
    def add_noise(lanes: Any, first_entry: int, last_entry: int, first: int, n: int) -> None:
        for i in range(first_entry, last_entry):
            level = lanes.sensor_noise[i]
            if level > 0:
                samples = as_array(_SPARE_ROW)
                noise.fill_normal(samples, lanes.seed, lanes.step, noise.SENSOR + i, first, n)
                for k in span(first, n):
                    lanes.observation[i, k] += level * samples[k]

    @wrap
    def read_sensors(lanes: Any, sensors: np.ndarray, signals: np.ndarray, first: int, n: int) -> None:
        """Replace each signal that has a sensor by that sensor's reading."""
        for i in range(len(sensors)):
            measurement = int(sensors[i, 0])
            scale = sensors[i, 1]
            offset = sensors[i, 2]
            for k in span(first, n if measurement >= 0 else 0):
                signals[i, k] = scale * lanes.observation[measurement, k] + offset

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
    def sense_errors(lanes: Any, first: int, n: int) -> None:
        if lanes.estimates[0]:
            estimate_outputs(lanes, first, n)
        read_sensors(lanes, lanes.output_sensors, lanes.sensed_output, first, n)
        for k in span(first, n):
            for i in range(n_errors):
                lanes.observation[n_measurements + i, k] = lanes.reference[i, k] - lanes.sensed_output[i, k]
        add_noise(lanes, n_measurements, n_sensed, first, n)
        dt = lanes.dt[0]
        for i in range(n_integrals):
            blocked = as_array(_SPARE_ROW)
            for k in span(first, n):
                error = lanes.observation[n_measurements + i, k]
                by_all = lanes.step[k] > 0
                for j in range(n_actions):
                    side = bound_side(lanes.action[j, k], lanes.action_range[0, j], lanes.action_range[1, j])
                    by_all &= is_blocked(side, lanes.direction[i, j], error)
                blocked[k] = by_all
            limit = lanes.integral_limit[i]
            for k in span(first, n):
                error = lanes.observation[n_measurements + i, k]
                total = integrate(lanes.integral[i, k], error, dt, limit, blocked[k] != 0.0)
                lanes.integral[i, k] = lanes.observation[n_sensed + i, k] = total

    track = sense_errors if n_errors else wrap(lambda lanes, first, n: None)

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
