"""
From rough guesses to the most likely model.

The search for the right valley runs on the head of the logs. While the model is poor, the likeliest process noise is
large, so the filter follows the measurements and predicts little more than a sample ahead. The deviance then has
few of the local minima that a free simulation has. As the model improves, that noise falls to what the rig has.
"""

import math

import numpy as np

from sb3_signrl.identification import starts
from sb3_signrl.identification.likelihood import Likelihood
from sb3_signrl.identification.logs import Log
from sb3_signrl.identification.predictor import Predictor
from sb3_signrl.identification.unknowns import Layout
from signrl_envs.ranges import nominal

HEAD = 800  # Samples for the search, if enough happens in them.
GROWTH = 16  # From one length of the logs to the next.
MOST_ROUNDS = 5
MOST_SUBSTEPS = 256
BETTER = 4.0  # A fall in the deviance that is more than chance.

_DECADE = math.log(10)
_NOISE_LEVELS = _DECADE * np.arange(-8, 0.1, 0.5)  # Against each state's scale.


class Search:
    def __init__(self, predictor: Predictor, layout: Layout, logs: list[Log]) -> None:
        self.predictor = predictor
        self.layout = layout
        self.parameters = layout.parameters
        self.rng = np.random.default_rng(0)
        self.logs = logs
        samples = [self.predictor.prepare(log) for log in logs]
        self.exact = Likelihood(self.predictor, layout, samples)
        self.rough = Likelihood(self.predictor, layout, samples, any_level=True)
        self.has_fractions = self.parameters.fits_delay and not isinstance(self.predictor.plant.actions, int)
        self.model = np.concatenate([layout.params, layout.delay[: self.has_fractions], layout.starts.ravel()])
        has_gaps = any(log.input_variance[1:].any() for log in samples)
        has_past = self.parameters.fits_delay or self.parameters.delay > 0
        self.noise = np.concatenate([layout.process, layout.sensor, layout.gap[:has_gaps], layout.past[:has_past]])

    def on(self, logs: list[Log]) -> Search:
        other = Search(self.predictor, self.layout, logs)
        other.exact.steps[:] = self.exact.steps
        for own, others in zip(self.exact.logs, other.exact.logs, strict=True):
            others.inputs[0] = own.inputs[0]
        return other

    def run(self) -> np.ndarray:
        """The likeliest vector. Long logs start from that of their heads."""
        longest = max(len(log.inputs) for log in self.logs)
        length = max(self._head_length(), longest // GROWTH)
        if 2 * length > longest:
            return self._explore(self._guess())
        head = self.on([log.head(length) for log in self.logs])
        vector = head.run()
        self.exact.steps = head.exact.steps
        if head._is_vague(vector) or not self.exact.level(self.exact.errors(vector[None]))[0] < 1.5:
            return self._explore(vector)  # The head did not tell enough.
        return self._with_enough_substeps(self.polish(vector))

    def with_likelier_past(self, vector: np.ndarray) -> np.ndarray:
        """A log may begin in the middle of a run. The input before it is then its first, and not `initial_action`."""
        if not vector[self.layout.delay[0]]:
            return vector
        quiet = vector.copy()
        quiet[self.layout.past] -= 2 * _DECADE
        is_changed = False
        for i, log in enumerate(self.exact.logs):
            alone = Likelihood(self.predictor, self.layout, [log], first=i)
            given = log.inputs[0].copy()
            before = alone.deviances(np.array([vector, quiet])).min()
            log.inputs[0] = log.inputs[1]
            if alone.deviances(np.array([vector, quiet])).min() < before - BETTER:
                is_changed = True
            else:
                log.inputs[0] = given
        return self.polish(self.exact.best(np.array([vector, quiet]))) if is_changed else vector

    def with_whole_delay(self, vector: np.ndarray) -> np.ndarray:
        rounded = vector.copy()
        rounded[self.layout.delay] = vector[self.layout.delay].round()
        return self.polish(rounded, np.setdiff1d(self.model, self.layout.delay))

    def polish(self, vector: np.ndarray, free: np.ndarray | None = None) -> np.ndarray:
        free = np.concatenate([self.model, self.noise]) if free is None else free
        return self.exact.descend(vector, free, tolerance=0.1, most_steps=60)

    def better_delay(self, vector: np.ndarray) -> float | None:
        """For a delay that is not fitted: another that explains the head of the logs far better, if one is near."""
        if self.parameters.fits_delay or isinstance(self.predictor.plant.actions, int):
            return None
        length = self._head_length()
        rough = self.on([log.head(length) for log in self.logs]).rough
        freed = rough.descend(vector, np.append(self.model, self.layout.delay), tolerance=1.0, most_steps=20)
        before, after = rough.deviances(np.array([vector, freed]))
        delay = freed[self.layout.delay[0]]
        return delay if after < before - 10 * BETTER and abs(delay - self.parameters.delay) > 0.5 else None

    def _head_length(self) -> int:
        """Twice as long as each signal takes to cover half of its range, in the log where that is quickest."""
        signals = [np.hstack(log) for log in self.logs]
        covered = [np.fmax.accumulate(values) - np.fmin.accumulate(values) for values in signals]
        half = np.fmax.reduce([ranges[-1] for ranges in covered]) / 2
        times = [np.where(ranges[-1] >= half, np.argmax(ranges >= half, axis=0), np.inf) for ranges in covered]
        return max(HEAD, 2 * int(np.min(times, axis=0)[~np.isnan(half)].max()))

    def _guess(self) -> np.ndarray:
        layout = self.layout
        parameters = self.parameters
        vector = np.zeros(layout.size)
        vector[layout.params] = parameters.coordinates(parameters.guess)
        vector[layout.delay] = parameters.delay
        vector[layout.starts] = nominal("start", self.predictor.plant.start)
        vector[layout.sensor] = np.log(self._roughness())
        vector[layout.past] = -2 * _DECADE
        vector[layout.start_noise] = np.log(self.predictor.scale)
        vector[layout.process] = vector[layout.start_noise] - 2 * _DECADE
        vector = self._followed(vector)
        for _ in range(3):
            vector = self._rescaled(vector)
        for i in np.flatnonzero(~parameters.has_size).tolist():
            vector = self._sized(vector, i)
        return vector

    def _roughness(self) -> np.ndarray:
        """The noise that each signal would have if all its second differences were noise."""
        levels = []
        for j, spread in enumerate(self.layout.spread):
            bends = np.concatenate([np.diff(y[~np.isnan(y)], 2) for y in (log.outputs[:, j] for log in self.logs)])
            levels.append(max(np.sqrt(np.sum(bends**2) / (6 * len(bends) + 1)), 1e-3 * spread))
        return np.array(levels)

    def _followed(self, vector: np.ndarray) -> np.ndarray:
        """The guess with substeps that follow it; or if none do, a model near it."""
        predictor = self.predictor
        fewest = predictor.substeps
        most = MOST_SUBSTEPS if self._chooses_substeps() else fewest
        drawn = [np.concatenate(starts.groups(self.parameters, self.parameters.guess, r, self.rng)) for r in (0, 3)]
        for vectors in (vector[None], *(self._with_params(vector, values) for values in drawn)):
            predictor.substeps = fewest
            while predictor.substeps <= most:
                if np.isfinite(self.rough.deviances(vectors)).any():
                    return self.rough.best(vectors)
                predictor.substeps *= 4
        raise ValueError(
            "The plant's equations give no finite prediction of this log, at the guessed parameters or near them. "
            "Check the units of `inputs`, `outputs` and `dt`, and give a `start` within the equations' domain."
        )

    def _rescaled(self, vector: np.ndarray) -> np.ndarray:
        """Take each state's scale from the filter's estimates, and find the process noise on that scale."""
        layout = self.layout
        predictor = self.predictor
        states = [predictor(layout.models(vector[None], i), log).states for i, log in enumerate(self.exact.logs)]
        joined = np.concatenate(states)
        spread = np.std(joined, axis=0)
        moves = (spread > 1e-9 * np.abs(joined).max(axis=0)) & np.isfinite(spread)
        predictor.scale = np.where(moves, spread, predictor.scale)

        trials = np.tile(vector, (1 + len(_NOISE_LEVELS), 1))
        trials[1:, layout.starts] = [estimates[0] for estimates in states]
        trials[1:, layout.start_noise] = np.log(predictor.scale)
        trials[1:, layout.process] = np.log(predictor.scale) + _NOISE_LEVELS[:, None]
        deviances = self.rough.deviances(trials)
        # The largest of those that are about as good, and the old noise only if nothing else holds the filter.
        good = np.flatnonzero(deviances[1:] < deviances[1:].min() + BETTER)
        return trials[1 + good[-1]] if len(good) else vector

    def _sized(self, vector: np.ndarray, i: int) -> np.ndarray:
        """For a guess of 0, take as its size that at which the parameter starts to change the predictions."""
        parameters = self.parameters
        places = self.layout.params
        values = parameters.values(vector[places])
        if values[i]:  # The equations did not allow 0.
            parameters.size[i] = abs(values[i])
            return self._with_params(vector, values[None])[0]
        sizes = np.append(0.0, 10.0 ** np.arange(-15, 16))
        errors = self.rough.errors(self._with_params(vector, values + np.outer(sizes, places == places[i])))[:, 0]
        matters = ~(np.mean((errors - errors[0]) ** 2, axis=1) < 0.01 * np.mean(errors[0] ** 2))
        parameters.size[i] = sizes[matters.argmax()] or 1.0
        return vector

    def _with_params(self, vector: np.ndarray, values: np.ndarray) -> np.ndarray:
        """A copy of the vector for each row of values."""
        vectors = np.tile(vector, (len(values), 1))
        vectors[:, self.layout.params] = self.parameters.coordinates(values)
        return vectors

    def _explore(self, vector: np.ndarray) -> np.ndarray:
        """Descend from the vector and from others far off, then fit the noise. Again, until nothing is better."""
        best = vector
        lowest = math.inf
        for round_ in range(MOST_ROUNDS):
            values = self.parameters.values(best[self.layout.params])
            # The noise that suits the best model tells near rivals apart. The first noise is fairer to distant ones.
            base = best if round_ % 2 else self._with_params(vector, values[None])[0]
            groups = starts.groups(self.parameters, values, round_, self.rng)
            rivals = [self.rough.best(self._with_params(base, group)) for group in groups if group.size]
            ends = np.array([self._descended(start) for start in (base, *rivals)])
            deviances = self.rough.deviances(ends)
            winner = np.argmax(deviances <= deviances.min() + BETTER)  # A tie goes to the nearest to the guess.
            if winner or deviances[0] < lowest - BETTER:
                settings = self.predictor.substeps, self.predictor.scale
                found = self._with_enough_substeps(self._with_noise(ends[winner]))
                if (deviance := self.exact.deviances(found[None])[0]) < lowest:
                    best = found
                    lowest = deviance
                    continue
                self.predictor.substeps, self.predictor.scale = settings
            if not (self._is_vague(best) or self._has_strayed(best)):
                break
        return best

    def _descended(self, vector: np.ndarray) -> np.ndarray:
        free = np.setdiff1d(self.model, self.layout.starts) if self.rough.has_many_logs else self.model
        for round_ in range(3):
            shifted = self._best_delay(vector) if self.parameters.fits_delay else vector
            if round_ and (shifted == vector).all():
                break
            vector = self.rough.descend(shifted, free, tolerance=1.0, most_steps=20)
        return vector

    def _best_delay(self, vector: np.ndarray) -> np.ndarray:
        """The vector, or the same with any whole delay that does better."""
        shortest, longest = self.parameters.delay_bounds
        longest = min(longest, max(shortest, max(len(log.outputs) for log in self.exact.logs) // 2))
        delays = np.arange(shortest, longest + 1)
        trials = np.tile(vector, (1 + len(delays), 1))
        trials[1:, self.layout.delay[0]] = delays
        return self.rough.best(trials)

    def _with_noise(self, vector: np.ndarray) -> np.ndarray:
        """Fit the noise levels with the model. Where the deviance is flat, a level is too low for a descent to see."""
        layout = self.layout
        vector = self.rough.descend(self._rescaled(vector), self.model, tolerance=1.0, most_steps=20)
        errors = self.rough.errors(vector[None])
        level = self.rough.level(errors)[0]
        vector[layout.noise] += np.log(level)
        # The start is now known about as well as an output is.
        share = min(3 * level * np.median(errors[0, 1]), 1.0)
        vector[layout.start_noise] = np.log(share * self.predictor.scale)
        vector = self.polish(vector)
        self.predictor.has_jumps |= self.exact.has_jumps(vector)
        for place, scale in zip(layout.process, self.predictor.scale, strict=True):
            trials = np.tile(vector, (1 + len(_NOISE_LEVELS), 1))
            trials[1:, place] = np.maximum(np.log(scale) + _NOISE_LEVELS, vector[place])
            deviances = self.exact.deviances(trials)
            vector = trials[np.flatnonzero(deviances <= deviances.min() + 0.1)[-1]]
        return self.polish(vector)

    def _is_vague(self, vector: np.ndarray) -> bool:
        """Whether some parameter could be a third larger, and the fit hardly worse."""
        trials = np.tile(vector, (1 + len(self.layout.params), 1))
        trials[1:, self.layout.params] += 0.3 * np.eye(len(self.layout.params))
        deviances = self.exact.deviances(trials)
        return bool((deviances[1:] < deviances[0] + BETTER).any())

    def _has_strayed(self, vector: np.ndarray) -> bool:
        """Whether a parameter has grown far beyond its guess, as one does that has the wrong sign."""
        return bool((np.abs(self.parameters.values(vector[self.layout.params])) > 10 * self.parameters.size).any())

    def _chooses_substeps(self) -> bool:
        return self.predictor.plant.substeps is None and self.predictor.plant.dynamics is not None

    def _with_enough_substeps(self, vector: np.ndarray) -> np.ndarray:
        """Fit again for as long as the model needs more substeps than it was fitted with."""
        while self._chooses_substeps():
            used = self.predictor.substeps
            self.predictor.substeps = self._needed_substeps(vector)
            if self.predictor.substeps <= used:
                break
            vector = self.polish(vector)
        return vector

    def _needed_substeps(self, vector: np.ndarray) -> int:
        """The fewest for which twice as many change the predictions by far less than the noise."""

        def errors(substeps: int) -> np.ndarray:
            self.predictor.substeps = substeps
            return self.exact.errors(vector[None])[0].prod(axis=0)

        deviations = self.exact.errors(vector[None])[0, 1]
        substeps = 1
        coarse = errors(substeps)
        last_change = math.inf
        while substeps < MOST_SUBSTEPS:
            fine = errors(2 * substeps)
            change = np.sum(((fine - coarse) / deviations) ** 2)
            # Across a discontinuity, or with Euler's method, the error falls too slowly to follow it all the way.
            is_slow = substeps >= 16 and change > last_change / 16 and np.std(fine - coarse) < 1e-3
            if change < 0.25 or is_slow:  # No estimate can then move by more than half of a standard error.
                break
            substeps *= 2
            coarse = fine
            last_change = change
        return substeps
