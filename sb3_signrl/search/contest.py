"""
Chooses the policy that the user gets.

A leader may look fine on a few episodes and still fail from one start in twenty. So it stays on as the challenger
while it is ahead of the champion on the same fresh episodes. The smaller its lead, the longer it must keep it.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Parameters

LEADER, CHALLENGER, CHAMPION = -3, -2, -1  # Their rows in a generation, after the particles.
PROOF = 0.1  # The slightest lead must last this share of the swarm's age.


class Contest(NamedTuple):
    champion: Parameters
    challenger: Parameters
    lead: float = -math.inf  # Summed over the generations in which the two have met.
    rounds: int = 0

    @classmethod
    def won_by(cls, controller: Parameters) -> Contest:
        return cls(controller, controller)

    def after(self, played: Parameters, scores: np.ndarray, age: int, margin: float) -> Contest:
        """
        Take in a generation of the main swarm.

        :param margin: A lead that wins at once.
        """
        leader, challenger, champion = scores[LEADER:].tolist()
        if age == 0 or champion == -math.inf:
            return Contest.won_by(played.take([int(scores.argmax())]))
        new = Contest(self.champion, self.challenger, self.lead + challenger - champion, self.rounds + 1)
        if new.lead < 0 <= leader - champion:
            new = Contest(self.champion, played.take([LEADER]), leader - champion, 1)
        needed = margin * max(1 - new.rounds / (PROOF * age), 0)
        return Contest.won_by(new.challenger) if new.lead >= needed else new
