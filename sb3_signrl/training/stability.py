"""
Keeps a trained filter from buying a low cost with an instability that is too slow to show within an episode.

Once a champion has been found to do that, the ranking takes in the poles, and tests play longer episodes, which show
a limit cycle. Both are too dear to do from the start.
"""

import functools
from typing import Any

import numpy as np

from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.linear.operating import cost_at_rest
from sb3_signrl.rollout.base import Episodes, Jobs
from sb3_signrl.rollout.compiled import CompiledBackend
from sb3_signrl.rollout.scene import Scene
from sb3_signrl.search.phases import Phase
from sb3_signrl.search.trial import Trial
from sb3_signrl.training.loop_specs import LoopJudge
from signrl_envs.specs import Stable

SLOW_GROWTH = (1.01, 1e3)  # Of a mode, over an episode. Less is rounding, and more would have shown in the cost.
SURCHARGE = 3.0  # The share by which the cost rises, when a mode grows by e in an episode.
LONGER = 3  # Tests last this many episodes.


def can_hide_instability(scene: Scene, controller: Controller) -> bool:
    """Specs, if there are any, say all that is wanted."""
    plant = scene.plant
    is_regulated = bool(plant.cost) and not plant.asks_for("t") and not isinstance(plant.actions, int)
    has_filter = controller.n_memory > 0 and not controller.is_tuned
    return has_filter and is_regulated and not (plant.specs or scene.parts)


class Stabiliser:
    """:param model: The SIGNRL that learns. It keeps `needs_poles`, so that a run resumes exactly."""

    def __init__(self, model: Any, backend: CompiledBackend) -> None:
        self.model = model
        self.plant = backend.scene.plant
        self.controller = backend.controller
        self._backend = backend
        self._longer: CompiledBackend | None = None
        self._judged: Parameters | None = None

    @functools.cached_property
    def _judge(self) -> LoopJudge | None:
        try:
            return LoopJudge(self.plant.replace(specs=[Stable()]), self.controller)
        except ValueError:  # The plant has no linear model there.
            return None

    @functools.cached_property
    def _cost_at_rest(self) -> float:
        return cost_at_rest(self.plant)

    def watch(self) -> None:
        main = self.model.search_state.main
        champion = main.record.best
        if self.model.needs_poles or main.phase != Phase.REFINING or champion is self._judged:
            return
        self._judged = champion
        if self._judge is None or self._cost_at_rest * main.episode_length > -main.record.level:
            return  # It may be right to leave this point, as in a swing-up.
        slowest, fastest = np.power(SLOW_GROWTH, 1 / self.plant.max_steps)
        if slowest < self._judge.ratios(champion).item() < fastest:
            self.model.needs_poles = True
            self.model.search_state = self.model.search_state.rescored()
            self.model.logger.info("The champion is slowly unstable, so the loop's poles now count in the ranking.")

    def charged(self, trial: Trial, episodes: Episodes) -> Episodes:
        if not (self.model.needs_poles and self._judge):
            return episodes
        returns = episodes.returns.copy()
        if len(tests := trial.layout.tests()):
            returns[tests] = self._play_longer(trial.parameters, trial.jobs.take(tests)).returns
        excess = np.maximum(self._judge.graded(trial.parameters, 1.0)[0] - 1, 0.0)
        return episodes._replace(returns=returns - SURCHARGE * excess[trial.jobs.which] * np.abs(returns))

    def close(self) -> None:
        if self._longer:
            self._longer.close()

    def _play_longer(self, parameters: Parameters, jobs: Jobs) -> Episodes:
        if not self._longer:
            usual = self._backend
            n_steps = LONGER * usual.n_steps
            scene = usual.scene._replace(time_limit=n_steps)
            rules = usual.rules._replace(horizon=n_steps)
            self._longer = CompiledBackend(scene, self.controller, rules, usual.n_threads)
        return self._longer.run(parameters, jobs)
