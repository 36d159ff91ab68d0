"""
Learns the shape of the turbulence from the ranking, for a law with few parameters.

This is the rank-mu update of CMA-ES, in the multiplicative form of Beyer and Sendhoff (2017), which needs no
decomposition. A direction in which the better particles went far grows, and one in which they stayed near shrinks.
"""

from typing import NamedTuple

import numpy as np

RATE = 0.5  # For few parameters. It falls with their number, as there is more to learn from each generation.
FEW = 6
WIDEST = 1.0  # No coordinate's steps grow past this many times its first.


class Covariance(NamedTuple):
    """A position stands for the genome's coordinates `origin + position @ basis`."""

    origin: np.ndarray
    basis: np.ndarray

    @classmethod
    def round(cls, n: int) -> Covariance:
        return cls(np.zeros(n), np.eye(n))

    def apply(self, positions: np.ndarray) -> np.ndarray:
        return (self.origin + positions @ self.basis).astype(np.float32)

    def fit(self, positions: np.ndarray, scores: np.ndarray, leader: np.ndarray) -> Covariance:
        """Take in the scores of these positions. The origin moves to the leader."""
        n_particles, n = positions.shape
        steps = positions.astype(float)
        size = np.square(steps).mean()
        places = np.sort(scores).searchsorted(scores)  # Ties share one.
        weights = np.maximum(np.log(n_particles / 2 + 1) - np.log(n_particles - places), 0)
        basis = self.basis
        if size > 0 and weights.any():
            excess = (steps.T * (weights / weights.sum() - 1 / n_particles)) @ steps / size
            basis = basis + RATE / (1 + (n / FEW) ** 1.5) / 2 * excess @ basis
        basis = basis / np.maximum(np.linalg.norm(basis, axis=0) / WIDEST, 1)
        return Covariance(self.origin + leader @ self.basis, basis)
