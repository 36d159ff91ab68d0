"""A wrapper that adds input disturbances to an env."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from signrl_envs.env import PlantEnv
from signrl_envs.schedule import PAPER_SCHEDULE, Event, add_events, tabulate


class DisturbanceWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """
    Exerts F = a + df: the action is clipped to its bounds, and the sum is not. `info["df"]` holds df.

    On a plant, df is an input in the plant's own units, whatever wrappers lie in between.
    On any other env with Box actions it is added to the action, which that env may clip again.

    :param schedule: `Impulse`, `Step` and `Noise` events, which add up. The paper's by default.
    """

    def __init__(self, env: gym.Env, schedule: Sequence[Event] | Event = PAPER_SCHEDULE) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, schedule=schedule)
        super().__init__(env)
        self._plant_env = env.unwrapped if isinstance(env.unwrapped, PlantEnv) else None
        plant = self._plant_env.plant if self._plant_env else None
        continuous = isinstance((self._plant_env or env).action_space, gym.spaces.Box)
        if not (continuous or (plant and plant.asks_for("d"))):
            raise ValueError(
                f"`env` has the action space {env.action_space}, to which a disturbance cannot be added. "
                "Use Box actions, or a plant whose equations ask for `d`."
            )
        self._shape = (plant.sizes.disturbances,) if plant else env.action_space.shape or ()
        self.schedule = schedule
        self._seed = np.zeros(1, np.int64)
        self._step = np.zeros(1)
        self._first_event = 0

    @property
    def schedule(self) -> tuple[Event, ...]:
        return self._schedule

    @schedule.setter
    def schedule(self, schedule: Sequence[Event] | Event) -> None:
        events = tuple(schedule) if isinstance(schedule, Sequence) else (schedule,)
        self.events = tabulate(events, int(np.prod(self._shape)))
        self._schedule = events

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        result = self.env.reset(seed=seed, options=options)
        if self._plant_env:
            self._seed[0] = self._plant_env.simulation.lanes.seed[0]
        else:
            # Follows on from the last seed given, and leaves the env's own generator alone.
            if seed is None:
                seed = self._seed[0] or None
            self._seed[0] = np.random.default_rng(seed).integers(1, 2**63)
        self._step[0] = 0
        # Stacked wrappers number their events in one series, so that their noise is independent.
        self._first_event = 0
        inner = self.env
        while isinstance(inner, gym.Wrapper):
            self._first_event += len(inner.events) if isinstance(inner, DisturbanceWrapper) else 0
            inner = inner.env
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        df = np.zeros(self._shape)
        add_events(self.events, self._first_event, self._seed, self._step, df.reshape(-1, 1))
        if self._plant_env:
            disturbance = self._plant_env.simulation.lanes.disturbance[:, 0]
            outer = disturbance.copy()
            disturbance += df
            try:
                observation, reward, terminated, truncated, info = self.env.step(action)
            finally:
                disturbance[:] = outer
        else:
            space: Any = self.action_space
            force = (np.clip(action, space.low, space.high) + df).astype(space.dtype)
            observation, reward, terminated, truncated, info = self.env.step(force)
        self._step[0] += 1
        return observation, reward, terminated, truncated, {**info, "df": df + info["df"] if "df" in info else df}
