"""A search of the unit cube for its worst points: the centre, the corners, random draws, then compass search."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_FIRST_STEP = 0.5
_LAST_STEP = 1e-3
_MOST_SEEDS = 2**31


class Point(NamedTuple):
    place: tuple[float, ...]
    seed: int  # Of the noise.


type Severity = Callable[[Point], tuple[float, ...]]
"""Higher is worse, and later entries break ties. Nothing is worse than infinity."""


def survey(n_axes: int, n_points: int, seed: int) -> list[Point]:
    """The centre, then corners and random draws in turn. A shorter survey is the beginning of a longer one."""
    rng = np.random.default_rng(seed)
    corners = _corners(n_axes, rng)
    places = [(0.5,) * n_axes]
    while len(places) < n_points:
        places += itertools.islice(corners, 1)
        places.append(tuple(rng.random(n_axes).tolist()))
    return [Point(place, (seed + k) % _MOST_SEEDS) for k, place in enumerate(places[:n_points])]


def _corners(n_axes: int, rng: np.random.Generator) -> Iterator[tuple[float, ...]]:
    """Each corner once, in a random order."""
    seen: set[tuple[float, ...]] = set()
    while len(seen) < 2**n_axes:
        corner = tuple(rng.integers(2, size=n_axes).astype(float).tolist())
        if corner not in seen:
            seen.add(corner)
            yield corner


def climb(severity: Severity, starts: Sequence[Point], is_spent: Callable[[], bool]) -> None:
    """Compass search from the worst start, then from the next. `severity` keeps what it is asked."""
    for point in sorted(starts, key=severity, reverse=True):
        worst = severity(point)
        step = _FIRST_STEP
        while step >= _LAST_STEP:
            before = worst
            for axis, sign in itertools.product(range(len(point.place)), (1, -1)):
                if is_spent() or worst[0] == np.inf:
                    return
                trial = _moved(point, axis, sign * step)
                if severity(trial) > worst:
                    point = trial
                    worst = severity(trial)
            if worst == before:
                step /= 2


def _moved(point: Point, axis: int, step: float) -> Point:
    place = list(point.place)
    place[axis] = min(max(place[axis] + step, 0.0), 1.0)
    return point._replace(place=tuple(place))
