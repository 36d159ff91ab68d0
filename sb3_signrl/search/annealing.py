"""
Refining goes in spells, cool and hot in turn. Each starts from the swarm's best, and its temperature falls to 0.

As in threshold accepting, a particle counts as a success if it trails its leader by less than the temperature. So the
step size suits a gentle plant, and one that soon crashes.
A hot spell sees past local optima, and a cool one finds the last digits.
"""

import math
from typing import NamedTuple

# Temperatures are shares of the score's scale.
HOT = 1.2
WARMEST = 0.2  # Of a cool spell.
COOLEST = 0.08
HEAT_PER_GAIN = 2.0
HOT_POWER = 1.5  # The temperature follows this power of the time that remains.
COOL_POWER = 3.0

SHORTEST_COOL = 250  # Lengths are in generations of the fewest episodes.
SHORTEST_HOT = 400  # It could not recover from the heat in less.
LONGEST_HOT = 900
HOT_SHARE = 0.8  # Of the steps so far, at most.
LAST_END = 119_000_000  # Just before the cap on a run. A cool spell ends at this step, or at a half or double of it.


class Spell(NamedTuple):
    """Its times are the steps of the whole search."""

    began_at: int
    ends_at: int
    heat: float  # Its first temperature.

    @classmethod
    def cool(cls, steps: int, generation_steps: float, gain: float) -> Spell:
        """:param gain: The recent improvement, which is the best guess of what is left to gain."""
        earliest = steps + SHORTEST_COOL * generation_steps
        ends_at = LAST_END * 2.0 ** math.ceil(math.log2(earliest / LAST_END))
        return cls(steps, round(ends_at), min(max(HEAT_PER_GAIN * gain, COOLEST), WARMEST))

    @classmethod
    def hot(cls, steps: int, generation_steps: float) -> Spell | None:
        """None while the search is too young to afford one."""
        length = min(HOT_SHARE * steps, LONGEST_HOT * generation_steps)
        return cls(steps, steps + round(length), HOT) if length >= SHORTEST_HOT * generation_steps else None

    @property
    def is_hot(self) -> bool:
        return self.heat > WARMEST

    def temperature(self, steps: int) -> float:
        remaining = max(self.ends_at - steps, 0) / (self.ends_at - self.began_at)
        return self.heat * remaining ** (HOT_POWER if self.is_hot else COOL_POWER)
