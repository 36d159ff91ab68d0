"""
Refining goes in spells, cool and hot in turn. Each starts from the swarm's best, and its temperature falls to 0.

As in threshold accepting, a particle counts as a success if it trails its leader by less than the temperature. So the
step size suits a gentle plant, and one that soon crashes.
A hot spell sees past local optima, and a cool one finds the last digits.
"""

import math
from typing import NamedTuple

# Temperatures are shares of the score's scale.
HOT = 2.5
WARMEST = 0.3  # Of a cool spell.
COOLEST = 0.01
HEAT_PER_GAIN = 2.0
POWER = 1.5  # The temperature follows this power of the time that remains.

HOT_LENGTH = 450  # In generations.
SHORTEST_COOL = 350
SHORTEST_FIRST = 600  # For a cool one that comes first, and has the most to gain.
LAST_END = 119_000_000  # Just before the cap on a run. A cool spell ends at this step, or at a half or double of it.


class Spell(NamedTuple):
    """Its times are the steps of the whole search."""

    began_at: int
    ends_at: int
    heat: float  # Its first temperature.

    @classmethod
    def cool(cls, steps: int, generation_steps: float, gain: float, is_first: bool = False) -> Spell:
        """:param gain: The recent improvement, which is the best guess of what is left to gain."""
        earliest = steps + (SHORTEST_FIRST if is_first else SHORTEST_COOL) * generation_steps
        ends_at = LAST_END * 2.0 ** math.ceil(math.log2(earliest / LAST_END))
        return cls(steps, round(ends_at), min(max(HEAT_PER_GAIN * gain, COOLEST), WARMEST))

    @classmethod
    def hot(cls, steps: int, generation_steps: float) -> Spell:
        return cls(steps, steps + round(HOT_LENGTH * generation_steps), HOT)

    def temperature(self, steps: int) -> float:
        return self.heat * (max(self.ends_at - steps, 0) / (self.ends_at - self.began_at)) ** POWER
