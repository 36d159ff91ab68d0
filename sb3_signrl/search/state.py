"""All that training has learned, and its form in a model file."""

import io
import itertools
import typing
from typing import Any, NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Parameters
from sb3_signrl.search.attempt import Attempt
from sb3_signrl.search.migration import migrate
from sb3_signrl.search.normalizer import Normalizer
from sb3_signrl.search.swarm import new_key


class SearchState(NamedTuple):
    """It is replaced whole after each generation."""

    main: Attempt  # Its best is the champion.
    survey: Normalizer  # A random start begins with this one...
    early_survey: Normalizer  # ...and a linear start keeps this one.
    starts_repeat: bool = True  # False once equal seeds have given different starts.
    steps: int = 0
    survival_reward: float = 0.0  # For each step, where episodes can end early and lose it.
    scout: Attempt | None = None  # A rival from another start.
    scout_credit: float = 0.0  # The steps that are owed to it.
    n_scouts: int = 0
    n_beaten: int = 0  # Scouts that have ended since the champion's swarm took over.
    confirmed: bool = False  # Whether one of them ended level with the champion.

    @property
    def scouting(self) -> bool:
        """Whether the next generation is the scout's."""
        return self.scout is not None and self.scout_credit > 0

    @property
    def active(self) -> Attempt:
        return self.scout if self.scout and self.scouting else self.main

    @property
    def champion(self) -> Parameters:
        return self.main.record.best

    @property
    def key(self) -> int:
        return self.main.swarm.key

    def renewed(self) -> SearchState:
        """With no stall or verdict behind it, as for an env that may have changed."""
        return self._replace(main=self.main._replace(record=self.main.record.renewed()), n_beaten=0, confirmed=False)

    def rescored(self) -> SearchState:
        """For scores that have a new meaning. The main swarm gets time to adapt before any scout plays."""
        return self.renewed()._replace(scout=None, scout_credit=-float(self.steps))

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
        arrays = migrate(arrays, format_version)
        state = _build(cls, arrays, "")
        if arrays:
            raise ValueError(f"The model's search has an unknown entry, {min(arrays)!r}. The file is damaged.")
        return state


def _flatten(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, tuple | list):
        return {} if value is None else {name: value}
    parts = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    return {key: leaf for field, part in parts for key, leaf in _flatten(part, _within(name, field)).items()}


def _build(kind: Any, arrays: dict[str, Any], name: str) -> Any:
    """Take the value of this type out of `arrays`. No field has a default here, so none can reset in silence."""

    def has(part: str) -> bool:
        return any(key.startswith(f"{part}.") for key in arrays)

    if typing.get_origin(kind) is typing.Union:
        return _build(typing.get_args(kind)[0], arrays, name) if has(name) else None
    if typing.get_origin(kind) is list:
        parts = itertools.takewhile(has, (_within(name, k) for k in itertools.count()))
        return [_build(typing.get_args(kind)[0], arrays, part) for part in parts]
    if hasattr(kind, "_fields"):
        return kind(*(_build(hint, arrays, _within(name, field)) for field, hint in kind.__annotations__.items()))
    if name not in arrays:
        raise ValueError(f"The model's search lacks the entry {name!r}. The file is damaged.")
    return arrays.pop(name)


def _within(name: str, field: str | int) -> str:
    return f"{name}.{field}" if name else str(field)
