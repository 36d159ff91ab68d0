"""The hyperparameters of SIGNRL."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

from sb3_signrl.checks import check_choice, check_number
from signrl_envs.ranges import check_count

type Share = float
type Risk = str | float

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
    """`SIGNRL` gives their meanings and defaults, and has an attribute for each. Each is checked by its type."""

    n_particles: int
    n_eval_episodes: int | None
    inertia: Share
    cognitive: float
    social: float
    gamma: Share
    normalize_observations: bool
    common_starts: bool
    rescore: bool
    turbulence: float
    blend_leader: bool
    adapt_gains: bool
    centre_outputs: bool
    cooling: bool
    restarts: bool
    initial_weights: Literal["both", "linear", "wide", "glorot", "unit_interval"]
    selection: Literal["champion", "leader", "average_return"]
    risk: Risk
    horizon: int | None
    episode_limit: int
    backend: Literal["auto", "compiled", "episodes", "stepped"]
    n_threads: int | None

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> Settings:
        return cls(**{field.name: attributes[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        for field in fields(self):
            _check(field.name, getattr(self, field.name), field.type)


def _check(name: str, value: Any, kind: Any) -> None:
    if kind is bool:
        check_choice(name, value, (True, False))
    elif get_origin(kind) is Literal:
        check_choice(name, value, get_args(kind))
    elif kind is float:
        check_number(name, value)
    elif kind is Share:
        check_number(name, value, 0, 1)
    elif kind is Risk:
        if value not in ("mean", "worst") and not (isinstance(value, float) and 0 < value <= 1):
            raise ValueError(f"`risk` is {value!r}. Give 'mean', 'worst', or the share of worst episodes, such as 0.2.")
    elif kind is int or value is not None:
        check_count(name, value)
