"""Plants and their Gymnasium envs. Importing this registers the envs. It never imports torch or SB3."""

import importlib
from typing import TYPE_CHECKING, Any

import gymnasium as gym

from signrl_envs.plant import Plant
from signrl_envs.ranges import Uniform

if TYPE_CHECKING:
    from signrl_envs.compiling.compiler import PlantError
    from signrl_envs.disturbance import DisturbanceWrapper
    from signrl_envs.env import PlantEnv
    from signrl_envs.schedule import PAPER_SCHEDULE, Impulse, Noise, Step
    from signrl_envs.tasks.cartpole import CART_POLE, ContinuousCartPoleEnv

__all__ = [
    "CART_POLE",
    "PAPER_SCHEDULE",
    "ContinuousCartPoleEnv",
    "DisturbanceWrapper",
    "Impulse",
    "Noise",
    "Plant",
    "PlantEnv",
    "PlantError",
    "Step",
    "Uniform",
]

_HOMES = {
    "CART_POLE": "tasks.cartpole",
    "ContinuousCartPoleEnv": "tasks.cartpole",
    "DisturbanceWrapper": "disturbance",
    "PlantEnv": "env",
    "PlantError": "compiling.compiler",
}


def __getattr__(name: str) -> Any:
    """Import Numba only when it is needed, so that registering the envs is quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'schedule')}"), name)


gym.register("ContinuousCartPole-v0", "signrl_envs.tasks.cartpole:ContinuousCartPoleEnv", max_episode_steps=200)
_CLASSIC_STEPS = {
    "CartPole-v1": 500,
    "Pendulum-v1": 200,
    "MountainCar-v0": 200,
    "MountainCarContinuous-v0": 999,
    "Acrobot-v1": 500,
}
_CLASSIC = "signrl_envs.tasks.classic:ClassicEnv"
for _name, _steps in _CLASSIC_STEPS.items():
    gym.register(f"signrl/{_name}", _CLASSIC, max_episode_steps=_steps, kwargs={"name": _name})
