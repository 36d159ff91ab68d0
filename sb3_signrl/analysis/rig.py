"""One controller on one env, for many trials whose settings differ."""

import contextlib
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.analysis.trajectories import Trajectories, record_stepped
from sb3_signrl.controllers.base import NotLowerable
from sb3_signrl.linear.sampled import machine_code
from sb3_signrl.loop.folding import fold
from sb3_signrl.loop.layers import Role, walk
from sb3_signrl.rollout.base import Rules
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.scene import Unsuitable, describe
from sb3_signrl.trained.lowering import lower
from sb3_signrl.trained.pilot import predictor, statistics_held
from signrl_envs import PlantError
from signrl_envs.schedule import Event, tabulate
from signrl_envs.simulation.simulator import Simulation


class _Kernel(CompiledBackend):
    @property
    def simulation(self) -> Simulation:
        return self._simulations[0]


class Rig:
    """
    A trial writes its settings into `simulation`, so nothing is compiled or calibrated again.

    :param env: The rig's own copy. A trial's disturbances go to its outermost `DisturbanceWrapper`.
    """

    def __init__(self, model: Any, env: gym.Env, n_steps: int, vec_normalize: VecNormalize | None) -> None:
        self.env = env
        self.vec_normalize = vec_normalize
        self.pilot = predictor(model, env, vec_normalize)
        self.simulation: Simulation = env.unwrapped.simulation  # type: ignore[attr-defined]
        self._wrappers = [layer.wrapper for layer in walk(env) if layer.role is Role.DISTURBANCE]
        self.kernel = None
        with contextlib.suppress(NotLowerable, Unsuitable, PlantError):
            law, self.parameters = fold(lower(self.pilot.model), self.pilot.parts)
            self.kernel = _Kernel(describe(env), law, Rules(horizon=n_steps))
            self.simulation = self.kernel.simulation
        if self.simulation.code is None:  # The plant can be compiled even if the controller cannot.
            self.simulation.code = machine_code(self.simulation.plant, self.simulation.settings())

    def play(self, seeds: np.ndarray, schedule: Sequence[Event], plant_actions: bool = False) -> Trajectories:
        """:param plant_actions: As for `record_stepped`."""
        if self._wrappers:
            self._wrappers[0].schedule = schedule
        if self.kernel is None:
            with statistics_held(self.pilot.model, self.env, self.vec_normalize):
                return record_stepped(self.pilot, self.env, seeds, plant_actions=plant_actions)
        self.simulation.lanes.disturbance[:] = 0.0  # With no events, the kernel would leave the last trial's.
        events = [tabulate((), 0), *(wrapper.events for wrapper in reversed(self._wrappers))]
        self.kernel.scene = self.kernel.scene.with_events(np.vstack(events))
        return self.kernel.trace(self.parameters, seeds)
