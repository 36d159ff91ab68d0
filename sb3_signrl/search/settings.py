"""The hyperparameters of the search, checked."""

from dataclasses import dataclass
from typing import Any

from sb3_signrl.checks import check_choice, check_number
from signrl_envs.ranges import check_count

PAPER_HYPERPARAMS: dict[str, Any] = {
    "n_particles": 30,
    "n_eval_episodes": 1,
    "inertia": 0.9,
    "cognitive": 0.5,
    "social": 0.3,
    "common_starts": False,
    "rescore": False,
    "turbulence": 0.0,
    "blend_leader": False,
    "adapt_gains": False,
    "centre_outputs": False,
    "cooling": False,
    "restarts": False,
    "initial_weights": "glorot",
    "selection": "average_return",
    "normalize_observations": False,
}
"""Pseudocode 1 of the SIGNRL paper: `SIGNRL("MlpPolicy", env, **PAPER_HYPERPARAMS)`."""


@dataclass(frozen=True)
class Settings:
    """See `SIGNRL` for their meanings."""

    n_particles: int
    n_eval_episodes: int | None
    inertia: float
    cognitive: float
    social: float
    common_starts: bool
    rescore: bool
    turbulence: float
    blend_leader: bool
    adapt_gains: bool
    centre_outputs: bool
    cooling: bool
    restarts: bool
    initial_weights: str
    selection: str
    normalize_observations: bool
    risk: str | float

    def __post_init__(self) -> None:
        check_count("n_particles", self.n_particles)
        if self.n_eval_episodes is not None:
            check_count("n_eval_episodes", self.n_eval_episodes)
        check_number("inertia", self.inertia, 0, 1)
        for name in ("cognitive", "social", "turbulence"):
            check_number(name, getattr(self, name))
        for name in (
            "common_starts",
            "rescore",
            "blend_leader",
            "adapt_gains",
            "centre_outputs",
            "cooling",
            "restarts",
            "normalize_observations",
        ):
            check_choice(name, getattr(self, name), (True, False))
        check_choice("initial_weights", self.initial_weights, ("wide", "glorot", "unit_interval"))
        check_choice("selection", self.selection, ("champion", "leader", "average_return"))
        if self.risk not in ("mean", "worst") and not (isinstance(self.risk, float) and 0 < self.risk <= 1):
            raise ValueError(
                f"`risk` is {self.risk!r}. Give 'mean', 'worst', or the share of worst episodes, such as 0.2."
            )
