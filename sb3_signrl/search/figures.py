"""What a generation shows to the log, and to the checks around training."""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.rollout.base import Episodes
from sb3_signrl.search.settings import Settings
from sb3_signrl.search.state import SearchState
from sb3_signrl.search.trial import Trial


class Generation(NamedTuple):
    settings: Settings
    before: SearchState
    after: SearchState
    trial: Trial
    episodes: Episodes

    def figures(self) -> dict[str, float]:
        main = self.after.main
        particles = self._scores()[: self.settings.n_particles]
        figures = {
            "best_return": float(particles.max()),
            "mean_return": float(particles[np.isfinite(particles)].mean()),
            "best_average_return": float(main.swarm.average_return.max()),
            "diversity": float(np.sqrt(self.trial.parameters.weights[: len(particles)].var(axis=0).mean())),
            "episodes": self.trial.layout.n_episodes,
        }
        if self.settings.selection == "champion":
            figures |= {"scouting": int(self.before.scouting), "phase": int(main.phase), "step_size": main.step_size}
            figures["temperature"] = main.spell.temperature(self.after.steps) if main.spell else 0.0
            figures["champion_return"] = main.record.level if main.record.level > -math.inf else figures["best_return"]
        return figures

    def played_by_policy(self) -> np.ndarray | None:
        """Which episodes were the champion's, or where there is none the best particle's. None if it did not play."""
        _, jobs, layout = self.trial
        if self.settings.selection != "champion":
            return jobs.which == self._scores().argmax()
        return jobs.which == layout.n_ranked if layout.n_players and not self.before.scouting else None

    def _scores(self) -> np.ndarray:
        return self.trial.layout.scores(self.episodes.returns, self.settings.risk)
