"""All that an exported controller consists of."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl import encoding, rollout
from sb3_signrl.forward import SQUASH
from sb3_signrl.lowering import NotLowerable, lower
from sb3_signrl.network import Controllers, Network
from sb3_signrl.rollout.env_info import env_info


@dataclass(frozen=True)
class Description:
    network: Network
    controller: Controllers
    env_name: str
    input_names: list[str]
    dt: float | None
    integral_limits: list[float]  # The last inputs are these integrals, and the ones before them their errors.
    directions: np.ndarray  # For each integral, the sign of each action's effect on its output.

    @classmethod
    def of(cls, model: Any, env: gym.Env | None, vec_normalize: VecNormalize | None) -> Description:
        try:
            network, controller = lower(model, vec_normalize)
            if network.architecture.head == SQUASH and np.dtype(network.action_space.dtype).kind != "f":
                raise NotLowerable("a Box of integer actions")
        except NotLowerable as part:
            raise ValueError(
                f"Export does not cover {part}. It covers SIGNRL's policies and A2C's MlpPolicy, with Tanh or ReLU."
            ) from None
        if not all(np.isfinite(array).all() for array in controller):
            raise ValueError("The model's weights hold NaN or infinity. Export a checkpoint from before it diverged.")
        if env is not None:
            info = env_info(env)
        else:
            info = getattr(model, "env_info", None) or (rollout.identify(model.env) if model.env else {})
        names = info.get("inputs") or list(_input_names(network.observation_space))
        if len(names) != network.n_inputs:
            raise ValueError(
                f"`env` has {len(names)} observations and the model {network.n_inputs}. Give the env it trained on."
            )
        return cls(
            network,
            controller,
            info.get("id", "an unnamed env"),
            names,
            info.get("dt"),
            limits := info.get("integral_limits", []),
            np.array(info.get("directions") or np.zeros((len(limits), len(network.architecture.low)))),
        )

    def layers(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each layer's [output][input] matrix and biases."""
        weights, sizes = self.controller.weights[0], self.network.architecture.sizes
        for n_in, n_out in itertools.pairwise(sizes):
            matrix, biases, weights = np.split(weights, [n_in * n_out, (n_in + 1) * n_out])
            yield matrix.reshape(n_out, n_in), biases

    def split_mean(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean as two float32 terms. Subtracting them in turn keeps the digits of an input far from zero."""
        coarse = self.controller.mean[0].astype(np.float32)
        return coarse, (self.controller.mean[0] - coarse).astype(np.float32)


def _input_names(space: gym.Space) -> Iterator[str]:
    for key, part, place in encoding.parts(space):
        one_hot = " (one-hot)" if isinstance(part, gym.spaces.Discrete | gym.spaces.MultiDiscrete) else ""
        yield from (f"{'observation' if key is None else key}[{i}]{one_hot}" for i in range(place.stop - place.start))
