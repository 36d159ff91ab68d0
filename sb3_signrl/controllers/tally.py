"""Running sums over the steps of an episode, from which observation statistics are pooled."""

import math
from typing import Any, NamedTuple

import numpy as np

from sb3_signrl.controllers.simd import double, if_greater, inline, lane_sum, load, store
from signrl_envs.compiling.jit import jit

# A tally is a row of: steps, saturation, the step to sample, the first observation, the sums of the deviations from it
# and of their squares, and the sampled observation and memory. Deviations keep their digits far from zero.
STEPS, SATURATED, MARK, FIRST = range(4)


class Moments(NamedTuple):
    n: float
    mean: np.ndarray
    variance: np.ndarray


def empty_tallies(marks: np.ndarray, n_inputs: int, n_memory: int = 0) -> np.ndarray:
    """:param marks: For each episode, the step to sample. A shorter episode gives its first, and -1 is for none."""
    tallies = np.zeros((len(marks), FIRST + 4 * n_inputs + n_memory))
    tallies[:, MARK] = marks
    return tallies


def first_observations(tallies: np.ndarray, n_inputs: int) -> np.ndarray:
    return tallies[:, FIRST : FIRST + n_inputs]


def samples(tallies: np.ndarray, n_inputs: int) -> np.ndarray:
    """Of the episodes that have a mark."""
    return tallies[tallies[:, MARK] >= 0, FIRST + 3 * n_inputs :]


@inline
def _copy(where: Any, values: np.ndarray, tally: np.ndarray, first: int) -> None:
    for i in range(len(values)):
        store(tally, first + i, if_greater(where, 0.0, load(values, i), load(tally, first + i)))


@inline
def count_step(tally: np.ndarray, observation: np.ndarray, memory: np.ndarray, saturation: Any, alive: Any) -> None:
    steps = load(tally, STEPS)
    n = len(observation)
    starting = if_greater(steps, 0.0, 0.0, alive)
    to_mark = load(tally, MARK) - steps
    sampling = if_greater(to_mark * to_mark, 0.0, starting, alive)
    if lane_sum(sampling):
        _copy(starting, observation, tally, FIRST)
        _copy(sampling, observation, tally, FIRST + 3 * n)
        _copy(sampling, memory, tally, FIRST + 4 * n)
    for i in range(n):
        deviation = if_greater(alive, 0.0, load(observation, i) - load(tally, FIRST + i), 0.0)
        store(tally, FIRST + n + i, load(tally, FIRST + n + i) + deviation)
        store(tally, FIRST + 2 * n + i, load(tally, FIRST + 2 * n + i) + deviation * deviation)
    store(tally, STEPS, steps + alive)
    store(tally, SATURATED, load(tally, SATURATED) + alive * double(saturation))


@jit
def count_steps(
    tallies: np.ndarray, episodes: np.ndarray, observations: np.ndarray, memory: np.ndarray, saturation: np.ndarray
) -> None:
    for row, episode in enumerate(episodes):
        count_step(tallies[episode], observations[row], memory[row], saturation[row], 1.0)


@jit
def _pool(
    n: float, mean: np.ndarray, variance: np.ndarray, tallies: np.ndarray, returns: np.ndarray, reach: np.ndarray
) -> float:
    size = len(mean)
    centre = mean.copy()
    offset = np.empty(size)  # From `centre` to an episode's mean.
    own = np.empty(size)  # An episode's variance.
    for k in range(len(tallies)):
        steps = tallies[k, STEPS]
        check = returns[k]
        excess = math.inf
        for i in range(size):
            drift = tallies[k, FIRST + size + i] / steps
            offset[i] = tallies[k, FIRST + i] - centre[i] + drift
            own[i] = tallies[k, FIRST + 2 * size + i] / steps - drift * drift
            check += own[i]
            if reach[i] > 0:
                excess = min(excess, (own[i] + offset[i] ** 2) / reach[i] ** 2)
        if not math.isfinite(check):
            continue
        shrink = 1 / excess if 1 < excess < math.inf else 1.0
        n += steps
        share = steps / n
        root = math.sqrt(shrink)
        for i in range(size):
            gap = centre[i] - mean[i] + root * offset[i]
            mean[i] += share * gap
            variance[i] = (1 - share) * (variance[i] + share * gap * gap) + share * shrink * max(own[i], 0.0)
    return n


def pool(tallies: np.ndarray, returns: np.ndarray, earlier: Moments, reach: np.ndarray) -> Moments:
    """
    The moments of all sound episodes, merged in order, on top of `earlier` ones.

    :param reach: An episode whose RMS distance from the earlier mean exceeds this in every input is shrunk
        until it does not. Otherwise one run-away of an unstable plant would set the scale for good. 0 sets no limit.
    """
    mean = earlier.mean.copy()
    variance = earlier.variance.copy()
    return Moments(_pool(earlier.n, mean, variance, tallies, returns, reach), mean, variance)
