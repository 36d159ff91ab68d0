"""The one walk over an env's wrappers, be they Gymnasium's or SB3's, and what each is known to do."""

import enum
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorRewardWrapper, VectorWrapper
from gymnasium.wrappers import vector
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_signrl.loop import parts
from sb3_signrl.loop.statistics import moments_of
from signrl_envs import DisturbanceWrapper


class Role(enum.Enum):
    COUNTER = enum.auto()  # It only counts or checks the steps.
    TIME_LIMIT = enum.auto()
    DISTURBANCE = enum.auto()
    NEUTRAL = enum.auto()  # It may change rewards, infos or pictures, and nothing else.
    PART = enum.auto()  # It changes observations, actions or time, or it may.


class Layer(NamedTuple):
    wrapper: Any
    role: Role

    @property
    def name(self) -> str:
        return type(self.wrapper).__name__

    @property
    def time_limit(self) -> int:
        return self.wrapper._max_episode_steps  # An env without a spec shows it nowhere else.

    def part(self) -> parts.Part:
        """What a `PART` does, read from the live wrapper."""
        known = None if is_patched(self.wrapper) else _known_part(self.wrapper, self.name)
        return known or parts.Unknown(self.name)


# By name, because importing RL Zoo replaces Gymnasium's TimeLimit with its own.
_TIME_LIMITS = {"gymnasium.wrappers.common.TimeLimit", "rl_zoo3.gym_patches.PatchedTimeLimit"}
_COUNTERS = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, Monitor)
_NEUTRAL = (
    wrappers.RecordEpisodeStatistics,
    wrappers.NormalizeReward,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.HumanRendering,
    vec_env.VecMonitor,
    vec_env.VecCheckNan,
    vec_env.VecVideoRecorder,
    vector.RecordEpisodeStatistics,
    vector.NormalizeReward,
    vector.DictInfoToList,
    vector.RecordVideo,
    vector.HumanRendering,
)
_PASSING_STEPS = (gym.Wrapper.step, gym.RewardWrapper.step, VectorWrapper.step, VectorRewardWrapper.step)
_STEPPING = ("step", "reset", "step_async", "step_wait")


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_patched(env: Any) -> bool:
    """Whether a user has replaced one of the methods of this very object."""
    return any(name in vars(env) and not getattr(vars(env)[name], "is_tap", False) for name in _STEPPING)


def inner(wrapper: Any) -> Any:
    return wrapper.env if isinstance(wrapper, gym.Wrapper | VectorWrapper) else wrapper.venv


def walk(env: Any) -> Iterator[Layer]:
    """From the outermost wrapper inwards. For a VecEnv, these are its VecEnvWrappers, then a VectorEnv's wrappers."""
    while isinstance(env, gym.Wrapper | vec_env.VecEnvWrapper | VectorWrapper):
        yield Layer(env, _role(env))
        env = inner(env)
    if isinstance(env, vec_env.VecEnv) and "vector_env" in vars(env):
        yield from walk(vars(env)["vector_env"])


def normalizers(env: Any) -> list[Any]:
    """The wrappers in this process that keep statistics, from the inside outwards."""
    kinds = (wrappers.NormalizeObservation, vector.NormalizeObservation, vec_env.VecNormalize)
    found = [layer.wrapper for layer in walk(env) if type(layer.wrapper) in kinds][::-1]
    holder = getattr(env.unwrapped, "inside", env.unwrapped) if isinstance(env, vec_env.VecEnv) else None
    return normalizers(holder.envs[0]) + found if isinstance(holder, vec_env.DummyVecEnv) else found


def _role(wrapper: Any) -> Role:
    kind = type(wrapper)
    if is_patched(wrapper):
        return Role.PART
    if kind in _COUNTERS:
        return Role.COUNTER
    if full_name(kind) in _TIME_LIMITS:
        return Role.TIME_LIMIT
    if kind is DisturbanceWrapper:
        return Role.DISTURBANCE
    only_rewards = kind is vec_env.VecNormalize and not wrapper.norm_obs
    is_skipped = kind is vec_env.VecTransposeImage and wrapper.skip
    passes_on = kind.step in _PASSING_STEPS and kind.reset in (gym.Wrapper.reset, VectorWrapper.reset)
    return Role.NEUTRAL if kind in _NEUTRAL or only_rewards or is_skipped or passes_on else Role.PART


def _known_part(wrapper: Any, name: str) -> parts.Part | None:
    inside = inner(wrapper)
    is_array = isinstance(getattr(inside, "observation_space", None), gym.spaces.Box)
    match type(wrapper):
        case vector.RescaleAction | vector.RescaleObservation | vector.FlattenObservation | vector.ReshapeObservation:
            return _known_part(wrapper.wrapper, name)  # They apply the wrapper of a single env to each slot.
        case wrappers.RescaleAction:
            return parts.ScaleAction(name, _bounds(wrapper.action_space), _bounds(inside.action_space))
        case wrappers.RescaleObservation:
            offset = wrapper.observation(np.zeros(inside.observation_space.shape))
            scale = wrapper.observation(np.ones(inside.observation_space.shape)) - offset
            return parts.ScaleObservation(name, scale.tolist(), offset.tolist()) if scale.all() else None
        case wrappers.NormalizeObservation | vector.NormalizeObservation:
            return parts.Normalize(name, moments_of(wrapper), wrapper.epsilon)
        case vec_env.VecNormalize:
            return normalizing(wrapper)
        case wrappers.RepeatAction:
            return parts.Repeat(name, int(wrapper.num_repeats))
        case wrappers.FlattenObservation | wrappers.ReshapeObservation if is_array:
            return parts.Reshape(name, list(wrapper.observation_space.shape))
        case wrappers.FlattenObservation:
            return parts.Flatten(name)
        case vec_env.VecTransposeImage:
            return parts.Transpose(name, [parts.WHOLE] if is_array else list(wrapper.image_space_keys))
        case wrappers.FrameStackObservation if is_array and wrapper.padding_type in ("reset", "zero"):
            return parts.Frames(name, int(wrapper.stack_size), 0, wrapper.padding_type)
        case vec_env.VecFrameStack if is_array:
            return parts.Stack(name, wrapper.stacked_obs.n_stack, wrapper.stacked_obs.repeat_axis)
    return None


def normalizing(normalizer: vec_env.VecNormalize) -> parts.Normalize:
    clip = float(normalizer.clip_obs) if math.isfinite(normalizer.clip_obs) else None
    return parts.Normalize("VecNormalize", moments_of(normalizer), float(normalizer.epsilon), clip)


def _bounds(space: Any) -> list[Any]:
    return [space.low.tolist(), space.high.tolist()]
