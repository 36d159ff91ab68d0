"""
Chooses the policy that the user gets, and tells whether it still improves.

A leader may look fine on a few episodes and still fail from one start in twenty. So it replaces the best only by
winning a match on fresh episodes. Matches grow with the steps spent, so ever rarer failures come to light.
The starts that failed are kept, for the swarm to practise on.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Parameters
from signrl_envs.compiling.jit import jit

GROWTH = 0.07  # A match is due when the steps have grown by this share...
COST = 0.05  # ...and each player gets this share of the new steps.
DEAREST = 6  # A match that is larger than that waits for this many times a player's steps.
MOST_EPISODES = 2048
PROOF = 0.9  # In standard errors. Under 1, so that a single failure of the best is proof enough...
FIRM_PROOF = 1.9  # ...but it takes four, for a player that usually does clearly worse.
CLEARLY = 0.03  # As a share of `Record.scale`.
TOLERANCE = 0.005  # A smaller improvement does not matter, as a share of `Record.scale`.
DRIFT_MARGIN = 0.2  # As a share of that.
OUTLIER = 5.0  # A hard start scores this many interquartile ranges below the lower quartile.
FEWEST_FOR_OUTLIERS = 16
MOST_HARD_SEEDS = 16


class Record(NamedTuple):
    """The best controller of one swarm, and how it has improved."""

    best: Parameters
    first: float = -math.inf  # The median score of the first generation. Unknown after a warm start.
    level: float = -math.inf  # The median score of the best, in its latest match.
    steps: int = 0
    improved_at: int = 0  # The steps at the last improvement that mattered.
    improvement: float = 0.0  # Since then.
    gain: float = 0.0  # All improvement since the latest cool spell began.
    matched_at: int = 0
    hard_seeds: np.ndarray = np.empty(0, np.int64)

    @property
    def scale(self) -> float:
        """The size of the score, or of its climb if that is less: a reward may hold a large constant."""
        return min(abs(self.level), abs(self.level - self.first)) if self.level > -math.inf else math.inf

    @property
    def tolerance(self) -> float:
        return TOLERANCE * self.scale

    @property
    def relative_gain(self) -> float:
        return self.gain / self.scale if self.scale else math.inf

    def renewed(self) -> Record:
        return self._replace(improved_at=self.steps, improvement=0.0)

    def after_match(
        self, leader: Parameters, its_scores: np.ndarray, best_scores: np.ndarray, may_drift: bool = False
    ) -> Record:
        """:param may_drift: A score can be nearly as high at the edge of stability, so a win then takes a margin."""
        margin = DRIFT_MARGIN * self.tolerance if may_drift and self.level > -math.inf else 0.0
        if not self.is_beaten(its_scores - margin, best_scores):
            return self._replace(level=_quartiles(best_scores)[1])
        new = self._replace(best=leader, level=_quartiles(its_scores)[1])
        lead = new.lead(its_scores, best_scores)
        new = new._replace(gain=self.gain + lead)
        improvement = self.improvement + lead
        return new.renewed() if improvement > new.tolerance else new._replace(improvement=improvement)

    def is_beaten(self, scores: np.ndarray, best_scores: np.ndarray) -> bool:
        """A paired t-test, which a tie passes. Fewer scores of -inf win outright."""
        n_more_sound, differences = _paired(scores, best_scores)
        if n_more_sound or not len(differences):
            return n_more_sound > 0
        proof = FIRM_PROOF if _quartiles(differences)[1] < -CLEARLY * self.scale else PROOF
        return _passes_t_test(differences, proof)

    def agree(self, scores: np.ndarray, others: np.ndarray) -> bool:
        """Whether two controllers score alike, episode by episode."""
        return self.lead(np.maximum(scores, others), np.minimum(scores, others)) <= self.tolerance

    def lead(self, scores: np.ndarray, others: np.ndarray) -> float:
        """The mean difference, in which a rare failure counts for no more than the scale."""
        return _clipped_lead(scores, others, self.scale)

    def with_hard_starts(self, seeds: np.ndarray, returns: np.ndarray) -> Record:
        lower, _, upper = _quartiles(returns)
        is_usual = returns >= lower - max(OUTLIER * (upper - lower), CLEARLY * self.scale)
        if len(returns) < FEWEST_FOR_OUTLIERS or not math.isfinite(lower) or is_usual.all():
            return self
        hard = seeds[~is_usual]
        others = self.hard_seeds[~np.isin(self.hard_seeds, hard)]
        return self._replace(hard_seeds=np.append(others, hard)[-MOST_HARD_SEEDS:])


def match_size(steps: int, matched_at: int, episode_length: float, fewest: int) -> int:
    """The episodes for each player, or 0 if no match is due."""
    if steps < (1 + GROWTH) * matched_at:
        return 0
    return max(fewest, min(int(COST * GROWTH * steps / episode_length), MOST_EPISODES))


@jit
def _paired(scores: np.ndarray, others: np.ndarray) -> tuple[int, np.ndarray]:
    """How many more of the scores are not -inf, and the differences where neither is."""
    n_more_sound = n = 0
    differences = np.empty(len(scores))
    for k in range(len(scores)):
        n_more_sound += int(scores[k] > -math.inf) - int(others[k] > -math.inf)
        differences[n] = scores[k] - others[k]
        n += min(scores[k], others[k]) > -math.inf
    return n_more_sound, differences[:n]


@jit
def _passes_t_test(differences: np.ndarray, proof: float) -> bool:
    standard_error = differences.std() / math.sqrt(max(len(differences) - 1, 1))
    return differences.mean() >= proof * standard_error


@jit
def _clipped_lead(scores: np.ndarray, others: np.ndarray, limit: float) -> float:
    total = 0.0
    for k in range(len(scores)):
        if scores[k] != others[k]:
            total += min(max(scores[k] - others[k], -limit), limit)
    return total / len(scores)


def _quartiles(scores: np.ndarray) -> list[float]:
    ranked = np.sort(scores)
    last = len(scores) - 1
    return [ranked.item(place) for place in (last // 4, last // 2, last - last // 4)]
