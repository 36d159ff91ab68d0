"""
How well a model explains the logs, and the descent to the best nearby model.

With the error e of each prediction, and its standard deviation s, the deviance is the sum of (e / s)² + log s².
That is -2 log likelihood, but for a constant. One standard error in one parameter adds 1 to it.
"""

import itertools
from collections.abc import Callable

import numpy as np
from scipy.optimize import least_squares

from sb3_signrl.identification.kalman import Samples
from sb3_signrl.identification.predictor import Predictor
from sb3_signrl.identification.unknowns import Layout

_BATCH = 32  # Models in one pass, where there are many to compare.
_MANY_LOGS = 4
_PULL = 0.1  # Towards the guess, per unit of a coordinate. It matters only where the logs say nothing.
_SHORTEST_STEP = 1e-9
_LONGEST_STEP = 1e-3
_WIDE_STEP = 2e-3
_OFFSET = 1e9  # On the deviance, so that SciPy's relative tolerance acts as an absolute one.


class Likelihood:
    """
    :param any_level: Whether all noise levels are scaled by the common factor that suits each model best.
    :param first: The place of the first of these logs among all.
    """

    def __init__(
        self, predictor: Predictor, layout: Layout, logs: list[Samples], any_level: bool = False, first: int = 0
    ) -> None:
        self.predictor = predictor
        self.layout = layout
        self.logs = logs
        self.any_level = any_level
        self.first = first
        self.has_many_logs = len(logs) > _MANY_LOGS
        self.measured = [~np.isnan(log.outputs) for log in logs]
        ends = np.cumsum([0, *(mask.sum() for mask in self.measured)])
        self.rows = [slice(first, stop) for first, stop in itertools.pairwise(ends)]
        self.n_rows = int(ends[-1])
        self.columns = np.concatenate([np.nonzero(mask)[1] for mask in self.measured])  # The signal of each row.
        self.steps = np.full(layout.size, 1e-6)

    @property
    def units(self) -> np.ndarray:
        """A large step in each coordinate."""
        units = np.ones(self.layout.size)
        units[self.layout.starts] = self.predictor.scale
        return units

    def errors(self, vectors: np.ndarray) -> np.ndarray:
        """For each vector, two rows with an entry for each logged value: e / s, and s over the signal's spread."""
        errors = np.empty((len(vectors), 2, self.n_rows))
        for i, (log, measured, rows) in enumerate(zip(self.logs, self.measured, self.rows, strict=True)):
            values, deviations, _ = self.predictor(self.layout.models(vectors, self.first + i), log)
            kept = slice(None) if measured.all() else measured.ravel()
            errors[:, 1, rows] = deviations.reshape(len(vectors), -1)[:, kept]
            errors[:, 0, rows] = (log.outputs - values).reshape(len(vectors), -1)[:, kept] / errors[:, 1, rows]
        errors[:, 1] /= self.layout.spread[self.columns]
        return errors

    def level(self, errors: np.ndarray) -> np.ndarray:
        """The factor on all noise levels that suits each model best."""
        return np.sqrt(np.mean(errors[:, 0] ** 2, axis=1) + 1e-8)

    def _levelled(self, errors: np.ndarray) -> np.ndarray:
        if self.any_level:
            level = self.level(errors)[:, None]
            errors[:, 0] /= level
            errors[:, 1] *= level
        return errors

    def _pulls(self, vectors: np.ndarray) -> np.ndarray:
        parameters = self.layout.parameters
        return _PULL * (vectors[..., self.layout.params] - parameters.coordinates(parameters.guess))

    def deviances(self, vectors: np.ndarray) -> np.ndarray:
        """Infinite for a model that diverges."""
        totals = []
        for first in range(0, len(vectors), _BATCH):
            errors = self._levelled(self.errors(vectors[first : first + _BATCH]))
            totals.append(np.sum(errors[:, 0] ** 2 + 2 * np.log(errors[:, 1]), axis=1))
        total = np.concatenate(totals) + np.sum(self._pulls(vectors) ** 2, axis=1)
        return np.where(np.isfinite(total), total, np.inf)

    def best(self, vectors: np.ndarray) -> np.ndarray:
        return vectors[self.deviances(vectors).argmin()].copy()

    def nudged(self, vector: np.ndarray, free: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The `errors` of the vector, then of a step in each free coordinate."""
        # A log's start affects only that log, so one pass can nudge the same state in all of them.
        starts = self.layout.starts[self.first : self.first + len(self.logs)]
        twin = np.arange(self.layout.size)
        twin[starts] = starts[0]
        passes, which = np.unique(twin[free], return_inverse=True)
        vectors = np.tile(vector, (1 + len(passes), 1))
        vectors[1 + which, free] += steps
        errors = self.errors(vectors)[np.append(0, 1 + which)]
        for own, rows in zip(starts, self.rows, strict=True):
            for i in np.flatnonzero(np.isin(free, starts) & ~np.isin(free, own)):
                errors[1 + i, :, rows] = errors[0, :, rows]
        return errors

    def steps_in(self, free: np.ndarray) -> np.ndarray:
        """For finite differences."""
        return np.full(len(free), _WIDE_STEP) if self.predictor.has_jumps else self.steps[free]

    def has_jumps(self, vector: np.ndarray) -> bool:
        """Whether the errors are far from linear in some parameter, over a few of its standard errors."""
        free = self.layout.params
        steps = np.minimum(10 * self.steps[free], _LONGEST_STEP)
        above, below = (self.nudged(vector, free, sign * steps)[:, 0] for sign in (1, -1))
        bends = np.linalg.norm(above[1:] - 2 * above[0] + below[1:], axis=1)
        return bool((bends > 0.1 * np.linalg.norm(above[1:] - below[1:], axis=1) + 0.01).any())

    def _jacobian(self, vector: np.ndarray, free: np.ndarray) -> np.ndarray:
        steps = self.steps_in(free)
        errors = self._levelled(self.nudged(vector, free, steps * self.units[free]))
        slopes = (errors[1:] - errors[0]) / steps[:, None, None]
        slopes[~np.isfinite(slopes).all(axis=(1, 2))] = 0.0
        # The next step is about one standard error, which is far above rounding and still linear.
        information = np.sum(slopes[:, 0] ** 2, axis=1)
        self.steps[free] = np.clip(information**-0.5, _SHORTEST_STEP, _LONGEST_STEP)
        pulls = _PULL * (free[:, None] == self.layout.params)
        return np.hstack([slopes.reshape(len(free), -1), pulls]).T

    def descend(self, vector: np.ndarray, free: np.ndarray, tolerance: float, most_steps: int) -> np.ndarray:
        """Move the free coordinates until a step lowers the deviance by less than the tolerance."""
        if self.has_many_logs and np.isin(free, self.layout.starts).any():
            # All at once would take the square of their number. The filter's doubt of each start decouples them.
            for i, log in enumerate(self.logs):
                alone = Likelihood(self.predictor, self.layout, [log], self.any_level, first=i)
                vector = alone.descend(vector, self.layout.starts[i], tolerance, most_steps)
            free = np.setdiff1d(free, self.layout.starts)
        if not len(free):
            return vector
        bounds = self.layout.bounds()[:, free]
        units = self.units[free]
        margin = np.minimum(1e-3, np.ptp(bounds, axis=0) / 4)  # SciPy's first steps are as short as this distance.
        origin = np.clip(vector[free], bounds[0] + margin, bounds[1] - margin)

        def moved(move: np.ndarray) -> np.ndarray:
            result = vector.copy()
            result[free] = origin + units * move
            return result

        def residuals(move: np.ndarray) -> np.ndarray:
            errors = self._levelled(self.errors(moved(move)[None]))
            return np.concatenate([errors.ravel(), self._pulls(moved(move))])

        if not np.isfinite(residuals(np.zeros(len(free)))).all():
            return vector
        found = least_squares(
            residuals,
            np.zeros(len(free)),
            jac=lambda move: self._jacobian(moved(move), free),
            bounds=(bounds - origin) / units,
            loss=_deviance_as_loss(slice(self.n_rows, 2 * self.n_rows)),
            x_scale=1.0,
            ftol=tolerance / _OFFSET,
            xtol=1e-5,
            gtol=1e-3,
            max_nfev=most_steps,
        )
        return moved(found.x)


def _deviance_as_loss(deviations: slice) -> Callable[[np.ndarray], np.ndarray]:
    """
    The loss is each square itself, and log s² in the rows of `deviations`.

    Its second derivative is given as 0. SciPy's Gauss-Newton matrix is then Fisher's information, as in scoring.
    """

    def loss(squares: np.ndarray) -> np.ndarray:
        rho = np.array([squares, np.ones_like(squares), np.zeros_like(squares)])
        reference = squares[deviations]
        rho[0, deviations] = np.log(reference)
        rho[1, deviations] = 1 / reference
        rho[0, 0] += _OFFSET
        return rho

    return loss
