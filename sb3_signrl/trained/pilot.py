"""A model as a function from an env's observation to that env's action."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_signrl import rollout
from sb3_signrl.loop import parts, statistics
from sb3_signrl.loop.describing import parts_of
from sb3_signrl.loop.layers import normalizers
from sb3_signrl.loop.record import n_repeats
from sb3_signrl.trained.loops import loop_of, parts_to_apply


class Transition(NamedTuple):
    action: np.ndarray
    observation: Any
    reward: Any
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class Pilot:
    """
    A model's deterministic policy behind the parts of its loop that an env lacks. Call `reset` for each episode.

    :param space: The env's observation space.
    """

    def __init__(self, model: Any, loop: Sequence[parts.Part], space: gym.Space | None = None) -> None:
        self.model = model
        self.parts = loop
        self._space = space
        self._repeats = n_repeats(loop)
        self.reset()

    def reset(self) -> None:
        self.state: Any = None  # A recurrent policy's.
        self._memories: list[dict[str, Any]] = [{"space": self._space} for _ in self.parts]
        self._steps = 0

    def __call__(self, observation: Any) -> Any:
        if self._steps % self._repeats == 0:
            for part, memory in zip(self.parts, self._memories, strict=True):
                observation = part.observe(observation, memory)
            action, self.state = self.model.predict(observation, self.state, deterministic=True)
            for part in reversed(self.parts):
                action = part.act(action)
            self._action = action
        self._steps += 1
        return np.array(self._action)[()]  # A copy, which the env may edit.

    def play(self, env: gym.Env, observation: Any) -> Iterator[Transition]:
        """An episode, step by step, from the observation that `env.reset` returned."""
        self.reset()
        while True:
            action = self(observation)
            step = Transition(action.copy(), *env.step(action))
            yield step
            if step.terminated or step.truncated:
                return
            observation = step.observation


def predictor(model: Any, env: Any = None, vec_normalize: VecNormalize | None = None) -> Pilot:
    """The model's action for an observation of this env or VecEnv, or by default of the env with no wrappers."""
    present = rollout.describe(env).parts if isinstance(env, VecEnv) else parts_of(env)
    remedy = "Give an env, or a VecEnv, that is wrapped in it."
    absent = parts_to_apply(model, present, vec_normalize, remedy)
    if env is None:
        return Pilot(model, absent)
    reshapes = any(isinstance(part, parts.Reshape | parts.Flatten | parts.Stack) for part in absent)
    for name in ("action_space",) if reshapes else ("observation_space", "action_space"):
        ours, theirs = getattr(model, name), getattr(env, name)
        if _outline(ours) != _outline(theirs):
            raise ValueError(
                f"`env` has the {name} {theirs}, but the model has {ours}. Give the env that it was trained on."
            )
    return Pilot(model, absent, env.observation_space)


@contextlib.contextmanager
def statistics_held(model: Any, env: Any, vec_normalize: VecNormalize | None = None) -> Iterator[None]:
    """The env's own normalising wrappers use the model's statistics for a while, and learn nothing."""
    wrappers = normalizers(env)
    trained = iter(loop_of(model, vec_normalize).statistics if wrappers else ())
    with contextlib.ExitStack() as stack:
        for wrapper in wrappers:
            part = next(trained, None) if getattr(wrapper, "norm_obs", True) else None
            stack.enter_context(statistics.held(wrapper, part.moments if part else None))
        yield


def _outline(space: Any) -> Any:
    """What must agree between two spaces. Any policy takes an image in either layout."""
    if isinstance(space, gym.spaces.Dict):
        return {key: _outline(part) for key, part in space.items()}
    is_image = is_image_space(space, normalized_image=True)
    return type(space), sorted(space.shape) if is_image else space.shape
