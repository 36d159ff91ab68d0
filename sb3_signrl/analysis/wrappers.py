"""What an env's wrappers put between a model and its plant."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis.trajectories import predictor
from sb3_signrl.rollout.scene import TIME_LIMITS, TRANSPARENT, full_name
from signrl_envs import DisturbanceWrapper, Plant, PlantEnv

type Control = Callable[[np.ndarray], np.ndarray]

_OUTSIDE_THE_LOOP = (
    *TRANSPARENT,
    DisturbanceWrapper,
    gym.RewardWrapper,
    gym.Wrapper,
    gym.wrappers.NormalizeReward,
    gym.wrappers.RecordEpisodeStatistics,
)


def plant_of(source: Plant | gym.Env) -> Plant:
    if isinstance(source, Plant):
        return source
    if not isinstance(getattr(source, "unwrapped", None), PlantEnv):
        raise ValueError(f"`plant` is {source!r}. Give a Plant, or an env made from one.")
    return source.unwrapped.plant  # type: ignore[attr-defined]


def wrappers_of(env: Plant | gym.Env) -> Iterator[Any]:
    """Outermost first."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def frozen_copy(env: gym.Env) -> gym.Env:
    """A copy that writes no log and whose statistics stay as they are."""
    logs = {id(wrapper.results_writer): None for wrapper in wrappers_of(env) if isinstance(wrapper, Monitor)}
    env = copy.deepcopy(env, logs)
    for wrapper in wrappers_of(env):
        if isinstance(wrapper, gym.wrappers.NormalizeObservation):
            wrapper.update_running_mean = False
    return env


def control_of(model: Any, env: Plant | gym.Env, vec_normalize: VecNormalize | None = None) -> Control:
    """The plant's action as a function of the plant's observation, through all of the env's wrappers."""
    stages = [predictor(model, vec_normalize)]
    for wrapper in wrappers_of(env if isinstance(env, Plant) else frozen_copy(env)):
        if _steps_as(wrapper, gym.ObservationWrapper) and _is_static(
            wrapper.observation, wrapper.env.observation_space
        ):
            stages.insert(0, wrapper.observation)
        elif _steps_as(wrapper, gym.ActionWrapper) and _is_static(wrapper.action, wrapper.action_space):
            stages.append(wrapper.action)
        elif not (full_name(type(wrapper)) in TIME_LIMITS or any(_steps_as(wrapper, c) for c in _OUTSIDE_THE_LOOP)):
            raise ValueError(
                f"`plant` is wrapped in {type(wrapper).__name__}, which the check cannot follow: it is not a fixed "
                "function of the observation or of the action. Make it part of the plant, or use `survival_envelope`."
            )

    def control(signal: np.ndarray) -> np.ndarray:
        for stage in stages:
            signal = stage(signal)
        return np.asarray(signal, dtype=float).ravel()

    return control


def _steps_as(wrapper: gym.Wrapper, cls: type) -> bool:
    methods = ("step", "reset")
    return all(getattr(getattr(wrapper, name), "__func__", None) is getattr(cls, name) for name in methods)


def _is_static(function: Callable[[Any], Any], space: gym.Space) -> bool:
    """Whether it has neither memory nor noise: the order of its inputs does not matter."""
    space.seed(0)
    inputs = [space.sample() for _ in range(8)]
    if isinstance(space, gym.spaces.Box):
        # An unbounded sample is so large that rounding would hide noise.
        inputs = [np.clip(np.random.default_rng(i).normal(size=space.shape), space.low, space.high) for i in range(8)]
    with np.errstate(all="ignore"):
        forwards = [repr(function(copy.deepcopy(value))) for value in inputs]
        backwards = [repr(function(copy.deepcopy(value))) for value in reversed(inputs)]
    return forwards == backwards[::-1]
