"""
The ways in which a swarm can start, and the order in which they are tried.

A wide start has random weights, and can find strongly bent laws, such as a swing-up. A linear start has a linear law
with no gain, and finds a regulator many times sooner. Either is then refined, with all its weights free.
"""

import enum
import math

import numpy as np

from sb3_signrl.controllers.base import Controller, Parameters
from sb3_signrl.controllers.heads import SQUASH
from sb3_signrl.search.attempt import Attempt
from sb3_signrl.search.contest import Record
from sb3_signrl.search.covariance import Covariance
from sb3_signrl.search.genome import Genome
from sb3_signrl.search.normalizer import Normalizer
from sb3_signrl.search.phases import SCHEDULES, Phase
from sb3_signrl.search.saturation import HIGH_LIMIT, LOW_LIMIT, Saturation
from sb3_signrl.search.settings import Settings
from sb3_signrl.search.state import SearchState
from sb3_signrl.search.swarm import FEATURES, START, START_VELOCITY, Swarm, uniform
from sb3_signrl.search.turbulence import stir
from sb3_signrl.search.whitening import MOST_SIGNALS, Whitening

WARM_AGE = 100
WARM_SCALE_SPREAD = 0.25
FIRST_NUDGE = 0.01  # Refining begins with this share of a step, since the signals are not yet measured.
SCALED_EVERY = 3  # One wide start in so many adapts its scales, which help on some plants and mislead on others.


class Start(enum.Enum):
    WIDE = enum.auto()
    LINEAR = enum.auto()
    GENTLE = enum.auto()  # Linear, with low limits.
    RESTLESS = enum.auto()


