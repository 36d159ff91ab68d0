"""Recognises envs that the kernel simulates exactly. Anything unknown rules the kernel out."""

from typing import NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor

from sb3_signrl.loop.layers import Role, is_patched, walk
from signrl_envs import Plant, PlantEnv
from signrl_envs.compiling.compiler import fingerprint
from signrl_envs.schedule import tabulate


class Unsuitable(Exception):
    """A back end cannot serve this env. The message says why."""


class Scene(NamedTuple):
    """All that decides an episode of a wrapped plant env, apart from its seed and its actions."""

    plant: Plant
    events: np.ndarray
    time_limit: int | None
    settings: bytes  # Of its simulation.
    key: tuple  # Equal for envs that behave alike.

    def with_events(self, events: np.ndarray) -> Scene:
        code, settings, _, time_limit = self.key
        return self._replace(events=events, key=(code, settings, events.tobytes(), time_limit))


def describe(env: gym.Env, unwatched: bool = False) -> Scene:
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
    for layer in walk(env):
        wrapper = layer.wrapper
        if layer.role is Role.DISTURBANCE:
            events = np.vstack([wrapper.events, events])
        elif layer.role is Role.TIME_LIMIT:
            time_limits.append(layer.time_limit)
        elif layer.role is not Role.COUNTER:
            patched = is_patched(wrapper)
            raise Unsuitable(
                f"a method of its {layer.name} has been replaced" if patched else f"it is wrapped in {layer.name}"
            )
        elif (
            not unwatched
            and isinstance(wrapper, Monitor)
            and (wrapper.results_writer or wrapper.info_keywords or wrapper.reset_keywords)
        ):
            raise Unsuitable("its Monitor records each episode")
    time_limit = min(time_limits, default=None)
    code = fingerprint(base.plant)
    base.simulation.configure(base.plant)  # Its functions may have been edited.
    settings = base.simulation.settings()
    return Scene(base.plant, events, time_limit, settings, (code, settings, events.tobytes(), time_limit))
