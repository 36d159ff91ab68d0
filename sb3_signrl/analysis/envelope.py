"""The largest disturbance, delay, noise and parameter error that a controller survives, one at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis.rig import Rig
from sb3_signrl.analysis.settling import is_unsettled, scored_states
from sb3_signrl.analysis.trajectories import Trajectories
from sb3_signrl.analysis.wrappers import frozen_copy, plant_of
from sb3_signrl.linear.sampled import SampledPlant
from sb3_signrl.loop.layers import Role, walk
from sb3_signrl.trained.models import as_model
from signrl_envs import DisturbanceWrapper, Impulse, Plant, Step
from signrl_envs.plant import MAX_DELAY
from signrl_envs.ranges import check_count, limits, nominal
from signrl_envs.schedule import Event
from signrl_envs.simulation.calibration import calibrate
from signrl_envs.simulation.simulator import Simulation

_PRECISION = 1 / 32
_FAR = 64  # Times the first size tried.
_LEAP = 16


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

    An episode survives if it reaches its time limit, and by then neither rings nor runs away.
    The plant keeps its own delay, noise and wrappers. The margins for delay and noise include its own.
    Impulses and steps come a quarter of the way in, and are tried with both signs.

    :param model: Any controller that `record` takes.
    :param n_steps: The length of an episode; by default three times the plant's own.
    :param done_is_goal: Count instead the episodes that `done` ends, without a failure, as survivors.
    """
    check_count("n_episodes", n_episodes)
    check_count("seed", seed, lowest=0)
    n_steps = n_steps or 3 * plant_of(plant).max_steps
    env = _nominal_env(plant, n_steps)
    model = as_model(model, env)  # Once, so that it stays the same as the plant changes.
    plant = plant_of(env)
    params: dict[str, Any] = dict(plant.params)
    sampled = SampledPlant(plant)

    can_push = plant.asks_for("d") or not isinstance(plant.actions, int)
    rig = Rig(model, DisturbanceWrapper(env, ()) if can_push else env, n_steps, vec_normalize)

    def play(*events: Event, **settings: Any) -> Trajectories:
        """:param settings: Of the simulation's lanes. The rest stay nominal, as the controller's anti-windup must."""
        lanes = rig.simulation.lanes
        usual = {name: getattr(lanes, name).copy() for name in settings}
        for name, value in settings.items():
            getattr(lanes, name)[:] = value
        played = rig.play(seed + np.arange(n_episodes), events)
        for name, value in usual.items():
            getattr(lanes, name)[:] = value
        return played

    baseline = play()
    scored = scored_states(sampled, baseline.states[0, : baseline.lengths[0] + 1])

    def survives(trajectories: Trajectories) -> bool:
        if trajectories.failed.any() or (trajectories.survived == done_is_goal).any():
            return False
        return done_is_goal or not is_unsettled(trajectories, sampled, scored)

    healthy = survives(baseline)

    def margin(
        kind: str, name: str, unit: str, start: float, most: float, trials: Callable[[float], Any], own: float = 0.0
    ) -> Margin:
        """Search from `own`, which the plant already has, for up to `most` more."""
        if not healthy:
            return Margin(kind, name, math.nan, unit, False)
        more = _largest(lambda size: all(map(survives, trials(own + size))), start, most, whole=kind == "delay")
        return Margin(kind, name, own + more, unit, bool(more == most))

    margins = []
    n = plant.sizes
    if can_push:
        for i, axis in enumerate(np.eye(n.disturbances)):
            size = 1.0 if plant.asks_for("d") else float(sampled.span[i]) / 2
            is_named = plant.action_names and not plant.asks_for("d")
            name = str(plant.signals("action")[i]) if is_named else f"input {i}"
            for kind, event in (("impulse", Impulse), ("step", Step)):

                def pushed(size: float, event: Any = event, axis: np.ndarray = axis) -> Any:
                    return (play(event(n_steps // 4, sign * size * axis)) for sign in (1, -1))

                margins.append(margin(kind, name, "the input's units", size / 8, size * 1e6, pushed))
    delay = float(limits("delay", plant.delay).max())
    longest = min(MAX_DELAY - delay, n_steps // 4)
    margins.append(margin("delay", "all inputs", "samples", 1, longest, lambda d: [play(delay_range=d)], delay))

    wiring = calibrate(plant).wiring
    noise = plant.noise_levels
    visited = baseline.states[~np.isnan(baseline.states).any(axis=2)]
    readings = [sampled.observe(x) for x in visited[:: 1 + len(visited) // 500]]  # In the plant's units, unwrapped.
    for i in np.flatnonzero(np.append(np.ones(n.measurements), rig.simulation.own_sensors)).tolist():
        spread = float(np.std(readings, axis=0)[i]) or 1e-3

        def noisy(std: float, i: int = i) -> Any:
            return [play(sensor_noise=wiring.noise(np.where(np.arange(len(noise)) == i, std, noise)))]

        name = plant.observation_names[i]
        margins.append(margin("sensor noise", name, "standard deviation", spread, 1e4 * spread, noisy, float(noise[i])))
    for name in _physical_params(plant):
        for sign, kind, most in ((-1, "parameter low", 0.95), (1, "parameter high", 10.0)):

            def wrong(share: float, name: str = name, sign: int = sign) -> Any:
                factor = 1 + sign * share
                # The plant may be faster by this factor. The tasks' own Euler steps are part of their definition.
                finer = math.ceil(max(factor, 1 / factor)) if plant.dynamics and plant.integrator == "rk4" else 1
                values = list((params | {name: params[name] * factor}).values())
                return [play(substeps=finer * (plant.substeps or 1), params_range=values)]

            margins.append(margin(kind, name, "share of nominal", 0.1, most, wrong))
    return margins


def _nominal_env(source: Plant | gym.Env, n_steps: int) -> gym.Env:
    """A copy with nominal parameters and episodes of this length."""
    env = source.make() if isinstance(source, Plant) else frozen_copy(source)
    base: Any = env.unwrapped
    lanes = base.simulation.lanes
    # Held at the values in use, so that no trial has to find them again.
    settings = {"substeps": int(lanes.substeps[0]), "max_cost": lanes.max_cost.item()}
    settings |= {name: nominal(name, value).item() for name, value in base.plant.params.items()}
    base.simulation.configure(base.plant.replace(**settings))
    for layer in walk(env):
        if layer.role is Role.TIME_LIMIT:
            layer.wrapper._max_episode_steps = n_steps
    return gym.wrappers.TimeLimit(env, n_steps)


def _physical_params(plant: Plant) -> list[str]:
    """Those that affect the motion or the measurements, as opposed to the score or the limits."""

    simulation = Simulation(plant.replace(max_cost=1e30, delay=0), compiled=False)
    lanes = simulation.lanes
    low, high = plant.action_bounds
    values = lanes.params_range[0].copy()

    def outcome(factors: np.ndarray) -> bytes:
        lanes.params_range[:] = factors * values
        simulation.advance(lane=0)
        for step in range(20):
            lanes.action[:, 0] = high if step % 5 else low
            lanes.alive[0] = 1.0
            simulation.advance()
        return lanes.state[:, 0].tobytes() + lanes.observation[:, 0].tobytes()

    usual = outcome(np.ones(len(values)))
    return [
        name for name, axis in zip(plant.params, np.eye(len(values)), strict=True) if outcome(1 - 0.1 * axis) != usual
    ]


def _largest(survives: Callable[[float], bool], start: float, most: float, whole: bool) -> float:
    """Double until the first failure, then bisect."""
    good = 0.0
    bad = min(start, most)
    while survives(bad):
        good = bad
        if good == _FAR * start and not whole:  # A stable plant survives any push, so doubling would take long.
            while good < most and survives(min(_LEAP * good, most)):
                good = min(_LEAP * good, most)
        if good >= most:
            return float(most)
        bad = min(2 * good, most)
    for _ in range(20):
        middle = (good + bad) // 2 if whole else (good + bad) / 2
        if middle == good or bad - good < good * _PRECISION:
            break
        if survives(middle):
            good = middle
        else:
            bad = middle
    return float(good)