class Starts:
    """:param sees_inputs: Whether episodes tally the controller's own inputs, which whitening needs."""

    def __init__(self, settings: Settings, controller: Controller, sees_inputs: bool) -> None:
        self.settings = s = settings
        self.controller = controller
        self.tensors = controller.tensors(glorot=s.initial_weights in ("glorot", "unit_interval"))
        self.genome = Genome.of(self.tensors, s.adapt_gains, s.centre_outputs and not controller.python_only)
        if controller.is_tuned:
            self.genome = Genome.of(self.tensors, adapt_scales=False, centred=True)
        self._tunes = controller.is_tuned and s.cooling and s.selection == "champion"
        self.shape = (s.n_particles, self.genome.n_coordinates)
        self.matrices = controller.matrices()
        widest = max([max(matrix.shape) for matrix in self.matrices], default=math.inf)
        self.can_whiten = widest <= MOST_SIGNALS and sees_inputs and s.cooling and s.selection == "champion"
        self.law = controller.linear_law() if self.can_whiten and s.initial_weights in ("both", "linear") else None

    def nth(self, n: int, key: int, state: SearchState) -> Attempt:
        """Number 0 is the first main swarm, and the others are its scouts."""
        opening = self._opening(state)
        start = opening[n] if n < len(opening) else Start.WIDE
        if self.law and self.settings.initial_weights == "linear":
            start = Start.LINEAR
        if start == Start.WIDE:
            n_wide = n - sum(earlier != Start.WIDE for earlier in opening[:n])
            attempt = self.wide(key, state.survey, adapt_scales=n_wide % SCALED_EVERY == 0)
        elif start == Start.RESTLESS:  # Its first gain is from falling sooner, for which limits would shut its outputs.
            attempt = self.linear(key, state.survey, Phase.RESTLESS, None)
        else:
            limit = LOW_LIMIT if start == Start.GENTLE else HIGH_LIMIT
            attempt = self.linear(key, state.early_survey, Phase.LINEAR, limit)
        return attempt._replace(episode_length=state.main.episode_length)

    def are_spent(self, state: SearchState) -> bool:
        """Once a swarm is being refined, its hot spells take the place of further wide starts."""
        return state.main.phase == Phase.REFINING and state.n_scouts + 1 >= len(self._opening(state))

    def _opening(self, state: SearchState) -> list[Start]:
        """The starts that are always tried. Later ones are wide."""
        if not self.law:
            return [Start.WIDE]
        if self.controller.head.kind != SQUASH:  # Choices have no gentle law to start from.
            return [Start.WIDE, Start.WIDE, Start.LINEAR]
        if self.controller.n_memory:  # Only refining tunes the filter, and a scout would be dropped before that paid.
            return [Start.GENTLE, Start.LINEAR, Start.WIDE] if len(self.law.exits) else [Start.LINEAR, Start.WIDE]
        return [Start.WIDE, Start.RESTLESS, Start.LINEAR] if state.survival_reward else [Start.WIDE, Start.LINEAR]

    def wide(self, key: int, normalizer: Normalizer, adapt_scales: bool = True) -> Attempt:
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
        first = Parameters(np.empty_like(genome.origin[None]), normalizer.mean[None], normalizer.input_scale[None])
        genome.decode(self.controller, position[:1], first.weights)
        attempt = Attempt(Swarm.start(key, position, velocity), genome, normalizer, Record(first))
        if self._tunes:
            one_row = np.arange(genome.n_coordinates)[None]
            return attempt._replace(phase=Phase.TUNING, covariance=Covariance.round(genome.n_coordinates, [one_row]))
        return attempt

    def linear(self, key: int, normalizer: Normalizer, phase: Phase, limit: float | None) -> Attempt:
        """:param limit: The first of those that it searches, or None for none."""
        assert self.law
        weights, n_rows, exits = self.law
        rows = self.matrices[0][:n_rows]
        saturation = Saturation.of(weights, rows, exits, limit) if limit and len(exits) else None
        searched = np.column_stack([rows, exits]) if saturation else rows
        attempt = self._whitened(self.wide(key, normalizer), phase, weights, [rows], [searched])
        return attempt._replace(saturation=saturation)

    def warm(self, key: int, given: Parameters) -> Attempt:
        genome, centre = self.genome.around(self.controller, given.weights[0])
        position = _unit_draws(key, START, self.shape)
        position[:, len(genome.origin) :] *= WARM_SCALE_SPREAD
        position[0] = 0.0
        swarm = Swarm.start(key, position + centre, np.zeros_like(position), WARM_AGE)
        normalizer = Normalizer.unfitted(given.mean[0], given.input_scale[0])
        attempt = Attempt(swarm, genome, normalizer, Record(given), warm=True)
        return self.refining(attempt) if self.can_whiten else attempt

    def refining(self, attempt: Attempt) -> Attempt:
        """Go on from its best."""
        best = attempt.record.best
        weights = best.weights[0].copy()
        if attempt.whitening:  # The units beside a linear law get weights. No output depends on them yet.
            spare = self.matrices[0][len(attempt.whitening.shapes[0].places) :]
            weights[spare] = _unit_draws(attempt.swarm.key, FEATURES, spare.shape) / math.sqrt(spare.shape[1])
        normalizer = attempt.normalizer._replace(mean=best.mean[0], input_scale=best.input_scale[0])
        attempt = attempt._replace(normalizer=normalizer, record=attempt.record.renewed())
        attempt = self._whitened(attempt, Phase.REFINING, weights, self.matrices, self.matrices)
        return attempt._replace(saturation=None)

    def _whitened(
        self,
        attempt: Attempt,
        phase: Phase,
        weights: np.ndarray,
        matrices: list[np.ndarray],
        searched: list[np.ndarray],
    ) -> Attempt:
        controller = self.controller
        at_rest = controller.activity(weights, np.zeros((1, controller.n_inputs)), np.zeros((1, controller.n_memory)))
        step_size = SCHEDULES[phase].first_step
        swarm = attempt.swarm
        covariance = Covariance.round(self.shape[1], searched)
        free = covariance.places
        position = np.zeros(self.shape, np.float32)
        std = step_size * FIRST_NUDGE if phase == Phase.REFINING else step_size
        stir(position, swarm.key + START, swarm.generation, free, np.full(len(free), std, np.float32))
        zeros = np.zeros_like(position)
        return attempt._replace(
            swarm=swarm._replace(position=position, velocity=zeros, best_position=position, leader=zeros[0]),
            step_size=step_size,
            phase=phase,
            phase_began=swarm.age,
            whitening=Whitening.around(weights, matrices, at_rest),
            covariance=covariance,
        )


def _unit_draws(key: int, stream: int, shape: tuple[int, int]) -> np.ndarray:
    """With a standard deviation of 1."""
    return (uniform(key, 0, stream, shape) - 0.5) * math.sqrt(12)
