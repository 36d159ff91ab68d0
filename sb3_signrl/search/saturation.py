"""
Lets a linear law search its own limits: u = L tanh(law / L), with one L for each output.

A law with high gains and a low limit is often the best, where a current or a speed may not pass a bound. In the weights
it lies at the end of a long and curved valley, which log L makes straight.
"""

from typing import NamedTuple

import numpy as np

HIGH_LIMIT = 8.0  # As good as linear, since an output is squashed well before that.
LOW_LIMIT = 0.5
LOWEST_LIMIT = 0.02
STRIDE = 3.0  # The change of log L for a unit of its coordinate.


class Saturation(NamedTuple):
    """The arrays have an entry for each output."""

    rows: np.ndarray  # The places of the law's gains.
    exits: np.ndarray  # The place of the weight that is L, and of the coordinate that changes it.
    limit: np.ndarray
    widest: np.ndarray  # The L of the weights that it is given, at which they are as good as linear.

    @classmethod
    def of(cls, weights: np.ndarray, rows: np.ndarray, exits: np.ndarray, limit: float) -> Saturation:
        return cls(rows, exits, np.full(len(exits), limit, np.float32), weights[exits])

    def apply(self, positions: np.ndarray, weights: np.ndarray) -> None:
        """To a row of `weights` for each row of `positions`. The gains for small signals stay as they are."""
        limits = self._limits(positions)
        weights[: len(limits), self.rows] *= (self.widest / limits)[..., None]
        weights[: len(limits), self.exits] = limits

    def moved_to(self, position: np.ndarray) -> Saturation:
        return self._replace(limit=self._limits(position))

    def _limits(self, positions: np.ndarray) -> np.ndarray:
        limits = self.limit * np.exp(STRIDE * positions[..., self.exits])
        return np.minimum(np.maximum(limits, LOWEST_LIMIT), self.widest)
