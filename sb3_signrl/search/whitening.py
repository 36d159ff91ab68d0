"""
Shapes the turbulence, so that a step in any direction changes the actions about equally.

A closed loop's signals are strongly correlated, so its weights lie in a narrow valley. Let C = L L' be the second
moment of the signals that a matrix multiplies, and s the sensitivity of the outputs to one of its rows. Then a row of
coordinates z changes that row by z L^-1 / sqrt(s), which makes the valley nearly round. These are the natural
gradient's Kronecker factors (Martens and Grosse, 2015), with only the diagonal of the second.
"""

from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Activity
from signrl_envs.compiling.jit import jit

MOST_SIGNALS = 128  # Beyond this, a generation has too few samples for C.
RIDGE = 0.003  # Added to C's diagonal, as a share of it, for signals that depend on each other.
HIDDEN_RIDGE = 0.03
DAMPING = 0.05  # Added to each sensitivity, which bounds the steps of a row that has no effect.
LAST_SHARE = 0.4
FIRST_RATE = 0.5  # The weight of a generation's samples is this over their number...
RATE = 0.1  # ...but no less than this, which halves at `RATE_HALVES` generations.
RATE_HALVES = 100
SLOWEST_RATE = 0.01
REACH = 2.0  # A sample whose inputs' mean square is beyond this is taken for a run-away, and counts ever less.


class Shape(NamedTuple):
    """Of the steps of one matrix."""

    places: np.ndarray  # The indices of its weights.
    moment: np.ndarray  # C
    sensitivity: np.ndarray
    basis: np.ndarray  # L^-1
    row_scale: np.ndarray


class Whitening(NamedTuple):
    """A position stands for the weights `origin` plus its shaped steps."""

    origin: np.ndarray
    shapes: list[Shape]
    n_fits: int = 0

    @classmethod
    def around(cls, weights: np.ndarray, matrices: list[np.ndarray], activity: list[Activity]) -> Whitening:
        """With the activity's sensitivities, and signals that are taken to be white."""
        shapes = []
        for places, (_, sensitivity) in zip(matrices, activity, strict=False):
            n_rows, n = places.shape
            shape = Shape(places.copy(), np.eye(n), sensitivity[:n_rows].astype(float), *np.empty((2, 0)))
            shapes.append(
                _fit(
                    shape.places,
                    shape.moment,
                    shape.sensitivity,
                    np.empty((0, n - 1)),
                    shape.sensitivity,
                    np.empty(0),
                    0.0,
                    RIDGE,
                    DAMPING,
                    1.0,
                )
            )
        return cls(weights, shapes)

    def decode(self, positions: np.ndarray, weights: np.ndarray) -> None:
        """Fill a row of `weights` for each row of `positions`."""
        weights[: len(positions)] = self.origin
        for shape in self.shapes:
            _add_steps(shape, positions, weights)

    def fit(self, activity: list[Activity], inputs: np.ndarray) -> Whitening:
        """Take in a generation's samples, whose normalised inputs these are."""
        n = self.n_fits
        rate = max(FIRST_RATE / (n + 1), RATE / (1 + n / RATE_HALVES), SLOWEST_RATE)
        trust = _trust(inputs, REACH)
        shapes = []
        for k, (shape, (signals, sensitivity)) in enumerate(zip(self.shapes, activity, strict=False)):
            signals = np.ascontiguousarray(signals, float)
            ridge = HIDDEN_RIDGE if len(self.shapes) > 1 else RIDGE
            shapes.append(
                _fit(
                    *shape[:3],
                    signals,
                    sensitivity.astype(float),
                    trust,
                    rate,
                    ridge,
                    DAMPING,
                    LAST_SHARE if k else 1.0,
                )
            )
        return Whitening(self.origin, shapes, n + 1)


@jit
def _add_steps(shape: Shape, positions: np.ndarray, weights: np.ndarray) -> None:
    n_rows, n = shape.places.shape
    step = np.empty(n, np.float32)
    for k in range(len(positions)):
        for row in range(n_rows):
            step[:] = 0.0
            for i in range(n):
                z = shape.row_scale[row] * positions[k, shape.places[row, i]]
                for j in range(n):
                    step[j] += z * shape.basis[i, j]
            for j in range(n):
                weights[k, shape.places[row, j]] += step[j]


@jit
def _trust(inputs: np.ndarray, reach: float) -> np.ndarray:
    """Weights for the samples, which sum to 1."""
    trust = np.empty(len(inputs))
    for k in range(len(inputs)):
        trust[k] = 1 / max(1.0, np.square(inputs[k]).mean() / reach) ** 2
    return trust / trust.sum()


@jit
def _fit(
    places: np.ndarray,
    moment: np.ndarray,
    sensitivity: np.ndarray,
    signals: np.ndarray,
    new_sensitivity: np.ndarray,
    trust: np.ndarray,
    rate: float,
    ridge: float,
    damping: float,
    share: float,
) -> Shape:
    n = len(moment)
    seen = np.zeros((n, n))
    x = np.ones(n)
    for k in range(len(signals)):
        for i in range(n - 1):
            x[i] = signals[k, i]
        for i in range(n):
            for j in range(n):
                seen[i, j] += trust[k] * x[i] * x[j]
    moment = moment.copy()
    for i in range(n):
        for j in range(n):
            if seen[i, i] + seen[j, j] > 0:  # A silent signal keeps its scale.
                moment[i, j] += rate * (seen[i, j] - moment[i, j])
    ridged = moment.copy()
    for i in range(n):
        ridged[i, i] += ridge * moment[i, i] + 1e-8
    basis = np.ascontiguousarray(np.linalg.inv(np.linalg.cholesky(ridged))).astype(np.float32)

    sensitivity = sensitivity.copy()
    damped = np.empty(len(sensitivity))
    n_effective = 1e-3  # The rows that have an effect.
    for row in range(len(sensitivity)):
        sensitivity[row] += rate * (new_sensitivity[row] - sensitivity[row])
        damped[row] = sensitivity[row] + damping
        n_effective += sensitivity[row] / damped[row]
    row_scale = np.empty(len(sensitivity), np.float32)
    for row in range(len(sensitivity)):
        row_scale[row] = share / np.sqrt(n * max(n_effective, 1.0) * damped[row])
    return Shape(places, moment, sensitivity, basis, row_scale)
