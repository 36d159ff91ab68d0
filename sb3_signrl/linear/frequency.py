"""
A stable loop, broken at one input, through its sensitivity S = 1 / (1 + L).

S is finite on the whole unit circle, where L has the poles of integrators and of undamped modes.
Frequencies are in radians a sample. Any leading axes are for a batch of loops.
"""

from typing import Any

import numpy as np

WIDEST_GAIN = 1e9  # A gain or a loss beyond this factor cannot be told from rounding.


def is_stable(radius: float | np.ndarray) -> Any:
    """:param radius: The size of the largest pole."""
    return radius < 1 - 1e-9


def opened(closed: np.ndarray, b: np.ndarray, c: np.ndarray, i: int) -> np.ndarray:
    """From the closed loop's matrix a - b c, the one with input i cut and the others closed."""
    return closed + b[..., :, i, None] * c[..., None, i, :]


def sensitivity(open_poles: np.ndarray, poles: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """S is the ratio of the two characteristic polynomials. As products they stay accurate at any order."""
    z = np.exp(1j * frequencies)[..., None, :]
    return (z - open_poles[..., None]).prod(axis=-2) / (z - poles[..., None]).prod(axis=-2)


def grid(poles: np.ndarray, n_sweep: int, n_near: int) -> np.ndarray:
    """
    Frequencies from 0 to pi that resolve S.

    :param n_sweep: The number that are spread on a logarithmic scale.
    :param n_near: The number across the resonance of each pole.
    """
    slowest = np.clip(np.abs(1 - poles).min(axis=-1), 1e-9, 1.0)
    sweep = np.geomspace(slowest / 100, np.pi, n_sweep, axis=-1)
    offsets = np.tan(np.linspace(-np.pi / 2, np.pi / 2, n_near + 2)[1:-1])
    near = np.angle(poles)[..., None] + (1 - np.abs(poles))[..., None] * (offsets + 0.1)
    near = np.abs(near).reshape(*poles.shape[:-1], -1)
    return np.sort(np.minimum(np.concatenate([0 * sweep[..., :1], sweep, near], axis=-1), np.pi))


def critical_gains(s: np.ndarray) -> np.ndarray:
    """Where L is real, the factor k for which 1 + k L = 0. It is NaN if no positive one can be told."""
    with np.errstate(all="ignore"):
        gains = s.real / (s.real - 1)
    return np.where((gains > 1 / WIDEST_GAIN) & (gains < WIDEST_GAIN), gains, np.nan)


def gain_margin(gains: np.ndarray) -> np.ndarray:
    """In dB, to the nearest of the critical gains, up or down."""
    return _least(np.abs(20 * np.log10(gains)))


def phase_margin(s: np.ndarray) -> np.ndarray:
    """In degrees of lag or lead, from S at the crossovers, where |L| = 1. Entries that are NaN are skipped."""
    return _least(np.degrees(np.abs(phase_to_spare(s))))


def delay_margin(s: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """In samples, likewise. A delay only lags, so a crossover with lead to spare must go the long way round."""
    with np.errstate(all="ignore"):
        return _least(phase_to_spare(s) % (2 * np.pi) / frequencies)


def phase_to_spare(s: np.ndarray) -> np.ndarray:
    """The angle of -L."""
    return np.angle((s - 1) * s.conj())


def _least(values: np.ndarray) -> np.ndarray:
    return np.fmin.reduce(values, axis=-1, initial=np.inf)
