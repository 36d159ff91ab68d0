"""How much of each kind of trouble a controller survives, one kind at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis.closed_loop import plant_of
from sb3_signrl.analysis.trajectories import Trajectories, record
from signrl_envs import DisturbanceWrapper, Impulse, Plant, Step
from signrl_envs.plant import MAX_DELAY
from signrl_envs.ranges import nominal
from signrl_envs.simulation import Simulation

_HALVINGS = 5


class Margin(NamedTuple):
    """
    `largest` is the most that every episode survived, or NaN if some fail even without it.

    `capped` says that the search ended there, with no failure found.
    """

    kind: str
    name: str
    largest: float
    unit: str
    capped: bool


def survival_envelope(
    model: Any,
    plant: Plant | gym.Env,
    n_episodes: int = 16,
    n_steps: int | None = None,
    seed: int = 0,
    vec_normalize: VecNormalize | None = None,
    done_is_goal: bool = False,
) -> list[Margin]:
    """
    The largest impulse, step, delay, sensor noise and parameter error that all episodes survive, to about 3%.

    An episode survives if it reaches its time limit.
    Impulses and steps come a quarter of the way in, and are tried with both signs.

    :param n_steps: The length of an episode; by default three times the plant's own.
    :param done_is_goal: Count instead the episodes that `done` ends, without a failure, as survivors.
    """
    plant = plant_of(plant)
    params = {name: nominal(name, value).item() for name, value in plant.params.items()}
    n_steps = n_steps or 3 * plant.max_steps
    calm = plant.replace(params=params, delay=0, sensor_noise=0.0)
    calm = calm.replace(max_cost=calm.make().unwrapped.simulation.lanes.max_cost.item())  # type: ignore[attr-defined]

    def play(event: Any = (), **changes: Any) -> Trajectories:
        env = calm.make(n_steps, **changes)
        return record(model, DisturbanceWrapper(env, event) if event else env, n_episodes, seed, vec_normalize)

    baseline = play()

    def survives(trajectories: Trajectories) -> bool:
        return bool((~trajectories.failed & (trajectories.survived != done_is_goal)).all())

    def margin(kind: str, name: str, unit: str, start: float, most: float, trials: Callable[[float], Any]) -> Margin:
        if not survives(baseline):
            return Margin(kind, name, math.nan, unit, False)
        largest = _largest(lambda size: all(map(survives, trials(size))), start, most, whole=kind == "delay")
        return Margin(kind, name, largest, unit, bool(largest == most))

    margins, n = [], plant.sizes
    if plant.asks_for("d") or not isinstance(plant.actions, int):
        for i, axis in enumerate(np.eye(n.disturbances)):
            size = 1.0 if plant.asks_for("d") else float(np.ptp(plant.action_bounds[:, i])) / 2
            for kind, event in (("impulse", Impulse), ("step", Step)):

                def pushed(size: float, event: Any = event, axis: np.ndarray = axis) -> Any:
                    return (play(event(n_steps // 4, sign * size * axis)) for sign in (1, -1))

                margins.append(margin(kind, f"input {i}", "the input's units", size / 8, size * 1e6, pushed))
    longest = min(MAX_DELAY, n_steps // 4)
    margins.append(margin("delay", "all inputs", "samples", 1, longest, lambda steps: [play(delay=int(steps))]))
    spreads = np.nanstd(baseline.observations, axis=(0, 1))
    for i, axis in enumerate(np.eye(n.measurements + n.errors)):
        name = plant.observation_names[i]

        def noisy(std: float, axis: np.ndarray = axis) -> Any:
            return [play(sensor_noise=std * axis)]

        margins.append(
            margin("sensor noise", name, "standard deviation", spreads[i] or 1e-3, 1e4 * (spreads[i] or 1e-3), noisy)
        )
    for name in _physical_params(calm):
        for sign, kind, most in ((-1, "parameter low", 0.95), (1, "parameter high", 10.0)):

            def wrong(share: float, name: str = name, sign: int = sign) -> Any:
                return [play(**{name: params[name] * (1 + sign * share)})]

            margins.append(margin(kind, name, "share of nominal", 0.1, most, wrong))
    return margins


def _physical_params(plant: Plant) -> list[str]:
    """Those that affect the motion or the measurements, as opposed to the score or the limits."""

    def outcome(variant: Plant) -> bytes:
        simulation = Simulation(variant.replace(max_cost=1e30), compiled=False)
        lanes, (low, high) = simulation.lanes, variant.action_bounds
        simulation.advance(lane=0)
        for step in range(20):
            lanes.action[:, 0], lanes.alive[0] = high if step % 5 else low, 1.0
            simulation.advance()
        return lanes.state[:, 0].tobytes() + lanes.observation[:, 0].tobytes()

    usual = outcome(plant)
    return [name for name, value in plant.params.items() if outcome(plant.replace(**{name: 0.9 * value})) != usual]  # type: ignore[operator]


def _largest(survives: Callable[[float], bool], start: float, most: float, whole: bool) -> float:
    """Double until the first failure, then bisect."""
    good, bad = 0.0, start
    while survives(bad):
        if bad >= most:
            return float(most)
        good, bad = bad, min(2 * bad, most)
    for _ in range(_HALVINGS * 4):
        middle = (good + bad) // 2 if whole else (good + bad) / 2
        if middle == good or bad - good < good / 2**_HALVINGS:
            break
        good, bad = (middle, bad) if survives(middle) else (good, middle)
    return float(good)
