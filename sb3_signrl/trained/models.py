"""Whatever a user gives as a controller, in the shape of an SB3 model."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_signrl import rollout
from sb3_signrl.loop.describing import describe_env
from sb3_signrl.loop.record import Loop
from sb3_signrl.structured import PID, ControlLaw
from signrl_envs import PlantEnv


def as_model(controller: Any, env: gym.Env | VecEnv) -> Any:
    """
    :param controller: An SB3 model, which is returned as it is; a `PID` or `ControlLaw` whose parameters are all
        numbers; a function of the observation; or a class of such functions, which is made anew for each episode.
    """
    if isinstance(controller, PID | ControlLaw):
        return FixedModel(controller, env)
    if hasattr(controller, "predict") and not isinstance(controller, type):
        return controller
    if not callable(controller) or hasattr(controller, "predict") or controller in (PID, ControlLaw):
        raise ValueError(
            f"`model` is {controller!r}. Give an SB3 model, a PID(...) or ControlLaw(...) whose parameters are all "
            "numbers, or a function of the observation."
        )
    return FunctionModel(controller, env)


class _Untrained:
    """A model that was made for an env as it is, and so has no loop of its own."""

    env = None
    loop = Loop()
    policy: Any = None

    def __init__(self, env: gym.Env | VecEnv) -> None:
        self.observation_space = env.observation_space
        self.action_space = env.action_space


class FixedModel(_Untrained):
    """A `PID` or `ControlLaw` that leaves nothing to tune."""

    def __init__(self, structure: PID | ControlLaw, env: gym.Env | VecEnv) -> None:
        super().__init__(env)
        if isinstance(env, VecEnv):
            with rollout.open_access(env) as access:
                plant = access.plant()
                loop = access.describe()
        else:
            plant = env.unwrapped.plant if isinstance(env.unwrapped, PlantEnv) else None
            loop = describe_env(env)
        cls, settings = structure.policy(plant, loop, env.action_space)
        self.policy = cls(env.observation_space, env.action_space, **settings)
        controller, parameters = self.policy.lower()
        weights = parameters.weights[0]
        weights[:] = [bounds[0] if bounds and bounds[0] == bounds[1] else np.nan for bounds in controller.bounds]
        for name, value in controller.tuned(weights).items():
            if np.isnan(value).any():
                given = getattr(structure, name) if isinstance(structure, PID) else structure.params[name]
                raise ValueError(
                    f"`{name}` is {given!r}, which leaves it free. Give the {type(structure).__name__} a number for "
                    "it, or tune it with SIGNRL and pass that model."
                )

    def predict(self, observation: Any, state: Any = None, deterministic: bool = True) -> tuple[np.ndarray, Any]:
        return self.policy.predict(observation, state)


class FunctionModel(_Untrained):
    """A function of the observation, or a class of them. The `state` of `predict` is the episode's function."""

    def __init__(self, source: Callable[..., Any], env: gym.Env | VecEnv) -> None:
        super().__init__(env)
        self.source = source
        self.name = getattr(source, "__name__", type(source).__name__)

    def predict(self, observation: Any, state: Any = None, deterministic: bool = True) -> tuple[np.ndarray, Any]:
        if state is None:
            state = self.source() if isinstance(self.source, type) else self.source
        answer = state(observation)
        action = np.asarray(answer)
        space: Any = self.action_space
        if action.dtype.kind not in "biuf" or action.size != np.prod(space.shape):
            raise ValueError(f"`model`, {self.name}, returned {answer!r}. Return an action of {space}.")
        action = action.reshape(space.shape)
        if not isinstance(space, gym.spaces.Box):
            return action, state
        precision = np.float32 if action.dtype == np.float32 else float
        return np.clip(action.astype(precision), space.low, space.high), state
