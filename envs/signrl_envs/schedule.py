"""Disturbances over time, built from impulses, steps and noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from signrl_envs.compiling.jit import inline, jit
from signrl_envs.ranges import Value, Values, limits
from signrl_envs.simulation import noise

# The columns of a table of events. Start, length and size take two each, for the ends of their range.
_INPUT = 0
_START = 1
_LENGTH = 3
_SIZE = 5
_STD = 7
_COLUMNS = 8


@dataclass(frozen=True)
class Impulse:
    """`size` during the one step numbered `at`, counting from 0. Either may be a `Uniform`."""

    at: Value
    size: Values


@dataclass(frozen=True)
class Step:
    """`size` from step `at` on, for `length` steps or to the end. Each may be a `Uniform`."""

    at: Value
    size: Values
    length: Value | None = None


@dataclass(frozen=True)
class Noise:
    """Gaussian noise, new at each step from `at` on, and determined by the episode's seed."""

    std: Values
    at: Value = 0
    length: Value | None = None


Event = Impulse | Step | Noise

PAPER_SCHEDULE: tuple[Event, ...] = (
    *(Impulse(at, 15.0) for at in (200, 225, 250)),
    Step(701, 8.0, length=49),
    *(Impulse(at, -15.0) for at in (1300, 1325, 1350)),
    Step(1701, -8.0, length=49),
)
"""The forces in newtons that the SIGNRL paper's authors recorded, for episodes of 2,000 steps."""


def tabulate(schedule: Sequence[Event], n_inputs: int) -> np.ndarray:
    """One row for each event and input. A lone size applies to every input."""
    rows = []
    for event in schedule:
        if not isinstance(event, Event):
            raise ValueError(f"`schedule` holds {event!r}. Build it from Impulse, Step and Noise.")
        length = 1 if isinstance(event, Impulse) else event.length
        starts = limits("at", event.at, 1)[:, 0]
        lengths = (math.inf, math.inf) if length is None else limits("length", length, 1)[:, 0]
        sizes = limits("size", getattr(event, "size", 0.0), n_inputs)
        stds = limits("std", getattr(event, "std", 0.0), n_inputs)[1]
        if min(starts[0], lengths[0], stds.min()) < 0:
            raise ValueError(f"`schedule` holds {event!r}. Its `at`, `length` and `std` must be 0 or more.")
        rows += [(i, *starts, *lengths, *sizes[:, i], stds[i]) for i in range(n_inputs)]
    return np.array(rows, dtype=float).reshape(-1, _COLUMNS)


@jit
def add_events(events: np.ndarray, first: int, seeds: np.ndarray, steps: np.ndarray, out: np.ndarray) -> None:
    """
    Add what the events exert at each episode's step to out[input, episode].

    :param first: The number of the first row, which gives each row its own random numbers.
    """
    earliest = math.inf
    latest = 0.0
    for step in steps:
        earliest = min(earliest, step)
        latest = max(latest, step)
    for row in range(len(events)):
        # Plain numbers: a view of the row would cost atomic reference counts.
        i = int(events[row, _INPUT])
        starts = (events[row, _START], events[row, _START + 1])
        lengths = (events[row, _LENGTH], events[row, _LENGTH + 1])
        sizes = (events[row, _SIZE], events[row, _SIZE + 1])
        std = events[row, _STD]
        if latest + 1 <= starts[0] or earliest >= starts[1] + lengths[1]:
            continue
        # A row has 4 channels: start, length, size and noise. An event's inputs share the first two.
        own = noise.DISTURBANCE + 4 * (first + row)
        timing = own - 4 * i
        for k in range(len(seeds)):
            size = noise.between(sizes[0], sizes[1], seeds[k], own + 2)
            if _is_on(starts, lengths, seeds[k], steps[k], timing):
                out[i, k] += size
        for k in range(len(seeds) if std > 0 else 0):
            if _is_on(starts, lengths, seeds[k], steps[k], timing):
                out[i, k] += std * noise.normal(seeds[k], int(steps[k]), own + 3)


@inline
def _is_on(starts: tuple[float, float], lengths: tuple[float, float], seed: int, step: float, channel: int) -> bool:
    start = np.floor(noise.between(starts[0], starts[1], seed, channel))
    length = noise.between(lengths[0], lengths[1], seed, channel + 1)
    return (start <= step) & (step < start + length)
