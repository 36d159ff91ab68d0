"""Plain facts about an env that are saved with a model, for evaluating and exporting it later."""

import contextlib
import json
from typing import Any

import gymnasium as gym

from sb3_signrl.rollout.scene import TIME_LIMITS, TRANSPARENT, full_name
from signrl_envs import DisturbanceWrapper, PlantEnv


def env_info(env: gym.Env) -> dict[str, Any]:
    """`id` and `kwargs` where those can remake the env, and for a plant `dt`, `inputs` and `integral_limits`."""
    base, info = env.unwrapped, dict[str, Any]()
    if isinstance(base, PlantEnv) and env.observation_space == base.observation_space:
        limits = base.simulation.lanes.integral_limit.tolist()
        info |= {"dt": base.plant.dt, "inputs": base.plant.observation_names, "integral_limits": limits}
        info["directions"] = base.simulation.lanes.direction.tolist()
    if base.spec is None or base.spec.id not in gym.registry:
        return info

    registered = gym.registry[base.spec.id]
    kwargs = {k: v for k, v in base.spec.kwargs.items() if k != "render_mode" and v is not registered.kwargs.get(k)}
    kwargs |= base.edits if isinstance(base, PlantEnv) else {}
    wrapper: Any = env
    while isinstance(wrapper, gym.Wrapper):
        if full_name(type(wrapper)) in TIME_LIMITS:
            if (limit := vars(wrapper)["_max_episode_steps"]) != registered.max_episode_steps:
                kwargs["max_episode_steps"] = limit
        elif type(wrapper) not in (*TRANSPARENT, DisturbanceWrapper):
            return info  # Remade without this wrapper, the env would give a wrong evaluation.
        wrapper = wrapper.env
    with contextlib.suppress(TypeError, ValueError):  # Some arguments take Python to write down.
        info |= {"id": base.spec.id, "kwargs": json.loads(json.dumps(kwargs))}
    return info
