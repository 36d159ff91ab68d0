"""Fits the mean and scale that turn observations of any units into a network's inputs."""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.tally import Moments, first_observations, pool, samples
from sb3_signrl.rollout.base import Episodes
from signrl_envs.compiling.jit import jit

SHORTEST_MEMORY = 50  # In generations. Later it is a quarter of the swarm's age, so that the inputs come to rest.
NARROWEST = 0.1  # A deviation counts as at least this share of the widest that it has been.
FIRST_REACH = 4.0  # How far an episode counts, in deviations of the starts...
REACH = 1.2  # ...and later of all steps.


class Normalizer(NamedTuple):
    moments: Moments
    spread: np.ndarray  # The widest that each standard deviation has been.
    mean: np.ndarray
    input_scale: np.ndarray

    @classmethod
    def unfitted(cls, mean: np.ndarray, input_scale: np.ndarray) -> Normalizer:
        zeros = np.zeros(len(mean))
        return cls(Moments(0.0, zeros, zeros), zeros, mean, input_scale)

    def fit(self, episodes: Episodes, measured: np.ndarray, age: int = 0) -> Normalizer:
        """Take in these episodes. Inputs that are not `measured` keep their mean and scale."""
        n, mean, variance = self.moments
        if n == 0:
            starts = np.nan_to_num(first_observations(episodes.tallies, len(mean)), posinf=0, neginf=0)
            mean = starts[0] + (starts - starts[0]).mean(axis=0)
            reach = FIRST_REACH * (starts - starts[0]).std(axis=0)
        else:
            reach = REACH * _deviations(self.moments, self.spread)
        kept = 1 - 1 / max(SHORTEST_MEMORY, age / 4)
        moments = pool(episodes.tallies, episodes.returns, Moments(kept * n, mean, variance), reach * measured)
        new = Normalizer(moments, self.spread.copy(), self.mean.copy(), self.input_scale.copy())
        _set_scales(moments.mean, _deviations(moments, self.spread), measured, *new[1:])
        return new

    def sampled(self, episodes: Episodes) -> tuple[np.ndarray, np.ndarray]:
        """The normalised inputs and the memory at each sampled step that is sound."""
        n = len(self.mean)
        rows = samples(episodes.tallies, n)
        rows = rows[np.abs(rows).max(axis=1) < 1e30]
        return (rows[:, :n] - self.mean) * self.input_scale, rows[:, n:]

    def of_early_steps(self, episodes: Episodes, measured: np.ndarray) -> Normalizer:
        """From the starts and the sampled steps, where these differ. An unstable plant has not yet run away there."""
        n = len(measured)
        starts = first_observations(episodes.tallies, n)
        seen = np.vstack([starts, samples(episodes.tallies, n)[:, :n]])
        with np.errstate(all="ignore"):
            mean = starts.mean(axis=0)
            deviation = np.sqrt(np.mean(np.square(seen - mean), axis=0))
            varies = measured & (deviation > 1e-12 * np.abs(mean)) & np.isfinite(deviation)
            return self._replace(
                mean=np.where(varies, mean, self.mean), input_scale=np.where(varies, 1 / deviation, self.input_scale)
            )


def _deviations(moments: Moments, spread: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(moments.variance), NARROWEST * spread)


@jit
def _set_scales(
    centre: np.ndarray,
    deviation: np.ndarray,
    measured: np.ndarray,
    spread: np.ndarray,
    mean: np.ndarray,
    input_scale: np.ndarray,
) -> None:
    """
    A better controller sees narrower observations, and scales that followed would rise until it chattered.
    So only their ratios follow. Their geometric mean stays that of the widest deviations.
    """
    narrowing = 0.0
    n_varying = 0
    for i in range(len(measured)):
        if measured[i]:
            mean[i] = centre[i]
            spread[i] = max(spread[i], deviation[i])
            input_scale[i] = 0.0
            if spread[i] > 1e-12 * abs(mean[i]):  # A constant is ignored.
                input_scale[i] = 1 / deviation[i]
                narrowing += math.log(deviation[i] / spread[i])
                n_varying += 1
    for i in range(len(measured)):
        if measured[i] and n_varying:
            input_scale[i] *= math.exp(narrowing / n_varying)
