"""
Learns the shape of the turbulence from the ranking: the curvature of the cost, and the edges where a loop fails.

This is the active rank-mu update of CMA-ES, in the multiplicative form of Beyer and Sendhoff (2017), which needs no
decomposition. A direction in which the better particles went far grows, and one in which the worse did shrinks.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from signrl_envs.compiling.jit import jit

MOST_COORDINATES = 512  # Beyond this it would learn too slowly to repay its cost, which grows with their square.
RATE = 0.12  # For few coordinates. It falls with their number, as there is more to learn from each generation.
FEW = 13
ENOUGH_PARTICLES = 27  # With fewer the rate falls too, or chance alone would flatten the steps.


class Covariance(NamedTuple):
    """The coordinates z at these `places` of a position stand for `origin + z @ basis`."""

    places: np.ndarray
    origin: np.ndarray
    basis: np.ndarray
    rate: float

    @classmethod
    def round(cls, places: np.ndarray, slowest_rate: float = 0.0) -> Covariance | None:
        n = len(places)
        if n > MOST_COORDINATES:
            return None
        rate = max(RATE / (1 + (n / FEW) ** 3), slowest_rate)
        return cls(places, np.zeros(n, np.float32), np.eye(n, dtype=np.float32), rate)

    def forgotten(self) -> Covariance:
        return self._replace(basis=np.eye(len(self.places), dtype=np.float32))

    def apply(self, positions: np.ndarray) -> np.ndarray:
        shaped = positions.copy()
        _shape(self.places, self.origin, self.basis, shaped)
        return shaped

    def moved_to(self, position: np.ndarray) -> Covariance:
        return self._replace(origin=self.apply(position[None])[0, self.places])

    def fit(self, positions: np.ndarray, scores: np.ndarray, is_tuning: bool = False) -> Covariance:
        """
        Take in the scores of these positions. The steps keep their overall size.

        :param is_tuning: A law's parameters have plateaus, on which a growing step would run off. So no coordinate's
            steps then grow past their first size, and the worse half is not shunned.
        """
        ranked = np.sort(scores)
        utility = _utilities(len(scores))
        gains = utility[len(scores) - 1 - ranked.searchsorted(scores)]  # Ties share the worst of their places...
        losses = utility[ranked.searchsorted(scores, "right") - 1] * (not is_tuning)  # ...and here the best.
        basis = self.basis.copy()
        _learn(self.places, basis, positions, gains, losses, self.rate * min(len(scores) / ENOUGH_PARTICLES, 1.0))
        if is_tuning:
            basis /= np.maximum(np.linalg.norm(basis, axis=0), 1.0)
        else:
            basis *= np.float32(1 / math.sqrt(_mean_square(basis) * len(basis)))
        return Covariance(self.places, self.origin, basis, self.rate)


@functools.cache
def _utilities(n: int) -> np.ndarray:
    """For each place, from the first."""
    return np.maximum(math.log(n / 2 + 1) - np.log(np.arange(1, n + 1)), 0)


@jit
def _add_product(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> None:
    """Not by BLAS, whose threads would spin on the cores that the episodes need."""
    n = len(b)
    for i in range(len(a)):
        for k in range(0, n - 3, 4):  # Four terms for each store.
            w, x, y, z = a[i, k], a[i, k + 1], a[i, k + 2], a[i, k + 3]
            for j in range(b.shape[1]):
                total[i, j] += (w * b[k, j] + x * b[k + 1, j]) + (y * b[k + 2, j] + z * b[k + 3, j])
        for k in range(n - n % 4, n):
            for j in range(b.shape[1]):
                total[i, j] += a[i, k] * b[k, j]


@jit
def _steps(places: np.ndarray, basis: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """z, and z @ basis."""
    z = np.empty((len(positions), len(places)), np.float32)
    for k in range(len(z)):
        for i in range(len(places)):
            z[k, i] = positions[k, places[i]]
    steps = np.zeros(z.shape, np.float32)
    _add_product(z, basis, steps)
    return z, steps


@jit
def _shape(places: np.ndarray, origin: np.ndarray, basis: np.ndarray, positions: np.ndarray) -> None:
    steps = _steps(places, basis, positions)[1]
    for k in range(len(steps)):
        for i in range(len(places)):
            positions[k, places[i]] = origin[i] + steps[k, i]


@jit
def _mean_square(matrix: np.ndarray) -> float:
    columns = np.zeros(matrix.shape[1], np.float32)
    for k in range(len(matrix)):
        for i in range(len(columns)):
            columns[i] += matrix[k, i] * matrix[k, i]
    return float(columns.sum() / matrix.size)


@jit
def _learn(
    places: np.ndarray, basis: np.ndarray, positions: np.ndarray, gains: np.ndarray, losses: np.ndarray, rate: float
) -> None:
    """basis += rate * sum(weight * z' z) @ basis, for z of unit size."""
    z, steps = _steps(places, basis, positions)
    size = _mean_square(z)
    if size == 0:
        return
    all_gains = gains.sum()
    all_losses = losses.sum()
    weighted = np.empty((len(places), len(z)), np.float32)
    for k in range(len(z)):
        # Ties can leave either half of the ranking empty.
        gain = gains[k] / all_gains if all_gains else 1 / len(z)
        loss = losses[k] / all_losses if all_losses else 1 / len(z)
        for i in range(len(places)):
            weighted[i, k] = rate * (gain - loss) / size * z[k, i]
    _add_product(weighted, steps, basis)
