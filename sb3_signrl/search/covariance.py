"""
Learns the shape of the turbulence from the ranking: the curvature of the cost, and the edges where a loop fails.

This is the active rank-mu update of CMA-ES, in the multiplicative form of Beyer and Sendhoff (2017), which needs no
decomposition. A direction in which the better particles went far grows, and one in which the worse did shrinks.
Each matrix of weights has a factor for its rows and one for its columns. With so few entries they learn quickly.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.search.products import add_product, second_moments
from sb3_signrl.search.swarm import standings
from signrl_envs.compiling.jit import jit

LEFT_RATE = 3.0  # Against the right factor's, which is learned from fewer samples.
FEW_ROWS = 4  # With more rows or columns the rate falls, as there is more to learn from each generation.
FEW_COLUMNS = 12
ENOUGH_PARTICLES = 27  # With fewer it falls too, or chance alone would flatten the steps.


class Factors(NamedTuple):
    """The coordinates Z at these `places` of a position stand for the step left @ Z @ right."""

    places: np.ndarray
    left: np.ndarray
    right: np.ndarray


class Covariance(NamedTuple):
    """A position stands for `origin` plus its shaped steps."""

    origin: np.ndarray
    factors: list[Factors]

    @classmethod
    def round(cls, n_coordinates: int, matrices: list[np.ndarray]) -> Covariance:
        factors = [Factors(places, *(np.eye(n, dtype=np.float32) for n in places.shape)) for places in matrices]
        return cls(np.zeros(n_coordinates, np.float32), factors)

    @property
    def places(self) -> np.ndarray:
        """The coordinates that count."""
        return np.concatenate([one.places for one in self.factors], axis=None)

    def forgotten(self) -> Covariance:
        return self.round(len(self.origin), [one.places for one in self.factors])

    def apply(self, positions: np.ndarray) -> np.ndarray:
        shaped = self.origin[None].repeat(len(positions), 0)
        for one in self.factors:
            add_product(*one, positions, shaped)
        return shaped

    def fit(self, positions: np.ndarray, scores: np.ndarray, rate: float) -> Covariance:
        """Take in the scores of these positions. The steps keep their overall size."""
        factors = self._learned(positions, standings(scores), rate)
        sizes = [len(one.left) * np.vdot(one.right, one.right) for one in factors]
        size = math.sqrt(sum(sizes) / sum([one.places.size for one in factors]))
        return Covariance(self.origin, [Factors(places, left, right / size) for places, left, right in factors])

    def fit_on_plateaus(self, positions: np.ndarray, scores: np.ndarray, rate: float) -> Covariance:
        """For a law's parameters, where a growing step would run off. None grows, and the worse half is not shunned."""
        gains = np.maximum(standings(scores), 0.0)
        ((places, left, right),) = self._learned(positions, gains - gains.mean(), rate)
        return Covariance(self.origin, [Factors(places, left, right / np.maximum(np.linalg.norm(right, axis=0), 1.0))])

    def _learned(self, positions: np.ndarray, weights: np.ndarray, rate: float) -> list[Factors]:
        rate *= min(len(positions) / ENOUGH_PARTICLES, 1.0)
        return [Factors(one.places, *_learn(*one, positions, weights, rate)) for one in self.factors]


@jit
def _learn(
    places: np.ndarray, left: np.ndarray, right: np.ndarray, positions: np.ndarray, weights: np.ndarray, rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """
    left += rate * left @ sum(weight * Z Z'), and right += rate * sum(weight * Z' Z) @ right, for Z of unit size.

    The left factor keeps its size.
    """
    n_rows, n_columns = places.shape
    of_rows, of_columns = second_moments(places, positions, weights)
    left = _plus_product(left, left, of_rows, LEFT_RATE * rate * min(FEW_ROWS / n_rows, 1.0))
    right = _plus_product(right, of_columns, right, rate * min(FEW_COLUMNS / n_columns, 1.0))
    square = 0.0
    for i in range(n_rows):
        for j in range(n_rows):
            square += left[i, j] * left[i, j]
    shrink = np.float32(math.sqrt(n_rows / square))
    for i in range(n_rows):
        for j in range(n_rows):
            left[i, j] *= shrink
    return left, right


@jit
def _plus_product(matrix: np.ndarray, a: np.ndarray, b: np.ndarray, rate: float) -> np.ndarray:
    total = matrix.copy()
    for i in range(len(a)):
        for k in range(len(b)):
            factor = np.float32(rate) * a[i, k]
            for j in range(len(b)):
                total[i, j] += factor * b[k, j]
    return total
