"""All that training has learned, and its form in a model file."""

import io
import re
import typing
from typing import Any, NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Parameters
from sb3_signrl.search.contest import Contest
from sb3_signrl.search.genome import Genome
from sb3_signrl.search.normalizer import Normalizer
from sb3_signrl.search.progress import Progress
from sb3_signrl.search.swarm import SwarmState, new_key


class Attempt(NamedTuple):
    """One swarm, and what gives its positions their meaning."""

    swarm: SwarmState
    genome: Genome
    normalizer: Normalizer
    frozen: bool  # Whether the normaliser stays as it is.
    episode_length: float
    progress: Progress = Progress()


class SearchState(NamedTuple):
    """It is replaced whole after each generation."""

    main: Attempt
    contest: Contest
    starts_repeat: bool = True  # False once equal seeds have given different starts.
    steps: int = 0
    scout: Attempt | None = None  # A new start, while the main swarm has stalled.
    scout_due: int = 0  # No new scout starts before this many steps.
    main_due: int = 0  # Beside a scout, the main swarm plays next at this many steps.

    @property
    def scouting(self) -> bool:
        """Whether the next generation is the scout's."""
        return self.scout is not None and self.steps < self.main_due

    @property
    def active(self) -> Attempt:
        return self.scout if self.scout and self.scouting else self.main

    @property
    def champion(self) -> Parameters:
        return self.contest.champion

    @property
    def key(self) -> int:
        return self.main.swarm.key

    def reseeded(self, seed: int) -> SearchState:
        main = self.main._replace(swarm=self.main.swarm._replace(key=new_key(seed)))
        return self._replace(main=main, scout=None)

    def to_bytes(self) -> bytes:
        """An .npz archive, so that opening a saved search depends on no class of ours."""
        np.savez(stream := io.BytesIO(), **_flatten(self, ""))
        return stream.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes, format_version: int) -> SearchState:
        arrays = {name: a.item() if a.ndim == 0 else a for name, a in np.load(io.BytesIO(data)).items()}
        if format_version == 1:
            arrays = {_FORMAT_1_PLACES.get(name.split(".")[0], "") + name: value for name, value in arrays.items()}
            arrays |= {
                f"contest.challenger.{name}": arrays[f"contest.champion.{name}"] for name in ("weights", "mean", "gain")
            }
        arrays = {re.sub(r"^(contest.*)gain$", r"\1input_scale", name): value for name, value in arrays.items()}
        return _build(cls, arrays, "")


# Format 1 had one swarm and no record of its progress. Fields that a file lacks take their defaults.
_FORMAT_1_PLACES = {
    **dict.fromkeys(("swarm", "genome", "frozen", "episode_length"), "main."),
    **dict.fromkeys(Normalizer._fields, "main.normalizer."),
    "champion": "contest.",
}


def _flatten(group: Any, prefix: str) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for name, value in group._asdict().items():
        if value is not None:
            arrays |= _flatten(value, f"{prefix}{name}.") if isinstance(value, tuple) else {prefix + name: value}
    return arrays


def _build(kind: Any, arrays: dict[str, Any], prefix: str) -> Any:
    fields = {}
    for name, hint in kind.__annotations__.items():
        if prefix + name in arrays:
            fields[name] = arrays[prefix + name]
        elif any(key.startswith(f"{prefix}{name}.") for key in arrays):
            fields[name] = _build((typing.get_args(hint) or [hint])[0], arrays, f"{prefix}{name}.")
    return kind(**fields)
