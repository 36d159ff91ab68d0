"""
Shapes the turbulence, so that a step in any direction changes the actions about equally.

A closed loop's signals are strongly correlated, so its weights lie in a narrow valley. Let C = L L' be the second
moment of the signals that a matrix multiplies, and s the sensitivity of the outputs to one of its rows. Then a row of
coordinates z changes that row by z L^-1 / sqrt(s), which makes the valley nearly round. These are the natural
gradient's Kronecker factors (Martens and Grosse, 2015), with only the diagonal of the second.
"""

import math
from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Activity
from sb3_signrl.search.products import add_product
from signrl_envs.compiling.jit import jit

MOST_SIGNALS = 128  # Beyond this, a generation has too few samples for C.
RIDGE = 0.01  # Added to C's diagonal, as a share of it, for signals that depend on each other.
DAMPING = 0.05  # Added to each sensitivity, which bounds the steps of a row that has no effect.
LATER_SHARE = 0.6  # The steps of each matrix after the first, against the first's.
FIRST_RATE = 0.5  # The weight of the n-th fit's samples is this over n...
RATE = 0.1  # ...but no less than this, which halves at `RATE_HALVES` fits.
RATE_HALVES = 100
SLOWEST_RATE = 0.01
PERIOD_GROWTH = 15  # In fits.
LONGEST_PERIOD = 4
REACH = 2.0  # A sample whose inputs' mean square is beyond this is taken for a run-away, and counts ever less.


class Shape(NamedTuple):
    """Of the steps of one matrix."""

    places: np.ndarray  # The indices of its weights.
    moment: np.ndarray  # C
    sensitivity: np.ndarray
    basis: np.ndarray  # L^-1
    row_scale: np.ndarray  # A diagonal matrix.


class Whitening(NamedTuple):
    """A position stands for the weights `origin` plus its shaped steps."""

    origin: np.ndarray
    shapes: list[Shape]
    n_fits: int = 0

    @classmethod
    def around(cls, weights: np.ndarray, matrices: list[np.ndarray], activity: list[Activity]) -> Whitening:
        """With the activity's sensitivities, and signals that are taken to be white."""
        moments = [np.eye(places.shape[1]) for places in matrices]
        sensitivities = [one.sensitivity[: len(places)] for places, one in zip(matrices, activity, strict=False)]
        return cls(weights, _shapes(matrices, moments, sensitivities))

    @property
    def period(self) -> int:
        """The generations between fits. The signals change ever more slowly, and a fit is dear."""
        return min(1 + self.n_fits // PERIOD_GROWTH, LONGEST_PERIOD)

    def decode(self, positions: np.ndarray, weights: np.ndarray) -> None:
        """Fill a row of `weights` for each row of `positions`."""
        weights[: len(positions)] = self.origin
        for shape in self.shapes:
            add_product(shape.places, shape.row_scale, shape.basis, positions, weights)

    def moved_to(self, position: np.ndarray) -> Whitening:
        weights = np.empty_like(self.origin[None])
        self.decode(position[None], weights)
        return Whitening(weights[0], self.shapes, self.n_fits)

    def fit(self, activity: list[Activity], inputs: np.ndarray) -> Whitening:
        """Take in a generation's samples, whose normalised inputs these are."""
        n = self.n_fits
        rate = max(FIRST_RATE / (n + 1), RATE / (1 + n / RATE_HALVES), SLOWEST_RATE)
        trust = 1 / np.square(np.maximum(np.square(inputs).sum(axis=1) / (REACH * inputs.shape[1]), 1.0))
        moments = []
        sensitivities = []
        for shape, (signals, sensitivity) in zip(self.shapes, activity, strict=False):
            moments.append(_follow(shape.moment, np.ascontiguousarray(signals, float), trust, rate))
            sensitivities.append((1 - rate) * shape.sensitivity + rate * sensitivity[: len(shape.places)])
        return Whitening(self.origin, _shapes([shape.places for shape in self.shapes], moments, sensitivities), n + 1)


def _shapes(matrices: list[np.ndarray], moments: list[np.ndarray], sensitivities: list[np.ndarray]) -> list[Shape]:
    shapes: list[Shape] = []
    for places, moment, sensitivity in zip(matrices, moments, sensitivities, strict=True):
        damped = sensitivity + DAMPING
        n_effective = max((sensitivity / damped).sum(), 1.0)  # The rows that have an effect.
        row_scale = (LATER_SHARE if shapes else 1.0) / np.sqrt(len(moment) * n_effective * damped)
        shapes.append(Shape(places, moment, sensitivity, _basis(moment), np.diag(row_scale.astype(np.float32))))
    return shapes


@jit
def _follow(moment: np.ndarray, signals: np.ndarray, trust: np.ndarray, rate: float) -> np.ndarray:
    n = len(moment)
    seen = np.zeros((n, n))
    x = np.ones(n)
    for k in range(len(signals)):
        for i in range(n - 1):
            x[i] = signals[k, i]
        for i in range(n):
            weighted = trust[k] * x[i]
            for j in range(n):
                seen[i, j] += weighted * x[j]
    moment = moment.copy()
    for i in range(n):
        for j in range(n):
            if seen[i, i] > 0 or i != j:  # A silent signal keeps its scale.
                moment[i, j] += rate * (seen[i, j] / seen[-1, -1] - moment[i, j])
    return moment


@jit
def _basis(moment: np.ndarray) -> np.ndarray:
    """
    L^-1, by Gram-Schmidt in the inner product of C.

    LAPACK's threads would cost more than so small a matrix does, and their number could change its last digits.
    """
    n = len(moment)
    basis = np.zeros((n, n))
    images = moment.copy()  # Each row of the basis, times C.
    for i in range(n):
        basis[i, i] = 1.0
        images[i, i] += RIDGE * moment[i, i] + 1e-8
        for k in range(i):
            overlap = images[k, i]
            for j in range(n):
                basis[i, j] -= overlap * basis[k, j]
                images[i, j] -= overlap * images[k, j]
        norm = math.sqrt(images[i, i])
        for j in range(n):
            basis[i, j] /= norm
            images[i, j] /= norm
    return basis.astype(np.float32)
