"""Running sums over the steps of an episode, from which observation statistics are pooled."""

import math
from typing import Any, NamedTuple

import numpy as np

from sb3_signrl.forward import inline
from sb3_signrl.simd import double, if_greater, load, store
from signrl_envs.jit import jit

# A tally is a row of: steps, saturation, the first observation, and the sums of the deviations
# from it and of their squares. Deviations keep their digits where an observation is far from zero.
STEPS, SATURATED, FIRST = 0, 1, 2


class Moments(NamedTuple):
    n: float
    mean: np.ndarray
    variance: np.ndarray


def empty_tallies(n_episodes: int, n_inputs: int) -> np.ndarray:
    return np.zeros((n_episodes, FIRST + 3 * n_inputs))


def first_observations(tallies: np.ndarray) -> np.ndarray:
    return tallies[:, FIRST : FIRST + (tallies.shape[1] - FIRST) // 3]


@inline
def count_step(tally: np.ndarray, observation: np.ndarray, saturation: Any, alive: Any) -> None:
    steps, n = load(tally, STEPS), len(observation)
    for i in range(n):
        value = load(observation, i)
        first = if_greater(steps, 0.0, load(tally, FIRST + i), value)
        deviation = if_greater(alive, 0.0, value - first, 0.0)
        store(tally, FIRST + i, first)
        store(tally, FIRST + n + i, load(tally, FIRST + n + i) + deviation)
        store(tally, FIRST + 2 * n + i, load(tally, FIRST + 2 * n + i) + deviation * deviation)
    store(tally, STEPS, steps + alive)
    store(tally, SATURATED, load(tally, SATURATED) + alive * double(saturation))


@jit
def count_steps(tallies: np.ndarray, episodes: np.ndarray, observations: np.ndarray, saturation: np.ndarray) -> None:
    for row, episode in enumerate(episodes):
        count_step(tallies[episode], observations[row], saturation[row], 1.0)


@jit
def _pool(n: float, mean: np.ndarray, variance: np.ndarray, tallies: np.ndarray, returns: np.ndarray) -> float:
    size = len(mean)
    for episode, tally in enumerate(tallies):
        steps = tally[STEPS]
        if steps == 0 or not math.isfinite(returns[episode] + tally.sum()):
            continue
        n += steps
        share = steps / n
        for i in range(size):
            drift = tally[FIRST + size + i] / steps
            own = max(tally[FIRST + 2 * size + i] / steps - drift * drift, 0.0)
            gap = tally[FIRST + i] + drift - mean[i]
            mean[i] += share * gap
            variance[i] = (1 - share) * (variance[i] + share * gap * gap) + share * own
    return n


def pool(tallies: np.ndarray, returns: np.ndarray, earlier: Moments | None = None) -> Moments:
    """The moments of all sound episodes, merged in order, on top of `earlier` ones."""
    n, mean, variance = earlier or (0.0, *np.zeros((2, first_observations(tallies).shape[1])))
    mean, variance = mean.copy(), variance.copy()
    return Moments(_pool(n, mean, variance, tallies, returns), mean, variance)
