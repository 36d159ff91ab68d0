"""
The share of a generation's lead that the leader follows.

Moves that keep their direction are signal, and moves that undo each other are luck. So the pace rises with the first
and falls with the second. This is the evolution path of CMA-ES, applied to the mean's learning rate.
"""

import math
from typing import NamedTuple

import numpy as np

PATH_RATE = 0.1  # The path remembers about ten moves.
RATE = 0.035
SLOWEST = 0.08
FASTEST = 0.75


class Pace(NamedTuple):
    value: float
    path: np.ndarray  # A fading sum of the leader's directions, of length 1 if they are random.

    def after(self, move: np.ndarray) -> Pace:
        if not (length := math.sqrt(move @ move)):
            return self
        agreement = float(self.path @ move) / length * math.sqrt(len(move))  # In standard deviations of chance.
        value = min(max(self.value * math.exp(RATE * agreement), SLOWEST), FASTEST)
        return Pace(value, (1 - PATH_RATE) * self.path + math.sqrt(PATH_RATE * (2 - PATH_RATE)) / length * move)
