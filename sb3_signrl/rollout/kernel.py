"""Whole episodes of policy and plant in machine code. A lane that finishes takes the next episode."""

from typing import Any, NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Frame, Parameters, step
from sb3_signrl.controllers.calls import call
from sb3_signrl.controllers.heads import Head
from sb3_signrl.controllers.simd import from_lane, if_greater, inline, lane_sum, load, single, store, to_lane
from sb3_signrl.controllers.tally import MARK, count_step
from signrl_envs.compiling.jit import LANES, jit
from signrl_envs.schedule import add_events
from signrl_envs.simulation.transition import STEP

FINISHED, CUT, STOPPED, RAISED = range(4)
RETURN, TOTAL, DISCOUNT = range(3)  # The rows of `sums`.
SURVIVED = DISCOUNT  # In the results: whether the episode was still alive when it was cut.
_VECTOR = 4  # The plant skips the lanes after the last busy one, in whole vectors.


class Block(NamedTuple):
    """One thread's memory, all as [row][lane]: a plant's simulation, then a controller for each lane."""

    code: int  # The plant's address, so that one cached kernel serves every plant.
    record: int
    seed: np.ndarray
    frame: Frame  # Its observation and action are the simulation's.
    disturbance: np.ndarray
    tallied: np.ndarray  # The observation, or under a VecNormalize the one that it sees.
    traced: tuple[np.ndarray, np.ndarray, np.ndarray]  # What a trace keeps beside the observation and the inputs.
    reward: np.ndarray
    step: np.ndarray
    alive: np.ndarray
    failed: np.ndarray
    running: np.ndarray  # Alive, and short of the last step.
    tally: np.ndarray
    stop: np.ndarray  # Another thread sets this when the time is up.
    sums: np.ndarray


@inline
def _round_to_single(field: np.ndarray) -> None:
    """Observations and actions pass through float32 on their way in and out of an env."""
    for i in range(len(field)):
        store(field, i, single(load(field, i)))


@inline
def _n_running(b: Block, n_steps: int) -> float:
    store(b.running, 0, if_greater(n_steps, load(b.step, 0), load(b.alive, 0), 0.0))
    return lane_sum(load(b.running, 0))


@inline
def _trace(b: Block, first: int, stop: int, jobs: np.ndarray, trace: np.ndarray, offset: int) -> None:
    """Of the busy lanes in this range. It takes no slices, whose reference counts would cost more than a step."""
    middle = first  # Up to here the lanes hold consecutive jobs at one step, so each signal is one vector copy.
    while middle < stop and jobs[first] >= 0 and jobs[middle] - middle == jobs[first] - first:
        if b.step[0, middle] != b.step[0, first]:
            break
        middle += 1
    shared_step = np.uint64(b.step[0, first])
    first_job = np.uint64(offset + max(jobs[first], 0))
    column = 0
    for field in (b.traced[0], b.traced[1], b.traced[2], b.frame.observation, b.frame.action, b.disturbance):
        for i in range(len(field)):
            for k in range(np.uint64(middle - first)):
                trace[column, shared_step, first_job + k] = field[i, np.uint64(first) + k]
            for k in range(np.uint64(middle), np.uint64(stop)):
                if jobs[k] >= 0:
                    trace[column, np.uint64(b.step[0, k]), np.uint64(offset + jobs[k])] = field[i, k]
            column += 1


@inline
def _load_episode(b: Block, lane: int, parameters: Parameters, row: int) -> None:
    to_lane(parameters.weights[row], b.frame.weights, lane)
    to_lane(parameters.mean[row], b.frame.mean, lane)
    to_lane(parameters.input_scale[row], b.frame.input_scale, lane)
    for field in (b.frame.memory, b.tally, b.sums):
        for i in range(len(field)):
            field[i, lane] = 0.0
    b.sums[DISCOUNT, lane] = 1.0


@jit
def play(
    b: Block,
    structure: Any,
    head: Head,
    parameters: Parameters,
    which: np.ndarray,
    seeds: np.ndarray,
    events: np.ndarray,
    n_steps: int,
    gamma: float,
    sums: np.ndarray,
    tallies: np.ndarray,
    trace: np.ndarray,
    offset: int,
) -> int:
    """
    Play the episodes, and fill in their `sums` and `tallies`.

    :param trace: Empty, or [signal][step][offset + job] for the `traced` signals, observation, action and
        disturbance. A last signal begins with alive and failed.
    """
    status = FINISHED
    next_job = n_busy = n_lanes = 0
    jobs = np.full(LANES, -1)
    for k in range(LANES):  # Spare lanes need a state too, since all are observed.
        b.seed[k] = seeds[0]
        if k >= len(seeds) and call(b.code, (b.record, k, LANES)):
            return RAISED
        b.alive[0, k] = 0.0
    while True:
        if b.stop[0]:
            return STOPPED
        if _n_running(b, n_steps) < n_busy or n_busy == 0:
            for k in range(LANES):
                if jobs[k] >= 0 and not b.running[0, k]:
                    status = CUT if b.alive[0, k] else status
                    b.sums[SURVIVED, k] = b.alive[0, k]
                    from_lane(b.sums, k, sums[jobs[k]])
                    from_lane(b.tally, k, tallies[jobs[k]])
                    if len(trace):
                        _trace(b, k, k + 1, jobs, trace, offset)
                        trace[-1, 0, offset + jobs[k]] = b.alive[0, k]
                        trace[-1, 1, offset + jobs[k]] = b.failed[k]
                    jobs[k] = -1
                    b.alive[0, k] = 0.0
                    n_busy -= 1
                if jobs[k] < 0 and next_job < len(seeds):
                    jobs[k] = next_job
                    b.seed[k] = seeds[next_job]
                    _load_episode(b, k, parameters, which[next_job])
                    b.tally[MARK, k] = tallies[next_job, MARK]
                    next_job += 1
                    n_busy += 1
                    if call(b.code, (b.record, k, LANES)):
                        return RAISED
                if jobs[k] >= 0:
                    n_lanes = (k // _VECTOR + 1) * _VECTOR
            if n_busy == 0:
                return status

        alive = load(b.alive, 0)
        _round_to_single(b.frame.observation)
        saturation = step(structure, head, b.frame)
        _round_to_single(b.frame.action)
        count_step(b.tally, b.tallied, b.frame.memory, saturation, alive)
        if len(events):
            for i in range(len(b.disturbance)):
                store(b.disturbance, i, 0.0)
            add_events(events, 0, b.seed, b.step[0], b.disturbance)
        if len(trace):
            _trace(b, 0, LANES, jobs, trace, offset)
        if call(b.code, (b.record, STEP, n_lanes)):
            return RAISED
        reward = alive * load(b.reward, 0)
        discount = load(b.sums, DISCOUNT)
        store(b.sums, RETURN, load(b.sums, RETURN) + reward * discount)
        store(b.sums, TOTAL, load(b.sums, TOTAL) + reward)
        store(b.sums, DISCOUNT, discount * gamma)
