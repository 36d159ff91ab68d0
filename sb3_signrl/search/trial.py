"""The episodes of one generation: who plays, from which seeds, and how the results are read."""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Parameters
from sb3_signrl.rollout.base import Jobs
from signrl_envs.compiling.jit import jit
from signrl_envs.simulation.noise import bits, uniform

LEADER, BEST, RIVAL = range(3)  # The players of a match.
RANKING, SURVEY, MATCH, HARD, MARKS = range(16, 21)  # Streams of random numbers, after the swarm's own.
MATCH_PER_HARD = 8  # At most one in so many of a match's episodes is a hard start.
HARD_WEIGHT = 0.1  # A hard start is rare, so it counts for little unless a particle fails there.


class Layout(NamedTuple):
    """First the ranked rows play. Then the last of them, which is the leader, and any later rows play a match."""

    n_ranked: int
    n_episodes: int
    has_hard_start: bool = False  # As the last of those episodes.
    n_players: int = 0
    match_size: int = 0

    def ranked(self, values: np.ndarray) -> np.ndarray:
        """From a value for each episode, a row for each controller."""
        return values[: self.n_ranked * self.n_episodes].reshape(self.n_ranked, self.n_episodes)

    def matched(self, values: np.ndarray) -> np.ndarray:
        return values[self.n_ranked * self.n_episodes :].reshape(self.n_players, self.match_size)

    def tests(self) -> np.ndarray:
        """The jobs that look for rare failures: the hard starts and the match."""
        n = self.n_ranked * self.n_episodes
        hard = np.arange(self.n_episodes - 1, n * self.has_hard_start, self.n_episodes)
        return np.append(hard, n + np.arange(self.n_players * self.match_size))

    def scores(self, returns: np.ndarray, risk: str | float) -> np.ndarray:
        """One for each ranked row."""
        rows = self.ranked(returns)
        if not self.has_hard_start:
            return score(rows, risk)
        return score(rows[:, :-1], risk) + HARD_WEIGHT * score(rows[:, -1:], risk)


class Trial(NamedTuple):
    parameters: Parameters
    jobs: Jobs
    layout: Layout


def score(returns: np.ndarray, risk: str | float) -> np.ndarray:
    """For each row. It is -inf if any of its returns is not finite."""
    n = returns.shape[1]
    if risk == "mean":
        return _mean_of_first(np.ascontiguousarray(returns), n)
    return _mean_of_first(np.sort(returns), 1 if risk == "worst" else math.ceil(float(risk) * n))


@jit
def _mean_of_first(returns: np.ndarray, n: int) -> np.ndarray:
    scores = np.empty(len(returns))
    for k, row in enumerate(returns):
        scores[k] = row[:n].sum() / n if math.isfinite(row.sum()) else -math.inf
    return scores


@jit
def deal(
    layout: Layout, key: int, stream: int, generation: int, common: bool, hard_seeds: np.ndarray, length: float
) -> Jobs:
    """:param length: Of a typical episode. Marks are spread evenly over it."""
    n_ranked = layout.n_ranked * layout.n_episodes
    n = n_ranked + layout.n_players * layout.match_size
    jobs = Jobs(np.empty(n, np.int64), np.empty(n, np.int64), np.full(n, -1.0))
    for k in range(n_ranked):
        jobs.which[k], episode = divmod(k, layout.n_episodes)
        jobs.seeds[k] = _seed(key + stream, generation, episode if common else k)
        if layout.has_hard_start and episode == layout.n_episodes - 1:
            jobs.seeds[k] = hard_seeds[_seed(key + HARD, generation, 0) % len(hard_seeds)]
        jobs.marks[k] = np.floor(length * uniform(key + MARKS, generation, k))
    for k in range(n_ranked, n):
        player, episode = divmod(k - n_ranked, layout.match_size)
        jobs.which[k] = layout.n_ranked - 1 + player
        jobs.seeds[k] = _seed(key + MATCH, generation, episode)
        if episode < min(len(hard_seeds), layout.match_size // MATCH_PER_HARD):
            jobs.seeds[k] = hard_seeds[-1 - episode]
    return jobs


@jit
def _seed(key: int, generation: int, index: int) -> np.int64:
    """31 bits, which every env's generator accepts."""
    return np.int64(bits(key, generation, index) >> np.uint64(33))
