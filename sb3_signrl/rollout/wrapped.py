"""The `compiled` back end for a plant under wrappers that change its signals or record its episodes."""

import time
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecNormalize

from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.controllers.tally import Moments, empty_tallies, pool
from sb3_signrl.rollout import kernel
from sb3_signrl.rollout.base import Episodes, Jobs, Rules, Trajectories
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.ledger import Ledger
from sb3_signrl.rollout.scene import Scene
from sb3_signrl.rollout.stages import Stages, line_of
from signrl_envs.simulation.simulator import Simulation


class WrappedBackend(CompiledBackend):
    """:param normalizer: The wrapper behind the scene's VecNormalize part, if it has one."""

    def __init__(
        self,
        scene: Scene,
        controller: Controller,
        rules: Rules,
        n_threads: int = 1,
        normalizer: VecNormalize | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        self.normalizer = normalizer
        self.ledger = ledger
        self.line = line_of(normalizer) if normalizer else np.empty(0)
        self._stages: list[Stages] = []
        super().__init__(scene, controller, rules, n_threads)

    def run(self, parameters: Parameters, jobs: Jobs, *trace: Any) -> Episodes:
        began = time.time()
        if self.normalizer:
            self.line[:] = line_of(self.normalizer)
        episodes = super().run(parameters, jobs, *trace)
        if self.ledger:
            self.ledger.add(jobs.seeds, episodes, began)
        return episodes

    def commit(self, episodes: Episodes) -> None:
        if self.normalizer and self.normalizer.training:
            running: Any = self.normalizer.obs_rms
            zeros = np.zeros(running.mean.size)
            n, mean, variance = pool(episodes.tallies, episodes.returns, Moments(0.0, zeros, zeros), reach=zeros)
            if n:
                running.update_from_moments(mean.reshape(running.mean.shape), variance.reshape(running.mean.shape), n)

    def run_traced(self, parameters: Parameters, jobs: Jobs) -> tuple[Episodes, Trajectories]:
        """The actions are the plant's, and the observations the policy's."""
        episodes, played = super().run_traced(parameters, jobs)
        actions = played.actions
        for part in reversed(self.scene.parts):
            actions = part.act(actions)
        return episodes, played._replace(actions=actions)

    def lift_time_limit(self) -> None:
        self._close_ledger()  # The checks' episodes are not the env's.
        super().lift_time_limit()

    def close(self) -> None:
        super().close()
        self._close_ledger()

    def _close_ledger(self) -> None:
        ledger, self.ledger = self.ledger, None
        if ledger:
            ledger.write()

    def _block(self, simulation: Simulation) -> kernel.Block:
        block = super()._block(simulation)
        if not self.scene.parts:
            return block
        self._stages.append(stages := Stages(simulation, self.scene.parts, self.line))
        frame = block.frame._replace(observation=stages.observation, action=stages.action)
        tallied = stages.observation if stages.unnormalized is None else stages.unnormalized
        tally = block.tally[: empty_tallies(np.empty(0), len(tallied), self.controller.n_memory).shape[1]]
        return block._replace(code=stages.code, record=stages.record, frame=frame, tallied=tallied, tally=tally)
