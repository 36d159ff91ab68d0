"""The covariance of the estimates, and the combinations of parameters that the logs cannot tell."""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, signal

from sb3_signrl.identification.likelihood import Likelihood

_RANK = 1e-5  # A parameter's effect that the others can cancel to this share is no effect of its own.
_HIGHEST_ORDER = 20


class Uncertainty(NamedTuple):
    covariance: np.ndarray  # Across the flat directions.
    flat: np.ndarray  # A row for each direction along which no prediction changes.
    whiteness: np.ndarray  # For each signal, the share of its errors' variance that earlier errors do not foretell.


def uncertainty(likelihood: Likelihood, vector: np.ndarray, wanted: np.ndarray, others: np.ndarray) -> Uncertainty:
    """
    Linearise the prediction errors at the estimate.

    :param wanted: The coordinates to report on.
    :param others: Those that are unknown too, and so may take the place of the wanted ones.
    """
    free = np.concatenate([wanted, others])
    errors, slopes = _slopes(likelihood, vector, free)
    sizes = np.linalg.norm(slopes, axis=0)
    has_effect = sizes > 1e-4  # Anything less is rounding.
    sizes[~has_effect] = 1.0
    slopes *= has_effect / sizes

    n = len(wanted)
    shared = linalg.orth(slopes[:, n:], _RANK)
    own = slopes[:, :n] - shared @ (shared.T @ slopes[:, :n])
    left, singular, right = np.linalg.svd(own, full_matrices=False)
    is_told = singular > _RANK
    influence = left[:, is_told] / singular[is_told] @ right[is_told] / sizes[:n]  # Of each error on each estimate.

    covariance = np.zeros((n, n))
    whiteness = []
    columns = likelihood.columns
    for j in range(len(likelihood.layout.sensor)):
        coefficients, variance = _autoregression(errors[columns == j])
        # The errors are white noise through 1 / A(z). So that noise acts through the same filter, backwards in time.
        reach = signal.lfilter([1.0], coefficients, influence[columns == j][::-1], axis=0) if n else influence
        covariance += variance * reach.T @ reach
        whiteness.append(variance / (np.mean(errors[columns == j] ** 2) or math.inf))
    n_fitted = n + likelihood.layout.starts.size
    covariance *= len(errors) / max(len(errors) - n_fitted, 1)
    # Where kinks have stopped the descent short, the way that it had left to go is uncertain too.
    left_to_go = errors @ influence
    covariance += np.outer(left_to_go, left_to_go) * (np.abs(left_to_go) > 2 * np.sqrt(np.diag(covariance))).any()
    return Uncertainty(covariance, _separated(right[~is_told]) / sizes[:n], np.array(whiteness))


def _slopes(likelihood: Likelihood, vector: np.ndarray, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standardised errors, and their central differences with the deviations held, as [error][coordinate]."""
    steps = np.where(np.isin(free, likelihood.layout.noise), 1e-3, np.maximum(likelihood.steps_in(free), 1e-5))
    units = likelihood.units[free]
    is_inside = vector[free] - steps * units > likelihood.layout.bounds()[0, free]
    above = likelihood.nudged(vector, free, steps * units)
    below = likelihood.nudged(vector, free, -steps * units * is_inside)
    errors, deviations = above[0]
    change = (above[1:].prod(axis=1) - below[1:].prod(axis=1)) / deviations
    return errors, np.nan_to_num(change.T / (steps * (1 + is_inside)), posinf=0.0, neginf=0.0)


def _autoregression(errors: np.ndarray) -> tuple[np.ndarray, float]:
    """The coefficients of A(z) and the variance of the noise, by Yule-Walker, at the order with the lowest BIC."""
    n = len(errors)
    lags = np.array([errors[k:] @ errors[: n - k] for k in range(1 + min(_HIGHEST_ORDER, n // 10))]) / n
    fits = [(np.ones(1), float(lags[0]))]
    for order in range(1, len(lags) if lags[0] else 0):
        weights = linalg.solve_toeplitz(lags[:order], lags[1 : order + 1])
        fits.append((np.append(1.0, -weights), float(lags[0] - weights @ lags[1 : order + 1])))
    return min(fits, key=lambda fit: n * np.log(fit[1]) + len(fit[0]) * math.log(n))


def _separated(directions: np.ndarray) -> np.ndarray:
    """The same space in reduced echelon form, so that unrelated parameters fall into different rows."""
    if not len(directions):
        return directions
    pivots = linalg.qr(directions, mode="r", pivoting=True)[1][: len(directions)]
    reduced = np.linalg.solve(directions[:, np.sort(pivots)], directions)
    return np.where(np.abs(reduced) > 1e-3, reduced, 0.0)
