"""Recognises envs that the kernel simulates exactly. Anything unknown rules the kernel out."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from signrl_envs import DisturbanceWrapper, Plant, PlantEnv
from signrl_envs.compiler import fingerprint
from signrl_envs.schedule import tabulate

# By name, because importing RL Zoo replaces Gymnasium's TimeLimit with its own.
TIME_LIMITS = {"gymnasium.wrappers.common.TimeLimit", "rl_zoo3.gym_patches.PatchedTimeLimit"}
TRANSPARENT = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker, Monitor)


class Unsuitable(Exception):
    """A back end cannot serve this env. The message says why."""


class Scene(NamedTuple):
    """All that decides an episode of a wrapped plant env, apart from its seed and its actions."""

    plant: Plant
    events: np.ndarray
    time_limit: int | None
    settings: bytes  # Of its simulation.
    key: tuple  # Equal for envs that behave alike.


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def describe(env: gym.Env) -> Scene:
    """Read the live objects, never the spec, which misses later edits."""
    base = env.unwrapped
    if not isinstance(base, PlantEnv):
        raise Unsuitable(f"{type(base).__name__} is not a plant")
    own_classes = [cls for cls in type(base).__mro__ if cls not in PlantEnv.__mro__]
    behaviour = {"step", "reset", "state", "plant", "__getattr__", "__getattribute__"}
    if any(behaviour & vars(owner).keys() for owner in (base, *own_classes)):
        raise Unsuitable(f"{type(base).__name__} overrides the plant's own behaviour")
    if base.render_mode == "human":
        raise Unsuitable('its render_mode is "human"')

    events, time_limits = tabulate((), 0), []
    while isinstance(env, gym.Wrapper):
        name = type(env).__name__
        if {"step", "reset"} & vars(env).keys():
            raise Unsuitable(f"a method of its {name} has been replaced")
        if type(env) is DisturbanceWrapper:
            events = np.vstack([env.events, events])
        elif full_name(type(env)) in TIME_LIMITS:
            time_limits.append(env._max_episode_steps)  # type: ignore[attr-defined]
        elif type(env) not in TRANSPARENT:
            raise Unsuitable(f"it is wrapped in {name}")
        elif isinstance(env, Monitor) and (env.results_writer or env.info_keywords or env.reset_keywords):
            raise Unsuitable("its Monitor records each episode")
        env = env.env
    time_limit = min(time_limits, default=None)
    code = fingerprint(base.plant)
    base.simulation.configure(base.plant)  # Its functions may have been edited.
    settings = base.simulation.settings()
    return Scene(base.plant, events, time_limit, settings, (code, settings, events.tobytes(), time_limit))
