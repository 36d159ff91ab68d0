"""Numerical derivatives that hold up against units, rounding, quantisers and kinks."""

import itertools
from collections.abc import Callable

import numpy as np

type Function = Callable[[np.ndarray], np.ndarray]
type Line = Callable[[float], np.ndarray]

_EPSILON = np.finfo(float).eps
_STEPS = 10.0 ** -np.arange(2, 8)  # As shares of a variable's scale.


def along(function: Function, point: np.ndarray, direction: np.ndarray) -> Line:
    return lambda distance: function(point + distance * direction)


def jacobian(function: Function, point: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, bool]:
    """The Jacobian of a float64 function, in which a quantiser has its mean slope; and whether there was one."""
    columns, quantised = zip(*(_slopes(along(function, point, axis)) for axis in np.diag(scale)), strict=True)
    return np.array(columns).T / scale, any(quantised)


def _slopes(line: Line) -> tuple[np.ndarray, bool]:
    centre = line(0.0)
    above = np.array([line(h) for h in _STEPS])
    below = np.array([line(-h) for h in _STEPS])
    estimates = (above - below) / (2 * _STEPS[:, None])
    error = np.abs(np.diff(estimates, axis=0)) + _EPSILON * np.abs(centre) / _STEPS[1:, None]
    slopes = estimates[1 + np.nan_to_num(error, nan=np.inf).argmin(axis=0), np.arange(len(centre))]

    flat = (above[-2] == centre) | (below[-2] == centre)
    moves_further_off = np.any([np.abs(line(h) - centre) > 0 for h in (-1e3, -1.0, 1.0, 1e3)], axis=0)
    quantised = False
    for i in np.flatnonzero(flat & moves_further_off).tolist():
        left, drop = _edge(line, i, -1e3)
        right, rise = _edge(line, i, 1e3)
        # A dead zone or a hard stop ends without a jump, and rounding makes only tiny ones.
        rounding = 1e-10 * abs(centre[i]) + 1e-6 * abs(line(2 * right - left)[i] - centre[i])
        is_staircase = (drop < 0) != (rise < 0)
        if is_staircase and min(abs(drop), abs(rise)) > rounding:
            slopes[i] = (rise - drop) / (2 * (right - left))
            quantised = True
    return slopes, quantised


def _edge(line: Line, entry: int, far: float) -> tuple[float, float]:
    """Where an entry first leaves its value on the way to `far`, and by how much it jumps there."""
    level = line(0.0)[entry]
    near = 0.0
    for _ in range(60):
        middle = (near + far) / 2
        if line(middle)[entry] == level:
            near = middle
        else:
            far = middle
    return far, line(far)[entry] - level


def coarse_jacobian(function: Function, point: np.ndarray, change: np.ndarray) -> np.ndarray:
    """
    The Jacobian of a float32 function, from steps that move its value by about `change`: far above rounding, and
    far below tanh's bend. A column is NaN where the function jumps.
    """
    columns = []
    for axis, value in zip(np.eye(len(point)), point, strict=True):
        line = along(function, point, axis)
        centre = line(0.0)
        h = max(2.0**-40, float(64 * np.spacing(np.float32(abs(value)))))
        for _ in range(40):
            if (np.maximum(np.abs(line(h) - centre), np.abs(line(-h) - centre)) > change / 4).any():
                break
            h *= 4
        fine = (line(h / 2) - line(-h / 2)) / h
        coarse = (line(h) - line(-h)) / (2 * h)
        uneven = np.abs((line(1.5 * h) - line(-1.5 * h)) / (3 * h) - coarse) + np.abs(fine - coarse)
        columns.append(np.where(uneven * h > 0.1 * np.abs(coarse) * h + 0.05 * change, np.nan, coarse))
    return np.array(columns).T


def hessian(function: Callable[[np.ndarray], float], point: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The second derivatives. The diagonal is NaN for a variable in which the function is like abs()."""
    centre = function(point)

    def differences(shift: np.ndarray) -> tuple[float, float]:
        above = function(point + shift)
        below = function(point - shift)
        rounding = 1e3 * _EPSILON * max(abs(above), abs(below))
        first, second = (d if abs(d) > rounding else 0.0 for d in (above - below, above - 2 * centre + below))
        return first, second

    steps = 1e-3 * scale
    shifts = np.diag(steps)
    diagonal = np.array([differences(shift)[1] for shift in shifts])
    result = np.diag(diagonal)
    for i, j in itertools.combinations(range(len(point)), 2):
        result[i, j] = (differences(shifts[i] + shifts[j])[1] - differences(shifts[i] - shifts[j])[1]) / 4
        result[j, i] = result[i, j]
    for i, shift in enumerate(shifts):
        # With ten times the step, a parabola's second difference is 100 times as large.
        first, second = differences(10 * shift)
        if abs(second / 100 - diagonal[i]) > 0.05 * abs(diagonal[i]) or (first and not second):
            result[i, i] = np.nan
    return result / np.outer(steps, steps)
