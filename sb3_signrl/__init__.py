"""SIGNRL for Stable-Baselines3. Importing this registers the envs."""

import importlib
from typing import TYPE_CHECKING, Any

import signrl_envs
from signrl_envs import specs

if TYPE_CHECKING:
    from sb3_signrl.identification import Fit, fit
    from sb3_signrl.policies import LinearPolicy, MlpPolicy, MultiInputPolicy, RecurrentPolicy
    from sb3_signrl.rollout.vector import GymVecEnv
    from sb3_signrl.search.settings import PAPER_HYPERPARAMS
    from sb3_signrl.signrl import SIGNRL
    from sb3_signrl.structured import PID, ControlLaw
    from sb3_signrl.trained.loops import loop_of
    from signrl_envs import (
        PAPER_SCHEDULE,
        DisturbanceWrapper,
        Impulse,
        Noise,
        Plant,
        PlantEnv,
        PlantError,
        Step,
        Uniform,
    )

__all__ = [
    "PAPER_HYPERPARAMS",
    "PAPER_SCHEDULE",
    "PID",
    "SIGNRL",
    "ControlLaw",
    "DisturbanceWrapper",
    "Fit",
    "GymVecEnv",
    "Impulse",
    "LinearPolicy",
    "MlpPolicy",
    "MultiInputPolicy",
    "Noise",
    "Plant",
    "PlantEnv",
    "PlantError",
    "RecurrentPolicy",
    "Step",
    "Uniform",
    "fit",
    "loop_of",
    "specs",
]

_HOMES = {
    "SIGNRL": "signrl",
    "PAPER_HYPERPARAMS": "search.settings",
    "GymVecEnv": "rollout.vector",
    "loop_of": "trained.loops",
    "fit": "identification",
    "Fit": "identification",
    "PID": "structured",
    "ControlLaw": "structured",
}


def __getattr__(name: str) -> Any:
    """Import torch and SB3 only when they are needed, so that `signrl --help` is quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in signrl_envs.__all__:
        return getattr(signrl_envs, name)
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'policies')}"), name)
