"""Many controllers on several linear plants at once. Arrays have a row for each pair, plant by plant."""

from typing import NamedTuple

import numpy as np

from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.controllers.doubles import act_in_doubles
from sb3_signrl.linear import frequency
from sb3_signrl.linear.operating import OperatingPoint
from sb3_signrl.linear.systems import with_delay

_N_NEWTON = 8
_SOLVED = 1e-3  # A Newton step that moves no action by this share of its range, nor a state by this much, ends it.
_LEAK = 1e-10  # Keeps a pole at 1 from making Newton's equations singular.
_N_SWEEP = 64
_N_NEAR = 5


class Slopes(NamedTuple):
    """A controller's outputs, which are its action and its next memory, and their derivatives."""

    outputs: np.ndarray
    by_observation: np.ndarray
    by_memory: np.ndarray


class BatchMargins(NamedTuple):
    gain_db: np.ndarray
    phase_deg: np.ndarray
    delay: np.ndarray  # In samples.


class Loops:
    """
    Each loop, linearised at its equilibrium, as x' = closed x. Cut at the inputs, it is (closed + b c, b, c).

    :param points: Stacked.
    :param needs_margins: For each pair.
    :ivar solved: Whether the equilibrium was found. If not, the slopes are those at the operating point.
    """

    def __init__(
        self,
        controller: Controller,
        parameters: Parameters,
        points: OperatingPoint,
        delay: int,
        needs_margins: np.ndarray,
    ) -> None:
        n_rows = len(parameters.weights)
        self._controller = controller
        self._parameters = parameters
        self._which = np.tile(np.arange(n_rows), len(points.u))
        self._point = OperatingPoint(*(np.repeat(field, n_rows, axis=0) for field in points))
        with np.errstate(all="ignore"):
            a, b, c, self.solved = self._at_equilibrium()
        finite = np.isfinite(a).all(axis=(1, 2)) & np.isfinite(c).all(axis=(1, 2))
        self.solved &= finite
        a[~finite] = 0.0
        c[~finite] = 0.0
        a, self.b, self.c = with_delay(a, b, c, delay)
        self.closed = a - self.b @ self.c
        self.poles = np.linalg.eigvals(self.closed).astype(complex)
        self.radius = np.abs(self.poles).max(axis=1)
        with np.errstate(all="ignore"):
            self.margins = self._margins(needs_margins & self.solved & frequency.is_stable(self.radius))

    def _margins(self, pairs: np.ndarray) -> BatchMargins:
        """As [pair][input], from straight lines between a few frequencies. Those of other pairs are 0."""
        found = np.zeros((3, len(self.closed), self.b.shape[2]))
        closed, b, c, poles = (array[pairs] for array in (self.closed, self.b, self.c, self.poles))
        for i in range(b.shape[2] if len(poles) else 0):
            open_poles = np.linalg.eigvals(frequency.opened(closed, b, c, i))
            grid = frequency.grid(poles, _N_SWEEP, _N_NEAR)
            s = frequency.sensitivity(open_poles, poles, grid)
            on_axis = frequency.sensitivity(open_poles, poles, _zeros(grid, s.imag))
            crossovers = _zeros(grid, s.real - 0.5)  # |L| = 1 is the line Re S = 1/2.
            on_circle = frequency.sensitivity(open_poles, poles, crossovers)
            gains = frequency.critical_gains(np.hstack([on_axis, s[:, [0, -1]]]))
            found[0, pairs, i] = frequency.gain_margin(gains)
            found[1, pairs, i] = frequency.phase_margin(on_circle)
            found[2, pairs, i] = frequency.delay_margin(on_circle, crossovers)
        return BatchMargins(*found)

    def _at_equilibrium(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The loops cut at the inputs, as a, b and c, and which of them are solved."""
        point = self._point
        n_pairs, n, m = point.b.shape
        everyone = np.arange(n_pairs)
        memory = np.zeros((n_pairs, self._controller.n_memory))
        self._controller.act(self._parameters, point.y, memory, self._which)
        if memory.size:  # Let it settle on the operating point, or a filter's transient would saturate the action.
            slopes = self._slopes(everyone, point.y, memory)
            settled = _newton(slopes.by_memory[:, m:], slopes.outputs[:, m:] - memory)
            memory += np.where(np.abs(settled) < 1e3 * (1 + np.abs(memory)), settled, 0.0)
        z = np.hstack([np.zeros((n_pairs, n)), memory])
        b = np.concatenate([point.b, np.zeros((n_pairs, memory.shape[1], m))], axis=1)
        a, c, change = self._linearised(everyone, z)
        span = self._controller.head.high - self._controller.head.low
        solved = np.zeros(n_pairs, bool)
        rows = everyone
        own_a, own_c = a, c
        for _ in range(_N_NEWTON):
            step = _newton(own_a - b[rows] @ own_c, change)
            move = (np.abs(np.matvec(own_c, step)) / span).max(axis=1)
            done = (move < _SOLVED) & (np.abs(step) < _SOLVED * (10 + np.abs(z[rows]))).all(axis=1)
            solved[rows[done]] = True
            a[rows[done]] = own_a[done]
            c[rows[done]] = own_c[done]
            z[rows] += step / np.maximum(4 * move, 1.0)[:, None]  # A longer step could cross the whole of a tanh.
            rows = rows[~done & (np.abs(z[rows]) < 1e8).all(axis=1)]
            if not len(rows):
                break
            own_a, own_c, change = self._linearised(rows, z[rows])
        return a, b, c, solved

    def _linearised(self, rows: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The matrices a and c, and how z changes in a sample. It is the plant's state and then the memory."""
        point = OperatingPoint(*(field[rows] for field in self._point))
        n, m = point.b.shape[1:]
        x, memory = z[:, :n], z[:, n:]
        slopes = self._slopes(rows, point.y + np.matvec(point.c, x), memory)
        by_z = np.concatenate([slopes.by_observation @ point.c, slopes.by_memory], axis=2)
        a = np.zeros((len(rows), z.shape[1], z.shape[1]))
        a[:, :n, :n] = point.a
        a[:, n:] = by_z[:, m:]
        c = -by_z[:, :m]
        following = np.matvec(point.a, x) + np.matvec(point.b, slopes.outputs[:, :m] - point.u) + point.drift
        change = np.hstack([following, slopes.outputs[:, m:]]) - z

        # As in `check_closed_loop`, cyclic states have no pole, and nor has a memory that no observation reaches.
        links = (a != 0) & ~np.eye(z.shape[1], dtype=bool)
        unscored = np.hstack([point.unscored, np.ones(memory.shape, bool)])
        left_out = unscored & ~links.any(axis=1) & ~c.any(axis=1) & (np.abs(np.diagonal(a, 0, 1, 2) - 1) < 1e-7)
        reached = np.hstack([np.ones(x.shape, bool), slopes.by_observation[:, m:].any(axis=2)])
        while ((further := reached | np.matvec(links, reached)) != reached).any():
            reached = further
        left_out |= ~reached
        a[left_out] = 0.0
        change[left_out] = 0.0
        return a, c, change

    def _slopes(self, rows: np.ndarray, y: np.ndarray, memory: np.ndarray) -> Slopes:
        """By central differences, from one call of the controller."""
        controller = self._controller
        parameters = self._parameters.take(self._which[rows])
        point = np.hstack([y, memory])
        size = point.shape[1]
        n = y.shape[1]
        if controller.is_tuned:
            steps = 1e-6 * (1e-2 + np.abs(point))
        else:
            scale = np.hstack([parameters.input_scale, np.ones(memory.shape)])
            steps = 1e-6 / np.where(scale == 0, 1.0, scale)
        steps = (point + steps) - point  # What rounding leaves of them, beside a large offset.
        shifts = np.vstack([np.eye(size), -np.eye(size), np.zeros(size)])
        trials = point[:, None] + shifts * steps[:, None]
        outputs = np.concatenate(act_in_doubles(controller, parameters, trials[..., :n], trials[..., n:]), axis=2)
        slopes = ((outputs[:, :size] - outputs[:, size:-1]) / (2 * steps[:, :, None])).mT
        return Slopes(outputs[:, -1], slopes[:, :, :n], slopes[:, :, n:])


def _newton(a: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The step to the fixed point of each map that has the slope a, and that moves its point by `change`."""
    matrix = (1 + _LEAK) * np.eye(a.shape[1]) - a
    try:
        return np.linalg.solve(matrix, change[:, :, None])[:, :, 0]
    except np.linalg.LinAlgError:  # Huge gains swamp the leak.
        return np.matvec(np.linalg.pinv(np.nan_to_num(matrix, posinf=0.0, neginf=0.0)), change)


def _zeros(grid: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The frequencies at which each row of values changes its sign, padded with NaN."""
    rows, places = np.nonzero(values[:, :-1] * values[:, 1:] < 0)
    before = values[rows, places]
    share = before / (before - values[rows, places + 1])
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    zeros = np.full((len(grid), columns.max(initial=0) + 1), np.nan)
    zeros[rows, columns] = (1 - share) * grid[rows, places] + share * grid[rows, places + 1]
    return zeros
