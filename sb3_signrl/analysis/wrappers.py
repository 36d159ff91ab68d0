"""What an env's wrappers put between a model and its plant."""

import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_signrl import rollout
from sb3_signrl.loop import parts
from sb3_signrl.loop.layers import Role, normalizers, walk
from sb3_signrl.loop.statistics import set_moments
from sb3_signrl.trained.loops import loop_of
from sb3_signrl.trained.pilot import predictor
from signrl_envs import Plant, PlantEnv

type Control = Callable[[np.ndarray], np.ndarray]


def plant_of(source: Plant | gym.Env) -> Plant:
    if isinstance(source, Plant):
        return source
    if not isinstance(getattr(source, "unwrapped", None), PlantEnv):
        raise ValueError(f"`plant` is {source!r}. Give a Plant, or an env made from one.")
    return source.unwrapped.plant  # type: ignore[attr-defined]


def frozen_copy(env: gym.Env) -> gym.Env:
    """A copy that writes no log and whose statistics stay as they are."""
    logs = {id(layer.wrapper.results_writer): None for layer in walk(env) if isinstance(layer.wrapper, Monitor)}
    env = copy.deepcopy(env, logs)
    for wrapper in normalizers(env):
        wrapper.update_running_mean = False
    return env


def control_of(model: Any, source: Plant | gym.Env, vec_normalize: VecNormalize | None = None) -> Control:
    """The plant's action as a function of the plant's observation, through the env's wrappers and the model's loop."""
    env = source.make() if isinstance(source, Plant) else frozen_copy(source)
    for wrapper, trained in zip(normalizers(env), loop_of(model, vec_normalize).statistics, strict=False):
        set_moments(wrapper, trained.moments)
    pilot = predictor(model, env, vec_normalize)
    for part in pilot.parts:
        if isinstance(part, parts.Stack | parts.Repeat):
            raise _cannot_follow(part.name)
    stages: list[Callable[[Any], Any]] = [pilot]
    for layer in walk(env):
        wrapper = layer.wrapper
        if layer.role is not Role.PART:
            continue
        inside = wrapper.env.observation_space
        if _steps_as(wrapper, gym.ObservationWrapper) and _is_static(wrapper.observation, inside):
            stages.insert(0, wrapper.observation)
        elif _steps_as(wrapper, gym.ActionWrapper) and _is_static(wrapper.action, wrapper.action_space):
            stages.append(wrapper.action)
        elif layer.name in [part.name for part in rollout.describe(DummyVecEnv([lambda: env]), trial=True).parts]:
            raise _cannot_follow(layer.name)

    def control(signal: np.ndarray) -> np.ndarray:
        for stage in stages:
            signal = stage(signal)
        if pilot.state is not None:
            raise _cannot_follow(type(model.policy).__name__)
        return np.asarray(signal, dtype=float).ravel()

    return control


def _cannot_follow(name: str) -> ValueError:
    return ValueError(
        f"The loop holds {name}, which the check cannot follow: it is not a fixed function of the observation or of "
        "the action. Make it part of the plant, or use `survival_envelope`."
    )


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
