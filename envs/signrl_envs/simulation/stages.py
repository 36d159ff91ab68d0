"""The stages of a sample that call none of a plant's functions. Plants of equal sizes share their compiled form."""

from typing import Any

import numpy as np

from signrl_envs.compiling.jit import LANES, also_compiled
from signrl_envs.plant import LARGEST_STATE, MAX_DELAY
from signrl_envs.simulation import noise
from signrl_envs.simulation.integrals import bound_side, integrate, is_blocked
from signrl_envs.simulation.tuples import as_array, column, put, span

# A loop may not vectorise if it writes to a row of the record that is chosen at run time and reads several others,
# since LLVM cannot tell them apart. Such work goes through an array on the stack.
_SPARE_ROW = (0.0,) * LANES


@also_compiled
def _draw(field: np.ndarray, ranges: np.ndarray, channel: int, lane: int, seed: int) -> None:
    for i in range(len(field)):
        field[i, lane] = noise.between(ranges[0, i], ranges[1, i], seed, channel + i)


@also_compiled
def begin(lanes: Any, k: int) -> None:
    seed = lanes.seed[k]
    _draw(lanes.state, lanes.start_range, noise.START, k, seed)
    _draw(lanes.params, lanes.params_range, noise.PARAMETER, k, seed)
    _draw(lanes.reference, lanes.reference_range, noise.REFERENCE, k, seed)
    _draw(lanes.applied, lanes.initial_action_range, noise.INITIAL_ACTION, k, seed)
    longest = lanes.delay_range[1, 0] + 0.999  # `int` rounds down.
    lanes.delay[k] = int(noise.between(lanes.delay_range[0, 0], longest, seed, noise.DELAY))
    for step in range(-lanes.delay[k], 0):
        for i in range(len(lanes.action)):
            lanes.history[step & MAX_DELAY, i, k] = lanes.applied[i, k]
    for i in range(len(lanes.integral)):
        lanes.integral[i, k] = 0.0
    lanes.step[k] = lanes.total[k] = lanes.failed[k] = 0.0
    lanes.alive[k] = 1.0


@also_compiled
def actuate(lanes: Any, n: int) -> None:
    for k in span(0, n):
        put(lanes.previous, k, column(lanes.state, k))
        put(lanes.applied_before, k, column(lanes.applied, k))
        put(lanes.felt, k, column(lanes.disturbance, k))  # Kept for drawing.
        lanes.failed[k] = 0.0 if lanes.alive[k] else lanes.failed[k]
    for i in range(len(lanes.action)):
        low = lanes.action_range[0, i]
        high = lanes.action_range[1, i]
        for k in span(0, n):
            u = lanes.action[i, k]
            u = low if u < low else u
            lanes.applied[i, k] = high if u > high else u
    if lanes.delay_range[1, 0] > 0:
        for k in span(0, n):
            step = int(lanes.step[k])
            for i in range(len(lanes.action)):
                lanes.history[step & MAX_DELAY, i, k] = lanes.applied[i, k]
                lanes.applied[i, k] = lanes.history[(step - lanes.delay[k]) & MAX_DELAY, i, k]
    for i in range(len(lanes.noise)):
        level = lanes.process_noise[0]
        samples = as_array(_SPARE_ROW)
        noise.fill_normal(samples, lanes.seed, lanes.step, noise.PROCESS + i, 0, n)
        for k in span(0, n):
            lanes.noise[i, k] = level * samples[k]


@also_compiled
def state_size(lanes: Any, k: int) -> float:
    size = 0.0
    for i in range(len(lanes.state)):
        size += abs(lanes.state[i, k])
    return size


@also_compiled
def undo_divergence(lanes: Any, n: int) -> None:
    for k in span(0, n):
        if not state_size(lanes, k) < LARGEST_STATE:
            put(lanes.state, k, column(lanes.previous, k))


@also_compiled
def add_noise(lanes: Any, first_entry: int, last_entry: int, first: int, n: int) -> None:
    for i in range(first_entry, last_entry):
        level = lanes.sensor_noise[i]
        if level > 0:
            samples = as_array(_SPARE_ROW)
            noise.fill_normal(samples, lanes.seed, lanes.step, noise.SENSOR + i, first, n)
            for k in span(first, n):
                lanes.observation[i, k] += level * samples[k]


@also_compiled
def read_sensors(lanes: Any, sensors: np.ndarray, signals: np.ndarray, first: int, n: int) -> None:
    """Replace each signal that has a sensor by that sensor's reading."""
    for i in range(len(sensors)):
        measurement = int(sensors[i, 0])
        scale = sensors[i, 1]
        offset = sensors[i, 2]
        for k in span(first, n if measurement >= 0 else 0):
            signals[i, k] = scale * lanes.observation[measurement, k] + offset


@also_compiled
def sense_errors(lanes: Any, first: int, n: int) -> None:
    n_sensed = len(lanes.sensor_noise)
    n_measurements = n_sensed - len(lanes.reference)
    read_sensors(lanes, lanes.output_sensors, lanes.sensed_output, first, n)
    for k in span(first, n):
        for i in range(len(lanes.reference)):
            lanes.observation[n_measurements + i, k] = lanes.reference[i, k] - lanes.sensed_output[i, k]
    add_noise(lanes, n_measurements, n_sensed, first, n)
    dt = lanes.dt[0]
    for i in range(len(lanes.integral)):
        blocked = as_array(_SPARE_ROW)
        for k in span(first, n):
            error = lanes.observation[n_measurements + i, k]
            by_all = lanes.step[k] > 0
            for j in range(len(lanes.action)):
                side = bound_side(lanes.action[j, k], lanes.action_range[0, j], lanes.action_range[1, j])
                by_all &= is_blocked(side, lanes.direction[i, j], error)
            blocked[k] = by_all
        limit = lanes.integral_limit[i]
        for k in span(first, n):
            error = lanes.observation[n_measurements + i, k]
            total = integrate(lanes.integral[i, k], error, dt, limit, blocked[k] != 0.0)
            lanes.integral[i, k] = lanes.observation[n_sensed + i, k] = total
