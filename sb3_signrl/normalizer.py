"""Fits the mean and gain that turn observations of any units into a network's inputs."""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.rollout.base import Episodes
from sb3_signrl.tally import Moments, first_observations, pool
from signrl_envs.jit import jit

MEMORY = 0.98  # The weight that earlier observations keep in each generation.
NARROWEST = 0.1  # A deviation counts as at least this share of the widest that it has been.
FIRST_REACH, REACH = 4.0, 1.2  # How far an episode counts, in deviations of the starts and later of all steps.


class Normalizer(NamedTuple):
    moments: Moments
    spread: np.ndarray  # The widest that each standard deviation has been.
    mean: np.ndarray
    gain: np.ndarray

    @classmethod
    def unfitted(cls, mean: np.ndarray, gain: np.ndarray) -> "Normalizer":
        zeros = np.zeros(len(mean))
        return cls(Moments(0.0, zeros, zeros), zeros, mean, gain)

    def fit(self, episodes: Episodes, measured: np.ndarray) -> "Normalizer":
        """Take in these episodes. Inputs that are not `measured` keep their mean and gain."""
        n, mean, variance = self.moments
        reach = REACH * _deviations(variance, self.spread)
        if n == 0:
            starts = np.nan_to_num(first_observations(episodes.tallies), posinf=0, neginf=0)
            mean = starts[0] + (starts - starts[0]).mean(axis=0)
            reach = FIRST_REACH * (starts - starts[0]).std(axis=0) * measured
        moments = pool(episodes.tallies, episodes.returns, Moments(MEMORY * n, mean, variance), reach)
        return Normalizer(moments, *_scales(*moments[1:], measured, self.spread, self.mean, self.gain))


@jit
def _deviations(variance: np.ndarray, spread: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(variance), NARROWEST * spread) * (spread > 0)


@jit
def _scales(
    centre: np.ndarray,
    variance: np.ndarray,
    measured: np.ndarray,
    spread: np.ndarray,
    mean: np.ndarray,
    gain: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """
    The next spread, mean and gain.

    A better controller sees narrower observations, and gains that followed would rise until it chattered.
    So only their ratios follow. Their geometric mean stays that of the widest deviations.
    """
    spread, mean, gain = spread.copy(), mean.copy(), gain.copy()
    for i in range(len(measured)):
        if measured[i]:
            mean[i], spread[i], gain[i] = centre[i], max(spread[i], math.sqrt(variance[i])), 0.0
    deviation = _deviations(variance, spread)
    varying = [i for i in range(len(measured)) if measured[i] and spread[i] > 1e-12 * abs(mean[i])]
    narrowing = 0.0
    for i in varying:
        narrowing += math.log(deviation[i] / spread[i]) / len(varying)
    for i in varying:  # A constant keeps a gain of 0.
        gain[i] = math.exp(narrowing) / deviation[i]
    return spread, mean, gain
