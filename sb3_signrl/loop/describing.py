"""Reads the loop from live objects, never from the spec, which misses later edits."""

import contextlib
import dataclasses
from collections.abc import Sequence
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_signrl.loop import plain, statistics
from sb3_signrl.loop.layers import Role, walk
from sb3_signrl.loop.parts import Part
from sb3_signrl.loop.record import Loop, n_repeats
from sb3_signrl.loop.watching import Watch
from signrl_envs import Plant, PlantEnv
from signrl_envs.compiling.compiler import identity, is_built_in

_NAMES = ("state_names", "measurement_names", "output_names", "action_names", "time_unit")
_COSMETIC = (*_NAMES, "draw", "positive", "params", "max_steps", "specs")


def parts_of(env: Any, watches: Sequence[Watch] = ()) -> tuple[Part, ...]:
    """What the wrappers of a Gymnasium env, or those of a VecEnv, do. From the inside outwards."""
    watched = {id(watch.wrapper): watch for watch in watches}
    found = [
        watched[id(layer.wrapper)].verdict() if id(layer.wrapper) in watched else layer.part()
        for layer in walk(env)
        if layer.role is Role.PART
    ]
    return tuple(part for part in reversed(found) if part)


def describe_env(env: gym.Env, watches: Sequence[Watch] = ()) -> Loop:
    base = env.unwrapped
    dt = getattr(base, "dt", None)
    loop = Loop(dt=float(dt) if isinstance(dt, Real) else None, parts=parts_of(env, watches))
    if isinstance(base, PlantEnv):
        loop = dataclasses.replace(
            loop,
            inputs=base.plant.observation_names,
            actions=list(map(str, base.plant.signals("action"))) if base.plant.action_names else [],
            integral_limits=base.simulation.lanes.integral_limit.tolist(),
            directions=base.simulation.lanes.direction.tolist(),
            fingerprint=_fingerprint(base.plant),
        )
    with contextlib.suppress(TypeError):  # Not all arguments are plain data.
        loop = dataclasses.replace(loop, **_recipe(env, watches))
    return loop


def with_vec_wrappers(loop: Loop, venv: VecEnv, watches: Sequence[Watch] = ()) -> Loop:
    """The loop of an env, and outside it the wrappers of the VecEnv that holds it."""
    normalizer = unwrap_vec_normalize(venv)
    returns = statistics.as_data(normalizer.ret_rms) if normalizer else None
    return dataclasses.replace(loop, parts=loop.parts + parts_of(venv, watches), returns=returns)


def _recipe(env: gym.Env, watches: Sequence[Watch]) -> dict[str, Any]:
    """What makes the env again, without its parts."""
    base = env.unwrapped
    if base.spec is None or base.spec.id not in gym.registry:
        return {}
    registered = gym.registry[base.spec.id]
    kwargs = {k: v for k, v in base.spec.kwargs.items() if k != "render_mode" and v is not registered.kwargs.get(k)}
    kwargs |= base.edits if isinstance(base, PlantEnv) else {}
    schedule: list[Any] = []
    limits = []
    for layer in walk(env):
        if layer.role is Role.TIME_LIMIT:
            limits.append(layer.time_limit * n_repeats(parts_of(layer.wrapper, watches)))
        elif layer.role is Role.DISTURBANCE:
            schedule = [*layer.wrapper.schedule, *schedule]
    if limits and min(limits) != registered.max_episode_steps:
        kwargs["max_episode_steps"] = min(limits)
    return {"env": base.spec.id, "kwargs": plain.to_data(kwargs), "schedule": plain.to_data(schedule)}


def _fingerprint(plant: Plant) -> dict[str, str]:
    settings = {field.name: getattr(plant, field.name) for field in dataclasses.fields(plant)}
    shown = {name: value for name, value in settings.items() if name not in _COSMETIC} | dict(plant.params)
    texts = {name: _text(value) for name, value in shown.items() if value is not None and not callable(value)}
    # Our own plants' code changes between releases, and their behaviour does not.
    return texts if is_built_in(plant) else texts | {"equations": identity(plant)}


def _text(value: Any) -> str:
    """The same for 1 and 1.0, and for a list, a tuple and an array."""
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join(map(_text, value))}]"
    if dataclasses.is_dataclass(value):
        return type(value).__name__ + _text(dataclasses.astuple(value))  # type: ignore[arg-type]
    return repr(float(value)) if isinstance(value, Real) else str(value)
