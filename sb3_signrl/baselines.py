"""Settings for SB3's own A2C and sb3-contrib's ARS. There is no learning code here."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_signrl.checks import check_choice, import_extra
from sb3_signrl.search.settings import PAPER_HYPERPARAMS
from sb3_signrl.signrl import SIGNRL

ALGORITHMS = ("signrl", "paper", "a2c", "ars")
POLICIES = {
    "signrl": ("mlp", "linear", "recurrent", "pid"),
    "paper": ("mlp", "linear"),
    "a2c": ("mlp",),
    "ars": ("mlp", "linear"),
}
"""The kinds of policy that each algorithm has."""


def paper_a2c_hyperparams(units: int = 256, learning_rate: float = 3e-4) -> dict[str, Any]:
    """A2C as Martínez and Rendón ran it. SB3 averages the entropy over their five steps, hence 5 × 0.001."""
    return {
        "learning_rate": learning_rate,
        "n_steps": 5,
        "gamma": 0.99,
        "gae_lambda": 1.0,
        "vf_coef": 0.5,
        "ent_coef": 0.005,
        "max_grad_norm": float("inf"),
        "use_rms_prop": False,
        "normalize_advantage": False,
        "policy_kwargs": {
            "net_arch": {"pi": [units], "vf": [units]},
            "activation_fn": torch.nn.ReLU,
            "ortho_init": False,
            "optimizer_kwargs": {"eps": 1e-8},
        },
    }


class RescaledPolicy(ActorCriticPolicy):
    """
    SB3's policy with its Gaussian in units of half the action range, so that it explores a ±20 N force as it would ±1.

    SB3 itself does the rescaling, in training and in `predict`. So a saved model acts in the env's own units,
    with no wrapper to remember.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._squash_output = isinstance(self.action_space, spaces.Box)

    def unscale_action(self, scaled_action: np.ndarray) -> np.ndarray:
        return super().unscale_action(np.clip(scaled_action, -1.0, 1.0))


A2C_HYPERPARAMS: dict[str, Any] = {"n_steps": 16, "gae_lambda": 0.9, "policy_kwargs": {"log_std_init": -1.0}}
"""With `RescaledPolicy`, 8 envs and normalised rewards, these learn `ContinuousCartPole-v0`."""

ARS_HYPERPARAMS: dict[str, Any] = {
    "learning_rate": 0.018,
    "n_delta": 4,
    "n_top": 1,
    "delta_std": 0.1,
    "zero_policy": False,
    "policy_kwargs": {"net_arch": [16]},
}
"""With normalised observations, what RL Zoo uses for most of its small tasks."""


def algorithm_class(algorithm: str) -> Any:
    check_choice("algo", algorithm, ALGORITHMS)
    return import_extra("sb3_contrib", "contrib").ARS if algorithm == "ars" else A2C if algorithm == "a2c" else SIGNRL


def default_n_envs(algorithm: str) -> int:
    return 8 if algorithm == "a2c" else 1


def normalized(algorithm: str, venv: VecEnv) -> VecEnv:
    """The env as this algorithm needs it. Only ARS's statistics must then be kept with the model."""
    if algorithm == "a2c":
        return VecNormalize(venv, norm_obs=False, clip_reward=np.inf)
    if algorithm == "ars" and isinstance(venv.observation_space, spaces.Box):
        return VecNormalize(venv, norm_reward=False)
    return venv


def make_model(algorithm: str, env: GymEnv, **hyperparams: Any) -> BaseAlgorithm:
    """
    A model with this project's settings for it, on the CPU.

    :param algorithm: "signrl", "paper" (SIGNRL as published), "a2c" or "ars".
    :param env: See `normalized`.
    """
    cls = algorithm_class(algorithm)
    if cls is not SIGNRL:
        _check_choices_start_at_zero(algorithm, env.observation_space)
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    settings = {"paper": PAPER_HYPERPARAMS, "a2c": A2C_HYPERPARAMS, "ars": ARS_HYPERPARAMS}.get(algorithm, {})
    rescaled = algorithm == "a2c" and policy == "MlpPolicy"
    arguments = {"policy": RescaledPolicy if rescaled else policy, "device": "cpu", **settings, **hyperparams}
    # A2C writes into the dict that it is given.
    arguments["policy_kwargs"] = {**settings.get("policy_kwargs", {}), **(hyperparams.get("policy_kwargs") or {})}
    if arguments["policy"] == "LinearPolicy":
        arguments["policy_kwargs"].pop("net_arch", None)
    return cls(env=env, **arguments)


def _check_choices_start_at_zero(algorithm: str, observation_space: spaces.Space) -> None:
    """SB3 one-hot encodes a choice as it is, whatever the space's `start`."""
    parts = observation_space.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
    for part in parts:
        if np.any(getattr(part, "start", 0)):
            raise ValueError(
                f"`env` observes {part}, but {algorithm} needs choices that start at 0. "
                "Wrap the env in gymnasium.wrappers.FlattenObservation, or train it with signrl."
            )
