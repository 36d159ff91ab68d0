"""Fits the mean and gain that turn observations of any units into a network's inputs."""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.tally import Moments, first_observations, pool
from sb3_signrl.rollout.base import Episodes
from signrl_envs.compiling.jit import jit

MEMORY = 0.98  # The weight that earlier observations keep in each generation.
NARROWEST = 0.1  # A deviation counts as at least this share of the widest that it has been.
FIRST_REACH, REACH = 4.0, 1.2  # How far an episode counts, in deviations of the starts and later of all steps.


class Normalizer(NamedTuple):
    moments: Moments
    spread: np.ndarray  # The widest that each standard deviation has been.
    mean: np.ndarray
    gain: np.ndarray

    @classmethod
    def unfitted(cls, mean: np.ndarray, gain: np.ndarray) -> Normalizer:
        zeros = np.zeros(len(mean))
        return cls(Moments(0.0, zeros, zeros), zeros, mean, gain)

    def fit(self, episodes: Episodes, measured: np.ndarray) -> Normalizer:
        """Take in these episodes. Inputs that are not `measured` keep their mean and gain."""
        n, mean, variance = self.moments
        if n == 0:
            starts = np.nan_to_num(first_observations(episodes.tallies), posinf=0, neginf=0)
            mean = starts[0] + (starts - starts[0]).mean(axis=0)
            reach = FIRST_REACH * (starts - starts[0]).std(axis=0)
        else:
            reach = REACH * _deviations(self.moments, self.spread)
        moments = pool(episodes.tallies, episodes.returns, Moments(MEMORY * n, mean, variance), reach * measured)
        new = Normalizer(moments, self.spread.copy(), self.mean.copy(), self.gain.copy())
        _set_scales(moments.mean, _deviations(moments, self.spread), measured, *new[1:])
        return new


def _deviations(moments: Moments, spread: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(moments.variance), NARROWEST * spread)


@jit
def _set_scales(
    centre: np.ndarray,
    deviation: np.ndarray,
    measured: np.ndarray,
    spread: np.ndarray,
    mean: np.ndarray,
    gain: np.ndarray,
) -> None:
    """
    A better controller sees narrower observations, and gains that followed would rise until it chattered.
    So only their ratios follow. Their geometric mean stays that of the widest deviations.
    """
    narrowing, n_varying = 0.0, 0
    for i in range(len(measured)):
        if measured[i]:
            mean[i], spread[i], gain[i] = centre[i], max(spread[i], deviation[i]), 0.0
            if spread[i] > 1e-12 * abs(mean[i]):  # A constant is ignored.
                gain[i] = 1 / deviation[i]
                narrowing, n_varying = narrowing + math.log(deviation[i] / spread[i]), n_varying + 1
    for i in range(len(measured)):
        if measured[i] and n_varying:
            gain[i] *= math.exp(narrowing / n_varying)
