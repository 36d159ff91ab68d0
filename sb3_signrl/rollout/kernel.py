"""Whole episodes of policy and plant in machine code. A lane that finishes takes the next episode."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sb3_signrl.controllers.forward import Architecture, forward, inline
from sb3_signrl.controllers.network import Controllers
from sb3_signrl.controllers.simd import if_greater, lane_sum, load, single, store
from sb3_signrl.controllers.tally import count_step
from signrl_envs.compiling.jit import LANES, jit
from signrl_envs.schedule import add_events
from signrl_envs.simulation.transition import STEP

FINISHED, CUT, STOPPED, RAISED = range(4)


class Block(NamedTuple):
    """One thread's memory, all as [row][lane]: a plant's simulation, then a controller for each lane."""

    code: int
    record: int
    seed: np.ndarray
    observation: np.ndarray
    action: np.ndarray
    disturbance: np.ndarray
    state: np.ndarray
    output: np.ndarray
    reference: np.ndarray
    reward: np.ndarray
    step: np.ndarray
    alive: np.ndarray
    failed: np.ndarray
    running: np.ndarray  # Alive, and short of the last step.
    weights: np.ndarray
    mean: np.ndarray
    gain: np.ndarray
    values: np.ndarray
    tally: np.ndarray
    stop: np.ndarray  # Another thread sets this when the time is up.
    sums: np.ndarray  # Discounted, undiscounted, and the discount.


@intrinsic
def _advance(typing_context: Any, code: Any, record: Any, lane: Any, n_lanes: Any) -> Any:
    """Call a compiled plant by its address, so that one cached kernel serves every plant."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        function = builder.inttoptr(args[0], ir.FunctionType(word, [word] * 3).as_pointer())
        return builder.call(function, args[1:])

    return types.int64(*[types.int64] * 4), generate


@inline
def _to_lane(rows: np.ndarray, row: int, field: np.ndarray, lane: int) -> None:
    for i in range(len(field)):
        field[i, lane] = rows[row, i]


@inline
def _from_lane(field: np.ndarray, lane: int, row: np.ndarray) -> None:
    for i in range(len(field)):
        row[i] = field[i, lane]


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
def _trace(b: Block, lane: int, trace: np.ndarray) -> None:
    row = trace[int(b.step[0, lane])]
    row[-2], row[-1] = b.alive[0, lane], b.failed[lane]
    for field in (b.state, b.observation, b.output, b.reference, b.action, b.disturbance):
        _from_lane(field, lane, row)
        row = row[len(field) :]


@jit
def play(
    b: Block,
    net: Architecture,
    controllers: Controllers,
    which: np.ndarray,
    seeds: np.ndarray,
    events: np.ndarray,
    n_steps: int,
    gamma: float,
    sums: np.ndarray,
    tallies: np.ndarray,
    trace: np.ndarray,
) -> int:
    """
    Play the episodes, and fill in their `sums` and `tallies`.

    :param trace: Empty, or [episode][step] rows of state, observation, output, reference, action, disturbance,
        alive and failed.
    """
    status, next_job, n_busy = FINISHED, 0, 0
    jobs = np.full(LANES, -1)
    for k in range(LANES):  # Spare lanes need a state too, since all are observed.
        b.seed[k] = seeds[0]
        if k >= len(seeds) and _advance(b.code, b.record, k, LANES):
            return RAISED
        b.alive[0, k] = 0.0
    while True:
        if b.stop[0]:
            return STOPPED
        if _n_running(b, n_steps) < n_busy or n_busy == 0:
            for k in range(LANES):
                if jobs[k] >= 0 and not b.running[0, k]:
                    status = CUT if b.alive[0, k] else status
                    sums[jobs[k], 0], sums[jobs[k], 1] = b.sums[0, k], b.sums[1, k]
                    _from_lane(b.tally, k, tallies[jobs[k]])
                    if len(trace):
                        _trace(b, k, trace[jobs[k]])
                    jobs[k], b.alive[0, k], n_busy = -1, 0.0, n_busy - 1
                if jobs[k] < 0 and next_job < len(seeds):
                    jobs[k], b.seed[k], row = next_job, seeds[next_job], which[next_job]
                    next_job, n_busy = next_job + 1, n_busy + 1
                    _to_lane(controllers.weights, row, b.weights, k)
                    _to_lane(controllers.mean, row, b.mean, k)
                    _to_lane(controllers.gain, row, b.gain, k)
                    for i in range(len(b.tally)):
                        b.tally[i, k] = 0.0
                    b.sums[0, k], b.sums[1, k], b.sums[2, k] = 0.0, 0.0, 1.0
                    if _advance(b.code, b.record, k, LANES):
                        return RAISED
            if n_busy == 0:
                return status

        alive = load(b.alive, 0)
        _round_to_single(b.observation)
        saturation = forward(net, b.weights, b.mean, b.gain, b.observation, b.values, b.action)
        _round_to_single(b.action)
        count_step(b.tally, b.observation, saturation, alive)
        if len(events):
            for i in range(len(b.disturbance)):
                store(b.disturbance, i, 0.0)
            add_events(events, 0, b.seed, b.step[0], b.disturbance)
        for k in range(LANES if len(trace) else 0):
            if jobs[k] >= 0:
                _trace(b, k, trace[jobs[k]])
        if _advance(b.code, b.record, STEP, LANES):
            return RAISED
        reward, discount = alive * load(b.reward, 0), load(b.sums, 2)
        store(b.sums, 0, load(b.sums, 0) + reward * discount)
        store(b.sums, 1, load(b.sums, 1) + reward)
        store(b.sums, 2, discount * gamma)
