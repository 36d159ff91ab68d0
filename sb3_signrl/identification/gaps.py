"""Fills the gaps in a logged input, and says how far off each filled value may be."""

import numpy as np


def fill(u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """
    The input's expected values, and their variances up to a common factor.

    The input is taken as a first-order autoregression. A slow one is then interpolated, and a white one gets its mean.
    """
    is_known = ~np.isnan(u)
    known = np.flatnonzero(is_known)
    missing = np.flatnonzero(~is_known)
    filled = u.copy()
    variance = np.zeros(len(u))
    mean = u[known].mean()
    spread = u[known].var()
    if not (len(missing) and spread):
        return np.where(is_known, u, mean), variance

    lag = np.diff(known).min()
    moves = np.diff(u[known])[np.diff(known) == lag]
    correlation = np.clip(1 - np.mean(moves**2) / (2 * spread), 1e-9, 1 - 1e-9) ** (1 / lag)

    # Beyond each end stands a sample too far off to matter.
    times = np.concatenate([[-np.inf], known, [np.inf]])
    values = np.concatenate([[mean], u[known], [mean]]) - mean
    after = np.searchsorted(times, missing)
    a = correlation ** (missing - times[after - 1])
    b = correlation ** (times[after] - missing)
    shared = 1 - (a * b) ** 2
    filled[missing] = mean + (a * (1 - b**2) * values[after - 1] + b * (1 - a**2) * values[after]) / shared

    jump = values[after] - values[after - 1]  # A step may have come at any time in the gap.
    own = spread * (1 - a**2) * (1 - b**2) / shared + a * b * jump**2 / 4
    # The filter takes the errors as independent, but they add up for as long as the input keeps its value.
    length = np.minimum(times[after] - times[after - 1] - 1, (1 + correlation) / (1 - correlation))
    variance[missing] = own * length
    return filled, variance
