"""All that an exported controller consists of."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_signrl import rollout
from sb3_signrl.controllers import encoding
from sb3_signrl.controllers.activations import ACTIVATIONS
from sb3_signrl.controllers.base import Controller, NotLowerable, Parameters
from sb3_signrl.controllers.heads import SQUASH
from sb3_signrl.loop.folding import fold
from sb3_signrl.loop.parts import Repeat, Stack, Unknown
from sb3_signrl.loop.record import Loop, n_repeats, refusal
from sb3_signrl.trained.loops import loop_of, parts_to_apply
from sb3_signrl.trained.lowering import lower

_REMEDY = "Make it part of the plant, or do its work in your firmware."


@dataclass(frozen=True)
class Description:
    controller: Controller
    parameters: Parameters
    env_name: str
    input_names: list[str]
    action_names: list[str]  # Empty if the actions have none.
    dt: float | None
    integral_limits: list[float]  # The last inputs are these integrals, and the ones before them their errors.
    directions: np.ndarray  # For each integral, the sign of each action's effect on its output.

    @classmethod
    def of(cls, model: Any, env: gym.Env | None, vec_normalize: VecNormalize | None) -> Description:
        try:
            policy = lower(model)
            if policy.controller.head.kind == SQUASH and np.dtype(model.action_space.dtype).kind != "f":
                raise NotLowerable("a Box of integer actions")
        except NotLowerable as what:
            raise ValueError(
                f"Export does not cover {what}. It covers SIGNRL's policies and A2C's MlpPolicy, with one of these "
                f"activations at its default settings: {', '.join(ACTIVATIONS)}."
            ) from None
        if not all(np.isfinite(array).all() for array in policy.parameters):
            raise ValueError("The model's weights hold NaN or infinity. Export a checkpoint from before it diverged.")
        loop = _loop(model, env, vec_normalize)
        for part in loop.parts:
            if isinstance(part, Unknown | Stack):
                raise refusal(part, _REMEDY)
            if isinstance(part, Repeat) and loop.integral_limits:
                raise ValueError(
                    f"The model was trained under {part.name}, so its integrals run {part.count} times as fast as its "
                    "policy, and one exported step cannot do both. Train with a longer `dt` in place of the wrapper."
                )
        try:
            controller, parameters = fold(policy, [part for part in loop.parts if not isinstance(part, Repeat)])
        except NotLowerable as what:
            raise ValueError(f"Export does not cover {what}. Train without that wrapper.") from None
        if len(loop.inputs) != controller.n_inputs:  # No plant, or a part that reshapes its observation is left out.
            if loop.inputs and env is not None and not loop_of(model, vec_normalize).inputs:
                raise ValueError(
                    f"`env` has {len(loop.inputs)} observations and the model {controller.n_inputs}. "
                    "Give the env it trained on."
                )
            loop = dataclasses.replace(
                loop, inputs=list(_input_names(controller.observation_space)), integral_limits=[]
            )
        return cls(
            controller,
            parameters,
            loop.env or "an unnamed env",
            loop.inputs,
            loop.actions if len(loop.actions) == controller.n_actions else [],
            loop.dt and loop.dt * n_repeats(loop.parts),
            loop.integral_limits,
            np.array(loop.directions or np.zeros((len(loop.integral_limits), controller.n_actions))),
        )

    @property
    def n_measured(self) -> int:
        """The inputs that come before the integrals: the measurements, then the errors."""
        return self.controller.n_inputs - len(self.integral_limits)

    @property
    def n_integrals(self) -> int:
        """Those that the exported code keeps. A tuned law with memory integrates for itself."""
        has_own = self.controller.is_tuned and self.controller.n_memory
        return 0 if has_own else len(self.integral_limits)

    def split_mean(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean as two float32 terms. Subtracting them in turn keeps the digits of an input far from zero."""
        coarse = self.parameters.mean[0].astype(np.float32)
        return coarse, (self.parameters.mean[0] - coarse).astype(np.float32)


def _loop(model: Any, env: gym.Env | None, vec_normalize: VecNormalize | None) -> Loop:
    """The model's own record. `env` supplies what that does not say, and may not contradict it."""
    loop = dataclasses.replace(
        loop_of(model, vec_normalize), parts=tuple(parts_to_apply(model, (), vec_normalize, _REMEDY))
    )
    if env is None:
        return loop
    given = rollout.describe(DummyVecEnv([lambda: env]), trial=not loop.complete)
    if not loop.complete:
        return dataclasses.replace(given, parts=given.parts + loop.parts)
    for name in ("dt", "integral_limits") if loop.inputs else ():
        if getattr(loop, name) != getattr(given, name):
            raise ValueError(
                f"`env` has {name}={getattr(given, name)}, but the model was trained with {getattr(loop, name)}. "
                "Leave `env` out to export the loop that was trained, or train again."
            )
    return loop if loop.inputs else dataclasses.replace(given, parts=loop.parts, dt=loop.dt or given.dt)


def _input_names(space: gym.Space) -> Iterator[str]:
    for key, part, place in encoding.parts(space):
        one_hot = " (one-hot)" if isinstance(part, gym.spaces.Discrete | gym.spaces.MultiDiscrete) else ""
        yield from (f"{'observation' if key is None else key}[{i}]{one_hot}" for i in range(place.stop - place.start))
