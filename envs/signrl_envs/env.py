"""The Gymnasium env of any plant."""

import dataclasses
import math
from typing import Any

import gymnasium as gym
import numpy as np

from signrl_envs.compiling.compiler import is_built_in
from signrl_envs.plant import ENV_SETTINGS, Plant
from signrl_envs.ranges import limits
from signrl_envs.simulation.probing import Watcher
from signrl_envs.simulation.simulator import Simulation

_FIELDS = {field.name for field in dataclasses.fields(Plant)}


class PlantEnv(gym.Env[np.ndarray, Any]):
    """
    One episode at a time of a `Plant`.

    Its parameters are attributes, and may be set at any time: `env.unwrapped.length = 1.0`.
    A user's functions run as written, so an edit to one takes effect at once.

    :param changes: Other values for the plant's parameters or fields.
    """

    metadata = {"render_modes": ["rgb_array", "human"], "render_fps": 50}  # noqa: RUF012

    def __init__(self, plant: Plant, render_mode: str | None = None, **changes: Any) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"`render_mode` is {render_mode!r}. Choose from {self.metadata['render_modes']}.")
        plant = plant.replace(**changes)
        self.simulation = Simulation(plant, compiled=is_built_in(plant))
        self.action_space = plant.action_space()
        self.observation_space = plant.observation_space()
        self.render_mode = render_mode
        self.metadata = {**self.metadata, "render_fps": min(max(round(1 / plant.sample_time), 10), 100)}
        self._episode = _Episode(self.simulation)
        self._window: Any = None
        self._watcher = None if is_built_in(plant) else Watcher(plant)
        self.edits: dict[str, Any] = {}  # Settings changed since it was made.

    @property
    def plant(self) -> Plant:
        """The plant with its present settings."""
        return self.simulation.plant

    @property
    def state(self) -> np.ndarray:
        """The true state, in float64."""
        return self.simulation.lanes.state[:, 0]

    @state.setter
    def state(self, value: Any) -> None:
        self.state[:] = limits("state", value, len(self.state))[0]

    def __getattr__(self, name: str) -> Any:
        if "simulation" in vars(self):
            if name in self.plant.params:
                return self.plant.params[name]
            if name in ENV_SETTINGS:
                return getattr(self.plant, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if "simulation" not in vars(self) or name == "step" or not (name in self.plant.params or name in _FIELDS):
            return super().__setattr__(name, value)
        plant = self.plant.replace(**{name: value})
        same_code = plant.functions == self.plant.functions and plant.sizes == self.plant.sizes
        if name not in (*plant.params, *ENV_SETTINGS) or not same_code:
            raise ValueError(
                f"`{name}` cannot become {value!r} on a live env. Make a new one with `plant.make({name}=...)`."
            )
        self.simulation.configure(plant)
        self.edits[name] = value
        lanes = self.simulation.lanes
        for values, ranges in ((lanes.params, lanes.params_range), (lanes.reference, lanes.reference_range)):
            values[:, 0] = np.clip(values[:, 0], *ranges)  # The running episode follows too.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        """Start an episode, from `options["state"]` if that is given."""
        super().reset(seed=seed)
        if self._watcher and self._watcher.has_changed():
            self.simulation.configure(self.plant)  # An edited global may change the substeps or the costs.
        lanes = self.simulation.lanes
        lanes.seed[0] = self.np_random.integers(2**63) if seed is None else seed % 2**63
        usual = lanes.start_range.copy()
        try:
            if options and "state" in options:
                lanes.start_range[:] = limits('options["state"]', options["state"], len(self.state))
            self.simulation.advance(lane=0)
        finally:
            lanes.start_range[:] = usual
        lanes.felt[:] = 0
        if self.render_mode == "human":
            self.render()
        return self._episode.observation.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._episode.take(action)
        if self.render_mode == "human":
            self.render()
        lanes = self.simulation.lanes
        alive = lanes.alive.item(0)
        info = {"failed": True} if not alive and lanes.failed.item(0) else {}
        return self._episode.observation.astype(np.float32), lanes.reward.item(0), not alive, False, info

    def render(self) -> Any:
        if self.render_mode is None:
            return gym.logger.warn('There is nothing to render. Make the env with render_mode="rgb_array" or "human".')
        from signrl_envs.tasks import drawing  # pygame is slow to import.

        lanes = self.simulation.lanes
        p = self.plant.params_type(*lanes.params[:, 0].tolist())
        u = lanes.applied[:, 0].copy()
        d = lanes.felt[:, 0].copy()
        if self.plant.draw:
            picture = self.plant.draw(self.state.copy(), u, d, p)
        else:
            picture = drawing.readout(self.plant.state_names, self.state, u, d)
        if self.render_mode == "rgb_array":
            return picture
        self._window = self._window or drawing.Window(picture.shape, self.metadata["render_fps"])
        return self._window.show(picture)

    def close(self) -> None:
        if self._window:
            self._window.close()
            self._window = None


class _Episode:
    """Lane 0 of a simulation. Its views are made once, since making them costs more than a step."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.observation = simulation.lanes.observation[:, 0]
        self.action = simulation.lanes.action[:, 0]
        self.choices = range(actions) if isinstance(actions := simulation.plant.actions, int) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Episode, (self.simulation,)

    def take(self, action: Any) -> None:
        values = np.asarray(action).ravel().tolist()
        if len(values) != len(self.action) or any(map(math.isnan, values)):
            raise ValueError(f"`action` is {action!r}. Give {len(self.action)} number(s), none of them NaN.")
        if self.choices and values[0] not in self.choices:
            raise ValueError(f"`action` is {action!r}. Give a whole number from 0 to {self.choices[-1]}.")
        self.action[:] = values
        self.simulation.lanes.alive[0] = 1.0  # As in Gymnasium's envs, stepping past the end goes on simulating.
        self.simulation.advance()
