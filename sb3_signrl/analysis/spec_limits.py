"""The specs as lines that a signal must not cross, for plots."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sb3_signrl.analysis.trajectories import Trajectories
from signrl_envs import Plant
from signrl_envs.specs import (
    Overshoot,
    Peak,
    Recovery,
    SettlingTime,
    Spec,
    SteadyStateError,
    TimeSpec,
    last_sample,
    plant_at,
)


class Limit(NamedTuple):
    kind: str  # "state", "output" or "action".
    place: int
    first: int  # The step from which it applies.
    values: np.ndarray  # For every step.


def spec_limits(played: Trajectories, plant: Plant, specs: Sequence[Spec] | None = None) -> list[Limit]:
    """In the first episode. By default, of the plant's specs that ask for neither other settings nor other loads."""
    if specs is None:
        is_calm = not np.nan_to_num(played.disturbances).any()
        schedules = (None, ()) if is_calm else (None,)
        timed = [spec for spec in plant.specs if isinstance(spec, TimeSpec) and not spec.at]
        specs = [spec for spec in timed if spec.schedule(plant) in schedules]
    return [limit for spec in specs for limit in _limits(spec, played, plant_at(spec, plant))]


def _limits(spec: Spec, played: Trajectories, plant: Plant) -> Iterator[Limit]:
    n_steps = played.states.shape[1]
    if isinstance(spec, Peak):
        kind, (place,), *_ = spec.signal(plant)
        for side in (-1, 1):
            yield Limit(kind, place, 0, np.full(n_steps, spec.about + side * spec.limit))
    if not isinstance(spec, Overshoot | SettlingTime | Recovery | SteadyStateError):
        return
    kind, places, *_ = spec.signal(plant)
    errors = spec.errors(played, plant)
    for k, place in enumerate(places):
        target = played.references[0, :, place] if kind == "output" else np.zeros(n_steps)
        sides = [-1, 1]
        if isinstance(spec, Overshoot):
            first = 0
            width = spec.limit * spec.step_sizes(errors, plant)[k, 0]
            sides = [1 if errors[k, 0, 0] >= 0 else -1]
        elif isinstance(spec, SettlingTime):
            first = last_sample(spec.limit, plant)
            width = spec.within or spec.band * spec.step_sizes(errors, plant)[k, 0]
        elif isinstance(spec, Recovery):
            first = plant.max_steps // 2 + last_sample(spec.limit, plant)
            width = spec.within
        else:
            first = n_steps - max(n_steps // 10, 1)
            width = spec.limit
        yield from (Limit(kind, place, first, target + side * width) for side in sides)
