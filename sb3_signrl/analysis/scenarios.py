"""The paper's three tests of a cart-pole controller, and a report on any model in any env."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis import metrics
from sb3_signrl.analysis.trajectories import Trajectories, record
from sb3_signrl.checks import check_choice
from sb3_signrl.rollout.vector import as_vec_env
from signrl_envs import ContinuousCartPoleEnv, DisturbanceWrapper, PlantEnv

_CART_POLE = "ContinuousCartPole-v0"
SCENARIOS = {"short": 200, "long": 2000, "disturbed": 2000}
TABLE_II_WEIGHTS = (0.01009, 0.0404)
"""The paper's Table II prints ξ with its x and θ terms scaled by these. They are fitted to the authors' data."""


def has_scenarios(env: object) -> bool:
    """Whether this id, with or without its module, is of the env for which the scenarios are defined."""
    return str(env).rpartition(":")[2] == _CART_POLE


def scenario_env(name: str, **kwargs: Any) -> gym.Env:
    """`ContinuousCartPole-v0` for 200 steps, for 2,000, or for 2,000 with the paper's disturbances."""
    check_choice("name", name, SCENARIOS)
    env = gym.make(_CART_POLE, max_episode_steps=SCENARIOS[name], **kwargs)
    return DisturbanceWrapper(env) if name == "disturbed" else env


def evaluate_scenarios(
    model: Any, n_episodes: int = 50, seed: int = 0, vec_normalize: VecNormalize | None = None, **env_kwargs: Any
) -> dict[str, dict[str, Any]]:
    """`evaluate` on each of the three scenarios."""
    return {
        name: evaluate(model, scenario_env(name, **env_kwargs), n_episodes, seed, vec_normalize) for name in SCENARIOS
    }


def passes_scenarios(
    model: Any, n_episodes: int = 50, seed: int = 0, vec_normalize: VecNormalize | None = None
) -> bool:
    """Whether the model finishes every episode of all three scenarios."""
    # A lone episode first, since most controllers that fail do so at once.
    return all(
        record(model, scenario_env(name), n, seed, vec_normalize).survived.all()
        for n in (1, n_episodes)
        for name in reversed(SCENARIOS)
    )


def evaluate(
    model: Any, env: gym.Env, n_episodes: int = 50, seed: int = 0, vec_normalize: VecNormalize | None = None
) -> dict[str, Any]:
    """Play fresh episodes of any controller that `record` takes, and `summarize` them."""
    env = as_vec_env(env)
    return summarize(record(model, env, n_episodes, seed, vec_normalize), env)


def summarize(trajectories: Trajectories, env: gym.Env) -> dict[str, Any]:
    """
    Return, length and completion; effort for continuous actions; and under "signals" the response of each signal
    that has a target: the cart-pole's x and θ, or a plant's tracking errors. Those go by the plant's `output_names`,
    each with its "unit" if it has one. Times are in seconds, or else in the "time_unit".
    """
    report: dict[str, Any] = {
        "episodes": len(trajectories.returns),
        "mean_return": float(trajectories.returns.mean()),
        "std_return": float(trajectories.returns.std()),
        "mean_length": float(trajectories.lengths.mean()),
        "completion_rate": float(trajectories.survived.mean()),
    }
    base = env.unwrapped
    if isinstance(space := env.action_space, gym.spaces.Box):
        # The cart-pole balances with no force, even in an episode that is too short to show it.
        about_zero = isinstance(base, ContinuousCartPoleEnv)
        report |= metrics.effort(trajectories, space.low.ravel(), space.high.ravel(), about_zero)
    if isinstance(base, PlantEnv) and (signals := _signals(trajectories, base)):
        report["log10_xi"] = math.log10(metrics.xi([error for error, _ in signals.values()]) or 1e-300)
        report["signals"] = {
            name: {"amse": float(metrics.mean_squares(error).mean()), **response}
            for name, (error, response) in signals.items()
        }
        for response, output in zip(report["signals"].values(), base.plant.signals("output"), strict=False):
            if output.unit:
                response["unit"] = output.unit
        if base.plant.time_unit != "s":
            report["time_unit"] = base.plant.time_unit
    return report


def _signals(trajectories: Trajectories, env: PlantEnv) -> dict[str, tuple[np.ndarray, dict[str, float]]]:
    """Each signal's true error, and the measures of its response."""
    dt = env.plant.sample_time
    if isinstance(env, ContinuousCartPoleEnv):
        errors = {"x": trajectories.states[..., 0], "theta": trajectories.states[..., 2]}
        return {name: (error, metrics.step_response(error, dt)) for name, error in errors.items()}
    signals = {}
    names = [output.name for output in env.plant.signals("output")]
    if not env.plant.output_names or len(set(names)) < len(names):
        names = [f"error{i}" for i in range(len(names))]
    for i, name in enumerate(names):
        outputs = trajectories.outputs[..., i]
        references = trajectories.references[..., i]
        response = metrics.set_point_response(outputs, references, trajectories.disturbances, dt)
        signals[name] = (references - outputs, response)
    return signals
