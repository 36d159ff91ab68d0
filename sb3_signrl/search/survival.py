"""Measures an env's reward for surviving, which a restless swarm is ranked without."""

import math

import numpy as np

from sb3_signrl.rollout.base import Episodes
from sb3_signrl.search.state import SearchState
from sb3_signrl.search.swarm import median

LONGEST_WAIT = 50  # In generations.


def reward(episodes: Episodes, state: SearchState) -> float:
    """
    The longest episodes' reward for each step, if others lose it by ending early.

    Random controllers show whether there is one. It is exact only once some episodes last to the time limit.
    """
    lengths = episodes.lengths
    longest = lengths == lengths.max()
    rate = median(episodes.returns[longest]) / float(lengths.max())
    is_informed = state.main.swarm.generation == 0 or (state.survival_reward and _reach_time_limit(episodes))
    return rate if is_informed and 0 < rate < math.inf and not longest.all() else state.survival_reward


def is_being_measured(episodes: Episodes, state: SearchState) -> bool:
    """The first scout waits for that. If it were charged too much for surviving, it would learn to fall at once."""
    is_young = state.n_scouts == 0 and state.main.swarm.age < LONGEST_WAIT
    return bool(state.survival_reward) and is_young and not _reach_time_limit(episodes)


def _reach_time_limit(episodes: Episodes) -> bool:
    """Two may tie by chance."""
    return int(np.count_nonzero(episodes.lengths == episodes.lengths.max())) > 2
