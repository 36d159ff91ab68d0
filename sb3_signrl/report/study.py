"""The controllers under report, and the results that several sections share."""

from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl import analysis
from sb3_signrl.analysis import ClosedLoop, Trajectories
from sb3_signrl.analysis.wrappers import frozen_copy
from sb3_signrl.linear.sampled import machine_code
from sb3_signrl.trained.models import FunctionModel, as_model
from signrl_envs import Plant, PlantEnv

N_EPISODES = 20


class Entrant(NamedTuple):
    label: str
    model: Any
    vec_normalize: VecNormalize | None


class Study:
    """Lists hold the controller's result, then the baseline's if there is one."""

    def __init__(
        self, controller: Any, env: gym.Env, baseline: Any, seed: int, vec_normalize: VecNormalize | None
    ) -> None:
        self.env = env
        self.seed = seed
        self.model = as_model(controller, env)
        self.vec_normalize = vec_normalize
        self.baseline = None if baseline is None else as_model(baseline, env)
        self.entrants = [Entrant("controller", self.model, vec_normalize)]
        if self.baseline is not None:
            self.entrants.append(Entrant("baseline", self.baseline, None))
        self.labels = [entrant.label for entrant in self.entrants]
        self.is_plant = isinstance(env.unwrapped, PlantEnv)
        if self.is_plant and any(isinstance(entrant.model, FunctionModel) for entrant in self.entrants):
            self.env = env = _with_machine_code(env)
        # Played at once: a controller that does not fit the env is a mistake, and gets no page.
        self.episodes = self.play(env, N_EPISODES if self.is_plant else N_EPISODES // 4)

    def play(self, env: gym.Env, n_episodes: int) -> list[Trajectories]:
        return [
            analysis.record(model, env, n_episodes, self.seed, normalizer) for _, model, normalizer in self.entrants
        ]

    @property
    def plant(self) -> Plant:
        if not isinstance(self.env.unwrapped, PlantEnv):
            raise ValueError("The env is not a Plant, so its equations, set-points and parameters are not known.")
        return self.env.unwrapped.plant

    @cached_property
    def verification(self) -> analysis.Verification:
        if not self.plant.specs:
            raise ValueError("The plant has no specs. State its requirements in Plant(specs=[...]).")
        return analysis.verify(
            self.model, self.env, baseline=self.baseline, seed=self.seed, vec_normalize=self.vec_normalize
        )

    @cached_property
    def loop(self) -> ClosedLoop:
        if isinstance(self.plant.actions, int):
            raise ValueError("The actions are discrete, so the loop has no slope, and no poles or margins.")
        return analysis.check_closed_loop(self.model, self.env, vec_normalize=self.vec_normalize)[0]

    @cached_property
    def baseline_loop(self) -> analysis.LinearLoop | str:
        """Its linear model, or why it has none."""
        if self.baseline is None:
            return ""
        try:
            loop = analysis.check_closed_loop(self.baseline, self.env)[0]
        except ValueError as refusal:
            return f"The baseline is left out. {refusal}"
        return loop.linear or f"The baseline is left out: it has no equilibrium. Its run ends as: {loop.verdict}."


def _with_machine_code(env: gym.Env) -> gym.Env:
    """A copy whose plant is compiled, if it can be. Otherwise a controller in Python would step it in Python too."""
    env = frozen_copy(env)
    simulation = env.unwrapped.simulation  # type: ignore[attr-defined]
    simulation.code = simulation.code or machine_code(simulation.plant, simulation.settings())
    return env
