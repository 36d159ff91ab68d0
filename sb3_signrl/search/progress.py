"""
Tells from a swarm's scores whether it still climbs, and if not, why.

Where particles often beat their leader and yet nothing improves, the swarm is wandering, and should cool.
Where they seldom do, it sits on a peak, and only a new start can find a higher one.
Every measure is a ratio of differences, so the units of the reward do not matter.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.search.swarm import rank

# An average forgets in proportion to the steps that the swarm has lived, so no budget or episode length is built in.
RECENT, EARLIER = 7.0, 1.5
LUCK_RATE, UNLUCKY, LUCKY = 0.06, 0.2, 0.25
COOL_AGE, COOL_PACE, COOL_RATE, COLDEST = 8, 0.05, 0.05, 0.3
STALL_AGE, STALL_PACE = 35, 0.06
MARGIN = 0.1  # As a share of the climb.


class Progress(NamedTuple):
    steps: int = 0
    first: float = math.nan  # The median score of random weights. Unknown after a warm start.
    recent: float = 0.0  # Two running averages of a score near the top.
    earlier: float = 0.0
    room: float = 0.0  # Between the top score and the median.
    luck: float = 0.2  # The share of particles that beat their leader.
    heat: float = 1.0  # Multiplies the turbulence.

    def after(self, scores: np.ndarray, leader_score: float, steps: int, age: int) -> Progress:
        """Take in a generation of a swarm of this age. At least one score must be finite."""
        ranked, middle = rank(scores)
        top, median = float(ranked[-1]), float(ranked[middle])
        lucky = int(np.count_nonzero(scores > leader_score)) / len(scores)
        level, kept = top + 0.15 * (median - top), self.steps / (self.steps + max(steps, 1))
        new = Progress(
            self.steps + steps,
            median if age == 0 else self.first,
            level + kept**RECENT * (self.recent - level),
            level + kept**EARLIER * (self.earlier - level),
            top - median + kept**RECENT * (self.room - top + median),
            self.luck + LUCK_RATE * (lucky - self.luck),
        )
        wandering = age >= COOL_AGE and new._slower_than(COOL_PACE) and new.luck > LUCKY
        return new._replace(heat=min(max(self.heat * math.exp(-COOL_RATE if wandering else COOL_RATE), COLDEST), 1.0))

    def has_stalled(self, age: int) -> bool:
        return age >= STALL_AGE and self._slower_than(STALL_PACE) and self.luck < UNLUCKY

    @property
    def margin(self) -> float:
        """A difference between scores that matters."""
        return self.room if math.isnan(self.first) else MARGIN * abs(self.recent - self.first)

    def _slower_than(self, pace: float) -> bool:
        """Whether the latest gain, with a little credit for room to gain more, is under this share of the climb."""
        climb = self.recent - self.first
        return climb > 0 and self.recent - self.earlier + 0.05 * self.room < pace * climb
