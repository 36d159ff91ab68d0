"""
The ways in which a swarm can start.

A wide start has random weights, and can find strongly bent laws, such as a swing-up. A linear start has a linear law
with no gain, and finds a regulator many times sooner. Its network's spare units join in once that law is good.
"""

import math

import numpy as np

from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.search.attempt import SCHEDULES, Attempt, Phase
from sb3_signrl.search.contest import Record
from sb3_signrl.search.genome import Genome
from sb3_signrl.search.normalizer import Normalizer
from sb3_signrl.search.settings import Settings
from sb3_signrl.search.swarm import FEATURES, START, START_VELOCITY, Swarm, uniform
from sb3_signrl.search.whitening import MOST_SIGNALS, Whitening

WARM_AGE = 100
WARM_SCALE_SPREAD = 0.25
FEATURE_SIZE = 1.0  # The RMS input of a spare unit.


class Starts:
    def __init__(self, settings: Settings, controller: Controller) -> None:
        self.settings = settings
        self.controller = controller
        self.tensors = controller.tensors(glorot=settings.initial_weights in ("glorot", "unit_interval"))
        self.genome = Genome.of(
            self.tensors, settings.adapt_gains, settings.centre_outputs and not controller.python_only
        )
        self.shape = (settings.n_particles, self.genome.n_coordinates)
        self.matrices = controller.matrices()
        self.can_whiten = bool(self.matrices) and max(matrix.shape[1] for matrix in self.matrices) <= MOST_SIGNALS
        self.law = controller.linear_law() if self.can_whiten else None

    def random(self, key: int, normalizer: Normalizer, adapt_scales: bool = True) -> Attempt:
        genome = self.genome._replace(rate=self.genome.rate * adapt_scales)
        position = _unit_draws(key, START, self.shape)
        velocity = np.zeros_like(position)
        if self.settings.initial_weights == "unit_interval":
            genome = genome._replace(unit=np.ones_like(genome.unit))
            position = uniform(key, 0, START, self.shape)
            velocity = uniform(key, 0, START_VELOCITY, self.shape)
        elif self.settings.initial_weights == "glorot":  # Its rule is for matrices. Biases start at zero.
            is_matrix = np.concatenate([np.full(tensor.origin.size, tensor.is_matrix) for tensor in self.tensors])
            position[:, : len(is_matrix)] *= is_matrix
        return self._with_record(Attempt(Swarm.start(key, position, velocity), genome, normalizer, _NO_RECORD))

    def linear(self, key: int, normalizer: Normalizer) -> Attempt:
        assert self.law
        weights, n_rows = self.law
        attempt = self.random(key, normalizer)
        return self._with_record(self._whitened(attempt, Phase.LINEAR, weights, [self.matrices[0][:n_rows]]))

    def refining(self, attempt: Attempt) -> Attempt:
        """Go on from its best, with all the weights free."""
        best = attempt.record.best
        weights = best.weights[0].copy()
        if attempt.whitening:  # The spare units get weights, on which no output depends yet.
            law = attempt.whitening.shapes[0]
            spare = self.matrices[0][len(law.places) :]
            draws = _unit_draws(attempt.swarm.key, FEATURES, spare.shape)
            weights[spare] = FEATURE_SIZE * draws @ law.basis / math.sqrt(spare.shape[1])
        normalizer = attempt.normalizer._replace(mean=best.mean[0], input_scale=best.input_scale[0])
        attempt = attempt._replace(normalizer=normalizer, record=attempt.record.renewed())
        return self._whitened(attempt, Phase.REFINING, weights, self.matrices)

    def _whitened(self, attempt: Attempt, phase: Phase, weights: np.ndarray, matrices: list[np.ndarray]) -> Attempt:
        controller = self.controller
        at_rest = controller.activity(weights, np.zeros((1, controller.n_inputs)), np.zeros((1, controller.n_memory)))
        step_size = SCHEDULES[phase].first_step
        position = step_size * _unit_draws(attempt.swarm.key + attempt.swarm.generation, START, self.shape)
        if phase == Phase.REFINING:  # The first generation only measures the signals.
            position *= 0.01
        swarm = attempt.swarm._replace(
            position=position,
            velocity=np.zeros_like(position),
            best_position=position,
            leader=np.zeros_like(position[0]),
        )
        whitening = Whitening.around(weights, matrices, at_rest)
        return attempt._replace(
            swarm=swarm, step_size=step_size, phase=phase, phase_began=swarm.age, whitening=whitening
        )

    def warm(self, key: int, given: Parameters) -> Attempt:
        genome, centre = self.genome.around(self.controller, given.weights[0])
        position = _unit_draws(key, START, self.shape)
        position[:, len(genome.origin) :] *= WARM_SCALE_SPREAD
        position[0] = 0.0
        swarm = Swarm.start(key, position + centre, np.zeros_like(position), WARM_AGE)
        return Attempt(
            swarm, genome, Normalizer.unfitted(given.mean[0], given.input_scale[0]), Record(given), warm=True
        )

    def _with_record(self, attempt: Attempt) -> Attempt:
        return attempt._replace(record=Record(attempt.decode(self.controller, attempt.swarm.position[:1])))


def _unit_draws(key: int, stream: int, shape: tuple[int, ...]) -> np.ndarray:
    """With a standard deviation of 1."""
    return (uniform(key, 0, stream, shape) - 0.5) * math.sqrt(12)


_NO_RECORD = Record(Parameters(*np.empty((3, 0, 0))))
