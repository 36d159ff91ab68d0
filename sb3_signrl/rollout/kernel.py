"""Whole episodes of policy and plant in machine code, `LANES` at a time."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from sb3_signrl.forward import Architecture, forward, inline
from sb3_signrl.network import Controllers
from sb3_signrl.simd import load, single, store
from sb3_signrl.tally import count_step
from signrl_envs.jit import LANES, jit
from signrl_envs.schedule import add_events
from signrl_envs.transition import RESET

FINISHED, CUT, RAISED = range(3)


class Block(NamedTuple):
    """One thread's memory, all as [row][lane]: a plant's simulation, then a controller for each lane."""

    code: int
    record: int
    seed: np.ndarray
    observation: np.ndarray
    action: np.ndarray
    disturbance: np.ndarray
    state: np.ndarray
    reward: np.ndarray
    alive: np.ndarray
    failed: np.ndarray
    weights: np.ndarray
    mean: np.ndarray
    gain: np.ndarray
    values: np.ndarray
    tally: np.ndarray
    sums: np.ndarray  # Discounted and undiscounted.


@intrinsic
def _advance(typing_context: Any, code: Any, record: Any, step: Any, n_lanes: Any) -> Any:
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
def _any_alive(alive: np.ndarray) -> bool:
    count = 0.0
    for k in range(LANES):
        count += alive[0, k]
    return count > 0


@jit
def _trace(b: Block, trace: np.ndarray, step: int) -> None:
    for k in range(len(trace)):
        row = trace[k, step]
        row[-2], row[-1] = b.alive[0, k], b.failed[k]
        for field in (b.state, b.observation, b.action, b.disturbance):
            _from_lane(field, k, row)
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

    :param trace: Empty, or [episode][step] rows of state, observation, action, disturbance, alive and failed.
    """
    status = FINISHED
    for first in range(0, len(seeds), LANES):
        n = min(LANES, len(seeds) - first)
        for k in range(LANES):
            job = first + min(k, n - 1)  # Spare lanes start as copies, and are switched off below.
            b.seed[k] = seeds[job]
            _to_lane(controllers.weights, which[job], b.weights, k)
            _to_lane(controllers.mean, which[job], b.mean, k)
            _to_lane(controllers.gain, which[job], b.gain, k)
        if _advance(b.code, b.record, RESET, LANES):
            return RAISED
        b.alive[0, n:] = 0.0
        b.tally[:] = 0.0
        b.sums[:] = 0.0
        discount = 1.0
        for step in range(n_steps + 1):
            if step == n_steps or not _any_alive(b.alive):
                if len(trace):
                    _trace(b, trace[first : first + n], step)
                break
            alive = load(b.alive, 0)
            _round_to_single(b.observation)
            saturation = forward(net, b.weights, b.mean, b.gain, b.observation, b.values, b.action)
            _round_to_single(b.action)
            count_step(b.tally, b.observation, saturation, alive)
            if len(events):
                b.disturbance[:] = 0.0
                add_events(events, 0, b.seed, step, b.disturbance)
            if len(trace):
                _trace(b, trace[first : first + n], step)
            if _advance(b.code, b.record, step, LANES):
                return RAISED
            reward = alive * load(b.reward, 0)
            store(b.sums, 0, load(b.sums, 0) + reward * discount)
            store(b.sums, 1, load(b.sums, 1) + reward)
            discount *= gamma
        if _any_alive(b.alive):
            status = CUT
        for k in range(n):
            _from_lane(b.sums, k, sums[first + k])
            _from_lane(b.tally, k, tallies[first + k])
    return status
