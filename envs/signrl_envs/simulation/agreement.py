"""Checks compiled code by replaying episodes in Python."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from signrl_envs.compiling import store
from signrl_envs.compiling.compiler import UNCOMPILED, PlantError
from signrl_envs.simulation.simulator import Simulation
from signrl_envs.simulation.survey import HOLDS

_SIGNALS = {"state": "the next state", "reward": "the reward", "alive": "the end", "observation": "the observation"}
_RANDOM_STEPS = 200
_verified: store.Latest[bool] = store.Latest(256)


def replay(compiled: Simulation, seed: int, inputs: Iterable[tuple[Any, Any]]) -> None:
    """
    Raise a `PlantError` unless each compiled step of an episode gives what Python gives from the same state.

    :param inputs: The action and the disturbance of each step.
    """
    twins = [Simulation(compiled.plant, code, compiled.settings()) for code in (False, compiled.code)]
    python, machine = (twin.lanes for twin in twins)
    for twin in twins:
        twin.lanes.seed[0] = seed
        twin.advance(lane=0)
    _compare(python, machine)
    for action, disturbance in inputs:
        if not machine.alive[0]:
            break
        python.state[:] = machine.state
        python.integral[:] = machine.integral
        for twin in twins:
            twin.lanes.action[:, 0] = action
            twin.lanes.disturbance[:, 0] = disturbance
            twin.advance()
        _compare(python, machine)


def _compare(python: Any, machine: Any) -> None:
    for name, meaning in _SIGNALS.items():
        expected = getattr(python, name)[..., 0]
        found = getattr(machine, name)[..., 0]
        if all(map(math.isclose, found.flat, expected.flat, strict=True)):  # Stricter than the next, and quicker.
            continue
        rounding = 1e-12 * np.abs(np.nan_to_num(np.append(expected, python.state[:, 0]))).max()
        if not np.allclose(found, expected, rtol=1e-7, atol=rounding, equal_nan=True):
            raise PlantError(
                f"Compiled, this plant gives another value for {meaning} at step {python.step[0]:.0f}: "
                f"{found.tolist()} instead of {expected.tolist()}. {UNCOMPILED}"
            )


def verify_once(compiled: Simulation) -> None:
    """Replay a few episodes of random actions, so that most differences are found before training."""
    key = f"verified {compiled.code.key}"
    _verified.recall(key, lambda: store.recall(key, lambda: _verify(compiled)))


def _verify(compiled: Simulation) -> bool:
    plant = compiled.plant
    low, high = plant.action_bounds
    n_steps = min(plant.max_steps, _RANDOM_STEPS)
    for seed, hold in enumerate(HOLDS):
        shares = np.random.default_rng(seed).uniform(-0.2, 1.2, (n_steps, len(low))).clip(0, 1)
        actions = low + (high - low) * shares[np.arange(n_steps) // hold]
        if isinstance(plant.actions, int):
            actions = actions.round()
        replay(compiled, seed, ((action, 0.0) for action in actions))
    return True
