"""Recognises envs that the kernel simulates exactly. Anything unknown rules the kernel out."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_signrl.loop.layers import Layer, Role, is_patched, walk
from sb3_signrl.loop.parts import Part
from sb3_signrl.rollout.ledger import is_recorder
from sb3_signrl.rollout.stages import unstaged
from signrl_envs import Plant, PlantEnv
from signrl_envs.compiling.compiler import fingerprint
from signrl_envs.schedule import tabulate

_NORMALIZERS = (gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation)


class Unsuitable(Exception):
    """A back end cannot serve this env. The message says why."""


class Scene(NamedTuple):
    """All that decides an episode of a wrapped plant env, apart from its seed and its actions."""

    plant: Plant
    events: np.ndarray
    time_limit: int | None
    settings: bytes  # Of its simulation.
    key: tuple  # Equal for envs that behave alike, apart from their parts.
    parts: tuple[Part, ...] = ()  # From the plant outwards.
    is_recorded: bool = False  # Whether a wrapper was put there to record its episodes.

    def with_events(self, events: np.ndarray) -> Scene:
        code, settings, _, time_limit = self.key
        return self._replace(events=events, key=(code, settings, events.tobytes(), time_limit))


def describe(env: gym.Env) -> Scene:
    """For an env whose wrappers neither change its signals nor record its episodes."""
    scene = describe_wrapped(env)
    if scene.parts or scene.is_recorded:
        raise Unsuitable(f"it is wrapped in {scene.parts[0].name}" if scene.parts else "a wrapper records each episode")
    return scene


def describe_wrapped(env: gym.Env, unwatched: bool = False) -> Scene:
    """
    Read the live objects, never the spec, which misses later edits.

    :param unwatched: For episodes that the env need not show or record.
    """
    base = env.unwrapped
    if not isinstance(base, PlantEnv):
        raise Unsuitable(f"{type(base).__name__} is not a plant")
    own_classes = [cls for cls in type(base).__mro__ if cls not in PlantEnv.__mro__]
    behaviour = {"step", "reset", "state", "plant", "__getattr__", "__getattribute__"}
    if any(behaviour & vars(owner).keys() for owner in (base, *own_classes)):
        raise Unsuitable(f"{type(base).__name__} overrides the plant's own behaviour")
    if base.render_mode == "human" and not unwatched:
        raise Unsuitable('its render_mode is "human"')

    events = tabulate((), 0)
    time_limits = []
    others = []
    for layer in walk(env):
        if layer.role is Role.DISTURBANCE:
            events = np.vstack([layer.wrapper.events, events])
        elif layer.role is Role.TIME_LIMIT:
            time_limits.append(layer.time_limit)
        elif not (unwatched and is_recorder(layer)):
            others.append(layer)
    time_limit = min(time_limits, default=None)
    code = fingerprint(base.plant)
    base.simulation.configure(base.plant)  # Its functions may have been edited.
    settings = base.simulation.settings()
    key = (code, settings, events.tobytes(), time_limit)
    return _under(Scene(base.plant, events, time_limit, settings, key), others)


def under_vec_wrappers(scene: Scene, venv: VecEnv) -> Scene:
    layers = list(walk(venv))
    if sum(isinstance(layer.wrapper, VecNormalize) for layer in layers) > 1:
        raise Unsuitable("it is wrapped in VecNormalize twice")
    return _under(scene, layers)


def _under(scene: Scene, layers: list[Layer]) -> Scene:
    """:param layers: From the outermost inwards."""
    parts = list(scene.parts)
    is_recorded = scene.is_recorded
    for layer in reversed(layers):
        wrapper = layer.wrapper
        if is_patched(wrapper):
            raise Unsuitable(f"a method of its {layer.name} has been replaced")
        if is_recorder(layer):
            _check_recorder(wrapper)
            is_recorded |= type(wrapper) is not Monitor or wrapper.results_writer is not None
        elif layer.role is Role.PART:
            parts.append(layer.part())
            if unstaged(parts):
                raise Unsuitable(f"it is wrapped in {layer.name}")
            if isinstance(wrapper, _NORMALIZERS) and wrapper.update_running_mean:
                raise Unsuitable(f"its {layer.name} learns from every step, unlike a VecNormalize")
        elif layer.role is not Role.COUNTER and type(wrapper) is not VecNormalize:  # Rewards pass that unscaled.
            raise Unsuitable(f"it is wrapped in {layer.name}")
    return scene._replace(parts=tuple(parts), is_recorded=is_recorded)


def _check_recorder(wrapper: Any) -> None:
    own = vars(wrapper)
    name = type(wrapper).__name__
    if own.get("info_keywords") or own.get("reset_keywords"):
        raise Unsuitable(f"its {name} records keywords")
    if own.get("_stats_key", "episode") != "episode":
        raise Unsuitable(f"its {name} has a `stats_key` of its own")
    if own.get("results_writer") and type(wrapper.results_writer) is not ResultsWriter:
        raise Unsuitable(f"its {name} has a writer of its own")
