"""The phases of a swarm, and the constants of each."""

import enum
import math
from typing import NamedTuple


class Phase(enum.IntEnum):
    """A swarm starts in one of the first three, and ends in the fourth."""

    WIDE = 0
    LINEAR = 1
    RESTLESS = 2  # Linear, and ranked without the reward for surviving.
    REFINING = 3
    TUNING = 4  # The only phase of a fixed law, which has few parameters.


class Schedule(NamedTuple):
    """The step size of a whitened swarm is the RMS change of an output, before it is squashed."""

    first_step: float
    largest_step: float
    annealing_age: float = 0.0  # The smallest step allowed has halved by this age.
    length: float = math.inf  # The phase is over when it stalls after this age...
    overtime: float = 2.0  # ...and at so many times that age in any case.
    patience: float = 1.5  # It has stalled once its steps grow by this factor with no improvement that matters.
    steps_per_age: float = 0.25  # Each particle is scored on this many more steps with every generation...
    most_episodes: int = 4  # ...up to this many episodes.
    success: float = 0.22  # The share of particles that should beat their leader, as in Rechenberg's one-fifth rule.
    first_greed: float = 2.0  # See `swarm.Gait` for these four.
    last_greed: float = 2.0
    repulsion: float = 1.0
    pace: float = 0.55
    covariance_rate: float = 0.09


SCHEDULES = {
    # It must follow its rare discoveries. Within one valley it is better to average.
    Phase.WIDE: Schedule(
        first_step=1.0,
        largest_step=1.0,
        annealing_age=300,
        length=200,
        overtime=1.5,
        patience=2.0,
        steps_per_age=2.0,
        first_greed=7.0,
        last_greed=1.0,
        repulsion=0.5,
    ),
    Phase.LINEAR: Schedule(first_step=0.15, largest_step=0.2, annealing_age=20, length=50, overtime=5.0, success=0.2),
    Phase.RESTLESS: Schedule(first_step=0.6, largest_step=0.6, annealing_age=100, length=150),
    Phase.REFINING: Schedule(first_step=0.05, largest_step=1.0, patience=4.0, success=0.35, covariance_rate=0.04),
    Phase.TUNING: Schedule(
        first_step=1.0,
        largest_step=1.0,
        annealing_age=25,
        length=50,
        steps_per_age=2.0,
        most_episodes=16,
        first_greed=3.0,
        repulsion=0.0,
        pace=1.0,
        covariance_rate=0.14,
    ),
}
