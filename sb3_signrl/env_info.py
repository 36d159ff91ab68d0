"""Plain facts about an env that are saved with a model, for evaluating and exporting it later."""

import json
from typing import Any

import gymnasium as gym

from signrl_envs import PlantEnv


def env_info(env: gym.Env) -> dict[str, Any]:
    """
    `id` and `kwargs` where they can remake the env, and for a plant `dt`, `inputs` (names) and `integral_limits`.
    """
    base, info = env.unwrapped, dict[str, Any]()
    if base.spec is not None and base.spec.id in gym.registry:
        registered = gym.registry[base.spec.id].kwargs
        kwargs = {k: v for k, v in base.spec.kwargs.items() if k != "render_mode" and v is not registered.get(k)}
        if isinstance(base, PlantEnv):
            kwargs |= base.edits
        try:
            info |= {"id": base.spec.id, "kwargs": json.loads(json.dumps(kwargs))}
        except (TypeError, ValueError):
            pass  # It takes Python to remake this one.
    # A wrapper that changes the observation would make the names wrong.
    if isinstance(base, PlantEnv) and env.observation_space == base.observation_space:
        limits = base.simulation.lanes.integral_limit.tolist()
        info |= {"dt": base.plant.dt, "inputs": base.plant.observation_names, "integral_limits": limits}
    return info
