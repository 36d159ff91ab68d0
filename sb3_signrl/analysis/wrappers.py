"""What an env's wrappers put between a model and its plant."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_signrl import rollout
from sb3_signrl.controllers.base import NotLowerable
from sb3_signrl.controllers.doubles import act_in_doubles, is_exact
from sb3_signrl.controllers.encoding import encode
from sb3_signrl.controllers.policy import ControllerPolicy
from sb3_signrl.loop import parts
from sb3_signrl.loop.layers import Role, normalizers, walk
from sb3_signrl.loop.statistics import set_moments
from sb3_signrl.trained.loops import loop_of
from sb3_signrl.trained.lowering import lower
from sb3_signrl.trained.models import FunctionModel, as_model
from sb3_signrl.trained.pilot import Pilot, predictor
from signrl_envs import Plant, PlantEnv

type Law = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

_ROUNDING = 4 * np.finfo(float).eps


class Control(NamedTuple):
    act: Law  # From the observation and the memory to the action and the next memory.
    n_memory: int  # The memory is zeros at the start.
    is_float64: bool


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
    model = as_model(model, env)
    for wrapper, trained in zip(normalizers(env), loop_of(model, vec_normalize).statistics, strict=False):
        set_moments(wrapper, trained.moments)
    pilot = predictor(model, env, vec_normalize)
    for part in pilot.parts:
        if isinstance(part, parts.Stack | parts.Repeat):
            raise _cannot_follow(part.name)
    before: list[Callable[[Any], Any]] = []
    after: list[Callable[[Any], Any]] = []
    may_round = False
    for layer in walk(env):
        wrapper = layer.wrapper
        if layer.role is not Role.PART:
            continue
        inside = wrapper.env.observation_space
        part = layer.part()
        may_round |= not isinstance(part, parts.Affine | parts.Reshape | parts.ScaleAction)
        if isinstance(part, parts.Affine | parts.Reshape):
            before.insert(0, functools.partial(_unrounded, part, inside))
        elif _steps_as(wrapper, gym.ObservationWrapper) and _is_static(wrapper.observation, inside):
            before.insert(0, wrapper.observation)
        elif _steps_as(wrapper, gym.ActionWrapper) and _is_static(wrapper.action, wrapper.action_space):
            after.append(wrapper.action)
        elif layer.name in [part.name for part in rollout.describe(DummyVecEnv([lambda: env]), trial=True).parts]:
            raise _cannot_follow(layer.name)

    inner = _function_control(model) if isinstance(model, FunctionModel) else _policy_control(pilot, env)

    def act(signal: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for stage in before:
            signal = stage(signal)
        signal, memory = inner.act(signal, memory)
        for stage in after:
            signal = stage(signal)
        return np.asarray(signal, dtype=float).ravel(), memory

    return Control(act, inner.n_memory, inner.is_float64 and not may_round)


def _policy_control(pilot: Pilot, env: gym.Env) -> Control:
    policy = pilot.model.policy
    try:
        lowered = policy.lower() if isinstance(policy, ControllerPolicy) else lower(pilot.model)
    except NotLowerable:
        return _predicting_control(pilot)
    controller, parameters = lowered

    def act(observation: Any, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Not by `predict` or the pilot, which round to float32."""
        for part in pilot.parts:
            observation = _unrounded(part, env.observation_space, observation)
        inputs = encode(controller.observation_space, observation)
        ((action,),), ((following,),) = act_in_doubles(controller, parameters, inputs[None], memory[None, None])
        # What is lost in the rounding of the other entries, such as a PID's carry, is no state.
        if controller.is_tuned:
            following[np.abs(following) < _ROUNDING * np.abs([memory, following]).max(initial=0.0)] = 0.0
        action = action.reshape(policy.action_space.shape)
        for part in reversed(pilot.parts):
            action = part.act(action)
        return action, following

    return Control(act, controller.n_memory, is_exact(controller))


def _unrounded(part: parts.Part, space: gym.Space, observation: Any) -> Any:
    return part.scaled(observation) if isinstance(part, parts.Affine) else part.observe(observation, {"space": space})


def _predicting_control(pilot: Pilot) -> Control:
    def act(observation: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        action = pilot(observation)
        if pilot.state is not None:
            raise _cannot_follow(type(pilot.model.policy).__name__)
        return action, memory

    return Control(act, 0, is_float64=False)


def _function_control(model: FunctionModel) -> Control:
    """A memory that the check cannot set would give wrong poles, so every answer is asked for twice."""
    space: Any = model.observation_space
    first, function = model.predict(np.clip(np.full(space.shape, 0.1), space.low, space.high))
    hidden_state = ValueError(
        f"`model` is {model.name}, whose action does not follow from the observation alone, so its poles would be "
        "wrong. Write it as a ControlLaw with `n_memory`, or use `survival_envelope`."
    )

    def answer(observation: np.ndarray) -> np.ndarray:
        return model.predict(observation.copy(), function)[0]

    def act(observation: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        action = answer(observation)
        if not np.array_equal(action, answer(observation), equal_nan=True):
            raise hidden_state
        return action, memory

    if not _is_static(answer, space):
        raise hidden_state
    return Control(act, 0, is_float64=first.dtype == float)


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
